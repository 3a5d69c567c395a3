"""Frozen weights that are kept in float8 or on the host, and exist in full only while their block runs."""

from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor

from xbackend.family import Batch, Family, Streams
from xbackend.job.schema import Job

FLOAT8 = torch.float8_e4m3fn


def in_float8(job: Job, family: Family, name: str, tensor: Tensor) -> bool:
    """For a tensor of a block."""
    is_matrix = isinstance(tensor, torch.nn.Parameter) and tensor.ndim == 2 and not tensor.requires_grad
    return bool(job.memory.frozen_dtype) and is_matrix and not any(word in name for word in family.plan.precise)


class StoredWeights:
    """One block at a time has memory behind its working tensors.

    As under FSDP, the tensors stay and only their storage comes and goes, so what autograd has saved of them holds
    no memory either.
    """

    def __init__(self) -> None:
        self._pairs: dict[int, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        self._present: int | None = None

    def add(self, unit: int, working: Tensor, stored: Tensor) -> None:
        working.untyped_storage().resize_(0)
        # Through `data`, since autograd would take the refill for a change to what it saved.
        self._pairs[unit].append((working.data, stored))

    def around(
        self, unit: int, run: Callable[[Streams, Batch, int], Streams]
    ) -> Callable[[Streams, Batch, int], Streams]:
        if unit not in self._pairs:
            return run

        def run_with_weights(streams: Streams, batch: Batch, seed: int) -> Streams:
            self._bring(unit)
            results = run(streams, batch, seed)
            # Autograd undoes the blocks one after the other, and enters each through a stream that it made.
            for result in results.values():
                if result.requires_grad and not any(result is given for given in streams.values()):
                    result.register_hook(lambda _: self._bring(unit))
            return results

        return run_with_weights

    def _bring(self, unit: int) -> None:
        if unit == self._present:
            return
        for working, _ in self._pairs[self._present] if self._present is not None else ():
            working.untyped_storage().resize_(0)
        for working, stored in self._pairs[unit]:
            working.untyped_storage().resize_(working.nbytes)
            # In two steps, so that it crosses the bus in the narrower type.
            working.copy_(stored.to(working.device, non_blocking=True))
        self._present = unit
