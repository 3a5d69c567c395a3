"""Merges and edits the config values of any causal language model. transformers' config class says which are valid."""

import dataclasses
import inspect
import re
from collections.abc import Mapping
from pathlib import Path

from xbackend.errors import InputError, suggest
from xbackend.files.documents import DocumentTable
from xbackend.libraries.transformers_conversion_compat import encode_special_floats
from xbackend.spec.family import Config

from ..causal_overrides import require_valid_overrides
from ..causal_spec import INCIDENTAL_KEYS
from ..config_values import require_count
from ..rope_config import ROPE_KEYS, apply_rope_overrides
from .configs import (
    TEXT_CONFIG,
    TOY_NAME,
    StockConfig,
    change_text_values,
    fill_defaults,
    get_text_values,
    make_stock_config,
)
from .layer_choice import DEPTH_KEYS, count_layers, keep_layers

#: The keys of dropout probabilities, and of the noise that routers add in training.
_DROPOUT_KEYS = re.compile(r"dropout(_prob|_rate|_p)?$|pdrop$|drop_path|jitter")
_SIZE_KEYS = ("vocab_size", "hidden_size", "num_attention_heads", "num_key_value_heads", *DEPTH_KEYS)


def merge_values(base: Config, overrides: Config) -> DocumentTable:
    """Return the source's config `base` with the job's overrides, which may name a wrapper's text values directly."""
    model_type = overrides.get("model_type", base.get("model_type"))
    base = encode_special_floats({**base, "model_type": model_type})
    stock = make_stock_config(base)
    text_stock = getattr(stock, TEXT_CONFIG, None)
    if str(overrides.get("_name_or_path")).startswith(TOY_NAME):
        # A rehearsal's `model.config` is a whole config, with any keys of its source that the model does not read.
        merged = {**base, **overrides}
    elif text_stock is None:
        merged = _merge_table(base, overrides, stock)
    else:
        merged = _merge_wrapper(base, overrides, stock, text_stock)

    _require_no_hidden_behaviour(get_text_values(fill_defaults(merged)))
    return merged


def _require_no_hidden_behaviour(values: Config) -> None:
    """Refuse the settings whose effect no toy-sized copy would show."""
    if values.get("layerdrop"):
        raise InputError(
            "the model skips random layers in training, which ranks cannot agree on. Set model.config.layerdrop = 0.0."
        )
    if values.get("attention_type") == "block_sparse":
        raise InputError(
            'in long sequences, the model\'s tokens see later ones. Set model.config.attention_type = "original_full".'
        )


def _merge_wrapper(base: Config, overrides: Config, stock: StockConfig, text_stock: StockConfig) -> DocumentTable:
    wrapper_keys = _list_known_keys(stock)
    text_keys = _list_known_keys(text_stock) - {"model_type"}
    text_overrides = dict(overrides.get(TEXT_CONFIG) or {})
    wrapper_overrides = {}
    for key, value in overrides.items():
        if key in text_keys or key not in wrapper_keys:
            text_overrides[key] = value
        if key in wrapper_keys and key != TEXT_CONFIG:
            wrapper_overrides[key] = value

    merged = _merge_table(base, wrapper_overrides, stock)
    if text_overrides:
        merged[TEXT_CONFIG] = _merge_table(base.get(TEXT_CONFIG) or {}, text_overrides, text_stock)
    return merged


def _list_known_keys(stock: StockConfig) -> set[str]:
    """Return the keys that the config's class declares, under all their names."""
    keys = {"model_type", *INCIDENTAL_KEYS, *stock.attribute_map, *(field.name for field in dataclasses.fields(stock))}
    keys.update(type(stock)().to_dict())
    if "rope_parameters" in keys:
        keys.update(ROPE_KEYS)
    return keys


def _is_read_by_code(key: str, stock: StockConfig) -> bool:
    """Return whether the model's code reads a key that its config does not declare, such as Qwen3-MoE's `head_dim`."""
    reading = re.compile(rf"(getattr\([\w.]*(config|self), |kwargs\.(get|pop)\()\"{re.escape(key)}\"")
    folder = Path(inspect.getfile(type(stock))).parent
    return any(reading.search(file.read_text(encoding="utf-8")) for file in folder.glob("*.py"))


