"""Reads the documents of JSON and JSON Lines files, and recognizes JSON files that contain only metadata.

Files are read through a `JsonStream`, a cursor that keeps only a window of the file in memory. To "consume" a value is
to move the cursor past it. Text is yielded as `Passage`s, which are documents or pieces of long ones. `Passage("")`
stands for a record whose text is null.
"""

import contextlib
import json
import math
from collections.abc import Iterator, Set
from pathlib import Path

from xbackend.data.corpus.json_layouts import find_wrapper
from xbackend.data.corpus.json_stream import JsonStream, replace_lone_surrogates
from xbackend.data.corpus.passages import Passage, cut_into_passages
from xbackend.data.corpus.plain_text import read_text_with_line_feeds
from xbackend.data.corpus.split_columns import ColumnValue
from xbackend.errors import InputError, suggest

#: A file longer than this is always treated as data, never as metadata.
_MAX_DESCRIPTION_CHARACTERS = 1 << 24
#: The search for a column of splits stops after this many records, unless a column is still a candidate.
_RECORDS_SEARCHED_FOR_SPLITS = 16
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
            _advance_to_member(stream, wrapper.key)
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


def _advance_to_member(stream: JsonStream, key: str) -> None:
    """Enter the next object, and stop before the value of `key`, which the object must have."""
    stream.peek()
    for _ in stream.visit_members(closing="}"):
        if stream.read_key() == key:
            stream.peek()
            return
        stream.skip_value()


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
        elif _is_missing(stream.read_value()):
            yield Passage("")
        else:
            raise stream.error(f"{text_key!r} must be text, but is not in row {row}.")


def _read_record(stream: JsonStream, text_key: str) -> Iterator[Passage]:
    """Consume one object, and yield the text under its `text_key`."""
    if stream.peek() != "{":
        stream.skip_value()  # This raises a more exact error if the text is no JSON at all.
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
    elif _is_missing(text):
        yield Passage("")
    else:
        quoted = json.dumps(text)[:_MAX_QUOTED_CHARACTERS]
        raise stream.error(f"{text_key!r} is {quoted}, but must be text.")


def _is_missing(value: object) -> bool:
    """Whether the value is null, or the NaN that Python's json module writes for pandas' missing values."""
    return value is None or (isinstance(value, float) and math.isnan(value))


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
            raise stream.error(f"{text_key!r} must be text, and stand once in its record.")
        keys.append(key)

    if text_key not in keys:
        raise _missing_key_error(stream, text_key, keys)


def _not_records_error(stream: JsonStream, text_key: str) -> InputError:
    return stream.error(f'expected one object per line, like {{"{text_key}": "..."}}, or one array of such objects.')


def _missing_key_error(stream: JsonStream, text_key: str, keys: list[str]) -> InputError:
    advice = suggest(text_key, keys[:_MAX_SUGGESTED_KEYS])
    return stream.error(f"no key {text_key!r}. Set data.text_key. {advice}")


def read_json_column_values(path: Path, text_key: str, encoding: str) -> Iterator[ColumnValue]:
    """Yield the non-empty values of every key that might assign records to splits. Nested keys get dotted names.

    A key is skipped after the first value that proves it does not, such as `sports` under `topic`.
    """
    wrapper = find_wrapper(JsonStream(path, encoding), text_key)
    stream = JsonStream(path, encoding)
    has_columns = wrapper is not None and wrapper.is_column
    if wrapper and not has_columns:
        _advance_to_member(stream, wrapper.key)
    records = _cells_as_records(stream) if has_columns else _records_without_long_members(stream)

    ruled_out = {text_key}
    candidate_columns: set[str] = set()
    with contextlib.suppress(RecursionError):  # Reading the file's text reports this.
        for number, record in enumerate(records):
            if number >= _RECORDS_SEARCHED_FOR_SPLITS and not candidate_columns and not has_columns:
                return
            for cell in _flatten_record(record, ruled_out):
                yield cell
                if cell.rules_out_column:
                    ruled_out.add(cell.column)
                    candidate_columns.discard(cell.column)
                else:
                    candidate_columns.add(cell.column)


def _records_without_long_members(stream: JsonStream) -> Iterator[dict[str, object]]:
    """Yield the records of an array or of JSON Lines. A member too long for the stream's window becomes None."""
    if stream.peek() == "[":
        for _ in stream.visit_members(closing="]"):
            yield stream.read_short_members()
        return
    while stream.peek():
        yield stream.read_short_members()


def _cells_as_records(stream: JsonStream) -> Iterator[dict[str, object]]:
    """Consume an object of columns, and yield each cell as a record that has only that column."""
    stream.peek()
    for _ in stream.visit_members(closing="}"):
        column = stream.read_key()
        if stream.peek() != "{":
            stream.skip_value()
            continue
        for _ in stream.visit_members(closing="}"):
            stream.read_key()
            yield {column: stream.read_short_value()}


def _flatten_record(record: dict[str, object], ruled_out: Set[str], parents: str = "") -> Iterator[ColumnValue]:
    """Yield the record's non-empty values, except in the columns `ruled_out`.

    For example, `{"meta": {"split": "dev"}}` gives the value `dev` in the column `meta.split`.
    """
    for key, value in record.items():
        dotted_name = parents + key
        if isinstance(value, dict):
            yield from _flatten_record(value, ruled_out, parents=f"{dotted_name}.")
        elif dotted_name not in ruled_out and value != "" and not _is_missing(value):
            yield ColumnValue(dotted_name, str(value))


def is_json_metadata(path: Path, text_key: str, encoding: str) -> bool:
    """Whether the file is one JSON value that holds no documents, as a data set's statistics or list of files is."""
    text = ""
    for chunk in read_text_with_line_feeds(path, encoding):
        text += chunk
        if len(text) > _MAX_DESCRIPTION_CHARACTERS:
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
