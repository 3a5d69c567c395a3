"""Extracts the strings that could be file names from a text, CSV, YAML, JSON or Parquet file of unknown layout.

Nothing is looked up on disk here. For example, the line `cat.png,val` and the JSON `{"val": ["cat.png"]}` both give the
candidate `cat.png` in the validation split.
"""

import csv
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from xbackend.data.media.tables import normalize_key, read_parquet_records, read_text
from xbackend.data.split_names import split_of_cell
from xbackend.errors import InputError

JSON_EXTENSIONS = (".json", ".jsonl", ".ndjson")
_DELIMITER_BY_EXTENSION = {".csv": ",", ".tsv": "\t"}

#: Only the beginning of a larger table is read. The annotations of a detection data set can take gigabytes.
_MAX_TABLE_BYTES = 64 << 20
_EXCERPT_BYTES = 1 << 20
_EXCERPT_ROWS = 1000

#: Matches CSV delimiters, double quotes and brackets, and YAML's `key: `, `key:` and leading `- `.
_FIELD_SEPARATOR = re.compile(r"""[\t,;|"\[\]{}]|: |:$|^\s*- """)
#: Matches the class numbers that follow a name in a classification list, as in `2008_000008 -1`.
_TRAILING_NUMBERS = re.compile(r"(?<=\S)(?: +-?[\d.]+)+$")
#: Matches JSON keys such as `image_id`, whose value may be a file name without an extension.
_NAME_KEY = re.compile(r"(?:id|key|name|file|image|img|video|clip|path)s?$", re.IGNORECASE)
#: Matches JSON keys such as `data_split` and `subset`, whose value may be the name of a split.
_SPLIT_KEY = re.compile(r"split|^(?:set|subset|partition|phase|fold)$", re.IGNORECASE)


@dataclass(frozen=True)
class NameCandidate:
    """A string in a table that may be the name of a file."""

    name: str
    #: The split that the table's content assigns to the name, or None if it assigns none.
    split: str | None
    #: The JSON object or CSV row that has the name as one of its values, if there is one.
    record: Mapping[str, object] | None = None


def read_name_candidates(table: Path, extensions: tuple[str, ...]) -> Iterator[NameCandidate]:
    """Yield each string in `table` that could be a file name. An unreadable table yields nothing.

    `extensions` are the lower-case extensions that identify a string as a file name, wherever it appears.
    """
    if not table.is_file() or not os.access(table, os.R_OK):
        return

    extension = table.suffix.lower()
    is_large = table.stat().st_size > _MAX_TABLE_BYTES
    if extension == ".parquet":
        yield from _scan_parquet(table, extensions, is_large=is_large)
        return

    text = _read_leniently(table, is_large=is_large)
    documents = _parse_json_or_json_lines(text) if extension in JSON_EXTENSIONS else None
    if documents is None:
        yield from _scan_lines(text, extensions, delimiter=_DELIMITER_BY_EXTENSION.get(extension))
    else:
        yield from _scan_json(documents, extensions, split=None)


def _read_leniently(table: Path, *, is_large: bool) -> str:
    """Return the table's text, or its start if it `is_large`. Bytes that are not UTF-8 decode as in file names."""
    if is_large:
        with table.open("rb") as file:
            return os.fsdecode(file.read(_EXCERPT_BYTES))
    try:
        return read_text(table, "utf-8")
    except InputError:
        return os.fsdecode(table.read_bytes())


def _scan_parquet(table: Path, extensions: tuple[str, ...], *, is_large: bool) -> Iterator[NameCandidate]:
    """Yield the candidates in each row of a Parquet file, or only in its first rows if it `is_large`."""
    try:
        for number, values in read_parquet_records(table):
            yield from _scan_json(dict(values), extensions, split=None, keys_may_be_names=False)
            if is_large and number > _EXCERPT_ROWS:
                return
    except InputError:
        return


