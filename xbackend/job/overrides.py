"""`--set key=value`, applied to a job file's tables before they are validated."""

import re
import tomllib
from collections.abc import Mapping
from typing import Any

from xbackend.errors import InputError
from xbackend.files.documents import MAX_NESTING, parse_toml, too_deep
from xbackend.job.problems import known_keys
from xbackend.job.schema import ALTERNATIVES, Job
from xbackend.secrets import HIDDEN, is_secret, masked

_LONGEST_ECHO = 200
#: What else the setting of a key settles.
_SETTLES = {key: other for pair in ALTERNATIVES for key, other in (pair, pair[::-1])}
_SETTLES |= {"model.init": "model.source", "model.source": "model.config.vocab_size"}


def apply_override(tables: dict[str, Any], assignment: str) -> str:
    """Change `tables` in place, and return the dotted key that was set."""
    key, equals, text = (part.strip() for part in assignment.partition("="))
    if not equals or not all(key.split(".")):
        raise InputError(f"{echo(assignment)}: expected key=value, such as --set parallel.tp=2.")
    if key.count(".") >= MAX_NESTING:
        raise too_deep(echo(assignment))
    if key.startswith("env."):
        text = assignment.partition("=")[2]
    set_key(tables, key, _value(key, text))
    return key


def echo(assignment: str) -> str:
    """The option as a message may repeat it: without a variable's value, or any other that may be a secret."""
    key = re.split(r"[=:\s]", assignment.strip(), maxsplit=1)[0]
    value = assignment.strip()[len(key) + 1 :]
    is_variable = key.partition(".")[0] == "env"
    if value and (is_variable or is_secret(f"--{key}", value)):
        assignment = f"{key}={HIDDEN}"
    shown = masked(assignment)
    if len(shown) > _LONGEST_ECHO:
        shown = f"{shown[:_LONGEST_ECHO]}..."
    return f"--set {shown}"


def set_key(tables: dict[str, Any], key: str, value: object) -> None:
    *parents, name = key.split(".", 1 if key.startswith("unsettled.") else -1)
    if isinstance(standing := tables.get("unsettled"), dict):
        for settled in (key, _SETTLES.get(key)):
            standing.pop(settled, None)
    table = tables
    for parent in parents:
        table = table.setdefault(parent, {})
        if not isinstance(table, dict):
            raise InputError(f"cannot set {key}: {parent} holds a value, not a table. Set {parent} as a whole.")
    table[name] = value
    for pair in ALTERNATIVES:
        if key in pair:
            table.pop(pair[1 - pair.index(key)].rpartition(".")[2], None)


def _value(key: str, text: str) -> object:
    """A TOML value, or else the text itself. A key that takes text keeps `1e3` or `2026-01-01` as typed."""
    if key.startswith("env.") and not text.lstrip().startswith(("'", '"')):
        return text
    try:
        parsed = parse_toml(f"value = {text}", f"--set {key}")
    except tomllib.TOMLDecodeError:
        # TOML has no .001 or 1., but command lines do.
        is_number = float in known_keys(Job).get(key, ()) and re.fullmatch(r"(\.\d+|\d+\.)(e-?\d+)?", text)
        return float(text) if is_number else text
    value = parsed["value"]
    if len(parsed) > 1:
        return text
    if key.startswith("unsettled."):
        return value
    takes_text = key == "data.path" or str in known_keys(Job).get(key, ())
    return text if takes_text and not isinstance(value, str | list | dict) else value


def dotted(tables: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Each value by its key as `--set` has it."""
    flat: dict[str, Any] = {}
    for key, value in tables.items():
        flat |= dotted(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat
