"""Detects a data file's format from its extension and first bytes, and previews its first lines or rows.

Throughout, `text_key` is the job's `data.text_key`: the JSON key or column that contains the text. `start` is the
decoded text of the file's first `_START_BYTES`, after decompression.
"""

import csv
import io
import itertools
import re
from dataclasses import dataclass
from pathlib import Path

from xbackend.data.corpus.compression import PARQUET_SIGNATURE, read_chunks
from xbackend.data.corpus.file_names import (
    ARCHIVE_EXTENSIONS,
    FORMAT_BY_EXTENSION,
    UNSUPPORTED_EXTENSIONS,
    Format,
    format_extension,
)
from xbackend.errors import InputError
from xbackend.files.text import decode_chunks

#: A file's format is judged by this much of its start.
_START_BYTES = 1 << 16
#: A text file is judged by this many rows to be a table.
_TABLE_ROWS = 8
#: Every text file of a corpus is opened for its first lines, so little of it is read.
_FIRST_LINES_BYTES = 1 << 12
#: The number of rows that `read_first_rows` looks at.
_FIRST_ROWS = 16

_ARROW_SIGNATURES = (b"ARROW1\0\0", b"\xff\xff\xff\xff")
_TAR_SIGNATURES = (b"ustar\0", b"ustar  \0")
_TAR_SIGNATURE_OFFSET = 257
_RTF_SIGNATURE = rb"{\rtf"

_JSON_RECORD = re.compile(r'\s*(\[\s*)?\{\s*"')
_TWO_JSON_LINES = re.compile(r'\s*\{\s*".*\}\s*\n\{\s*"')
#: Matches the line `sep=;` with which a CSV file states its delimiter for Excel.
_DELIMITER_LINE = re.compile(r'"?sep=(?P<delimiter>[\t !#-~])"?(?=[\r\n])', re.IGNORECASE)

#: A failed download leaves a page of HTML, an object store's XML, or the one line of GitHub or of the hub.
_SERVER_ERRORS = (
    rb"<(!doctype html|html).{0,500}?<title>\s*(error )?[45]\d\d\b",
    rb"(<\?xml[^>]*>\s*)?<Error>\s*<Code>",
    rb"(40[134]:? (not found|forbidden|unauthorized)|(entry|repository) not found)\s*\Z",
    rb"access to (dataset|model) \S+ is restricted",
)
_ERROR_PAGE = re.compile(rb"\s*(" + b"|".join(_SERVER_ERRORS) + rb")", re.IGNORECASE | re.DOTALL)


@dataclass(frozen=True)
class CsvHeader:
    """The delimiter of a CSV file, and the names of its columns."""

    delimiter: str
    names: list[str]
    #: Excel's first line, such as `sep=;`, without its line end. It is empty if the file has no such line.
    delimiter_line: str = ""


def detect_format(path: Path, text_key: str, encoding: str) -> Format:
    """Return the file's format, or raise InputError if the format is not supported.

    A Parquet or Arrow signature wins over the extension. Next, an extension such as `.jsonl` or `.csv` is trusted. Any
    other file is inspected, so that JSON or CSV in a `.txt` file is not trained on as raw text.
    """
    extension = format_extension(path)
    if extension in ARCHIVE_EXTENSIONS:
        raise _unread_archive_error(path)
    if extension in UNSUPPORTED_EXTENSIONS:
        raise InputError(
            f"{path} holds data in a form that is not read. "
            "Convert it to JSON Lines or Parquet, or move it out of data.path."
        )

    first_bytes = next(read_chunks(path, _START_BYTES), b"")
    if first_bytes.startswith(PARQUET_SIGNATURE):
        return Format.PARQUET
    if first_bytes.startswith(_ARROW_SIGNATURES):
        return Format.ARROW

    format_by_name = FORMAT_BY_EXTENSION.get(extension, Format.TEXT)
    if format_by_name is not Format.TEXT:
        return format_by_name
    _refuse_non_text(path, first_bytes)
    return _detect_format_of_text(path, text_key, encoding)


def _refuse_non_text(path: Path, first_bytes: bytes) -> None:
    """Raise InputError for a tar archive, RTF or an error page, each of which can pass for text."""
    if first_bytes.startswith(_TAR_SIGNATURES, _TAR_SIGNATURE_OFFSET):
        raise _unread_archive_error(path)
    if first_bytes.startswith(_RTF_SIGNATURE):
        raise InputError(f"{path} is RTF, whose markup would be trained on. Save it as plain text.")
    if _ERROR_PAGE.match(first_bytes):
        raise InputError(f"{path} is a web server's error page. Download it again, or delete it.")


def _unread_archive_error(path: Path) -> InputError:
    return InputError(f"{path} is an archive that is not read. Unpack it, or move it out of data.path.")


