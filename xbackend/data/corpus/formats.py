"""What a file is, by its name and by how it begins."""

import csv
import io
import itertools
import re
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path, PurePath

from xbackend.data.corpus.compression import CODEC_ENDINGS, PARQUET_SIGNATURE, read_chunks
from xbackend.errors import InputError
from xbackend.files.text import decoded_chunks


class Format(StrEnum):
    TEXT = "text"
    JSON = "JSON"
    CSV = "CSV"
    PARQUET = "Parquet"
    ARROW = "Arrow"


@dataclass(frozen=True)
class CsvHeader:
    delimiter: str
    names: list[str]
    #: Excel's first line, such as `sep=;`, without its line end. It is empty if the file has no such line.
    delimiter_line: str = ""


FORMAT_ENDINGS = {
    **dict.fromkeys((".txt", ".text", ".md"), Format.TEXT),
    **dict.fromkeys((".jsonl", ".ndjson", ".json", ".jsonlines", ".jl"), Format.JSON),
    **dict.fromkeys((".csv", ".tsv"), Format.CSV),
    **dict.fromkeys((".parquet", ".parq", ".pq"), Format.PARQUET),
    **dict.fromkeys((".arrow", ".arrows", ".feather", ".ipc"), Format.ARROW),
}
TOKEN_ENDINGS = (".bin", ".idx")
ARCHIVE_ENDINGS = (".7z", ".rar", ".tar", ".tgz", ".zip")
#: These hold data sets, in forms that are not read.
UNREAD_ENDINGS = (
    *(".avro", ".orc", ".lance", ".vortex", ".mds", ".tfrecord", ".tfrecords", ".h5", ".hdf5", ".npy", ".npz"),
    *(".xls", ".xlsx", ".ods", ".sqlite", ".pkl", ".pickle", ".warc", ".wet", ".br", ".snappy", ".lzo", ".deflate"),
)
UNFINISHED_ENDINGS = (".incomplete", ".part", ".partial", ".crdownload", ".download", ".aria2", ".gstmp")

_ARROW_SIGNATURES = (b"ARROW1\0\0", b"\xff\xff\xff\xff")
_START_BYTES = 1 << 16
_JSON_RECORD = re.compile(r'\s*(\[\s*)?\{\s*"')
_TWO_JSON_LINES = re.compile(r'\s*\{\s*".*\}\s*\n\{\s*"')
_DELIMITER_LINE = re.compile(r'"?sep=(?P<delimiter>[\t !#-~])"?(?=[\r\n])', re.IGNORECASE)
#: This many rows of a text file must have the same number of fields for the file to count as a table.
_TABLE_ROWS = 8
_TAR_SIGNATURE_AT = 257
#: What a failed download leaves: a page of HTML, an object store's XML, or the one line of GitHub or of the hub.
_ERROR_ANSWERS = (
    rb"<(!doctype html|html).{0,500}?<title>\s*(error )?[45]\d\d\b",
    rb"(<\?xml[^>]*>\s*)?<Error>\s*<Code>",
    rb"(40[134]:? (not found|forbidden|unauthorized)|(entry|repository) not found)\s*\Z",
    rb"access to (dataset|model) \S+ is restricted",
)
_ERROR_PAGE = re.compile(rb"\s*(" + b"|".join(_ERROR_ANSWERS) + rb")", re.IGNORECASE | re.DOTALL)

_DOCUMENTATION = (
    "readme|licen[cs]es?|unlicense|copying|copyright|notice|citation|changelog|authors|contributing|contributors|"
    "code_of_conduct|datasheet|data(set)?[-_]?card|terms[-_]of[-_]use|requirements"
)
#: In small letters only the word itself counts, since `license_plates.txt` may be data and `LICENSE-MIT` is not.
_CARD_OR_LICENCE = re.compile(
    rf"(?i:{_DOCUMENTATION}|readme[-_.][a-z_-]+|licen[cs]e[-_.](mit|apache|cc|odc|gpl|bsd|data|code).*)"
    r"|([A-Z_-]+[-_])?(README|LICEN[CS]E|COPYING)([-_.].*)?"
)
_METADATA = re.compile(
    r"(dataset_infos?|dataset_dict|state|config|dataset-metadata|croissant|datapackage)\.json|dummy_data\.zip"
    r"|_(success|started|committed|metadata|common_metadata)(_\d+)?"
    r"|(md5|sha\d*|check)sums?(\.\w+)?|.*\.(md5|sha\d+|crc|lock|idx\.npy|idx\.info)",
    re.IGNORECASE,
)
_COMPUTED_BY_DATASETS = re.compile(r"cache-[0-9a-f]{16}.*\.arrow")


def uncompressed_name(path: PurePath) -> PurePath:
    if path.suffix.lower() in CODEC_ENDINGS:
        return path.with_suffix("")
    return path


def ending(path: PurePath) -> str:
    """In small letters, and without that of a compression."""
    return uncompressed_name(path).suffix.lower()


