"""Recognizes JSON files that describe a data set and contain no documents."""

import json
from pathlib import Path

from xbackend.data.corpus.plain_text import read_text_with_line_feeds

#: A file longer than this is always treated as data.
_MAX_METADATA_CHARACTERS = 1 << 24


def is_json_metadata(path: Path, text_key: str, encoding: str) -> bool:
    """Whether the file is one JSON value without documents, such as a data set's statistics or a list of files."""
    text = ""
    for chunk in read_text_with_line_feeds(path, encoding):
        text += chunk
        if len(text) > _MAX_METADATA_CHARACTERS:
            return False

    try:
        value = json.loads(text)
        if isinstance(value, list):
            return not any(_may_be_document(item) for item in value)
        return not _contains_text(value, text_key)
    except (ValueError, RecursionError):
        return False


def _may_be_document(item: object) -> bool:
    """Whether an array's item is an object or a text, and not a number or the name of a file or label."""
    if isinstance(item, str):
        return " " in item or not item.isascii()
    return isinstance(item, dict)


def _contains_text(value: object, text_key: str) -> bool:
    """Whether `value` has text under `text_key` at any depth."""
    if isinstance(value, list):
        return any(_contains_text(item, text_key) for item in value)
    if not isinstance(value, dict):
        return False

    text = value.get(text_key)
    if isinstance(text, str | list):
        return True
    # pandas writes a column as `"text": {"0": "..."}`, whereas a schema has `"text": {"dtype": "string"}`.
    if isinstance(text, dict) and any(key.isdigit() for key in text):
        return True
    return _contains_text(list(value.values()), text_key)
