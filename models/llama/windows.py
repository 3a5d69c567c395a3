"""Keeps a config's sliding-window settings consistent after a job has overridden some of them.

Qwen's configs describe the window in two ways:

- With `use_sliding_window`, every layer from `max_window_layers` on has a window of `sliding_window` tokens.
- `layer_types` lists "full_attention" or "sliding_attention" for each layer.

transformers derives `layer_types` from the other three keys, saves it, and prefers it from then on. Without this
module, overriding `use_sliding_window` for a saved model would therefore have no effect.
"""

from xbackend.errors import InputError
from xbackend.spec.family import Config

from ..layer_lists import fit_to_depth

FULL_ATTENTION = "full_attention"
SLIDING_ATTENTION = "sliding_attention"
#: The keys from which transformers derives `layer_types`.
_WINDOW_KEYS = ("use_sliding_window", "sliding_window", "max_window_layers")
# These are transformers' defaults. `max_window_layers` counts the first layers, which have no window.
_DEFAULT_WINDOW = 4096
_DEFAULT_MAX_WINDOW_LAYERS = 28


def reconcile_window_settings(config: Config, overrides: Config, layers: int) -> Config:
    """Return `config` with its `layer_types` and its other window keys in agreement.

    For models other than Qwen, this only resizes `layer_types`.

    Args:
        config: The source model's config, with `overrides` already applied.
        overrides: The job's `model.config` table. Its keys take precedence over those that it does not set.
        layers: The number of layers in the model.

    Raises:
        InputError: If the overrides are invalid, contradict each other, or would have no effect.
    """
    _require_valid_values(overrides, layers)
    if config.get("layer_types") and "layer_types" not in overrides:
        # The source lists one type per layer, which no longer fits if the job changes the depth.
        config = {**config, "layer_types": fit_to_depth(config["layer_types"], layers)}
    if config["model_type"] not in ("qwen2", "qwen3"):
        return config

    if "layer_types" in overrides:
        return _apply_layer_types(config, overrides, layers)
    if any(key in overrides for key in _WINDOW_KEYS):
        return _apply_window_keys(config, overrides, layers)
    return config


def _require_valid_values(overrides: Config, layers: int) -> None:
    """Raise InputError if a window key or `layer_types` is overridden with a value of the wrong type or range."""
    for key, minimum in (("sliding_window", 1), ("max_window_layers", 0)):
        value = overrides.get(key)
        if value is not None and (type(value) is not int or value < minimum):
            raise InputError(f"model.config.{key} is {value!r}, but must be a whole number from {minimum} up.")
    if not isinstance(overrides.get("use_sliding_window", False), bool):
        raise InputError("model.config.use_sliding_window must be true or false.")

    layer_types = overrides.get("layer_types")
    if layer_types is None:
        return
    has_one_per_layer = isinstance(layer_types, list) and len(layer_types) == layers
    if not has_one_per_layer or any(kind not in (FULL_ATTENTION, SLIDING_ATTENTION) for kind in layer_types):
        choices = f'"{FULL_ATTENTION}" or "{SLIDING_ATTENTION}"'
        raise InputError(f"model.config.layer_types must list {choices} for each of {layers} layers.")


def _derive_layer_types(config: Config, layers: int) -> list[str]:
    """Return the `layer_types` that transformers would derive from the config's window keys."""
    if not config.get("use_sliding_window") or not config.get("sliding_window", _DEFAULT_WINDOW):
        return [FULL_ATTENTION] * layers
    first_sliding_layer = config.get("max_window_layers", _DEFAULT_MAX_WINDOW_LAYERS)
    return [FULL_ATTENTION if index < first_sliding_layer else SLIDING_ATTENTION for index in range(layers)]


def _apply_layer_types(config: Config, overrides: Config, layers: int) -> Config:
    """Return `config` with `use_sliding_window` turned on if the job's `layer_types` has a sliding layer."""
    layer_types = config["layer_types"] or _derive_layer_types(config, layers)
    if SLIDING_ATTENTION in layer_types:
        if overrides.get("use_sliding_window") is False:
            raise InputError("model.config.layer_types has sliding layers, but use_sliding_window is false. Keep one.")
        _require_window_size(config)
        config = {**config, "use_sliding_window": True}

    if "max_window_layers" in overrides and layer_types != _derive_layer_types(config, layers):
        raise InputError("model.config.layer_types and max_window_layers disagree on the sliding layers. Keep one.")
    return config


def _apply_window_keys(config: Config, overrides: Config, layers: int) -> Config:
    """Return `config` with the source's `layer_types`, if it has any, derived again from the job's window keys."""
    uses_window = config.get("use_sliding_window")
    if not uses_window and "use_sliding_window" not in overrides:
        key = next(key for key in _WINDOW_KEYS if key in overrides)
        raise InputError(f"model.config.{key} has no effect on this model. Set model.config.use_sliding_window too.")
    if uses_window:
        _require_window_size(config)

    source_types = config.get("layer_types") or []
    derived_types = _derive_layer_types(config, layers)
    if uses_window and "max_window_layers" not in overrides:
        # The job does not say which layers slide, so a source that lists sliding layers keeps them.
        if SLIDING_ATTENTION in source_types:
            return config
        if SLIDING_ATTENTION not in derived_types:
            full_layers = config.get("max_window_layers", _DEFAULT_MAX_WINDOW_LAYERS)
            raise InputError(
                f"model.config asks for a sliding window, but the model's first {full_layers} layers have none, and it "
                f"has only {layers}. Set model.config.max_window_layers, which is 0 for a window in every layer."
            )

    if not source_types:
        return config
    return {**config, "layer_types": derived_types}


def _require_window_size(config: Config) -> None:
    """Raise InputError if `sliding_window` is explicitly None. An absent key means transformers' default."""
    if config.get("sliding_window", _DEFAULT_WINDOW) is None:
        raise InputError("the model's sliding window has no size. Set model.config.sliding_window.")
