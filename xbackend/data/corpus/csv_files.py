"""Reads one column of a CSV or TSV file with pyarrow, after working out how the file quotes its fields.

The quoting is checked first because pyarrow silently merges the rows that follow an unclosed quote.
"""

import contextlib
import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pyarrow
import pyarrow.csv

from xbackend.data.corpus.compression import temporary_file
from xbackend.data.corpus.plain_text import read_text
from xbackend.data.corpus.previews import CsvHeader
from xbackend.errors import InputError

_FIRST_BLOCK_BYTES = 1 << 18
_BLOCK_GROWTH = 4
_QUOTES = re.compile(b'"+')
_QUOTE_OR_ESCAPE = re.compile(rb'\\["\\]|"')
#: The standard CSV equivalent of each backslash escape.
_STANDARD_SPELLING = {rb"\"": b'""', rb"\\": b"\\"}


@dataclass(frozen=True)
class StandardCopy:
    """A temporary copy of a CSV file, in UTF-8 and with standard quoting. Its lines have their original numbers."""

    path: Path
    #: False for a tab-separated file whose quotes are text.
    is_quoted: bool


def read_csv_column(
    path: Path, header: CsvHeader, *, column: str, encoding: str, scratch: Path
) -> Iterator[pyarrow.Array]:
    """Yield the column's cells, a block at a time. pyarrow reads a UTF-8 copy of the file, made in `scratch`."""
    with open_standard_copy(path, header, encoding=encoding, scratch=scratch) as copy:
        yield from _read_column(copy.path, column, _parse_options(header.delimiter, is_quoted=copy.is_quoted))


@contextlib.contextmanager
def open_standard_copy(path: Path, header: CsvHeader, *, encoding: str, scratch: Path) -> Iterator[StandardCopy]:
    """Work out how the file quotes its fields, and yield a copy of it in `scratch` that any CSV parser can read.

    Standard quoting is tried first, and then backslash escapes. If both leave an unclosed quote, a tab-separated file
    is read with quoting turned off, and any other file raises InputError.
    """
    delimiter = header.delimiter
    with contextlib.ExitStack() as stack:
        copy = stack.enter_context(temporary_file(_read_as_utf8(path, header, encoding), scratch))

        unclosed_line = _find_unclosed_quote(copy, delimiter)
        if unclosed_line:
            # Spark and MySQL write a quote inside a field as \" and not as "".
            unescaped = stack.enter_context(temporary_file(_convert_backslash_escapes(copy, delimiter), scratch))
            if _find_unclosed_quote(unescaped, delimiter) is None:
                copy = unescaped
                unclosed_line = None

        is_quoted = True
        if delimiter == "\t":
            # Many tab-separated files have no quoting, so that their quotes are text.
            is_quoted = not unclosed_line and not _quotes_are_literal_text(copy, len(header.names))
        elif unclosed_line:
            raise InputError(
                f"{path}:{unclosed_line}: a quote opens this field, but is never closed. "
                "Put the whole field in quotes and double the quotes inside it, or copy the file again."
            )

        yield StandardCopy(copy, is_quoted=is_quoted)


@functools.cache
def _parse_options(delimiter: str, *, is_quoted: bool) -> pyarrow.csv.ParseOptions:
    """Return pyarrow's parsing options. They are cached so that they live as long as the interpreter.

    They hold a Python function, and pyarrow's reader reads ahead in a thread of its own even with `use_threads=False`.
    If that thread let go of the function last, it would need the GIL, which aborts a process that is just exiting.
    """
    return pyarrow.csv.ParseOptions(
        delimiter=delimiter,
        quote_char='"' if is_quoted else False,
        newlines_in_values=True,
        invalid_row_handler=_skip_if_blank,
    )


def _read_as_utf8(path: Path, header: CsvHeader, encoding: str) -> Iterator[bytes]:
    """Yield the file as UTF-8. Excel's `sep=;` line is left blank, so that the other lines keep their numbers."""
    characters_to_skip = len(header.delimiter_line)
    for text in read_text(path, encoding):
        yield text[characters_to_skip:].encode()
        characters_to_skip = 0


