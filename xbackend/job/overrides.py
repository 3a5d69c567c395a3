"""Apply `--set key=value` to the parsed TOML (`tables`) of a job file, before it is validated.

Keys are dotted, as in `parallel.tp`. The `[unsettled]` table lists the settings that `xb import` could not translate
and that block training. Setting such a key resolves it, so its entry is removed.
"""

import re
import tomllib
from collections.abc import Mapping

from xbackend.errors import InputError
from xbackend.files.documents import MAX_NESTING, DocumentTable, DocumentValue, parse_toml, too_deep_error
from xbackend.job.problems import known_keys
from xbackend.job.schema import ALTERNATIVES, Job
from xbackend.secrets import HIDDEN, is_secret, mask_secrets

#: An assignment that is quoted in a message is truncated to this many characters.
_MAX_SHOWN_LENGTH = 200
#: For each of two keys that say the same thing, such as `train.steps` and `train.epochs`, the other one.
_ALTERNATIVE_OF = dict(ALTERNATIVES) | {second: first for first, second in ALTERNATIVES}
#: Setting a key removes its own entry from `[unsettled]`, and also the entry that it maps to here.
_ALSO_RESOLVED_BY = _ALTERNATIVE_OF | {"model.init": "model.source", "model.source": "model.config.vocab_size"}
#: Numbers such as .001 and 1., which command lines have and TOML does not.
_BARE_POINT_NUMBER = re.compile(r"(\.\d+|\d+\.)(e-?\d+)?")


def apply_override(tables: DocumentTable, assignment: str) -> str:
    """Apply `key=value` to `tables` in place, and return the dotted key that was set."""
    key, equals_sign, text = assignment.partition("=")
    key = key.strip()
    if not equals_sign or "" in key.split("."):
        raise InputError(f"{format_override(assignment)}: expected key=value, such as --set parallel.tp=2.")
    if key.count(".") >= MAX_NESTING:
        raise too_deep_error(format_override(assignment))

    # Spaces can be a part of a variable's value.
    if not key.startswith("env."):
        text = text.strip()
    set_key(tables, key, _parse_value(key, text))
    return key


def format_override(assignment: str) -> str:
    """Format an assignment for a message, as `--set key=value`, with `env.*` values and possible secrets hidden."""
    stripped = assignment.strip()
    # The assignment may be malformed, with a colon or a space in place of its equals sign.
    key = re.split(r"[=:\s]", stripped, maxsplit=1)[0]
    value = stripped[len(key) + 1 :]

    is_variable = key.partition(".")[0] == "env"
    if value and (is_variable or is_secret(f"--{key}", value)):
        assignment = f"{key}={HIDDEN}"

    shown = mask_secrets(assignment)
    if len(shown) > _MAX_SHOWN_LENGTH:
        shown = f"{shown[:_MAX_SHOWN_LENGTH]}..."
    return f"--set {shown}"


def set_key(tables: DocumentTable, key: str, value: object) -> None:
    """Set a dotted key in `tables`, creating any missing tables.

    This also removes the key's alternative (setting `train.steps` removes `train.epochs`), and the entries of
    `[unsettled]` that the key resolves.
    """
    unsettled = tables.get("unsettled")
    if isinstance(unsettled, dict):
        unsettled.pop(key, None)
        unsettled.pop(_ALSO_RESOLVED_BY.get(key), None)

    if key.startswith("unsettled."):
        # The names in that table are dotted keys themselves.
        *parents, name = key.split(".", maxsplit=1)
    else:
        *parents, name = key.split(".")

    table = tables
    for parent in parents:
        table = table.setdefault(parent, {})
        if not isinstance(table, dict):
            raise InputError(f"cannot set {key}: {parent} holds a value, not a table. Set {parent} as a whole.")
    table[name] = value

    if key in _ALTERNATIVE_OF:
        alternative_name = _ALTERNATIVE_OF[key].rpartition(".")[2]
        table.pop(alternative_name, None)


def _parse_value(key: str, text: str) -> object:
    """Parse the value of `--set key=text` as TOML, and fall back to the string itself, so that quotes are optional.

    For example, `2` is an integer, `[1, 2]` is a list and `cosine` is a string. A key whose type is a string keeps text
    such as `1e3` or `2026-01-01` as it was typed, and so does any unquoted `env.*` value.
    """
    is_quoted = text.lstrip().startswith(("'", '"'))
    if key.startswith("env.") and not is_quoted:
        return text

    try:
        parsed = parse_toml(f"value = {text}", f"--set {key}")
    except tomllib.TOMLDecodeError:
        if _accepts_type(key, float) and _BARE_POINT_NUMBER.fullmatch(text):
            return float(text)
        return text

    # A text of several lines may parse as a value and further keys.
    if len(parsed) > 1:
        return text
    value = parsed["value"]
    if key.startswith("unsettled.") or isinstance(value, str | list | dict):
        return value
    if key == "data.path" or _accepts_type(key, str):
        return text
    return value


def _accepts_type(key: str, value_type: type) -> bool:
    """Return whether the schema's annotation of a dotted key mentions the type."""
    return value_type in known_keys(Job).get(key, ())


def flatten_to_dotted_keys(tables: Mapping[str, DocumentValue], prefix: str = "") -> DocumentTable:
    """Flatten nested tables to dotted keys. For example, `{"train": {"steps": 3}}` gives `{"train.steps": 3}`."""
    flat = {}
    for name, value in tables.items():
        if isinstance(value, dict):
            flat.update(flatten_to_dotted_keys(value, f"{prefix}{name}."))
        else:
            flat[prefix + name] = value
    return flat
