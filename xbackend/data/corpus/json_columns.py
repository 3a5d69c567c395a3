"""Scans the keys of JSON records, other than the text, for one that assigns the records to splits."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Set
from pathlib import Path

from xbackend.data.corpus.json_layouts import find_wrapper
from xbackend.data.corpus.json_stream import JsonStream, is_missing_value
from xbackend.data.corpus.split_columns import ColumnValue

#: The scan stops after this many records, unless some key may still turn out to assign splits.
_RECORDS_SEARCHED_FOR_SPLITS = 16


def read_json_column_values(path: Path, text_key: str, encoding: str) -> Iterator[ColumnValue]:
    """Yield the values of a JSON file's keys that might assign its records to splits."""
    wrapper = find_wrapper(JsonStream(path, encoding), text_key)
    stream = JsonStream(path, encoding)
    is_stored_by_column = wrapper is not None and wrapper.is_column
    if is_stored_by_column:
        records = _read_cells_as_records(stream)
    else:
        if wrapper:
            stream.advance_to_member(wrapper.key)
        records = _read_records(stream)
    yield from find_column_values(records, text_key, is_stored_by_column=is_stored_by_column)


def find_column_values(
    records: Iterable[Mapping[str, object]], text_key: str, *, is_stored_by_column: bool = False
) -> Iterator[ColumnValue]:
    """Yield the non-empty values of every key that might assign records to splits. Nested keys get dotted names.

    A key is skipped after the first value that proves it does not, such as `sports` under `topic`.
    """
    ruled_out = {text_key}
    candidate_columns: set[str] = set()
    with contextlib.suppress(RecursionError):  # Reading the file's text reports this.
        for number, record in enumerate(records):
            # In a file that is stored by column, the first records say nothing about the later columns.
            has_seen_enough = number >= _RECORDS_SEARCHED_FOR_SPLITS and not is_stored_by_column
            if has_seen_enough and not candidate_columns:
                return
            for cell in _flatten_record(record, ruled_out):
                yield cell
                if cell.rules_out_column:
                    ruled_out.add(cell.column)
                    candidate_columns.discard(cell.column)
                else:
                    candidate_columns.add(cell.column)


def _read_records(stream: JsonStream) -> Iterator[dict[str, object]]:
    """Yield the records of an array or of JSON Lines. A member too long for the stream's window becomes None."""
    if stream.peek() == "[":
        for _ in stream.visit_members(closing="]"):
            yield stream.read_short_members()
        return
    while stream.peek():
        yield stream.read_short_members()


def _read_cells_as_records(stream: JsonStream) -> Iterator[dict[str, object]]:
    """Yield each cell of pandas' `{"kind": {"0": "train"}}` layout as a record with one key: `{"kind": "train"}`."""
    stream.peek()
    for _ in stream.visit_members(closing="}"):
        column = stream.read_key()
        if stream.peek() != "{":
            stream.skip_value()
            continue
        for _ in stream.visit_members(closing="}"):
            stream.read_key()
            yield {column: stream.read_short_value()}


def _flatten_record(record: Mapping[str, object], ruled_out: Set[str], name_prefix: str = "") -> Iterator[ColumnValue]:
    """Yield the record's non-empty values, except in the columns `ruled_out`.

    For example, `{"meta": {"split": "dev"}}` gives the value `dev` in the column `meta.split`.
    """
    for key, value in record.items():
        dotted_name = name_prefix + key
        if isinstance(value, dict):
            yield from _flatten_record(value, ruled_out, name_prefix=f"{dotted_name}.")
        elif dotted_name not in ruled_out and value != "" and not is_missing_value(value):
            yield ColumnValue(dotted_name, str(value))
