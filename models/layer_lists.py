"""Config values that list one entry for each layer of a model."""

from collections.abc import Sequence
from typing import TypeVar

Entry = TypeVar("Entry")


def fit_to_depth(entries: Sequence[Entry], layers: int) -> list[Entry]:
    """Cut the list to `layers` entries, or extend it by repeating its last one."""
    fitted = list(entries[:layers])
    while len(fitted) < layers:
        fitted.append(entries[-1])
    return fitted
