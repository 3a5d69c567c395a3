"""Reading a user's TOML and JSON, within limits that keep a stray or damaged file from stalling a command."""

import json
import re
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

from xbackend.errors import InputError
from xbackend.files.text import decode

#: A parsed value of TOML or JSON: text, a number, a boolean, or a list or a table of such values.
DocumentValue: TypeAlias = Any
#: A parsed TOML table or JSON object.
DocumentTable: TypeAlias = dict[str, DocumentValue]

#: The default limit on a document's size.
MAX_BYTES = 16 * 2**20
#: The limit on how deep lists and tables may be nested.
MAX_NESTING = 32
#: The limit on an integer's digits. Python refuses to print one of several thousand, so no message could show it.
MAX_DIGITS = 100

# `_DEEP_KEY` matches a dotted key (`a.b.c...`) with more than `MAX_NESTING` parts. Such a key is rejected before
# parsing, because tomllib's time and memory grow with the square of the number of parts.
_KEY_PART = r"""(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')"""
_DEEP_KEY = re.compile(rf"^[ \t\[]*+(?:{_KEY_PART}[ \t]*+\.[ \t]*+){{{MAX_NESTING}}}", re.MULTILINE)


def read_document(path: Path, max_bytes: int = MAX_BYTES) -> str:
    """Return the text of a file of settings. Raises OSError, and InputError if the file is too large or not text."""
    with path.open("rb") as file:
        content = file.read(max_bytes + 1)
    if len(content) > max_bytes:
        raise InputError(f"{path} has more than {max_bytes // 2**20} MiB, the limit for such a file. Check its name.")
    return decode(content, path)


def parse_toml(text: str, source: Path | str) -> DocumentTable:
    """Parse TOML from `source`. Raises tomllib.TOMLDecodeError for bad syntax, and InputError beyond the limits."""
    if _DEEP_KEY.search(text):
        raise too_deep_error(source)
    tables: DocumentTable = _parse_within_limits(tomllib.loads, text, source)
    return tables


def parse_json(text: str, source: Path | str) -> DocumentValue:
    """Parse JSON from `source`. Raises json.JSONDecodeError for bad syntax, and InputError beyond the limits."""
    return _parse_within_limits(json.loads, text, source)


def _parse_within_limits(parser: Callable[[str], object], text: str, source: Path | str) -> DocumentValue:
    """Call `parser(text)`, and raise InputError if the document exceeds the limits on nesting or digits."""
    try:
        content = parser(text)
    except RecursionError:
        raise too_deep_error(source) from None
    except (tomllib.TOMLDecodeError, json.JSONDecodeError):
        raise
    except ValueError:  # A number is beyond Python's own limit on digits.
        raise _too_many_digits_error(source) from None
    require_within_limits(content, source)
    return content


def require_within_limits(content: object, source: Path | str, depth: int = 0) -> None:
    """Raise InputError if parsed `content` is nested too deep, or has a number with too many digits."""
    if depth > MAX_NESTING:
        raise too_deep_error(source)
    if isinstance(content, int) and abs(content) >= 10**MAX_DIGITS:
        raise _too_many_digits_error(source)

    if isinstance(content, dict):
        content = list(content.values())
    if isinstance(content, list):
        for item in content:
            require_within_limits(item, source, depth + 1)


def too_deep_error(source: Path | str) -> InputError:
    """Return the error for a document that is nested deeper than the limit."""
    return InputError(f"{source}: lists or tables are nested more than {MAX_NESTING} deep, the limit. Flatten them.")


def _too_many_digits_error(source: Path | str) -> InputError:
    return InputError(f"{source}: a number has more than {MAX_DIGITS} digits, the limit. Correct it.")