def _read_column(path: Path, column: str, parsing: pyarrow.csv.ParseOptions) -> Iterator[pyarrow.Array]:
    """Yield the column's cells as arrays of strings.

    pyarrow fails on a row that is longer than its block. The file is then read again with larger blocks, and the rows
    that were already yielded are skipped.
    """
    converting = pyarrow.csv.ConvertOptions(include_columns=[column], column_types={column: pyarrow.string()})
    block_size = _FIRST_BLOCK_BYTES
    rows_yielded = 0
    while True:
        blocks = pyarrow.csv.ReadOptions(block_size=block_size, use_threads=False)
        rows_read = 0
        try:
            with pyarrow.csv.open_csv(pyarrow.OSFile(bytes(path)), blocks, parsing, converting) as reader:
                for batch in reader:
                    rows_to_skip = max(rows_yielded - rows_read, 0)
                    yield batch.column(0)[rows_to_skip:]
                    rows_read += len(batch)
            return
        except pyarrow.ArrowInvalid as error:
            # pyarrow has no error class for this. Its message is "straddling object straddles two block boundaries".
            is_row_too_long = "straddl" in str(error)
            if not is_row_too_long:
                raise
        block_size *= _BLOCK_GROWTH
        rows_yielded = max(rows_yielded, rows_read)


def _skip_if_blank(row: pyarrow.csv.InvalidRow) -> str:
    """Tell pyarrow what to do with a row that has the wrong number of fields: skip it if blank, or else fail."""
    return "error" if row.text.strip() else "skip"


def _quotes_are_literal_text(path: Path, column_count: int) -> bool:
    """Whether the quotes in a tab-separated file are ordinary characters.

    They are if every line has exactly `column_count` fields, yet some line has an odd number of quotes. Parsing such
    quotes would merge complete rows into one field.
    """
    has_open_quote = False
    with path.open("rb") as file:
        for line in file:
            if line.strip() and line.count(b"\t") != column_count - 1:
                return False
            if line.count(b'"') % 2 == 1:
                has_open_quote = True
    return has_open_quote and column_count > 1


def _find_unclosed_quote(path: Path, delimiter: str) -> int | None:
    """Return the first line on which a field opens with a quote and does not end with one, or None."""
    opening_line = None
    with path.open("rb") as file:
        for line_number, line in enumerate(file, 1):
            for run in _QUOTES.finditer(line):
                quote_count = len(run[0])
                if opening_line is None:
                    if not _is_field_boundary(line, run.start() - 1, delimiter):
                        continue
                    opening_line = line_number
                    quote_count -= 1

                # Within a field, two quotes stand for one. So an odd number of them closes the field.
                if quote_count % 2 == 1:
                    if not _is_field_boundary(line, run.end(), delimiter):
                        return opening_line
                    opening_line = None
    return opening_line


def _convert_backslash_escapes(path: Path, delimiter: str) -> Iterator[bytes]:
    """Yield the file's lines, with the backslash escapes of quoted fields converted to standard CSV."""
    is_in_quotes = False

    def to_standard_escape(match: re.Match[bytes]) -> bytes:
        nonlocal is_in_quotes
        if match[0] == b'"':
            is_in_quotes = not is_in_quotes and _is_field_boundary(match.string, match.start() - 1, delimiter)
        elif is_in_quotes:
            return _STANDARD_SPELLING[match[0]]
        return match[0]

    with path.open("rb") as file:
        for line in file:
            yield _QUOTE_OR_ESCAPE.sub(to_standard_escape, line)


def _is_field_boundary(line: bytes, position: int, delimiter: str) -> bool:
    """Whether `position` is at a delimiter, at a line end, or beyond either end of the line."""
    if not 0 <= position < len(line):
        return True
    return chr(line[position]) in (delimiter, "\r", "\n")
