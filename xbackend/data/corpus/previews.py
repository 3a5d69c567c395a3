"""Reads only the start of a data file: its first text, its first lines, or a CSV file's header and first rows."""

import csv
import io
import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from xbackend.data.corpus.compression import read_chunks
from xbackend.data.corpus.file_names import format_extension
from xbackend.errors import InputError
from xbackend.files.text import decode_chunks

#: The length of a preview, after decompression.
PREVIEW_BYTES = 1 << 16
#: `read_first_lines` reads less, since it is called for every text file of a corpus.
_FIRST_LINES_BYTES = 1 << 12
#: The number of rows that `read_first_rows` looks at.
_FIRST_ROWS = 16
#: Matches the line `sep=;` with which a CSV file states its delimiter for Excel.
_DELIMITER_LINE = re.compile(r'"?sep=(?P<delimiter>[\t !#-~])"?(?=[\r\n])', re.IGNORECASE)


@dataclass(frozen=True)
class CsvHeader:
    """The delimiter of a CSV file, and the names of its columns."""

    delimiter: str
    names: list[str]
    #: Excel's first line, such as `sep=;`, without its line end. It is empty if the file has no such line.
    delimiter_line: str = ""


def read_preview(path: Path, encoding: str) -> str:
    """Return the decoded text of the file's first `PREVIEW_BYTES`."""
    chunks = read_chunks(path, PREVIEW_BYTES)
    return next(decode_chunks(chunks, path, encoding), "")


def read_csv_header(path: Path, text_key: str, encoding: str) -> CsvHeader:
    """Parse the header of a CSV file, preferring a delimiter that makes `text_key` a column."""
    return find_csv_header(path, lambda names: text_key in names, encoding)


def find_csv_header(path: Path, accepts: Callable[[list[str]], bool], encoding: str) -> CsvHeader:
    """Parse the header of a CSV file, and choose its delimiter.

    A `sep=;` line wins. Next comes the first common delimiter that gives column names for which `accepts` is true. The
    fallback is a tab for a `.tsv` file and a comma otherwise.
    """
    preview = read_preview(path, encoding)
    stated = _DELIMITER_LINE.match(preview)
    if stated:
        names = _parse_first_row(preview[stated.end() :], stated["delimiter"])
        return CsvHeader(stated["delimiter"], names, delimiter_line=stated[0])

    delimiters = "\t,;|" if format_extension(path) == ".tsv" else ",;\t|"
    headers = [CsvHeader(delimiter, _parse_first_row(preview, delimiter)) for delimiter in delimiters]
    for header in headers:
        if accepts(header.names):
            return header
    return headers[0]


def read_first_rows(path: Path, header: CsvHeader, encoding: str) -> list[list[str]]:
    """Return the first few rows below a CSV file's header, of those that have a field for each column."""
    first_rows = parse_rows(read_preview(path, encoding), header, max_rows=_FIRST_ROWS)
    return [row for row in first_rows if len(row) == len(header.names)]


def read_first_lines(path: Path, encoding: str) -> list[str]:
    """Return the complete lines in the file's first `_FIRST_LINES_BYTES`, stripped and without blank lines.

    An unreadable file gives an empty list. The error is reported later, when its documents are read.
    """
    try:
        first_bytes = next(read_chunks(path, _FIRST_LINES_BYTES), b"")
        preview = next(decode_chunks(iter([first_bytes]), path, encoding), "")
    except InputError:
        return []

    lines = preview.splitlines()
    if len(first_bytes) >= _FIRST_LINES_BYTES:
        lines = lines[:-1]
    return [line.strip() for line in lines if line.strip()]


def _parse_first_row(preview: str, delimiter: str) -> list[str]:
    lines = io.StringIO(preview.lstrip("\r\n"), newline="")
    return next(csv.reader(lines, delimiter=delimiter), [])


def parse_rows(preview: str, header: CsvHeader, *, max_rows: int) -> list[list[str]]:
    """Return the first `max_rows` rows below the header in the preview of a CSV file, without blank lines."""
    lines = io.StringIO(preview.removeprefix(header.delimiter_line), newline="")
    rows = filter(None, csv.reader(lines, delimiter=header.delimiter))
    return list(itertools.islice(rows, 1, max_rows + 1))