def bare_name(path: PurePath) -> str:
    """The file's name without the endings of its format and compression."""
    name = uncompressed_name(path)
    if ending(path) in (*FORMAT_ENDINGS, *ARCHIVE_ENDINGS):
        return name.stem
    return name.name


def why_no_data(path: PurePath) -> str | None:
    """What a file is whose name shows that it only accompanies data."""
    is_prose = FORMAT_ENDINGS.get(ending(path), Format.TEXT) is Format.TEXT
    if is_prose and _CARD_OR_LICENCE.fullmatch(bare_name(path)):
        return "a card or licence"
    if _METADATA.fullmatch(path.name):
        return "metadata"
    if _COMPUTED_BY_DATASETS.fullmatch(path.name):
        return "a result that the datasets library cached"
    return None


def format_of(path: Path, text_key: str, encoding: str) -> Format:
    """Records are known by their content too, so that no name gets them trained on as raw text."""
    if ending(path) in ARCHIVE_ENDINGS:
        raise _unread_archive(path)
    if ending(path) in UNREAD_ENDINGS:
        raise InputError(
            f"{path} holds data in a form that is not read. "
            "Convert it to JSON Lines or Parquet, or move it out of data.path."
        )
    by_name = FORMAT_ENDINGS.get(ending(path))
    start = next(read_chunks(path, _START_BYTES), b"")
    if start.startswith(PARQUET_SIGNATURE):
        return Format.PARQUET
    if start.startswith(_ARROW_SIGNATURES):
        return Format.ARROW
    if by_name not in (None, Format.TEXT):
        return by_name
    _refuse_what_is_no_text(path, start)
    text = _first_text(path, encoding)
    if _JSON_RECORD.match(text) and (
        by_name is None or _TWO_JSON_LINES.match(text) or starts_with_key(path, text_key, encoding)
    ):
        return Format.JSON
    if ending(path) == ".md":
        return Format.TEXT
    if re.match(rf"\{{'(.*, ')?{re.escape(text_key)}': .*\}}\r?\n\{{'", text):
        raise InputError(f"{path} holds Python dicts, one on each line. Write them with json.dumps, as JSON Lines.")
    if text_key in text:
        header = csv_header(path, text_key, encoding)
        has_text_column = len(header.names) > 1 and text_key in header.names
        if has_text_column and (by_name is None or _has_even_rows(text, header)):
            return Format.CSV
    return Format.TEXT


def _has_even_rows(start: str, header: CsvHeader) -> bool:
    """Whether rows follow the header, and most of the first ones have a field for each of its names."""
    rows = csv.reader(io.StringIO(start.removeprefix(header.delimiter_line), newline=""), delimiter=header.delimiter)
    first_rows = list(itertools.islice(filter(None, rows), 1, _TABLE_ROWS))
    even_rows = [row for row in first_rows if len(row) == len(header.names)]
    return 2 * len(even_rows) > len(first_rows)


def looks_like_table(start: str) -> bool:
    """Whether the first lines of a text all have the same number of tabs, other than as indentation."""
    lines = start.split("\n", _TABLE_ROWS)[:-1]
    tab_counts = {line.lstrip().count("\t") for line in lines}
    return len(lines) == _TABLE_ROWS and len(tab_counts) == 1 and tab_counts != {0}


def _refuse_what_is_no_text(path: Path, start: bytes) -> None:
    if start[_TAR_SIGNATURE_AT:].startswith((b"ustar\0", b"ustar  \0")):
        raise _unread_archive(path)
    if start.startswith(b"{\\rtf"):
        raise InputError(f"{path} is RTF, whose markup would be trained on. Save it as plain text.")
    if _ERROR_PAGE.match(start):
        raise InputError(f"{path} is a web server's error page. Download it again, or delete it.")


def _unread_archive(path: Path) -> InputError:
    return InputError(f"{path} is an archive that is not read. Unpack it, or move it out of data.path.")


def starts_with_key(path: Path, key: str, encoding: str) -> bool:
    """Whether the first records of a JSON file have `key`."""
    return re.search(rf'"{re.escape(key)}"\s*:', _first_text(path, encoding)) is not None


def csv_header(path: Path, text_key: str, encoding: str) -> CsvHeader:
    """Read a CSV file's first row with the delimiter that it states, or that yields `text_key`, or the usual one."""
    start = _first_text(path, encoding)
    stated = _DELIMITER_LINE.match(start)
    if stated:
        names = _first_row(start[stated.end() :], stated["delimiter"])
        return CsvHeader(stated["delimiter"], names, delimiter_line=stated[0])

    delimiters = "\t,;|" if ending(path) == ".tsv" else ",;\t|"
    headers = [CsvHeader(delimiter, _first_row(start, delimiter)) for delimiter in delimiters]
    for header in headers:
        if text_key in header.names:
            return header
    return headers[0]


def _first_row(start: str, delimiter: str) -> list[str]:
    lines = io.StringIO(start.lstrip("\r\n"), newline="")
    return next(csv.reader(lines, delimiter=delimiter), [])


def _first_text(path: Path, encoding: str) -> str:
    return next(decoded_chunks(read_chunks(path, _START_BYTES), path, encoding), "")
