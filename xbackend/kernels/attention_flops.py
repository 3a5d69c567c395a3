"""Counts the FLOPs of attention, for the MFU of a run and for the planner."""

from torch import Tensor

_FLOPS_PER_MULTIPLY_ADD = 2


def count_attention_flops(
    query: Tensor, key: Tensor, *, causal: bool, window: int | None, value_size: int | None = None
) -> float:
    """Count the FLOPs of the forward pass, leaving out the scores that are masked.

    The tensors are (batch, heads, sequence, head size). `value_size` is the values' head size, if it is another.
    """
    key_count = key.shape[2]
    mean_keys_per_query: float = key_count
    if causal or window:
        # The first `reach` queries see half as many keys as the rest, on average.
        reach = min(window or key_count, key_count)
        mean_keys_per_query = reach * (1 - reach / key_count / 2)

    # One product gives the scores, and another mixes the values.
    head_size = query.shape[-1]
    features = head_size + (value_size or head_size)
    return _FLOPS_PER_MULTIPLY_ADD * query.shape[:-1].numel() * mean_keys_per_query * features
