"""Detects JSON files in which a single top-level object wraps all the documents.

Two such layouts must be distinguished from JSON Lines, which also starts with `{`:

- A wrapped array: `{"version": 1, "data": [{"text": "a"}, {"text": "b"}]}`
- pandas' columns: `{"text": {"0": "a", "1": "b"}}`
"""

import contextlib
from dataclasses import dataclass

from xbackend.data.corpus.json_stream import JsonStream
from xbackend.data.split_names import TRAIN, split_named_exactly
from xbackend.errors import InputError


@dataclass(frozen=True)
class Wrapper:
    """The member of a file's only object that holds the documents."""

    key: str
    #: Whether the member is a column as pandas writes it, `"text": {"0": "..."}`. Otherwise it is an array of records.
    is_column: bool


def find_wrapper(stream: JsonStream, text_key: str) -> Wrapper | None:
    """Return the member that holds the documents, if the file is one object and just one member does.

    The stream must be at the file's start, and is left at an unspecified position.
    """
    # Malformed JSON is reported later, when the file is read as records.
    with contextlib.suppress(InputError, RecursionError):
        if stream.peek() == "{":
            return _find_only_wrapper(stream, text_key)
    return None


def _find_only_wrapper(stream: JsonStream, text_key: str) -> Wrapper | None:
    """Scan the top-level object, and return its one member that contains documents.

    Returns None if there are several such members or none, if the object is itself a record, if more JSON follows it,
    or if the member is named like a held-out split, as in `{"test": [...]}`.
    """
    wrappers = []
    for _ in stream.visit_members(closing="}"):
        key = stream.read_key()
        if key == text_key:
            if stream.peek() != "{" or not _has_row_numbers(stream):
                return None
            wrappers.append(Wrapper(key, is_column=True))
        elif stream.peek() != "[":
            stream.skip_value()
        elif _begins_with_record(stream, text_key):
            wrappers.append(Wrapper(key, is_column=False))

    is_whole_file = not stream.peek()
    if not is_whole_file or len(wrappers) != 1:
        return None
    is_held_out = split_named_exactly(wrappers[0].key) not in (None, TRAIN)
    return None if is_held_out else wrappers[0]


def _has_row_numbers(stream: JsonStream) -> bool:
    """Return whether all the keys of the next object are numbers. If they are, the object has been consumed."""
    for _ in stream.visit_members(closing="}"):
        if not stream.read_key().isdigit():
            return False
        stream.skip_value()
    return True


def _begins_with_record(stream: JsonStream, text_key: str) -> bool:
    """Consume an array, and return whether its first member is an object that has `text_key`."""
    has_text = False
    for number, _ in enumerate(stream.visit_members(closing="]")):
        if number == 0:
            has_text = text_key in stream.read_short_members()
        else:
            stream.skip_value()
    return has_text