def _detect_format_of_text(path: Path, text_key: str, encoding: str) -> Format:
    """Return JSON, CSV or TEXT for a file that has a text extension or an unknown one.

    A text extension demands more evidence. For JSON, that is two records or the `text_key`. For CSV, it is rows that
    match the header. A `.md` file is never CSV.
    """
    extension = format_extension(path)
    is_named_text = extension in FORMAT_BY_EXTENSION
    start = _read_start(path, encoding)

    if _JSON_RECORD.match(start):
        has_records = _TWO_JSON_LINES.match(start) or _has_json_key(start, text_key)
        if has_records or not is_named_text:
            return Format.JSON
    if extension == ".md" or text_key not in start:
        return Format.TEXT

    two_python_dicts = rf"\{{'(.*, ')?{re.escape(text_key)}': .*\}}\r?\n\{{'"
    if re.match(two_python_dicts, start):
        raise InputError(f"{path} holds Python dicts, one on each line. Write them with json.dumps, as JSON Lines.")
    if re.match(r"Row\(\w+=.*\)\r?\nRow\(", start):
        raise InputError(f"{path} holds Spark's rows as Python prints them. Write them with df.write.json or parquet.")

    header = read_csv_header(path, text_key, encoding)
    has_text_column = len(header.names) > 1 and text_key in header.names
    if has_text_column and (not is_named_text or _rows_match_header(start, header)):
        return Format.CSV
    return Format.TEXT


def _rows_match_header(start: str, header: CsvHeader) -> bool:
    """Whether rows follow the header, and most of the first ones have a field for each of its names."""
    lines = io.StringIO(start.removeprefix(header.delimiter_line), newline="")
    rows = filter(None, csv.reader(lines, delimiter=header.delimiter))
    first_rows = list(itertools.islice(rows, 1, _TABLE_ROWS))
    even_rows = [row for row in first_rows if len(row) == len(header.names)]
    return 2 * len(even_rows) > len(first_rows)


def looks_like_table(start: str) -> bool:
    """Whether the first lines of a text all have the same number of tabs, other than as indentation."""
    lines = start.split("\n", _TABLE_ROWS)[:-1]
    tab_counts = {line.lstrip().count("\t") for line in lines}
    return len(lines) == _TABLE_ROWS and len(tab_counts) == 1 and tab_counts != {0}


def first_records_have_key(path: Path, key: str, encoding: str) -> bool:
    """Whether `key` occurs, at any depth, in the records at the start of a JSON file."""
    return _has_json_key(_read_start(path, encoding), key)


def _has_json_key(text: str, key: str) -> bool:
    return re.search(rf'"{re.escape(key)}"\s*:', text) is not None


def read_csv_header(path: Path, text_key: str, encoding: str) -> CsvHeader:
    """Parse the header of a CSV file, and choose its delimiter.

    A `sep=;` line wins. Next comes the first common delimiter that makes `text_key` a column. The fallback is a tab for
    a `.tsv` file and a comma otherwise.
    """
    start = _read_start(path, encoding)
    stated = _DELIMITER_LINE.match(start)
    if stated:
        names = _parse_first_row(start[stated.end() :], stated["delimiter"])
        return CsvHeader(stated["delimiter"], names, delimiter_line=stated[0])

    delimiters = "\t,;|" if format_extension(path) == ".tsv" else ",;\t|"
    headers = [CsvHeader(delimiter, _parse_first_row(start, delimiter)) for delimiter in delimiters]
    for header in headers:
        if text_key in header.names:
            return header
    return headers[0]


def read_first_rows(path: Path, header: CsvHeader, encoding: str) -> list[list[str]]:
    """Return the first few rows below a CSV file's header, of those that have a field for each column."""
    start = _read_start(path, encoding).removeprefix(header.delimiter_line)
    rows = filter(None, csv.reader(io.StringIO(start, newline=""), delimiter=header.delimiter))
    first_rows = itertools.islice(rows, 1, _FIRST_ROWS + 1)
    return [row for row in first_rows if len(row) == len(header.names)]


def read_first_lines(path: Path, encoding: str) -> list[str]:
    """Return the complete lines in the file's first `_FIRST_LINES_BYTES`, stripped and without blank lines.

    An unreadable file gives an empty list. The error is reported later, when its documents are read.
    """
    try:
        first_bytes = next(read_chunks(path, _FIRST_LINES_BYTES), b"")
        start = next(decode_chunks(iter([first_bytes]), path, encoding), "")
    except InputError:
        return []

    lines = start.splitlines()
    if len(first_bytes) >= _FIRST_LINES_BYTES:
        lines = lines[:-1]
    return [line.strip() for line in lines if line.strip()]


def _parse_first_row(start: str, delimiter: str) -> list[str]:
    lines = io.StringIO(start.lstrip("\r\n"), newline="")
    return next(csv.reader(lines, delimiter=delimiter), [])


def _read_start(path: Path, encoding: str) -> str:
    chunks = read_chunks(path, _START_BYTES)
    return next(decode_chunks(chunks, path, encoding), "")
