"""Reads whole rows, with all their columns, from JSON, CSV, Parquet and Arrow files.

Pretraining reads one column of text, through `documents.Reader`. A task whose samples have several parts, such as the
turns of a conversation, uses `RowReader` in its place. Files are listed by the same rules for both.
"""

import csv
import itertools
import re
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Final

from xbackend.data.corpus.compression import translate_read_errors
from xbackend.data.corpus.documents import Reader
from xbackend.data.corpus.file_names import Format
from xbackend.data.corpus.json_columns import find_column_values
from xbackend.data.corpus.json_rows import preview_json_rows, read_json_rows
from xbackend.data.corpus.previews import find_csv_header, read_preview
from xbackend.data.corpus.split_columns import require_one_split
from xbackend.errors import InputError

#: Matches the start of a JSON object, or of an array of objects.
_JSON_RECORD = re.compile(r'\s*(\[\s*)?\{\s*"')
#: The csv module refuses a longer field, and its own limit is only 128 KiB.
_MAX_CSV_FIELD_CHARACTERS = (1 << 31) - 1
#: A file's columns are those of its first rows.
_ROWS_INSPECTED = 16


@dataclass(frozen=True)
class Row:
    """One record of a data file."""

    values: dict[str, object]
    #: The line on which the row begins, from 1. A Parquet or Arrow file has no lines, so this is the row's number.
    line: int


def format_row_location(name: object, file_format: str, line: int) -> str:
    """Return where a row is, for a message: `a.jsonl:3`, or `a.parquet, row 3`."""
    if file_format in (Format.PARQUET, Format.ARROW):
        return f"{name}, row {line}"
    return f"{name}:{line}"


@dataclass(frozen=True)
class RowReader(Reader):
    """Turns files into rows. `text_key` is only the column that messages give as an example."""

    #: Says whether a record with these columns is a row of data. It tells data from the tables that describe it.
    is_row: Callable[[Collection[str]], bool] = field(kw_only=True, repr=False)

    def detect_format(self, path: Path) -> Format:
        file_format = super().detect_format(path)
        if file_format is not Format.TEXT or path.suffix.lower() == ".md":
            return file_format
        if _JSON_RECORD.match(read_preview(path, self.encoding)):
            return Format.JSON
        names = find_csv_header(path, self.is_row, self.encoding).names
        if len(names) > 1 and self.is_row(names):
            return Format.CSV
        return Format.TEXT

    def read_rows(self, path: Path, scratch: Path) -> Generator[Row, None, None]:
        """Yield the file's rows, with only a few in memory. Temporary files go in the folder `scratch`."""
        file_format = self.detect_format(path)
        if file_format is Format.TEXT:
            raise InputError(
                f"{path} is plain text, and has no rows. Save the rows as JSON, JSON Lines, CSV, Parquet or Arrow."
            )
        if file_format is Format.JSON:
            for line, values in read_json_rows(path, self.is_row, self.encoding):
                yield Row(values, line)
        elif file_format is Format.CSV:
            yield from self._read_csv_rows(path, scratch)
        else:
            yield from self._read_table_rows(path, file_format, scratch)

    def read_columns(self, path: Path, scratch: Path) -> list[str]:
        """Return the columns of the file's first rows. Plain text has none. A later malformed row is no error here."""
        file_format = self.detect_format(path)
        if file_format is Format.TEXT:
            return []
        if file_format is Format.CSV:
            return find_csv_header(path, self.is_row, self.encoding).names
        if file_format is not Format.JSON:
            with translate_read_errors(path):
                from xbackend.data.corpus.tables import Table
            return Table(path, file_format, self.text_key, self.encoding, scratch).read_column_names()

        columns: dict[str, None] = {}
        try:
            for row in itertools.islice(preview_json_rows(path, self.is_row, self.encoding), _ROWS_INSPECTED):
                columns.update(dict.fromkeys(row.values))
        except InputError:
            if not columns:
                raise
        return list(columns)

    def require_one_split(self, paths: Sequence[Path], scratch: Path) -> None:
        if not self.named_splits:
            return
        values_by_file = {}
        for path in paths:
            records = (row.values for row in self.read_rows(path, scratch))
            values_by_file[path] = find_column_values(records, self.text_key)
        require_one_split(values_by_file)

    def is_json_metadata(self, path: Path) -> bool:
        return self.is_missing_text_key(path) and super().is_json_metadata(path)

    def is_missing_text_key(self, path: Path) -> bool:
        """Whether the file is JSON or CSV, and its first records are not rows of data."""
        if self.detect_format(path) not in (Format.JSON, Format.CSV):
            return False
        try:
            # Neither format needs a temporary file for its columns.
            return not self.is_row(self.read_columns(path, scratch=Path()))
        except InputError:
            return True

    def _read_csv_rows(self, path: Path, scratch: Path) -> Iterator[Row]:
        """Yield the rows below the header. Every cell is text, and an empty cell is the empty string."""
        with translate_read_errors(path):  # pyarrow is slow to import, and only tables need it.
            from xbackend.data.corpus.csv_files import open_standard_copy

        header = find_csv_header(path, self.is_row, self.encoding)
        # In a file whose header is like `a, b, c`, the space after a delimiter is not text.
        is_spaced = len(header.names) > 1 and all(name.startswith(" ") for name in header.names[1:])
        names = [name.lstrip(" ").strip('"') for name in header.names] if is_spaced else header.names
        for name in filter(None, names):
            if names.count(name) > 1:
                raise InputError(f"{path} has several columns called {name!r}. Rename all but one.")

        # pyarrow's parser does not say on which line a row is.
        csv.field_size_limit(_MAX_CSV_FIELD_CHARACTERS)
        with (
            open_standard_copy(path, header, encoding=self.encoding, scratch=scratch) as copy,
            copy.path.open(encoding="utf-8") as lines,
        ):
            quoting: Final = csv.QUOTE_MINIMAL if copy.is_quoted else csv.QUOTE_NONE
            parser = csv.reader(lines, delimiter=header.delimiter, quoting=quoting, skipinitialspace=is_spaced)
            next_line = 1
            for cells in parser:
                line = next_line
                next_line = parser.line_num + 1
                # Spreadsheets leave empty rows, and a file that was joined from several repeats its header.
                if cells == names or not any(cell.strip() for cell in cells):
                    continue
                if len(cells) < len(names) or any(cells[len(names) :]):
                    raise InputError(
                        f"{path}:{line}: this row has {len(cells)} field(s), and the header has {len(names)}. "
                        f"Put each field that contains {header.delimiter!r} or a line end in quotes."
                    )
                yield Row(dict(zip(names, cells, strict=False)), line)

    def _read_table_rows(self, path: Path, file_format: Format, scratch: Path) -> Iterator[Row]:
        with translate_read_errors(path):
            from xbackend.data.corpus.tables import Table

        table = Table(path, file_format, self.text_key, self.encoding, scratch)
        for number, record in enumerate(table.read_records(), 1):
            yield Row({column: _without_null_fields(value) for column, value in record.items()}, number)


def _without_null_fields(value: object) -> object:
    """Return a cell of an Arrow table as JSON would have it.

    All the structs of a column have the same fields, so each has a null for every field that only others use. pyarrow
    gives a map as a list of pairs.
    """
    if isinstance(value, dict):
        return {key: _without_null_fields(item) for key, item in value.items() if item is not None}
    if not isinstance(value, list):
        return value
    if value and isinstance(value[0], tuple):
        return _without_null_fields(dict(value))
    return [_without_null_fields(item) for item in value]
