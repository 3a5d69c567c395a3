"""Validates rotary position embedding (rope) settings, for the Llama spec, when a job overrides any of them.

With the refused values, transformers would fail late, or build a model whose positions are meaningless.
"""

from xbackend.errors import InputError
from xbackend.spec.family import Config

from ..config_values import is_number
from ..rope_config import require_positive_setting

_POSITIVE_SETTINGS = ("attention_factor", "beta_fast", "beta_slow", "low_freq_factor", "high_freq_factor")


def require_usable_rope(rope: Config, head_dim: int) -> None:
    """Check a complete `rope_parameters` table, for attention heads that are `head_dim` wide."""
    for key in _POSITIVE_SETTINGS:
        if rope.get(key) is not None:
            require_positive_setting(key, rope[key])

    theta = rope.get("rope_theta")
    if is_number(theta) and theta <= 1:
        raise InputError(f"model.config.rope_theta is {theta:g}, but must be above 1. Usual values are 1e4 to 1e6.")

    factor = rope.get("factor")
    if is_number(factor) and 0 < factor < 1:
        raise InputError(
            f"model.config scales rotary embeddings by a factor of {factor:g}, but the factor is how many times "
            f"longer the context gets, from 1 up. Did you mean {1 / factor:g}?"
        )

    if rope["rope_type"] == "llama3" and rope["high_freq_factor"] <= rope["low_freq_factor"]:
        raise InputError("in model.config, the rotary high_freq_factor must be above the low_freq_factor.")
    if rope["rope_type"] == "longrope":
        _require_factor_per_channel_pair(rope, head_dim // 2)


def _require_factor_per_channel_pair(rope: Config, pairs: int) -> None:
    """Raise InputError unless LongRoPE's two lists each have one number for each of a head's channel `pairs`."""
    for key in ("short_factor", "long_factor"):
        factors = rope[key]
        if not isinstance(factors, list) or len(factors) != pairs or not all(map(is_number, factors)):
            raise InputError(f"in model.config, {key} must list {pairs} numbers, one per pair of a head's channels.")
