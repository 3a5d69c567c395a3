"""The rotary embedding's settings, which transformers spells in two ways.

Version 4 has `rope_theta` beside a table `rope_scaling`. Version 5 has one table, `rope_parameters`, for both.
"""

import math
from collections.abc import Mapping
from typing import Any

from xbackend.errors import InputError, suggest
from xbackend.spec.family import Config

ROPE_KEYS = ("rope_theta", "rope_scaling", "rope_parameters")
_TABLES = ("rope_scaling", "rope_parameters")
_ORIGINAL_LENGTH = "original_max_position_embeddings"
#: Per type of scaling: the settings that it cannot do without.
_REQUIRED = {
    "default": (),
    "linear": ("factor",),
    "dynamic": ("factor",),
    "yarn": ("factor",),
    "longrope": ("short_factor", "long_factor"),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "proportional": (),
}
#: Per type of scaling: the other settings that it reads.
_OPTIONAL = {
    "yarn": (_ORIGINAL_LENGTH, "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    "longrope": (_ORIGINAL_LENGTH, "attention_factor", "factor"),
    "llama3": (_ORIGINAL_LENGTH,),
    "proportional": ("factor", "partial_rotary_factor"),
}
#: Settings that belong to the model, and outlast a change in the type of scaling.
_OF_THE_MODEL = ("rope_theta", "partial_rotary_factor")


def effective_rope(config: Config) -> dict[str, Any]:
    """The `rope_parameters` that transformers makes of a config, without the model's own defaults."""
    table = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(table, Mapping):
        raise InputError(f"the model's rope_scaling or rope_parameters is {table!r}, but must be a table.")
    rope = dict(table)
    older_type = rope.pop("type", "default")
    rope.setdefault("rope_type", older_type)
    if config.get("rope_theta") is not None:
        rope.setdefault("rope_theta", config["rope_theta"])
    return rope


def with_rope_overrides(base: Config, overrides: Config) -> dict[str, Any]:
    """`base` with one complete `rope_parameters`, in which the overrides change what they name and nothing else."""
    stated = _stated_rope(overrides)
    rope = effective_rope(base)
    if stated.get("rope_type", rope["rope_type"]) != rope["rope_type"]:
        rope = {key: value for key, value in rope.items() if key in _OF_THE_MODEL}
    kept = set(rope)
    rope |= stated
    _check_settings(rope, new_keys=[key for key in stated if key not in kept])
    for key, value in stated.items():
        _check_value(key, value)

    config = {key: value for key, value in base.items() if key not in ROPE_KEYS}
    config["rope_parameters"] = rope
    # transformers prefers this setting where it stands outside the table.
    if _ORIGINAL_LENGTH in stated:
        config.pop(_ORIGINAL_LENGTH, None)
    return config


def _stated_rope(overrides: Config) -> dict[str, Any]:
    """What the overrides say, in version 5's spelling."""
    statements = []
    if "rope_theta" in overrides:
        statements.append(("rope_theta", overrides["rope_theta"]))
    tables = {name: overrides[name] for name in _TABLES if name in overrides}
    for name, table in tables.items():
        if table and not isinstance(table, Mapping):
            example = '{rope_type = "linear", factor = 4.0}'
            raise InputError(f"model.config.{name} is {table!r}, but must be a table, such as {example}.")
        statements += (table or {}).items()
    # TOML has no null, so an empty table is how a job says "no scaling".
    if tables and not any(tables.values()):
        statements.append(("rope_type", "default"))

    stated: dict[str, Any] = {}
    for spelling, value in statements:
        key = "rope_type" if spelling == "type" else spelling
        if stated.setdefault(key, value) != value:
            raise InputError(f"model.config gives {key} twice, as {stated[key]!r} and as {value!r}. Keep one.")
    return stated


def _check_settings(rope: Config, new_keys: list[str]) -> None:
    kind = str(rope["rope_type"])
    if kind not in _REQUIRED:
        raise InputError(f"unknown rope_type {kind} in model.config. {suggest(kind, _REQUIRED)}")
    known = {"rope_type", "rope_theta", *_REQUIRED[kind], *_OPTIONAL.get(kind, ())}
    for key in new_keys:
        if key in known or (key == "partial_rotary_factor" and rope[key] == 1):
            continue
        advice = suggest(key, known)
        if kind == "default" and key == "factor":
            advice = 'Give the type of scaling too, such as rope_type = "linear".'
        raise InputError(f"model.config sets {key} for rotary embeddings, which the type {kind} ignores. {advice}")
    for key in _REQUIRED[kind]:
        if key not in rope:
            raise InputError(f"model.config asks for {kind} rope scaling, which needs a {key}. Add it to the table.")


def _check_value(key: str, value: object) -> None:
    if key not in ("rope_theta", "factor", _ORIGINAL_LENGTH):
        return
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise InputError(f"model.config sets {key} to {value!r} for rotary embeddings. It must be a positive number.")
