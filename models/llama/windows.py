"""Keeps a config's sliding-window settings consistent after a job has overridden some of them.

Qwen's configs describe the window in two ways:

- The *rule*: if `use_sliding_window` is true, every layer from `max_window_layers` on has a window of `sliding_window`
  tokens.
- The *list*: `layer_types` has "full_attention" or "sliding_attention" for each layer.

transformers derives the list from the rule, saves it, and prefers it from then on. Overriding only the rule of a saved
model would therefore do nothing. The Llama spec calls `with_window_overrides` to prevent that.
"""

from typing import Any

from xbackend.errors import InputError
from xbackend.spec.family import Config

from ..layer_lists import fit_to_depth

FULL = "full_attention"
SLIDING = "sliding_attention"
_RULE_KEYS = ("use_sliding_window", "sliding_window", "max_window_layers")
# These are transformers' defaults. `max_window_layers` counts the first layers, which have no window.
_DEFAULT_WINDOW = 4096
_DEFAULT_MAX_WINDOW_LAYERS = 28


def with_window_overrides(merged: Config, overrides: Config, layers: int) -> dict[str, Any]:
    """Return a copy of `merged` in which the list and the rule agree.

    `merged` is the source's config with `overrides`, the job's `model.config`, already applied. If the job sets the
    list, the rule is changed to match. If it sets only the rule, the list is changed. Models other than Qwen only have
    their list resized to `layers`. Raises InputError if the overrides conflict, or would have no effect.
    """
    config = dict(merged)
    _check_values(overrides, layers)
    if config.get("layer_types") and "layer_types" not in overrides:
        # A source lists one type per layer, which no longer fits once the job changes the depth.
        config["layer_types"] = fit_to_depth(config["layer_types"], layers)
    if config["model_type"] not in ("qwen2", "qwen3"):
        return config

    if "layer_types" in overrides:
        _follow_list(config, overrides, layers)
    elif any(key in overrides for key in _RULE_KEYS):
        _follow_rule(config, overrides, layers)
    return config


def _check_values(overrides: Config, layers: int) -> None:
    """Raise InputError if an override of the rule or of the list has a value that makes no sense."""
    for key, lowest in (("sliding_window", 1), ("max_window_layers", 0)):
        value = overrides.get(key)
        if value is not None and (type(value) is not int or value < lowest):
            raise InputError(f"model.config.{key} is {value!r}, but must be a whole number from {lowest} up.")
    if not isinstance(overrides.get("use_sliding_window", False), bool):
        raise InputError("model.config.use_sliding_window must be true or false.")

    types = overrides.get("layer_types")
    if types is None:
        return
    has_one_per_layer = isinstance(types, list) and len(types) == layers
    if not has_one_per_layer or any(kind not in (FULL, SLIDING) for kind in types):
        raise InputError(f'model.config.layer_types must list "{FULL}" or "{SLIDING}" for each of {layers} layers.')


def _types_by_rule(config: Config, layers: int) -> list[str]:
    """Return the list that transformers would derive from the config's rule."""
    types = [FULL] * layers
    if config.get("use_sliding_window") and config.get("sliding_window", _DEFAULT_WINDOW):
        first_sliding = config.get("max_window_layers", _DEFAULT_MAX_WINDOW_LAYERS)
        for index in range(layers):
            if index >= first_sliding:
                types[index] = SLIDING
    return types


def _follow_list(config: dict[str, Any], overrides: Config, layers: int) -> None:
    """Change the rule in `config` to fit the list that the job states, or refuse a job that contradicts itself."""
    types = config["layer_types"] or _types_by_rule(config, layers)
    if SLIDING in types:
        if overrides.get("use_sliding_window") is False:
            raise InputError("model.config.layer_types has sliding layers, but use_sliding_window is false. Keep one.")
        config["use_sliding_window"] = True
        _require_window_size(config)
    if "max_window_layers" in overrides and types != _types_by_rule(config, layers):
        raise InputError("model.config.layer_types and max_window_layers give the window to other layers. Keep one.")


def _follow_rule(config: dict[str, Any], overrides: Config, layers: int) -> None:
    """Change the list in `config` to fit the rule that the job states, or refuse a rule that would have no effect."""
    uses_window = config.get("use_sliding_window")
    if not uses_window and "use_sliding_window" not in overrides:
        key = next(key for key in _RULE_KEYS if key in overrides)
        raise InputError(f"model.config.{key} has no effect on this model. Set model.config.use_sliding_window too.")
    if uses_window:
        _require_window_size(config)

    listed = config.get("layer_types") or []
    states_first_layer = "max_window_layers" in overrides
    # A source that lists its sliding layers keeps them where the job changes only the window's size.
    if uses_window and SLIDING in listed and not states_first_layer:
        return

    types = _types_by_rule(config, layers)
    if uses_window and SLIDING not in types and not states_first_layer:
        first = config.get("max_window_layers", _DEFAULT_MAX_WINDOW_LAYERS)
        raise InputError(
            f"model.config asks for a sliding window, but the model's first {first} layers have none, and it has "
            f"only {layers}. Set model.config.max_window_layers, which is 0 for a window in every layer."
        )
    if listed:
        config["layer_types"] = types


def _require_window_size(config: Config) -> None:
    """Raise InputError if `sliding_window` is explicitly None. An absent key means transformers' default."""
    if config.get("sliding_window", _DEFAULT_WINDOW) is None:
        raise InputError("the model's sliding window has no size. Set model.config.sliding_window.")
