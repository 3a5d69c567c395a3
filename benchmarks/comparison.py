"""Measures xbackend and a baseline in alternation, so that drift in the machine's speed affects both alike."""

import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

Result = TypeVar("Result")


@dataclass(frozen=True)
class Pair(Generic[Result]):
    """One measurement of a baseline, and one of xbackend that was taken next to it in time."""

    baseline: Result
    ours: Result


def measure_in_pairs(pairs: int, *, baseline: Callable[[], Result], ours: Callable[[], Result]) -> list[Pair[Result]]:
    """Call `baseline` and `ours` `pairs` times each, alternating which of them goes first.

    A machine's first runs are its slowest, so one more pair is measured first and discarded.
    """
    results = []
    for index in range(pairs + 1):
        if index % 2:
            baseline_result = baseline()
            our_result = ours()
        else:
            our_result = ours()
            baseline_result = baseline()
        results.append(Pair(baseline_result, our_result))
    return results[1:]


def format_ratios(ratios: Iterable[float]) -> str:
    """Format the median of some ratios, and their range."""
    values = sorted(ratios)
    return f"{statistics.median(values):.2f}x ({values[0]:.2f} to {values[-1]:.2f})"
