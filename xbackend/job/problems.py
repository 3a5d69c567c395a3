"""Validating a table, and saying what is wrong with it in a user's terms: the place, the cause and the fix."""

import typing
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic import BaseModel, ValidationError

from xbackend.errors import InputError, suggest
from xbackend.secrets import HIDDEN, is_secret

if TYPE_CHECKING:
    from pydantic_core import ErrorDetails

T = TypeVar("T", bound=BaseModel)

#: Gives the file and line, or the option, that a dotted key came from.
Locate = Callable[[str], str]

_EXPECTED = {
    "int_type": "a whole number",
    "float_type": "a number",
    "bool_type": "true or false",
    "string_type": "text in quotes",
    "list_type": "a list in square brackets",
    "dict_type": "a table",
    "model_type": "a table",
    "string_too_short": "at least one character long",
}


def validate(table: type[T], values: Mapping[str, Any], locate: Locate) -> T:
    try:
        return table.model_validate(values)
    except ValidationError as error:
        # Each member of a union reports the same bad value, under a longer path: keep the first.
        problems: dict[str, str] = {}
        for problem in error.errors():
            key = _key(values, problem["loc"])
            problems.setdefault(key, f"{locate(key)}: {_explain(table, key, problem)}")
        raise InputError("\n".join(problems.values())) from None


def _key(values: Any, path: Sequence[str | int]) -> str:
    parts = []
    for part in path:
        if isinstance(values, Mapping):
            parts.append(str(part))
            values = values.get(part)
        elif isinstance(values, list) and isinstance(part, int):
            values = values[part]
    return ".".join(parts)


def _explain(table: type[BaseModel], key: str, problem: "ErrorDetails") -> str:
    kind, value = problem["type"], problem["input"]
    if isinstance(value, str) and is_secret("", value):
        value = HIDDEN
    if kind == "extra_forbidden":
        return _unknown(table, key, isinstance(value, dict))
    if kind == "value_error":
        return f"{key} {problem['ctx']['error']}."
    if kind == "missing":
        return f"{key} is missing. Add it."
    if kind in ("too_short", "too_long"):
        bound = problem["ctx"].get("min_length") or problem["ctx"]["max_length"]
        return f"{key} has {len(value)} entries, but takes at {'least' if kind == 'too_short' else 'most'} {bound}."
    if kind == "string_pattern_mismatch":
        pattern = problem["ctx"]["pattern"]
        return (
            f"{key} is {value!r}, but must {'be free of NUL characters' if 'x00' in pattern else f'match {pattern}'}."
        )
    expected = _EXPECTED.get(kind) or problem["msg"].removeprefix("Input should be ")
    if key.partition(".")[0] == "env":
        return f"{key} must be {expected}."  # Its value may be a secret.
    quoted = isinstance(value, str) and kind in ("int_type", "float_type", "bool_type") and _is_bare_value(value)
    return f"{key} is {value!r}, but must be {expected}.{' Remove the quotes.' if quoted else ''}"


def _is_bare_value(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return text in ("true", "false")
    return True


def _unknown(table: type[BaseModel], key: str, is_table: bool) -> str:
    parent, _, name = key.rpartition(".")
    known = list(known_keys(table))
    elsewhere = [other for other in known if other.rpartition(".")[2] == name]
    siblings = [other.rpartition(".")[2] for other in known if other.rpartition(".")[0] == parent]
    hint = f"Did you mean {' or '.join(elsewhere)}?" if elsewhere else suggest(name, siblings or known)
    return f"unknown {'table' if is_table else 'key'} {key}. {hint}"


def known_keys(table: type[BaseModel]) -> dict[str, set[object]]:
    """Every dotted key under `table`, with the types that its annotation mentions."""
    keys: dict[str, set[object]] = {}
    for name, field in table.model_fields.items():
        keys[name] = _mentioned(field.annotation)
        for inner in keys[name].copy():
            if isinstance(inner, type) and issubclass(inner, BaseModel):
                keys |= {f"{name}.{key}": types for key, types in known_keys(inner).items()}
    return keys


def _mentioned(annotation: object) -> set[object]:
    found: set[object] = {annotation} if isinstance(annotation, type) else set()
    return found.union(*map(_mentioned, typing.get_args(annotation)))
