"""Which layers have a sliding window.

Qwen's configs say it twice: as a rule (`use_sliding_window`, `sliding_window`, `max_window_layers`), and as the list
`layer_types` that transformers derives from the rule, saves, and from then on prefers.
"""

from typing import Any

from xbackend.errors import InputError
from xbackend.spec.family import Config

FULL = "full_attention"
SLIDING = "sliding_attention"
_RULE_KEYS = ("use_sliding_window", "sliding_window", "max_window_layers")
#: transformers' defaults.
_WINDOW = 4096
_MAX_WINDOW_LAYERS = 28


def with_window_overrides(merged: Config, overrides: Config, layers: int) -> dict[str, Any]:
    """`merged`, which has the overrides as they were typed, with its list and its rule brought into agreement."""
    config = dict(merged)
    _check_values(overrides, layers)
    if config.get("layer_types") and "layer_types" not in overrides:
        # A source lists one type per layer, which no longer fits once the job changes the depth.
        types = config["layer_types"]
        config["layer_types"] = (types + types[-1:] * layers)[:layers]
    if config["model_type"] not in ("qwen2", "qwen3"):
        return config

    if "layer_types" in overrides:
        _follow_list(config, overrides, layers)
    elif any(key in overrides for key in _RULE_KEYS):
        _follow_rule(config, overrides, layers)
    return config


def _check_values(overrides: Config, layers: int) -> None:
    for key, least in (("sliding_window", 1), ("max_window_layers", 0)):
        value = overrides.get(key)
        if value is not None and (type(value) is not int or value < least):
            raise InputError(f"model.config.{key} is {value!r}, but must be a whole number from {least} up.")
    if not isinstance(overrides.get("use_sliding_window", False), bool):
        raise InputError("model.config.use_sliding_window must be true or false.")
    types = overrides.get("layer_types")
    if types is None:
        return
    if not isinstance(types, list) or len(types) != layers or any(kind not in (FULL, SLIDING) for kind in types):
        raise InputError(f'model.config.layer_types must list "{FULL}" or "{SLIDING}" for each of {layers} layers.')


def _by_rule(config: Config, layers: int) -> list[str]:
    first = config.get("max_window_layers", _MAX_WINDOW_LAYERS)
    has_window = config.get("use_sliding_window") and config.get("sliding_window", _WINDOW)
    return [SLIDING if has_window and index >= first else FULL for index in range(layers)]


def _follow_list(config: dict[str, Any], overrides: Config, layers: int) -> None:
    types = config["layer_types"] or _by_rule(config, layers)
    if SLIDING in types:
        if overrides.get("use_sliding_window") is False:
            raise InputError("model.config.layer_types has sliding layers, but use_sliding_window is false. Keep one.")
        config["use_sliding_window"] = True
        _require_window(config)
    if "max_window_layers" in overrides and types != _by_rule(config, layers):
        raise InputError("model.config.layer_types and max_window_layers give the window to other layers. Keep one.")


def _follow_rule(config: dict[str, Any], overrides: Config, layers: int) -> None:
    is_used = config.get("use_sliding_window")
    if not is_used and "use_sliding_window" not in overrides:
        key = next(key for key in _RULE_KEYS if key in overrides)
        raise InputError(f"model.config.{key} has no effect on this model. Set model.config.use_sliding_window too.")
    if is_used:
        _require_window(config)

    listed = config.get("layer_types")
    # A source that lists its sliding layers keeps them where the job changes only the window's size.
    if is_used and listed and SLIDING in listed and "max_window_layers" not in overrides:
        return
    types = _by_rule(config, layers)
    if is_used and SLIDING not in types and "max_window_layers" not in overrides:
        first = config.get("max_window_layers", _MAX_WINDOW_LAYERS)
        raise InputError(
            f"model.config asks for a sliding window, but the model's first {first} layers have none, and it has "
            f"only {layers}. Set model.config.max_window_layers, which is 0 for a window in every layer."
        )
    if listed:
        config["layer_types"] = types


def _require_window(config: Config) -> None:
    if config.get("sliding_window", _WINDOW) is None:
        raise InputError("the model's sliding window has no size. Set model.config.sliding_window.")
