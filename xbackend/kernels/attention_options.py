"""The options of attention that every kernel takes."""

from dataclasses import dataclass


@dataclass(frozen=True)
class AttentionOptions:
    """Which keys a query sees, and how the scores are scaled and dropped.

    Soft caps and sinks are not among these options, so a kernel that does not know them is never handed them.
    """

    #: Whether a query sees no later key. If there are fewer queries than keys, the queries are the last positions.
    causal: bool
    #: A query sees itself and the `window - 1` keys before it. Only causal attention has a window.
    window: int | None
    #: The factor of the scores.
    scale: float
    dropout: float
