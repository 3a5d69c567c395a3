"""All-gather and reduce-scatter without copies.

gloo's own, in torch 2.13, go through a copy of the whole tensor, and take two to four times as long. These have
finished when they return, whatever `async_op` says: on a CPU, moving bytes takes the same cores as computing.
"""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future


def all_gather(
    output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup | None = None, async_op: bool = False
) -> Future[None]:
    parts = output_tensor.detach().view(dist.get_world_size(group), -1)
    _copy(parts[dist.get_rank(group)], input_tensor.detach().reshape(-1))
    works: list[dist.Work] = [dist.broadcast(part, None, group, True, source) for source, part in enumerate(parts)]
    for work in works:
        work.wait()
    return _finished()


def reduce_scatter(
    output: Tensor, input: Tensor, op: object = None, group: dist.ProcessGroup | None = None, async_op: bool = False
) -> Future[None]:
    """Only sums."""
    assert op in (None, dist.ReduceOp.SUM)
    ranks, rank = dist.get_world_size(group), dist.get_rank(group)
    parts, total = input.detach().view(ranks, -1), output.detach().view(-1)
    _copy(total, parts[rank])
    for distance in range(1, ranks):
        received, ahead = torch.empty_like(total), (rank + distance) % ranks
        receiving = dist.irecv(received, group=group, group_src=(rank - distance) % ranks)
        for work in filter(None, (receiving, dist.isend(parts[ahead], group=group, group_dst=ahead))):
            work.wait()
        total.add_(received)
    return _finished()


def _finished() -> Future[None]:
    future: Future[None] = Future()
    future.set_result(None)
    return future


def _copy(target: Tensor, source: Tensor) -> None:
    if target.data_ptr() != source.data_ptr():
        target.copy_(source)
