"""Checks each collective that the engines use against a known result, and measures the all-reduce bandwidth."""

import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from xbackend.backend import Backend
from xbackend.kernels.timing import seconds_of_each_call
from xbackend.spec.diagnosis import Diagnosis

_MIB = 2**20
_TIMED_BYTES = 64 * _MIB
_TIMED_CALLS = 5
#: The elements that one rank sends to another in a reduce-scatter or an all-to-all.
_CHUNK_ELEMENTS = 8


@dataclass(frozen=True)
class _CollectiveCase:
    """A collective to test, and the result that this rank must get from it."""

    name: str
    #: This function takes the rank's input, and returns what the rank holds after the collective.
    run: Callable[[Tensor], Tensor]
    expected: Tensor


def check_collectives(backend: Backend) -> Iterator[Diagnosis]:
    """Yield a diagnosis for each collective, then the bandwidth. Every rank must call this at the same point."""
    inputs = _make_inputs(backend.world_size)
    for case in _make_cases(inputs, backend.rank):
        yield _check_collective(case, inputs[backend.rank], backend)
    if backend.world_size > 1:
        yield _measure_bandwidth(backend)


def _make_inputs(world_size: int) -> Tensor:
    """Return each rank's input as one row of a (ranks, elements) tensor.

    The values are zeros and ones, so that their sums stay exact in half precision on up to 512 ranks.
    """
    ranks = torch.arange(world_size)[:, None]
    positions = torch.arange(_CHUNK_ELEMENTS * world_size)
    inputs = ((ranks + positions) % 2).float()
    # All even ranks would have the same row, so one element of each chunk is set on rank 0 only.
    inputs[:, 1::_CHUNK_ELEMENTS] = ranks == 0
    return inputs


def _make_cases(inputs: Tensor, rank: int) -> Iterator[_CollectiveCase]:
    """Yield each collective with the result that `rank` must get, given every rank's row of `inputs`."""
    world_size = len(inputs)
    total = inputs.sum(dim=0)
    yield _CollectiveCase("all reduce", _all_reduce, expected=total)
    yield _CollectiveCase("broadcast", _broadcast, expected=inputs[0])
    yield _CollectiveCase("all gather", _all_gather, expected=inputs.flatten())
    yield _CollectiveCase("reduce scatter", _reduce_scatter, expected=total.chunk(world_size)[rank])
    yield _CollectiveCase("all to all", _all_to_all, expected=inputs.chunk(world_size, dim=1)[rank].flatten())
    if world_size > 1:
        yield _CollectiveCase("send and receive", _send_to_next_rank, expected=inputs[rank - 1])


def _check_collective(case: _CollectiveCase, local_input: Tensor, backend: Backend) -> Diagnosis:
    """Run the collective in fp32 and bf16, and report on how many ranks its result is wrong."""
    is_wrong_here = False
    # The loop must not stop early, because every rank has to take part in every collective.
    for dtype in (torch.float32, torch.bfloat16):
        if not backend.supports(dtype):
            continue
        result = case.run(local_input.to(backend.device, dtype, copy=True))
        if not torch.equal(result.float().cpu(), case.expected):
            is_wrong_here = True

    local_count = backend.to_device(torch.tensor([int(is_wrong_here)]))
    wrong_rank_count = int(backend.all_reduce(local_count))
    if is_wrong_here and wrong_rank_count == 0:
        # The all-reduce that does the counting may itself be the broken collective.
        wrong_rank_count = 1

    if wrong_rank_count:
        return Diagnosis("error", case.name, f"wrong values on {wrong_rank_count} of {backend.world_size} ranks")
    return Diagnosis("ok", case.name, f"right on {backend.world_size} rank(s)")


def _all_reduce(local: Tensor) -> Tensor:
    dist.all_reduce(local)
    return local


def _broadcast(local: Tensor) -> Tensor:
    dist.broadcast(local, 0)
    return local


def _all_gather(local: Tensor) -> Tensor:
    result = local.new_empty(len(local) * dist.get_world_size())
    dist.all_gather_into_tensor(result, local)
    return result


def _reduce_scatter(local: Tensor) -> Tensor:
    result = local.new_empty(len(local) // dist.get_world_size())
    dist.reduce_scatter_tensor(result, local)
    return result


def _all_to_all(local: Tensor) -> Tensor:
    result = torch.empty_like(local)
    dist.all_to_all_single(result, local)
    return result


def _send_to_next_rank(local: Tensor) -> Tensor:
    """Send `local` to the next rank of a ring, and return what the previous rank has sent."""
    next_rank = (dist.get_rank() + 1) % dist.get_world_size()
    previous_rank = (dist.get_rank() - 1) % dist.get_world_size()
    received = torch.empty_like(local)

    send = dist.P2POp(dist.isend, local, next_rank)
    receive = dist.P2POp(dist.irecv, received, previous_rank)
    for transfer in dist.batch_isend_irecv([send, receive]):
        transfer.wait()
    return received


def _measure_bandwidth(backend: Backend) -> Diagnosis:
    """Report an all-reduce's bus bandwidth as nccl-tests defines it: the rate that each link of a ring carries."""
    buffer = torch.zeros(_TIMED_BYTES // torch.float32.itemsize, device=backend.device)
    seconds = seconds_of_each_call(backend, lambda: backend.all_reduce(buffer), calls=_TIMED_CALLS)

    bytes_per_link = _TIMED_BYTES * 2 * (backend.world_size - 1) / backend.world_size
    gigabytes_per_second = bytes_per_link / statistics.median(seconds) / 1e9
    text = f"{gigabytes_per_second:.2f} GB/s on the bus, in an all-reduce of {_TIMED_BYTES // _MIB} MiB"
    return Diagnosis("ok", "bandwidth", text)
