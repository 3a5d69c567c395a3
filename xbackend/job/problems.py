"""Validate parsed TOML against a pydantic model, and translate pydantic's errors into messages for users.

A message gives the location, the cause and the fix, as in "job.toml:3: train.steps is '5', but must be a whole number.
Remove the quotes." A "table" here is the pydantic class of a TOML table, such as `Job` or `Train`.
"""

import typing
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from xbackend.errors import InputError, suggest
from xbackend.files.documents import DocumentValue
from xbackend.secrets import HIDDEN, is_secret

if TYPE_CHECKING:
    from pydantic_core import ErrorDetails

TableT = TypeVar("TableT", bound=BaseModel)

#: A function that gives the file and line, or the option, that a dotted key came from.
Locate = Callable[[str], str]

#: What a value must be, by pydantic's type of error.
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
#: The error types that a valid value causes if it is put in quotes by mistake.
_ERRORS_OF_QUOTING = ("int_type", "float_type", "bool_type")


def validate(table: type[TableT], values: Mapping[str, DocumentValue], locate: Locate) -> TableT:
    """Build `table` from `values`. Raises InputError with a line for each key that is wrong."""
    try:
        return table.model_validate(values)
    except ValidationError as error:
        message_by_key: dict[str, str] = {}
        for problem in error.errors():
            key = _dotted_key(values, problem["loc"])
            # Each member of a union reports the same bad value, and the first report is enough.
            if key not in message_by_key:
                message_by_key[key] = f"{locate(key)}: {_format_problem(table, key, problem)}"
        raise InputError("\n".join(message_by_key.values())) from None


def _dotted_key(values: DocumentValue, path: Sequence[str | int]) -> str:
    """Convert the `loc` of a pydantic error to a dotted key, dropping list indices and the names of union members.

    For example, `("data", "path", 0, "weight")` gives "data.path.weight".
    """
    names = []
    for part in path:
        if isinstance(values, Mapping):
            names.append(str(part))
            values = values.get(part)
        elif isinstance(values, list) and isinstance(part, int):
            values = values[part]
    return ".".join(names)


def _format_problem(table: type[BaseModel], key: str, problem: "ErrorDetails") -> str:
    """Return one of pydantic's errors as a sentence about `key`."""
    kind = problem["type"]
    value = problem["input"]
    context = problem.get("ctx", {})
    if isinstance(value, str) and is_secret("", value):
        value = HIDDEN

    if kind == "extra_forbidden":
        noun = "table" if isinstance(value, dict) else "key"
        return f"unknown {noun} {key}. {_suggest_key(table, key)}"
    if kind == "value_error":
        return f"{key} {context['error']}."
    if kind == "missing":
        return f"{key} is missing. Add it."
    if kind == "too_short":
        return f"{key} has {len(value)} entries, but takes at least {context['min_length']}."
    if kind == "too_long":
        return f"{key} has {len(value)} entries, but takes at most {context['max_length']}."
    if kind == "string_pattern_mismatch":
        if "x00" in context["pattern"]:
            return f"{key} is {value!r}, but must be free of NUL characters."
        return f"{key} is {value!r}, but must match {context['pattern']}."

    expected = _EXPECTED.get(kind) or problem["msg"].removeprefix("Input should be ")
    if key.partition(".")[0] == "env":
        return f"{key} must be {expected}."  # The value is left out, since it may be a secret.
    message = f"{key} is {value!r}, but must be {expected}."
    if kind in _ERRORS_OF_QUOTING and isinstance(value, str) and _is_number_or_boolean(value):
        message += " Remove the quotes."
    return message


def _is_number_or_boolean(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return text in ("true", "false")
    return True


def _suggest_key(table: type[BaseModel], unknown_key: str) -> str:
    """Suggest the keys of the same name in other tables, or else the nearest name in the unknown key's own table."""
    unknown_parent, _, unknown_name = unknown_key.rpartition(".")
    all_keys = known_keys(table)

    same_name_keys = []
    siblings = []
    for key in all_keys:
        parent, _, name = key.rpartition(".")
        if name == unknown_name:
            same_name_keys.append(key)
        if parent == unknown_parent:
            siblings.append(name)

    if same_name_keys:
        return f"Did you mean {' or '.join(same_name_keys)}?"
    return suggest(unknown_name, siblings or all_keys)


def known_keys(table: type[BaseModel]) -> dict[str, set[type]]:
    """Return every dotted key under `table`, with the types that its annotation mentions."""
    keys = {}
    for name, field in table.model_fields.items():
        keys[name] = _types_mentioned(field.annotation)
        inner_table = table_class(field)
        if inner_table is None:
            continue
        for inner_key, types in known_keys(inner_table).items():
            keys[f"{name}.{inner_key}"] = types
    return keys


def table_class(field: FieldInfo) -> type[BaseModel] | None:
    """Return the class of the table that a field holds, alone or in a list. A plain value or mapping has none."""
    for mentioned in _types_mentioned(field.annotation):
        if issubclass(mentioned, BaseModel):
            return mentioned
    return None


def _types_mentioned(annotation: object) -> set[type]:
    """Return the classes at any depth of an annotation, such as `str` and `NoneType` for `list[str] | None`."""
    types = set()
    if isinstance(annotation, type):
        types.add(annotation)
    for argument in typing.get_args(annotation):
        types |= _types_mentioned(argument)
    return types
