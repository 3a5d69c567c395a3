"""Helpers that time device operations. Kernels run asynchronously, so each measurement synchronizes the device."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol

import torch
from torch import Tensor

Action = Callable[[], object]


class TimedBackend(Protocol):
    """The part of a backend that timing needs."""

    def synchronize(self) -> None:
        """Wait until the device has finished all queued work."""

    def computing(self) -> AbstractContextManager[None]:
        """Return the context in which work on the device runs."""


def mean_seconds(backend: TimedBackend, action: Action, *, calls: int) -> float:
    """Call `action` `calls` times without waiting in between, and return the mean seconds per call."""
    backend.synchronize()
    started = time.perf_counter()
    for _ in range(calls):
        action()
    backend.synchronize()
    return (time.perf_counter() - started) / calls


def seconds_of_each_call(backend: TimedBackend, action: Action, *, calls: int) -> list[float]:
    """Warm `action` up once, then return the seconds of each of `calls` separate calls."""
    action()
    return [mean_seconds(backend, action, calls=1) for _ in range(calls)]


def matmul_flops_per_second(backend: TimedBackend, matrix: Tensor, timer: Callable[[Action], float]) -> float:
    """Return the rate at which the device multiplies the square `matrix` by its transpose.

    `timer` returns the seconds that one call of an action takes, so the caller chooses between best and mean time.
    """

    def multiply() -> None:
        with backend.computing():
            torch.mm(matrix, matrix.t())

    flops = 2 * len(matrix) ** 3
    return flops / timer(multiply)