def _merge_table(base: Config, overrides: Config, stock: StockConfig) -> DocumentTable:
    """Apply overrides to one table. `stock` is transformers' object for `base`."""
    known = _list_known_keys(stock)
    for key, value in overrides.items():
        if key not in known and base.get(key) != value and not _is_read_by_code(key, stock):
            raise InputError(f"unknown key model.config.{key} for {stock.model_type}. {suggest(key, known)}")
        if key in _SIZE_KEYS:
            require_count(key, value)

    merged = dict(base)
    for key, value in overrides.items():
        canonical = stock.attribute_map.get(key, key)
        if canonical in DEPTH_KEYS:
            merged = _cut_layer_settings(merged, value)
    for key, value in overrides.items():
        canonical = stock.attribute_map.get(key, key)
        # transformers would prefer the source's value under another of the key's names.
        for alias in [alias for alias, target in stock.attribute_map.items() if target == canonical]:
            merged.pop(alias, None)
        is_inner_table = key in stock.sub_configs and isinstance(value, Mapping)
        merged[canonical] = {**(base.get(key) or {}), **value} if is_inner_table else value

    if any(key in overrides for key in ROPE_KEYS):
        merged = _merge_rope(merged, overrides, stock)
    vocabulary = merged.get("vocab_size") or getattr(stock, "vocab_size", 0)
    if vocabulary:
        checked = {key: value for key, value in overrides.items() if key in INCIDENTAL_KEYS or _is_dropout(key, value)}
        dropout_keys = [key for key, value in checked.items() if _is_dropout(key, value)]
        require_valid_overrides(checked, dropout_keys=dropout_keys, vocabulary=vocabulary)
    return merged


def _cut_layer_settings(base: Config, depth: int) -> DocumentTable:
    """Return `base` with its per-layer settings cut to the first `depth` layers, if it has more."""
    if depth >= count_layers(base):
        return dict(base)
    return keep_layers(base, range(depth))


def _merge_rope(merged: Config, overrides: Config, stock: StockConfig) -> DocumentTable:
    """Fold the overrides of rope keys into the `rope_parameters` that the model has without them."""
    current = stock.rope_parameters or {}
    others = {key: value for key, value in merged.items() if key not in ROPE_KEYS}
    kinds = [kind for kind, settings in current.items() if isinstance(settings, Mapping)]
    if not kinds:
        return apply_rope_overrides(others | {"rope_parameters": current}, overrides)

    by_kind = overrides.get("rope_parameters")
    names_only_kinds = isinstance(by_kind, Mapping) and by_kind.keys() <= set(kinds)
    if not names_only_kinds or "rope_theta" in overrides or "rope_scaling" in overrides:
        raise InputError(
            f"this model has rotary settings for each kind of layer. Set them in model.config.rope_parameters.KIND, "
            f"where KIND is {' or '.join(kinds)}."
        )
    rope = dict(current)
    for kind, settings in overrides["rope_parameters"].items():
        changed = apply_rope_overrides({"rope_parameters": current[kind]}, {"rope_parameters": settings})
        rope[kind] = changed["rope_parameters"]
    return others | {"rope_parameters": rope}


def _is_dropout(key: str, value: object) -> bool:
    return bool(_DROPOUT_KEYS.search(key)) and value is not None and not isinstance(value, bool)


def without_dropout(config: Config) -> DocumentTable:
    """Return the whole config with every dropout turned off."""
    return _zero_dropout(fill_defaults(config))


def _zero_dropout(table: Config) -> DocumentTable:
    changed = dict(table)
    for key, value in table.items():
        if isinstance(value, Mapping):
            changed[key] = _zero_dropout(value)
        elif _is_dropout(key, value):
            changed[key] = type(value)(0)
    return changed


def with_layers(config: Config, layers: int) -> DocumentTable:
    """Return the whole config of the model's first `layers` blocks."""
    return change_text_values(fill_defaults(config), lambda values: keep_layers(values, range(layers)))


def describe_identity(config: Config) -> DocumentTable:
    """Return the language model's values that differ from transformers' defaults, and that affect what it computes.

    Defaults are left out so that a run still resumes after a release of transformers has added a key.
    """
    text_values = get_text_values(without_dropout(config))
    defaults = get_text_values(without_dropout({"model_type": config["model_type"]}))
    known = _list_known_keys(make_stock_config(config).get_text_config()) - {*INCIDENTAL_KEYS, "_name_or_path"}
    identity = {
        key: text_values[key] for key in sorted(known & text_values.keys()) if text_values[key] != defaults.get(key)
    }
    return identity | {"model_type": config["model_type"]}