def _parse_json_or_json_lines(text: str) -> object:
    """Return the parsed JSON, or a list for JSON Lines, or None if the text is neither."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        pass
    try:
        return [json.loads(line) for line in text.split("\n") if line.strip()]
    except (ValueError, RecursionError):
        return None


def _scan_json(
    value: object, extensions: tuple[str, ...], split: str | None, *, keys_may_be_names: bool = True
) -> Iterator[NameCandidate]:
    """Yield the candidates in a JSON value, recursively.

    Args:
        value: The parsed JSON. In a list that belongs to a split, integers count as names: `{"val": [1, 2]}`.
        extensions: The extensions that identify a string as a file name.
        split: The split that the enclosing JSON assigns to everything in `value`, or None.
        keys_may_be_names: Whether the keys of `value` may be file names. That is so at the top level, and directly
            under a key such as `val`.
    """
    if isinstance(value, str):
        yield NameCandidate(value, split)
    elif isinstance(value, list):
        for entry in value:
            if split and isinstance(entry, int):
                yield NameCandidate(str(entry), split)
            yield from _scan_json(entry, extensions, split, keys_may_be_names=False)
    elif isinstance(value, dict):
        yield from _scan_json_object(
            value, extensions, _read_split_field(value) or split, keys_may_be_names=keys_may_be_names
        )


def _scan_json_object(
    record: dict[str, object], extensions: tuple[str, ...], split: str | None, *, keys_may_be_names: bool
) -> Iterator[NameCandidate]:
    """Yield the candidates in a JSON object. The arguments are those of `_scan_json`. The layouts are:

    - A record: `{"image_id": "cat", "split": "val"}`. A string counts if its key or its extension suggests a file.
    - A map from files: `{"cat.png": "val"}` or `{"cat.png": {"split": "val"}}`.
    - A map from splits: `{"train": ["cat.png"], "val": ["dog.png"]}`.
    """
    for key, value in record.items():
        split_of_key = split_of_cell(key)
        if keys_may_be_names and not split_of_key:
            yield NameCandidate(key, split_of_cell(value) or _read_split_field(value) or split)

        if isinstance(value, str):
            is_name_field = not keys_may_be_names and _NAME_KEY.search(key) is not None
            if is_name_field or value.lower().endswith(extensions):
                yield NameCandidate(value, split, record)
        elif split_of_key:
            yield from _scan_json(value, extensions, split_of_key)
        else:
            # In a list of tags or classes, only a string with one of the extensions can be a file name.
            is_list_of_words = isinstance(value, list) and not _NAME_KEY.search(key)
            for candidate in _scan_json(value, extensions, split, keys_may_be_names=False):
                if not is_list_of_words or candidate.name.lower().endswith(extensions):
                    yield candidate


def _read_split_field(record: object) -> str | None:
    """Return the split in an object such as `{"split": "test"}`, or None if `record` has no such field."""
    if not isinstance(record, dict):
        return None
    for key, value in record.items():
        if _SPLIT_KEY.search(key) and split_of_cell(value):
            return split_of_cell(value)
    return None


def _scan_lines(text: str, extensions: tuple[str, ...], *, delimiter: str | None) -> Iterator[NameCandidate]:
    """Yield the candidates in a line-based table, such as plain text, CSV or YAML.

    A line yields each field that has one of the `extensions`, or else its first field. Its split comes from another
    field, as in `cat.png,val`, or else from the last heading, such as `val:` or `[test]`.

    With a `delimiter`, the first line is read as a header, and each candidate's `record` has its line by column.
    """
    any_extension = "|".join(map(re.escape, extensions))
    leading_file_name = re.compile(rf".+?(?:{any_extension})(?=$|[\s#:'])", re.IGNORECASE)

    header = text.partition("\n")[0]
    columns = list(map(normalize_key, _parse_csv_line(header, delimiter)))

    heading_split = None
    for line in text.splitlines():
        fields = [field.strip(" '") for field in _FIELD_SEPARATOR.split(line.rstrip())]
        fields = list(filter(None, fields))
        if not fields:
            continue

        # Punctuation distinguishes a heading such as `val:` or `[test]` from a file that is named `test`.
        is_punctuated_word = len(fields) == 1 and fields[0] != line.strip()
        if is_punctuated_word and split_of_cell(fields[0]):
            heading_split = split_of_cell(fields[0])
            continue

        # The whole line may be one name that contains separators, such as `cat, asleep [1].png`.
        if len(fields) > 1 and line.rstrip().lower().endswith(extensions):
            yield NameCandidate(line.strip(), heading_split)

        names, other_fields = _separate_file_names(fields, leading_file_name)
        if not names:
            names = [_TRAILING_NUMBERS.sub("", fields[0])]

        split = _find_first_split(other_fields) or heading_split
        record = dict(zip(columns, _parse_csv_line(line, delimiter), strict=False))
        for name in names:
            yield NameCandidate(name, split, record)


def _find_first_split(fields: Sequence[str]) -> str | None:
    """Return the split that the first field such as `val` or `train` names, or None if there is no such field."""
    for field in fields:
        split = split_of_cell(field)
        if split:
            return split
    return None


def _separate_file_names(fields: Sequence[str], leading_file_name: re.Pattern[str]) -> tuple[list[str], list[str]]:
    """Separate the file names from all other text: `["a.png val", "3"]` gives `(["a.png"], [" val", "3"])`."""
    names = []
    other_fields = []
    for field in fields:
        name = leading_file_name.match(field)
        if name:
            names.append(name[0])
            other_fields.append(field[name.end() :])
        else:
            other_fields.append(field)
    return names, other_fields


def _parse_csv_line(line: str, delimiter: str | None) -> list[str]:
    """Return the cells of one line of a CSV file. There are none without a `delimiter`, or if it does not parse."""
    if delimiter is None:
        return []
    try:
        return next(csv.reader([line], delimiter=delimiter), [])
    except csv.Error:
        return []
