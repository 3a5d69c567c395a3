"""`--set key=value`, applied to a job file's tables before they are validated."""

import re
import tomllib
from collections.abc import Mapping

from xbackend.errors import InputError
from xbackend.files.documents import MAX_NESTING, DocumentTable, DocumentValue, parse_toml, too_deep
from xbackend.job.problems import known_keys
from xbackend.job.schema import ALTERNATIVES, Job
from xbackend.secrets import HIDDEN, is_secret, masked

_LONGEST_ECHO = 200
#: For each of two keys that say the same thing, such as `train.steps` and `train.epochs`, the other one.
_ALTERNATIVE_OF = dict(ALTERNATIVES) | {second: first for first, second in ALTERNATIVES}
#: Setting a key removes its own entry from `[unsettled]`, and also the entry that it maps to here.
_ALSO_SETTLES = _ALTERNATIVE_OF | {"model.init": "model.source", "model.source": "model.config.vocab_size"}
#: Numbers such as .001 and 1., which command lines have and TOML does not.
_BARE_POINT_NUMBER = re.compile(r"(\.\d+|\d+\.)(e-?\d+)?")


def apply_override(tables: DocumentTable, assignment: str) -> str:
    """Apply `key=value` to `tables` in place, and return the dotted key that was set."""
    key, equals_sign, text = assignment.partition("=")
    key = key.strip()
    if not equals_sign or "" in key.split("."):
        raise InputError(f"{echo(assignment)}: expected key=value, such as --set parallel.tp=2.")
    if key.count(".") >= MAX_NESTING:
        raise too_deep(echo(assignment))

    # Spaces can be a part of a variable's value.
    if not key.startswith("env."):
        text = text.strip()
    set_key(tables, key, _parse_value(key, text))
    return key


def echo(assignment: str) -> str:
    """Return the option as a message may repeat it: without a variable's value, or any other that may be a secret."""
    stripped = assignment.strip()
    # The assignment may be malformed, with a colon or a space in place of its equals sign.
    key = re.split(r"[=:\s]", stripped, maxsplit=1)[0]
    value = stripped[len(key) + 1 :]

    is_variable = key.partition(".")[0] == "env"
    if value and (is_variable or is_secret(f"--{key}", value)):
        assignment = f"{key}={HIDDEN}"

    shown = masked(assignment)
    if len(shown) > _LONGEST_ECHO:
        shown = f"{shown[:_LONGEST_ECHO]}..."
    return f"--set {shown}"


def set_key(tables: DocumentTable, key: str, value: object) -> None:
    """Set a dotted key in `tables`, and remove the key's alternative and what the key settles."""
    unsettled = tables.get("unsettled")
    if isinstance(unsettled, dict):
        unsettled.pop(key, None)
        unsettled.pop(_ALSO_SETTLES.get(key), None)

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
    """Return `text` as a TOML value, or else as it is. A key that takes text keeps `1e3` or `2026-01-01` as typed."""
    is_quoted = text.lstrip().startswith(("'", '"'))
    if key.startswith("env.") and not is_quoted:
        return text

    try:
        parsed = parse_toml(f"value = {text}", f"--set {key}")
    except tomllib.TOMLDecodeError:
        if _takes(key, float) and _BARE_POINT_NUMBER.fullmatch(text):
            return float(text)
        return text

    # A text of several lines may parse as a value and further keys.
    if len(parsed) > 1:
        return text
    value = parsed["value"]
    if key.startswith("unsettled.") or isinstance(value, str | list | dict):
        return value
    if key == "data.path" or _takes(key, str):
        return text
    return value


def _takes(key: str, value_type: type) -> bool:
    """Return whether the schema's annotation of a dotted key mentions the type."""
    return value_type in known_keys(Job).get(key, ())


def dotted(tables: Mapping[str, DocumentValue], prefix: str = "") -> DocumentTable:
    """Flatten nested tables, so that each value stands under its key as `--set` spells it."""
    flat = {}
    for name, value in tables.items():
        if isinstance(value, dict):
            flat.update(dotted(value, f"{prefix}{name}."))
        else:
            flat[prefix + name] = value
    return flat
