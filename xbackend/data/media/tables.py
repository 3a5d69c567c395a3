"""Parses CSV, JSON, Parquet and plain-text files into numbered lines and records, for the manifest readers.

The parsers tolerate what spreadsheets and editors produce, such as other delimiters or a title above the header. They
raise InputError with the file and line for anything else. An `encoding` of None means that the job does not set
`data.encoding`, so UTF-8 is assumed.
"""

import csv
import io
import json
import math
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from xbackend.data.media.caption_encoding import decode_captions
from xbackend.errors import InputError
from xbackend.files.text import make_decode_error

JsonValue = Any

#: Columns that are nested under one of these names are about their row as a whole.
METADATA_PREFIXES = ("meta.", "metadata.", "info.", "extra.", "attributes.", "annotation.", "clip.", "segment.")

_DELIMITERS = ",;\t|"
#: Titles and notes may precede the header, so this many non-blank lines are tried as the header.
_HEADER_CANDIDATES = 20
_HEADER_WITHIN_LINES = 1000
#: Only this many characters of a line are parsed when it is tried as the header.
_LONGEST_HEADER = 10_000
_PARQUET_BATCH_ROWS = 256
#: Some Windows programs end a text file with this character.
_DOS_END_OF_FILE = "\x1a"


class Line(NamedTuple):
    number: int
    text: str


class Record(NamedTuple):
    """A row of a table."""

    #: The number of its line, or its position in a JSON array or a Parquet file, from 1.
    number: int
    #: By the columns' names, as `normalize_key` gives them.
    values: Mapping[str, object]


@dataclass(frozen=True)
class _CsvHeader:
    line_number: int
    delimiter: str
    columns: list[str]


def normalize_key(name: str) -> str:
    """Return a column's name in one spelling, so that `File Name` and `file-name` both become `file_name`."""
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def flatten(values: Mapping[str, object]) -> dict[str, object]:
    """Return a record's values with each nested object replaced by its fields, under names such as `meta.split`."""
    flat = {}
    for key, value in values.items():
        if isinstance(value, dict):
            fields = {f"{key}.{normalize_key(str(name))}": field for name, field in value.items()}
            flat.update(flatten(fields))
        else:
            flat[key] = value
    return flat


def read_text(path: Path, encoding: str | None) -> str:
    """Return the text of a file, with `\\n` for every kind of line end."""
    try:
        text = decode_captions(path.read_bytes(), path, encoding)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None

    # UTF-16 without a byte-order mark decodes as UTF-8, with a null after each letter.
    if "\0" in text:
        line_number = text.count("\n", 0, text.index("\0")) + 1
        raise make_decode_error(f"{path}:{line_number}", encoding or "utf-8")

    return re.sub("\r+\n|\r", "\n", text).rstrip(_DOS_END_OF_FILE)


def read_lines(path: Path, encoding: str | None) -> list[Line]:
    """Return the lines of a file that are not blank, stripped."""
    texts = map(str.strip, read_text(path, encoding).split("\n"))
    return [Line(number, text) for number, text in enumerate(texts, 1) if text]


