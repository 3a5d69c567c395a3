"""The rotary embedding's settings, which transformers spells in two ways.

Version 4 has `rope_theta` beside a table `rope_scaling`. Version 5 has one table, `rope_parameters`, for both.
"""

from collections.abc import Mapping

from xbackend.errors import InputError, suggest
from xbackend.files.documents import DocumentTable
from xbackend.spec.family import Config

from .config_values import is_number

ROPE_KEYS = ("rope_theta", "rope_scaling", "rope_parameters")
_TABLES = ("rope_scaling", "rope_parameters")
_ORIGINAL_LENGTH = "original_max_position_embeddings"
#: The settings that each type of scaling cannot do without.
_REQUIRED = {
    "default": (),
    "linear": ("factor",),
    "dynamic": ("factor",),
    "yarn": ("factor",),
    "longrope": ("short_factor", "long_factor"),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "proportional": (),
}
#: The other settings that each type of scaling reads.
_OPTIONAL = {
    "yarn": (_ORIGINAL_LENGTH, "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    "longrope": (_ORIGINAL_LENGTH, "attention_factor", "factor"),
    "llama3": (_ORIGINAL_LENGTH,),
    "proportional": ("factor", "partial_rotary_factor"),
}
#: Settings that belong to the model, and outlast a change in the type of scaling.
_OF_THE_MODEL = ("rope_theta", "partial_rotary_factor")
_POSITIVE_SETTINGS = ("rope_theta", "factor", _ORIGINAL_LENGTH)


def effective_rope(config: Config) -> DocumentTable:
    """Return the `rope_parameters` that transformers makes of a config, without the model's own defaults."""
    table = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(table, Mapping):
        raise InputError(f"the model's rope_scaling or rope_parameters is {table!r}, but must be a table.")

    rope = dict(table)
    older_type = rope.pop("type", "default")
    rope.setdefault("rope_type", older_type)
    if config.get("rope_theta") is not None:
        rope.setdefault("rope_theta", config["rope_theta"])
    return rope


def ignored_rope_theta(config: Config) -> object | None:
    """Return the base in `rope_parameters` if transformers ignores it, as it does beside a `rope_scaling`."""
    parameters = config.get("rope_parameters")
    if not isinstance(parameters, Mapping):
        return None
    theta: object | None = parameters.get("rope_theta")
    if theta is None or effective_rope(config).get("rope_theta") == theta:
        return None
    return theta


def with_rope_overrides(base: Config, overrides: Config) -> DocumentTable:
    """Return `base` with one complete `rope_parameters`, in which the overrides change only what they name."""
    stated = _stated_rope(overrides)
    inherited = effective_rope(base)
    changes_type = "rope_type" in stated and stated["rope_type"] != inherited["rope_type"]
    if changes_type:
        inherited = {key: value for key, value in inherited.items() if key in _OF_THE_MODEL}

    rope = inherited | stated
    _require_fitting_settings(rope, new_keys=[key for key in stated if key not in inherited])
    for key, value in stated.items():
        if key in _POSITIVE_SETTINGS:
            require_positive_setting(key, value)

    config = {key: value for key, value in base.items() if key not in ROPE_KEYS}
    config["rope_parameters"] = rope
    # transformers prefers this setting where it stands outside the table.
    if _ORIGINAL_LENGTH in stated:
        config.pop(_ORIGINAL_LENGTH, None)
    return config


def _stated_rope(overrides: Config) -> DocumentTable:
    """Return the rotary settings that the overrides give in either spelling, as one table in version 5's."""
    stated: DocumentTable = {}
    if "rope_theta" in overrides:
        stated["rope_theta"] = overrides["rope_theta"]

    tables = {name: overrides[name] for name in _TABLES if name in overrides}
    for name, table in tables.items():
        if not table:
            continue
        if not isinstance(table, Mapping):
            example = '{rope_type = "linear", factor = 4.0}'
            raise InputError(f"model.config.{name} is {table!r}, but must be a table, such as {example}.")
        for spelling, value in table.items():
            key = "rope_type" if spelling == "type" else spelling
            if key in stated and stated[key] != value:
                raise InputError(f"model.config gives {key} twice, as {stated[key]!r} and as {value!r}. Keep one.")
            stated.setdefault(key, value)

    # TOML has no null, so an empty table is how a job says "no scaling".
    if tables and not any(tables.values()):
        stated["rope_type"] = "default"
    return stated


def _require_fitting_settings(rope: Config, new_keys: list[str]) -> None:
    """Refuse an unknown type of scaling, a missing setting, or one of the job's `new_keys` that the type ignores."""
    rope_type = str(rope["rope_type"])
    if rope_type not in _REQUIRED:
        raise InputError(f"unknown rope_type {rope_type} in model.config. {suggest(rope_type, _REQUIRED)}")

    known = {"rope_type", "rope_theta", *_REQUIRED[rope_type], *_OPTIONAL.get(rope_type, ())}
    for key in new_keys:
        is_neutral = key == "partial_rotary_factor" and rope[key] == 1
        if key in known or is_neutral:
            continue
        advice = suggest(key, known)
        if rope_type == "default" and key == "factor":
            advice = 'Give the type of scaling too, such as rope_type = "linear".'
        raise InputError(f"model.config sets {key} for rotary embeddings, which the type {rope_type} ignores. {advice}")

    for key in _REQUIRED[rope_type]:
        if key not in rope:
            raise InputError(
                f"model.config asks for {rope_type} rope scaling, which needs a {key}. Add it to the table."
            )


def require_positive_setting(key: str, value: object) -> None:
    if not is_number(value) or value <= 0:
        raise InputError(f"model.config sets {key} to {value!r} for rotary embeddings. It must be a positive number.")
