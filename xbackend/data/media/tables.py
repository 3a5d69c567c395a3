"""Reading manifests and list files as people and spreadsheets save them."""

import csv
import io
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from xbackend.data.media.caption_encoding import decode_captions
from xbackend.errors import InputError
from xbackend.files.text import undecodable

#: A line's number, and its values under their plain names.
Record = tuple[int, Mapping[str, Any]]
#: A line's number and its text.
Line = tuple[int, str]
_DELIMITERS = ",;\t|"
#: Titles and notes may stand above the header.
_HEADER_WITHIN = 20
_PARQUET_ROWS = 256


def plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def read_text(path: Path, encoding: str | None) -> str:
    """With `\\n` for every kind of line end. `encoding` is None where the job states none."""
    try:
        text = decode_captions(path.read_bytes(), path, encoding)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise undecodable(f"{path}:{line}", encoding or "utf-8")
    return re.sub("\r+\n|\r", "\n", text).rstrip("\x1a")


def read_lines(path: Path, encoding: str | None) -> list[tuple[int, str]]:
    """Those that are not blank, with their numbers."""
    lines = read_text(path, encoding).split("\n")
    return [(number, line.strip()) for number, line in enumerate(lines, 1) if line.strip()]


def json_records(path: Path, encoding: str | None) -> Iterator[Record]:
    """JSON Lines, or one array, whose entries are then counted in place of lines."""
    lines = read_lines(path, encoding)
    entries: Iterable[tuple[int, object]]
    if lines and lines[0][1].startswith("["):
        entries = enumerate(parse_json(path, read_text(path, encoding)), 1)
    else:
        entries = ((number, parse_json(path, line, number)) for number, line in lines)
    for number, entry in entries:
        if not isinstance(entry, dict):
            raise InputError(
                f'{path}:{number}: an entry must be an object, like {{"path": "a.mp4", "text": "A cat."}}.'
            )
        yield number, _plain_record(entry)


def parquet_records(path: Path) -> Iterator[Record]:
    """Rows are counted in place of lines."""
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(_PARQUET_ROWS)
        entries = (entry for batch in batches for entry in batch.to_pylist())
        yield from enumerate(map(_plain_record, entries), 1)
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path} cannot be read as Parquet: {error}") from None


def _plain_record(entry: Mapping[str, Any]) -> dict[str, Any]:
    """pandas writes a missing value as NaN."""
    return {
        plain(key): None if isinstance(value, float) and math.isnan(value) else value for key, value in entry.items()
    }


def parse_json(path: Path, text: str, first_line: int = 1) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        hint = " Write a backslash twice, or use / in paths." if "escape" in error.msg else ""
        raise InputError(f"{path}:{first_line + error.lineno - 1}: not valid JSON: {error.msg}.{hint}") from None


def csv_records(path: Path, encoding: str | None, names_files: Callable[[str], bool]) -> Iterator[Record]:
    """The header is the first row with a column that `names_files`, and decides the delimiter."""
    lines = read_text(path, encoding).split("\n")
    above, delimiter, header = _header(path, lines, names_files)
    if twice := [name for name in header if name and header.count(name) > 1]:
        raise InputError(f"{path}:{above + 1}: two columns are named {twice[0]}. Rename one.")
    body = io.StringIO("\n".join(lines[above + 1 :]))
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=True)
    number = above + 2
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells[len(header) :]):
                raise InputError(
                    f"{path}:{number}: this row has {len(cells)} fields, but the header {len(header)}. "
                    f"Put a caption that contains {delimiter!r} in double quotes."
                )
            if any(cells) and [plain(cell) for cell in cells[: len(header)]] != header:
                yield number, dict(zip(header, cells + [""] * len(header), strict=False))
            number = above + 2 + reader.line_num
    except csv.Error as error:
        raise InputError(
            f"{path}:{number}: the quotes do not match ({error}). Put the caption in double quotes, and write each "
            "one inside it twice."
        ) from None


def _header(path: Path, lines: list[str], names_files: Callable[[str], bool]) -> tuple[int, str, list[str]]:
    filled = [index for index, line in enumerate(lines[: 50 * _HEADER_WITHIN]) if line.strip(f" {_DELIMITERS}")]
    for index in filled[:_HEADER_WITHIN]:
        readings = {
            d: next(csv.reader([lines[index][:10_000]], delimiter=d, skipinitialspace=True)) for d in _DELIMITERS
        }
        delimiter = max(readings, key=lambda d: len(readings[d]))
        header = [plain(name) for name in readings[delimiter]]
        if any(map(names_files, header)):
            while not header[-1]:
                header.pop()
            return index, delimiter, header
    first = f" It begins with `{lines[filled[0]][:80]}`." if filled else " It is empty."
    raise InputError(
        f"{path} has no header that names a column of files.{first} Start it with `path,text`, or set data.file_key."
    )
