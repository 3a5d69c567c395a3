"""Resizes config lists that have one entry per layer, such as `layer_types`, when a job changes a model's depth."""

from collections.abc import Sequence
from typing import TypeVar

Entry = TypeVar("Entry")


def fit_to_depth(entries: Sequence[Entry], layers: int) -> list[Entry]:
    """Cut the list to `layers` entries, or extend it by repeating its last one."""
    fitted = list(entries[:layers])
    while len(fitted) < layers:
        fitted.append(entries[-1])
    return fitted
