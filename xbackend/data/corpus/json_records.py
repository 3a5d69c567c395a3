"""Reads the documents of JSON and JSON Lines files, with only a window of the file in memory.

A record whose text is null is yielded as an empty `Passage`, so that the caller can count it.
"""

import json
from collections.abc import Iterator
from pathlib import Path

from xbackend.data.corpus.file_names import CHAT_ROWS_ADVICE
from xbackend.data.corpus.json_layouts import find_wrapper
from xbackend.data.corpus.json_stream import JsonStream, is_missing_value, replace_lone_surrogates
from xbackend.data.corpus.passages import Passage, cut_into_passages
from xbackend.errors import InputError, suggest

_MAX_SUGGESTED_KEYS = 50
_MAX_QUOTED_CHARACTERS = 40
#: Of all JSON values, only `null` and `NaN` begin with these letters.
_MISSING_VALUE_OPENINGS = ("n", "N")


def read_json_passages(path: Path, text_key: str, encoding: str) -> Iterator[Passage]:
    """Yield the text of each record.

    These layouts are accepted, shown for the `text_key` "text":

    - JSON Lines, or any sequence of objects: `{"text": "a"} {"text": "b"}`
    - One array of objects or of strings: `[{"text": "a"}, "b"]`
    - One object that wraps an array of objects: `{"version": 1, "data": [{"text": "a"}]}`
    - One object of columns, as pandas writes it: `{"text": {"0": "a", "1": "b"}}`
    """
    wrapper = find_wrapper(JsonStream(path, encoding), text_key)
    stream = JsonStream(path, encoding)
    try:
        if wrapper:
            stream.advance_to_member(wrapper.key)
            read_member = _read_pandas_column if wrapper.is_column else _read_array
            yield from read_member(stream, text_key)
        elif stream.peek() == "[":
            yield from _read_array(stream, text_key)
            if stream.peek():
                raise _not_records_error(stream, text_key)
        else:
            while stream.peek():
                yield from _read_record(stream, text_key)
    except RecursionError:
        raise stream.error("this JSON is nested too deeply to be read.") from None


def _read_array(stream: JsonStream, text_key: str) -> Iterator[Passage]:
    """Consume an array, and yield the text of its members."""
    for _ in stream.visit_members(closing="]"):
        if stream.peek() == '"':
            yield from cut_into_passages(stream.read_string())
        else:
            yield from _read_record(stream, text_key)


def _read_pandas_column(stream: JsonStream, text_key: str) -> Iterator[Passage]:
    """Consume an object that maps the numbers of rows to texts, and yield the texts."""
    for _ in stream.visit_members(closing="}"):
        row = stream.read_key()
        if stream.peek() == '"':
            yield from cut_into_passages(stream.read_string())
        elif is_missing_value(stream.read_value()):
            yield Passage("")
        else:
            raise stream.error(f"{text_key!r} must be text, but is not in row {row}.")


def _read_record(stream: JsonStream, text_key: str) -> Iterator[Passage]:
    """Consume one object, and yield the text under its `text_key`."""
    if stream.peek() != "{":
        stream.skip_value()  # This raises a more exact error if the text is not valid JSON.
        raise _not_records_error(stream, text_key)

    record = stream.read_value()
    if not isinstance(record, dict):
        yield from _read_long_record(stream, text_key)
        return
    if text_key not in record:
        raise _missing_key_error(stream, text_key, list(record))

    text = record[text_key]
    if isinstance(text, str):
        yield from cut_into_passages([replace_lone_surrogates(text)])
    elif is_missing_value(text):
        yield Passage("")
    else:
        quoted = json.dumps(text)[:_MAX_QUOTED_CHARACTERS]
        raise stream.error(f"{text_key!r} is {quoted}, but must be text.")


def _read_long_record(stream: JsonStream, text_key: str) -> Iterator[Passage]:
    """Consume, member by member, an object that is too long to parse at once, and yield its text."""
    keys: list[str] = []
    for _ in stream.visit_members(closing="}"):
        key = stream.read_key()
        if key != text_key:
            stream.skip_value()
        elif key not in keys and stream.peek() == '"':
            yield from cut_into_passages(stream.read_string())
        elif key not in keys and stream.peek() in _MISSING_VALUE_OPENINGS:
            stream.skip_value()
            yield Passage("")
        else:
            raise stream.error(f"{text_key!r} must be text, and occur only once in its record.")
        keys.append(key)

    if text_key not in keys:
        raise _missing_key_error(stream, text_key, keys)


def _not_records_error(stream: JsonStream, text_key: str) -> InputError:
    return stream.error(f'expected one object per line, like {{"{text_key}": "..."}}, or one array of such objects.')


def _missing_key_error(stream: JsonStream, text_key: str, keys: list[str]) -> InputError:
    advice = suggest(text_key, keys[:_MAX_SUGGESTED_KEYS])
    return stream.error(f"no key {text_key!r}. Set data.text_key. {advice} {CHAT_ROWS_ADVICE}")