def parse_json(path: Path, text: str, first_line: int = 1) -> JsonValue:
    """Parse `text`, or raise InputError. The error cites `path`, in which `text` starts at line `first_line`."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        message = f"{path}:{first_line + error.lineno - 1}: not valid JSON: {error.msg}."
        if "escape" in error.msg:
            message += " Write a backslash twice, or use / in paths."
        raise InputError(message) from None


def read_json_records(path: Path, encoding: str | None) -> Iterator[Record]:
    """Yield the objects of a JSON Lines file, or of a file that holds one array."""
    lines = read_lines(path, encoding)
    if lines and lines[0].text.startswith("["):
        entries = parse_json(path, read_text(path, encoding))
        for number, entry in enumerate(entries, 1):
            yield _make_record(path, number, entry)
    else:
        for line in lines:
            yield _make_record(path, line.number, parse_json(path, line.text, line.number))


def read_parquet_records(path: Path) -> Iterator[Record]:
    """Yield the rows of a Parquet file, which is read in batches."""
    import pyarrow.parquet

    try:
        number = 0
        for batch in pyarrow.parquet.ParquetFile(path).iter_batches(_PARQUET_BATCH_ROWS):
            for entry in batch.to_pylist():
                number += 1
                yield _make_record(path, number, entry)
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path} cannot be read as Parquet: {error}") from None


def _make_record(path: Path, number: int, entry: JsonValue) -> Record:
    if not isinstance(entry, dict):
        raise InputError(f'{path}:{number}: an entry must be an object, like {{"path": "a.mp4", "text": "A cat."}}.')
    return Record(number, normalize_fields(entry))


def normalize_fields(entry: Mapping[str, object]) -> dict[str, object]:
    """Return the fields of a JSON object by their normalised names."""
    values = {}
    for key, value in entry.items():
        # pandas writes a missing value as NaN.
        is_missing = isinstance(value, float) and math.isnan(value)
        values[normalize_key(key)] = None if is_missing else value
    return values


def read_csv_records(path: Path, encoding: str | None, file_keys: Collection[str]) -> Iterator[Record]:
    """Yield the rows of a CSV file. Its header is the first line that has a column among `file_keys`."""
    lines = read_text(path, encoding).split("\n")
    header = _find_csv_header(path, lines, file_keys)
    column_count = len(header.columns)

    body = io.StringIO("\n".join(lines[header.line_number :]))
    reader = csv.reader(body, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    line_number = header.line_number + 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells[column_count:]):
                raise InputError(
                    f"{path}:{line_number}: this row has {len(cells)} fields, but the header {column_count}. "
                    f"Put a caption that contains {header.delimiter!r} in double quotes."
                )

            # Files that were joined with `cat` repeat their header.
            is_header_again = list(map(normalize_key, cells[:column_count])) == header.columns
            if any(cells) and not is_header_again:
                values = dict.fromkeys(header.columns, "")
                values.update(zip(header.columns, cells, strict=False))
                yield Record(line_number, values)

            # A quoted field may span lines, so the next row's line comes from the reader.
            line_number = header.line_number + 1 + reader.line_num
    except csv.Error as error:
        raise InputError(
            f"{path}:{line_number}: the quotes do not match ({error}). Put the caption in double quotes, and write "
            "each one inside it twice."
        ) from None


def _find_csv_header(path: Path, lines: list[str], file_keys: Collection[str]) -> _CsvHeader:
    """Return the first line with a column in `file_keys`. No such line, or a duplicate column, raises InputError."""
    candidates = []
    for number, text in enumerate(lines[:_HEADER_WITHIN_LINES], 1):
        if text.strip(f" {_DELIMITERS}"):
            candidates.append(Line(number, text))

    for line in candidates[:_HEADER_CANDIDATES]:
        header = _read_as_header(line)
        if not any(column in file_keys for column in header.columns):
            continue

        for column in header.columns:
            if column and header.columns.count(column) > 1:
                raise InputError(f"{path}:{line.number}: two columns are named {column}. Rename one.")
        return header

    content = f"It begins with `{candidates[0].text[:80]}`." if candidates else "It is empty."
    raise InputError(
        f"{path} has no header that names a column of files. {content} Start it with `path,text`, or set data.file_key."
    )


def _read_as_header(line: Line) -> _CsvHeader:
    """Split `line` at the delimiter that gives the most columns, and drop the unnamed columns at its end."""

    def split_at(delimiter: str) -> list[str]:
        return next(csv.reader([line.text[:_LONGEST_HEADER]], delimiter=delimiter, skipinitialspace=True))

    delimiter = max(_DELIMITERS, key=lambda candidate: len(split_at(candidate)))
    columns = list(map(normalize_key, split_at(delimiter)))
    while columns and not columns[-1]:
        columns.pop()
    return _CsvHeader(line.number, delimiter, columns)
