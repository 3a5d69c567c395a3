"""Detects a data file's format from its extension and its first bytes.

The argument `text_key` is the job's `data.text_key`: the JSON key or the column that contains the text.
"""

import re
from pathlib import Path

from xbackend.data.corpus.compression import PARQUET_SIGNATURE, read_chunks
from xbackend.data.corpus.file_names import (
    ARCHIVE_EXTENSIONS,
    FORMAT_BY_EXTENSION,
    UNSUPPORTED_EXTENSIONS,
    Format,
    format_extension,
)
from xbackend.data.corpus.previews import PREVIEW_BYTES, CsvHeader, parse_rows, read_csv_header, read_preview
from xbackend.errors import InputError

#: The number of lines that are inspected to decide whether a text file is a table.
_TABLE_ROWS = 8

_ARROW_SIGNATURES = (b"ARROW1\0\0", b"\xff\xff\xff\xff")
_TAR_SIGNATURES = (b"ustar\0", b"ustar  \0")
_TAR_SIGNATURE_OFFSET = 257
_RTF_SIGNATURE = rb"{\rtf"

#: Matches the start of a JSON object, or of an array of objects: `{"` or `[{"`.
_JSON_RECORD = re.compile(r'\s*(\[\s*)?\{\s*"')
#: Matches one line with a JSON object, and the start of another object on the next line.
_TWO_JSON_LINES = re.compile(r'\s*\{\s*".*\}\s*\n\{\s*"')
#: Matches a line such as `Row(id=0, text='a')` and the start of another, as PySpark's `saveAsTextFile` writes them.
_TWO_SPARK_ROWS = re.compile(r"Row\(\w+=.*\)\r?\nRow\(")

#: The responses that a failed download saves in place of the data.
_SERVER_ERRORS = (
    # An HTML page whose title is a 4xx or 5xx status.
    rb"<(!doctype html|html).{0,500}?<title>\s*(error )?[45]\d\d\b",
    # The XML error of an object store such as S3.
    rb"(<\?xml[^>]*>\s*)?<Error>\s*<Code>",
    # The one-line errors of GitHub and the Hugging Face Hub.
    rb"(40[134]:? (not found|forbidden|unauthorized)|(entry|repository) not found)\s*\Z",
    rb"access to (dataset|model) \S+ is restricted",
)
_ERROR_PAGE = re.compile(rb"\s*(" + b"|".join(_SERVER_ERRORS) + rb")", re.IGNORECASE | re.DOTALL)


def detect_format(path: Path, text_key: str, encoding: str) -> Format:
    """Return the file's format, or raise InputError if the format is not supported.

    A Parquet or Arrow signature wins over the extension. Next, an extension such as `.jsonl` or `.csv` is trusted. Any
    other file is inspected, so that JSON or CSV in a `.txt` file is not trained on as raw text.
    """
    extension = format_extension(path)
    if extension in ARCHIVE_EXTENSIONS:
        raise _unsupported_archive_error(path)
    if extension in UNSUPPORTED_EXTENSIONS:
        raise InputError(
            f"{path} holds data in a form that is not read. "
            "Convert it to JSON Lines or Parquet, or move it out of data.path."
        )

    first_bytes = next(read_chunks(path, PREVIEW_BYTES), b"")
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
        raise _unsupported_archive_error(path)
    if first_bytes.startswith(_RTF_SIGNATURE):
        raise InputError(f"{path} is RTF, whose markup would be trained on. Save it as plain text.")
    if _ERROR_PAGE.match(first_bytes):
        raise InputError(f"{path} is a web server's error page. Download it again, or delete it.")


def _unsupported_archive_error(path: Path) -> InputError:
    return InputError(f"{path} is an archive that is not read. Unpack it, or move it out of data.path.")


def _detect_format_of_text(path: Path, text_key: str, encoding: str) -> Format:
    """Return JSON, CSV or TEXT for a file that has a text extension or an unknown one.

    A text extension demands more evidence. For JSON, that is two records or the `text_key`. For CSV, it is rows that
    match the header. A `.md` file is never CSV.
    """
    extension = format_extension(path)
    has_text_extension = extension in FORMAT_BY_EXTENSION
    preview = read_preview(path, encoding)

    if _JSON_RECORD.match(preview):
        has_records = _TWO_JSON_LINES.match(preview) or _has_json_key(preview, text_key)
        if has_records or not has_text_extension:
            return Format.JSON
    if extension == ".md" or text_key not in preview:
        return Format.TEXT

    _refuse_printed_records(path, preview, text_key)

    header = read_csv_header(path, text_key, encoding)
    has_text_column = len(header.names) > 1 and text_key in header.names
    if has_text_column and (not has_text_extension or _rows_match_header(preview, header)):
        return Format.CSV
    return Format.TEXT


def _refuse_printed_records(path: Path, preview: str, text_key: str) -> None:
    """Raise InputError if the file has one Python `repr` per line, such as `{'id': 1, 'text': 'a'}`."""
    two_python_dicts = rf"\{{'(.*, ')?{re.escape(text_key)}': .*\}}\r?\n\{{'"
    if re.match(two_python_dicts, preview):
        raise InputError(f"{path} holds Python dicts, one on each line. Write them with json.dumps, as JSON Lines.")
    if _TWO_SPARK_ROWS.match(preview):
        raise InputError(f"{path} holds Spark's rows as Python prints them. Write them with df.write.json or parquet.")


def _rows_match_header(preview: str, header: CsvHeader) -> bool:
    """Whether rows follow the header, and most of the first ones have a field for each of its names."""
    first_rows = parse_rows(preview, header, max_rows=_TABLE_ROWS - 1)
    complete_rows = [row for row in first_rows if len(row) == len(header.names)]
    return 2 * len(complete_rows) > len(first_rows)


def looks_like_table(text: str) -> bool:
    """Whether the first lines of a text all have the same number of tabs, other than as indentation."""
    lines = text.split("\n", _TABLE_ROWS)[:-1]
    tab_counts = {line.lstrip().count("\t") for line in lines}
    return len(lines) == _TABLE_ROWS and len(tab_counts) == 1 and tab_counts != {0}


def first_records_have_key(path: Path, key: str, encoding: str) -> bool:
    """Whether `key` occurs, at any depth, in the records at the start of a JSON file."""
    return _has_json_key(read_preview(path, encoding), key)


def _has_json_key(text: str, key: str) -> bool:
    return re.search(rf'"{re.escape(key)}"\s*:', text) is not None
