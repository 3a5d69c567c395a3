"""Reads and merges the settings of rotary position embeddings (rope), for the specs of language models.

transformers spells the settings in two ways. Version 4 has `rope_theta` beside a table `rope_scaling`. Version 5 has
one table, `rope_parameters`, for both. The source model's config (`base`) and the job's `model.config` (`overrides`)
may each use either spelling.
"""

from collections.abc import Mapping

from xbackend.errors import InputError, suggest
from xbackend.files.documents import DocumentTable
from xbackend.spec.family import Config

from .config_values import is_number

ROPE_KEYS = ("rope_theta", "rope_scaling", "rope_parameters")
_TABLE_KEYS = ("rope_scaling", "rope_parameters")
_ORIGINAL_LENGTH = "original_max_position_embeddings"
#: The settings that each type of scaling requires.
_REQUIRED_SETTINGS = {
    "default": (),
    "linear": ("factor",),
    "dynamic": ("factor",),
    "yarn": ("factor",),
    "longrope": ("short_factor", "long_factor"),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "proportional": (),
}
#: The other settings that each type of scaling reads.
_OPTIONAL_SETTINGS = {
    "yarn": (_ORIGINAL_LENGTH, "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    "longrope": (_ORIGINAL_LENGTH, "attention_factor", "factor"),
    "llama3": (_ORIGINAL_LENGTH,),
    "proportional": ("factor", "partial_rotary_factor"),
}
#: Settings of the source that are kept when a job changes the type of scaling. The others are dropped.
_KEPT_ON_TYPE_CHANGE = ("rope_theta", "partial_rotary_factor")
_POSITIVE_SETTINGS = ("rope_theta", "factor", _ORIGINAL_LENGTH)


def resolve_rope_parameters(config: Config) -> DocumentTable:
    """Return the `rope_parameters` that transformers makes of a config, without the model's own defaults.

    As in transformers, `rope_scaling` takes precedence over `rope_parameters`, `rope_type` over the older `type`, and a
    `rope_theta` inside the table over one outside it.
    """
    table = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(table, Mapping):
        raise InputError(f"the model's rope_scaling or rope_parameters is {table!r}, but must be a table.")

    rope = dict(table)
    older_type = rope.pop("type", "default")
    rope.setdefault("rope_type", older_type)
    if config.get("rope_theta") is not None:
        rope.setdefault("rope_theta", config["rope_theta"])
    return rope


def find_ignored_rope_theta(config: Config) -> object | None:
    """Return the `rope_theta` inside `rope_parameters` if a `rope_scaling` hides it from transformers, or else None."""
    parameters = config.get("rope_parameters")
    if not isinstance(parameters, Mapping):
        return None
    theta: object | None = parameters.get("rope_theta")
    if theta is None or resolve_rope_parameters(config).get("rope_theta") == theta:
        return None
    return theta


def apply_rope_overrides(base: Config, overrides: Config) -> DocumentTable:
    """Return `base` with one complete `rope_parameters`, in which the overrides change only what they name.

    For example, overriding only `rope_theta` keeps the source's scaling. Changing `rope_type` drops the settings of the
    previous type, and an empty table turns scaling off. Raises InputError if the result is invalid.
    """
    overridden = _collect_rope_overrides(overrides)
    inherited = resolve_rope_parameters(base)
    changes_type = "rope_type" in overridden and overridden["rope_type"] != inherited["rope_type"]
    if changes_type:
        inherited = {key: value for key, value in inherited.items() if key in _KEPT_ON_TYPE_CHANGE}

    rope = inherited | overridden
    _require_valid_settings(rope, new_keys=[key for key in overridden if key not in inherited])
    for key, value in overridden.items():
        if key in _POSITIVE_SETTINGS:
            require_positive_setting(key, value)

    config = {key: value for key, value in base.items() if key not in ROPE_KEYS}
    config["rope_parameters"] = rope
    # A top-level value of this setting would take precedence over the overridden one in the table.
    if _ORIGINAL_LENGTH in overridden:
        config.pop(_ORIGINAL_LENGTH, None)
    return config


def _collect_rope_overrides(overrides: Config) -> DocumentTable:
    """Return the rotary settings that the overrides give in either spelling, as one `rope_parameters` table."""
    overridden: DocumentTable = {}
    if "rope_theta" in overrides:
        overridden["rope_theta"] = overrides["rope_theta"]

    tables = {name: overrides[name] for name in _TABLE_KEYS if name in overrides}
    for name, table in tables.items():
        if not table:
            continue
        if not isinstance(table, Mapping):
            example = '{rope_type = "linear", factor = 4.0}'
            raise InputError(f"model.config.{name} is {table!r}, but must be a table, such as {example}.")
        for spelling, value in table.items():
            key = "rope_type" if spelling == "type" else spelling
            if key in overridden and overridden[key] != value:
                raise InputError(f"model.config gives {key} twice, as {overridden[key]!r} and as {value!r}. Keep one.")
            overridden.setdefault(key, value)

    # TOML has no null, so an empty table is how a job says "no scaling".
    if tables and not any(tables.values()):
        overridden["rope_type"] = "default"
    return overridden


def _require_valid_settings(rope: Config, new_keys: list[str]) -> None:
    """Refuse an unknown type of scaling, a missing setting, or one of the job's `new_keys` that the type ignores."""
    rope_type = str(rope["rope_type"])
    if rope_type not in _REQUIRED_SETTINGS:
        raise InputError(f"unknown rope_type {rope_type} in model.config. {suggest(rope_type, _REQUIRED_SETTINGS)}")

    known = {"rope_type", "rope_theta", *_REQUIRED_SETTINGS[rope_type], *_OPTIONAL_SETTINGS.get(rope_type, ())}
    for key in new_keys:
        is_neutral = key == "partial_rotary_factor" and rope[key] == 1
        if key in known or is_neutral:
            continue
        advice = suggest(key, known)
        if rope_type == "default" and key == "factor":
            advice = 'Give the type of scaling too, such as rope_type = "linear".'
        raise InputError(f"model.config sets {key} for rotary embeddings, which the type {rope_type} ignores. {advice}")

    for key in _REQUIRED_SETTINGS[rope_type]:
        if key not in rope:
            raise InputError(
                f"model.config asks for {rope_type} rope scaling, which needs a {key}. Add it to the table."
            )


def require_positive_setting(key: str, value: object) -> None:
    if not is_number(value) or value <= 0:
        raise InputError(f"model.config sets {key} to {value!r} for rotary embeddings. It must be a positive number.")
