"""Telling a caption from a file format that stands in its place."""

import ast
import json
import re

from xbackend.data.media.tables import plain

TEXT_KEYS = ("text", "caption", "captions", "prompt", "cap", "description")
_OTHER_FORMATS = {
    "RTF. Save it as plain text": re.compile(r"\{\\rtf"),
    "XML or HTML": re.compile(r"<(?:\?xml|!doctype|html|annotation>)", re.IGNORECASE),
    "a list of numbers, like boxes for detection": re.compile(r"[\[(\s]*(?:[-+.\deE]+(?:[\s,;()\[\]]+|$)){4,}+\Z"),
}
#: How pandas writes a list of texts into a CSV, and JSON too.
_LIST_OF_TEXTS = re.compile(r"""\[\s*(?:['"].*['"],?\s*)?\]""", re.DOTALL)
_LONGEST_LIST = 100_000


class NoCaption(Exception):
    """What stands in a caption's place is none. The message says what it is."""


def captions_in(text: str) -> tuple[str, ...]:
    """Most often the text itself. Raises NoCaption."""
    for name, pattern in _OTHER_FORMATS.items():
        if pattern.match(text):
            raise NoCaption(f"its caption is {name}")
    if text in ("NaN", "nan"):  # How pandas writes a missing value as text.
        return ()
    if len(text) < _LONGEST_LIST and _LIST_OF_TEXTS.fullmatch(text):
        texts = _texts(_parsed(text))
        return (text,) if texts is None else texts
    record = _parsed(text) if text.startswith("{") else None
    if not isinstance(record, dict):
        return (text,)
    if len(record) == 1 and captions_of_record(record):
        return captions_of_record(record)
    if not _has_words(record):
        raise NoCaption("its caption is JSON with no text")
    return (text,)  # Some models are prompted in JSON.


def captions_of_record(record: object) -> tuple[str, ...]:
    """Those of a JSON object that describes one file. Empty if it has none."""
    values = {plain(str(key)): value for key, value in record.items()} if isinstance(record, dict) else {}
    return next(filter(None, (_texts(values.get(key)) for key in TEXT_KEYS)), ())


def _parsed(text: str) -> object:
    """None if it is neither JSON nor a Python literal."""
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return None


def _texts(value: object) -> tuple[str, ...] | None:
    entries = value if isinstance(value, list) else [value]
    texts = [entry.strip() for entry in entries if isinstance(entry, str)]
    return tuple(filter(None, texts)) if len(texts) == len(entries) else None


def _has_words(record: dict[object, object]) -> bool:
    values = list(record.values())
    while values:
        value = values.pop()
        if isinstance(value, str) and value.strip():
            return True
        if isinstance(value, dict | list):
            values += value.values() if isinstance(value, dict) else value
    return False
