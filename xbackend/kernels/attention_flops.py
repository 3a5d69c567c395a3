"""Counts the FLOPs of attention, for the MFU of a run and for the planner."""

from torch import Tensor

#: Attention is two matrix products, and each takes a multiplication and an addition per pair of values.
_FLOPS_PER_VALUE_AND_KEY = 4


def count_attention_flops(query: Tensor, key: Tensor, *, causal: bool, window: int | None) -> float:
    """Count the FLOPs of the forward pass, leaving out the scores that are masked.

    The tensors are (batch, heads, sequence, head size).
    """
    key_count = key.shape[2]
    mean_keys_per_query: float = key_count
    if causal or window:
        # The first `reach` queries see half as many keys as the rest, on average.
        reach = min(window or key_count, key_count)
        mean_keys_per_query = reach * (1 - reach / key_count / 2)
    return _FLOPS_PER_VALUE_AND_KEY * query.numel() * mean_keys_per_query
