"""Reads the rows of JSON and JSON Lines files, each with its line. These layouts are accepted:

- JSON Lines, or any sequence of objects: `{"prompt": "a", "completion": "b"} {"prompt": ...}`
- One array of objects: `[{"prompt": "a", "completion": "b"}]`
- One object that wraps such an array: `{"version": 1, "data": [{"prompt": "a", "completion": "b"}]}`
- One object of columns, as pandas writes it: `{"prompt": {"0": "a"}, "completion": {"0": "b"}}`

Only the last is held in memory whole.
"""

from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import NamedTuple, TypeAlias

from xbackend.data.corpus.json_stream import JsonStream
from xbackend.data.split_names import TRAIN, split_named_exactly
from xbackend.errors import InputError

_IsRow: TypeAlias = Callable[[Collection[str]], bool]
#: Consumes the object at the cursor, and returns its members.
_ReadMembers: TypeAlias = Callable[[JsonStream], object]


class JsonRow(NamedTuple):
    line: int
    values: dict[str, object]


def read_json_rows(path: Path, is_row: _IsRow, encoding: str) -> Iterator[JsonRow]:
    """Yield each row of the file. `is_row` says whether an object with some keys is a row, and not a wrapper."""
    stream = JsonStream(path, encoding, unique_keys=True)
    return _read_rows(stream, JsonStream(path, encoding), is_row, JsonStream.read_whole_value)


def preview_json_rows(path: Path, is_row: _IsRow, encoding: str) -> Iterator[JsonRow]:
    """Like `read_json_rows`, but a very long value is None, so that memory is bounded for any file."""
    return _read_rows(JsonStream(path, encoding), JsonStream(path, encoding), is_row, JsonStream.read_short_members)


def _read_rows(stream: JsonStream, scout: JsonStream, is_row: _IsRow, read_members: _ReadMembers) -> Iterator[JsonRow]:
    """Yield the rows of `stream`. `scout` is a second cursor in the same file, which looks ahead for its layout."""
    try:
        wrapper_key = _find_wrapper_key(scout, is_row)
        if wrapper_key is not None:
            yield from _read_wrapped_array(stream, wrapper_key, is_row, read_members)
        elif stream.peek() == "[":
            yield from _read_array(stream, read_members)
        else:
            while stream.peek():
                yield from _split_pandas_columns(_read_object(stream, read_members))
        if stream.peek():
            raise _not_rows_error(stream)
    except RecursionError:
        raise stream.error("this JSON is nested too deeply to be read.") from None


def _find_wrapper_key(stream: JsonStream, is_row: _IsRow) -> str | None:
    """Return the first key of the file's first object that holds an array of rows, unless that object is a row."""
    if stream.peek() != "{":
        return None
    first = stream.read_value()
    if isinstance(first, dict):
        if is_row(first) or stream.peek():
            return None
        return next((key for key, value in first.items() if _is_array_of_rows(value, is_row)), None)

    # The object is too long to parse at once, and is read only as far as is needed.
    keys = []
    for _ in stream.visit_members(closing="}"):
        keys.append(stream.read_key())
        if is_row(keys):
            return None
        if _skip_unless_rows(stream, is_row):
            return keys[-1]
    return None


def _is_array_of_rows(value: object, is_row: _IsRow) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict) and is_row(value[0])


def _skip_unless_rows(stream: JsonStream, is_row: _IsRow) -> bool:
    """Return whether the next value is an array of rows. If it is not, it has been consumed."""
    if stream.peek() != "[":
        stream.skip_value()
        return False
    for number, _ in enumerate(stream.visit_members(closing="]")):
        if number > 0:
            stream.skip_value()
        elif is_row(stream.read_short_members()):
            return True
    return False


def _read_wrapped_array(
    stream: JsonStream, wrapper_key: str, is_row: _IsRow, read_members: _ReadMembers
) -> Iterator[JsonRow]:
    """Consume an object, and yield the rows under `wrapper_key`. Raises InputError if it has other rows too."""
    advice = "Write each split to a file of its own, such as train.jsonl and test.jsonl."
    stream.peek()
    for _ in stream.visit_members(closing="}"):
        key = stream.read_key()
        if key != wrapper_key:
            if _skip_unless_rows(stream, is_row):
                raise stream.error(f"both {wrapper_key!r} and {key!r} hold rows. {advice}")
        elif split_named_exactly(key) not in (None, TRAIN):
            raise stream.error(f"the rows are under {key!r}, which names held-out data. {advice}")
        else:
            stream.peek()
            yield from _read_array(stream, read_members)


def _read_array(stream: JsonStream, read_members: _ReadMembers) -> Iterator[JsonRow]:
    for _ in stream.visit_members(closing="]"):
        yield _read_object(stream, read_members)


def _read_object(stream: JsonStream, read_members: _ReadMembers) -> JsonRow:
    if stream.peek() != "{":
        error = _not_rows_error(stream)
        stream.skip_value()  # This raises a more exact error if the text is not valid JSON.
        raise error
    line = stream.line
    values = read_members(stream)
    assert isinstance(values, dict)
    return JsonRow(line, values)


def _split_pandas_columns(record: JsonRow) -> Iterator[JsonRow]:
    """Yield the rows of an object of columns, whose cells are keyed by row number. Any other object is one row."""
    columns = {}
    for name, cells in record.values.items():
        if not isinstance(cells, dict) or not cells or not all(key.isdigit() for key in cells):
            yield record
            return
        columns[name] = cells
    if not columns:
        yield record
        return

    for number in next(iter(columns.values())):
        yield JsonRow(record.line, {name: cells.get(number) for name, cells in columns.items()})


def _not_rows_error(stream: JsonStream) -> InputError:
    return stream.error("expected a row here, as a JSON object. Write one object per line, or one array of objects.")
