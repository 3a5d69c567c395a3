"""Faster all-gather and reduce-scatter over gloo, which the CPU backend gives the engines in place of torch's.

In torch 2.13, gloo's own versions copy the whole tensor, and take two to four times as long. The functions here take
the arguments of `all_gather_into_tensor` and `reduce_scatter_tensor`. They always block, and return a completed future
whatever `async_op` says. Overlap would gain nothing, because a CPU moves bytes with the cores that it computes on.
"""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future


def all_gather(
    output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup | None = None, async_op: bool = False
) -> Future[None]:
    """Join every rank's `input_tensor` in `output_tensor`. Each rank broadcasts its own shard."""
    shards = output_tensor.detach().view(dist.get_world_size(group), -1)
    own_shard = shards[dist.get_rank(group)]
    _copy_unless_aliased(own_shard, input_tensor.detach().reshape(-1))

    broadcasts: list[dist.Work] = []
    for source, shard in enumerate(shards):
        broadcasts.append(dist.broadcast(shard, group=group, async_op=True, group_src=source))
    for broadcast in broadcasts:
        broadcast.wait()
    return _finished_future()


def reduce_scatter(
    output: Tensor, input: Tensor, op: object = None, group: dist.ProcessGroup | None = None, async_op: bool = False
) -> Future[None]:
    """Sum this rank's shard of every rank's `input` into `output`. Each rank sends each shard straight to its owner."""
    assert op in (None, dist.ReduceOp.SUM), "only sums are implemented"
    world_size = dist.get_world_size(group)
    rank = dist.get_rank(group)
    shards = input.detach().view(world_size, -1)
    total = output.detach().view(-1)
    _copy_unless_aliased(total, shards[rank])

    for distance in range(1, world_size):
        source = (rank - distance) % world_size
        destination = (rank + distance) % world_size
        received = torch.empty_like(total)
        receiving = dist.irecv(received, group=group, group_src=source)
        sending = dist.isend(shards[destination], group=group, group_dst=destination)
        for transfer in (receiving, sending):
            if transfer is not None:
                transfer.wait()
        total.add_(received)
    return _finished_future()


def _finished_future() -> Future[None]:
    future: Future[None] = Future()
    future.set_result(None)
    return future


def _copy_unless_aliased(target: Tensor, source: Tensor) -> None:
    if target.data_ptr() != source.data_ptr():
        target.copy_(source)
