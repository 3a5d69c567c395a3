"""Reads single values of a chat row: text, and lists or objects that a file may hold as JSON text."""

import ast
import json
import re
import warnings

from xbackend.data.corpus.json_stream import (
    RepeatedKeyError,
    is_missing_value,
    make_object_with_unique_keys,
    replace_lone_surrogates,
)
from xbackend.secrets import mask_access_tokens

_MAX_QUOTED_CHARACTERS = 40
#: Matches a string as Python prints it, or else something that NumPy prints and Python does not read: the two ends of
#: `array([...], dtype=object)`, or the white space that separates two items in place of a comma.
_STRING_OR_NUMPY_SYNTAX = re.compile(
    r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
    r"|(?P<opening>array\()|(?P<closing>,\s*+dtype=object\))|(?P<gap>(?<=[})])\s++(?=\{|array\())"
)
#: What Python has in place of each of those.
_PYTHON_BY_NUMPY_SYNTAX = {"opening": "(", "closing": ")", "gap": ", "}


class RowError(Exception):
    """A row is malformed. The message says why and what to do, and the caller puts the file and line before it."""


def is_absent(value: object) -> bool:
    """Whether a cell is null or empty, which is how a table says that a row does not have that part."""
    return is_missing_value(value) or value in ("", [], {})


def quote(value: object) -> str:
    """Return the start of a value for an error message, with control characters escaped and access tokens masked."""
    text = mask_access_tokens(repr(value))
    if len(text) > _MAX_QUOTED_CHARACTERS:
        return f"{text[:_MAX_QUOTED_CHARACTERS]}..."
    return text


def read_text(value: object, name: str) -> str:
    """Return a value that must be text. A number is text too, since exporters write the answer "4" as one."""
    if isinstance(value, str):
        return replace_lone_surrogates(value)
    if is_missing_value(value):
        raise RowError(f"{name} is missing. Add it, or delete the row.")
    if isinstance(value, int | float) and not isinstance(value, bool):
        return str(value)
    raise RowError(f"{name} is {quote(value)}, but must be text.")


def parse_nested(value: object, name: str) -> object:
    """Return the list or object that a text stands for, as JSON or as pandas prints it. Other values are unchanged."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value, object_pairs_hook=make_object_with_unique_keys)
    except RepeatedKeyError as error:
        raise RowError(f"in {name}, {error}") from None
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", "nested too deeply").removesuffix(" at")

    try:
        with warnings.catch_warnings(action="ignore"):  # Python warns about an escape that it does not know.
            literal = ast.literal_eval(_STRING_OR_NUMPY_SYNTAX.sub(_rewrite_numpy_syntax, value.strip()))
        # This turns tuples into lists, and refuses what JSON does not have, such as sets.
        return json.loads(json.dumps(literal))
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        raise RowError(f"{name} is {quote(value)}, which is not JSON ({cause}). Write it with json.dumps.") from None


def _rewrite_numpy_syntax(match: re.Match[str]) -> str:
    """Return Python for a match of `_STRING_OR_NUMPY_SYNTAX`. pandas holds Parquet's lists as NumPy arrays."""
    return _PYTHON_BY_NUMPY_SYNTAX.get(str(match.lastgroup), match[0])


def read_list(value: object, name: str) -> list[object]:
    """Return a value that must be a list, or JSON text of one."""
    parsed = parse_nested(value, name)
    if not isinstance(parsed, list):
        raise RowError(f"{name} is {quote(value)}, but must be a list.")
    return parsed


def read_object(value: object, name: str) -> dict[str, object]:
    """Return a value that must be a JSON object, or the text of one."""
    parsed = parse_nested(value, name)
    if not isinstance(parsed, dict):
        raise RowError(f"{name} is {quote(value)}, but must be an object.")
    return parsed


def as_plain_json(value: dict[str, object], name: str) -> dict[str, object]:
    """Return an object that a template can print and a tokenizer can read: only JSON's types, and valid Unicode."""
    try:
        text = json.dumps(value, ensure_ascii=False)
    except TypeError as error:
        raise RowError(f"{name} cannot be written as JSON ({error}). Store it as JSON text.") from None
    plain: dict[str, object] = json.loads(replace_lone_surrogates(text))
    return plain
