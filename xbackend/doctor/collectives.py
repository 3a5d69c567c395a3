"""Each collective that the engines use, on values whose result is known."""

import time
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from xbackend.backend import Backend
from xbackend.spec.diagnosis import Diagnosis

_TIMED_BYTES, _TIMED_ROUNDS = 64 << 20, 5


def check_collectives(backend: Backend) -> Iterator[Diagnosis]:
    rank, ranks = backend.rank, backend.world_size
    # Row r is rank r's. All sums of these stay exact in half precision, on up to 512 ranks.
    table = ((torch.arange(ranks)[:, None] + torch.arange(8 * ranks)) % 2).float()
    table[:, 1::8] = (torch.arange(ranks) == 0)[:, None]
    expected: dict[Callable[[Tensor], Tensor], Tensor] = {
        _all_reduce: table.sum(0),
        _broadcast: table[0],
        _all_gather: table.flatten(),
        _reduce_scatter: table.sum(0).chunk(ranks)[rank],
        _all_to_all: table.chunk(ranks, 1)[rank].flatten(),
        **({_send_and_receive: table[rank - 1]} if ranks > 1 else {}),
    }
    dtypes = [dtype for dtype in (torch.float32, torch.bfloat16) if backend.supports(dtype)]
    for collective, result in expected.items():
        made = [collective(table[rank].to(backend.device, dtype, copy=True)).float().cpu() for dtype in dtypes]
        is_wrong = torch.tensor([int(not all(torch.equal(own, result) for own in made))])
        name = collective.__name__[1:].replace("_", " ")
        if wrong := int(backend.all_reduce(backend.to_device(is_wrong))) or int(is_wrong):
            yield Diagnosis("error", name, f"wrong values on {wrong} of {ranks} ranks")
        else:
            yield Diagnosis("ok", name, f"right on {ranks} rank(s)")
    if ranks > 1:
        yield _bandwidth(backend)


def _all_reduce(own: Tensor) -> Tensor:
    dist.all_reduce(own)
    return own


def _broadcast(own: Tensor) -> Tensor:
    dist.broadcast(own, 0)
    return own


def _all_gather(own: Tensor) -> Tensor:
    dist.all_gather_into_tensor(result := own.new_empty(len(own) * dist.get_world_size()), own)
    return result


def _reduce_scatter(own: Tensor) -> Tensor:
    dist.reduce_scatter_tensor(result := own.new_empty(len(own) // dist.get_world_size()), own)
    return result


def _all_to_all(own: Tensor) -> Tensor:
    dist.all_to_all_single(result := torch.empty_like(own), own)
    return result


def _send_and_receive(own: Tensor) -> Tensor:
    rank, ranks, result = dist.get_rank(), dist.get_world_size(), torch.empty_like(own)
    transfers = [dist.P2POp(dist.isend, own, (rank + 1) % ranks), dist.P2POp(dist.irecv, result, (rank - 1) % ranks)]
    for work in dist.batch_isend_irecv(transfers):
        work.wait()
    return result


def _bandwidth(backend: Backend) -> Diagnosis:
    """As nccl-tests counts it: what each link of a ring would carry."""
    buffer, seconds = torch.zeros(_TIMED_BYTES // 4, device=backend.device), []
    for _ in range(1 + _TIMED_ROUNDS):
        backend.synchronize()
        started = time.perf_counter()
        backend.all_reduce(buffer)
        backend.synchronize()
        seconds.append(time.perf_counter() - started)
    carried = _TIMED_BYTES * 2 * (backend.world_size - 1) / backend.world_size
    rate = carried / sorted(seconds[1:])[_TIMED_ROUNDS // 2] / 1e9
    return Diagnosis("ok", "bandwidth", f"{rate:.2f} GB/s on the bus, in an all-reduce of {_TIMED_BYTES >> 20} MiB")
