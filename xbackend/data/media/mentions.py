"""Finds the images and videos that a list or a table names, without knowing its layout in advance.

The table may be plain text, CSV, YAML, JSON or Parquet. `split_lists` uses this to read files such as `val.txt`, and
`missed_captions` to detect unread caption tables. `read_mentions` works in two steps: it extracts every string that
could be a file name (a "candidate"), and keeps those that a `MediaIndex` finds on disk (the "mentions").

A "tail" is the last components of a path, such as `("cats", "a.png")`. `split_of_cell` and `split_named_exactly` map a
word such as `val` or `train` to the name of its split, and return None for any other text.
"""

import csv
import functools
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from xbackend.data.media.formats import MEDIA_EXTENSIONS
from xbackend.data.media.paths import fold_case, without_extension
from xbackend.data.media.tables import normalize_key, parquet_records, read_text
from xbackend.data.split_names import split_named_exactly, split_of_cell
from xbackend.errors import InputError

_JSON_EXTENSIONS = (".json", ".jsonl", ".ndjson")
TABLE_EXTENSIONS = (*_JSON_EXTENSIONS, ".txt", ".lst", ".list", ".csv", ".tsv", ".yaml", ".yml", ".parquet", ".token")
_DELIMITER_BY_EXTENSION = {".csv": ",", ".tsv": "\t"}

#: A larger table, such as the outlines of a detection data set, is judged by its first lines.
_LARGEST_TABLE_BYTES = 64 << 20
_EXCERPT_BYTES = 1 << 20
_EXCERPT_ROWS = 1000

_FIELD_SEPARATOR = re.compile(r"""[\t,;|"\[\]{}]|: |:$|^\s*- """)
#: In a list of a classification data set, numbers follow each name, as in `2008_000008 -1`.
_TRAILING_NUMBERS = re.compile(r"(?<=\S)(?: +-?[\d.]+)+$")
#: A JSON value under such a key may be a file's name without its extension.
_NAME_KEY = re.compile(r"(?:id|key|name|file|image|img|video|clip|path)s?$", re.IGNORECASE)
_SPLIT_KEY = re.compile(r"split|^(?:set|subset|partition|phase|fold)$", re.IGNORECASE)


@dataclass(frozen=True)
class Mention:
    """A name in a table, resolved to the `files` that it matches. A folder's name matches all files in the folder."""

    files: Sequence[Path]
    #: The split that the table's content assigns, as in `a.png,test` or `{"test": ["a.png"]}`. None if it assigns none.
    split: str | None
    #: Whether the table writes a folder before the name, and the files are in no folder of that name.
    is_in_other_folder: bool = False
    #: The JSON object, or the row of a CSV file, that has the name as one of its values, if there is one.
    record: Mapping[str, object] | None = None


@dataclass(frozen=True)
class _Candidate:
    """A text in a table that may be the name of a file."""

    name: str
    split: str | None
    record: Mapping[str, object] | None = None


class MediaIndex:
    """The images and videos below a folder, looked up by any tail of their paths, with or without the extension.

    `endings` are the lower-case extensions of the files to index. A text corpus passes those of its own formats.
    """

    def __init__(self, root: Path, files: Iterable[Path], endings: tuple[str, ...] = MEDIA_EXTENSIONS) -> None:
        self.endings = endings
        self._root = root
        self._files = [file for file in files if file.suffix.lower() in endings]
        #: A cache for `_nearest`: for each ambiguous `(is_folder, tail)`, the matching files below each folder.
        self._matches_by_folder: dict[tuple[bool, tuple[str, ...]], dict[Path, list[Path]]] = {}

    def is_sidecar(self, path: Path) -> bool:
        """Return whether `path` goes with a single image or video, as `cat.txt` or `cat.info.json` with `cat.mp4`."""
        stem = without_extension(path)
        if fold_case(stem) in self._full_stems or fold_case(without_extension(stem)) in self._full_stems:
            return True

        # `labels/cat.txt` goes with `images/cat.jpg`, but `test.txt` does not go with `images/test.jpg`.
        name = without_extension(path.name)
        return (fold_case(name),) in self._files_by_tail and split_named_exactly(name) is None

    def has_media_below(self, folder: Path) -> bool:
        return folder in self._folders

    def find(self, name: str, *, near: Path, finds_folders: bool = False) -> list[Path]:
        """Return the files that match the path `name`, written in the table at `near`, or an empty list.

        The longest matching tail wins, so `/old/disk/cats/a.png` finds `cats/a.png`. If several files match, those
        closest to the table are returned. With `finds_folders`, `name` may also be a folder, which matches all its
        files.
        """
        parts = _written_parts(name)

        # The table may have been written elsewhere, so its leading folders need not exist here.
        for start in range(len(parts)):
            tail = parts[start:]
            if tail in self._files_by_tail:
                return self._nearest(tail, near, is_folder=False)
            if finds_folders and tail in self._files_by_folder_tail:
                return self._nearest(tail, near, is_folder=True)
            if split_named_exactly(parts[start]):
                break  # A missing `test/1.png` is not `train/1.png`.
        return []

    def _nearest(self, tail: tuple[str, ...], table: Path, *, is_folder: bool) -> list[Path]:
        """Return those of the files that fit `tail` which share the most leading folders with `table`."""
        index = self._files_by_folder_tail if is_folder else self._files_by_tail
        files = index[tail]
        if len(files) == 1:
            return files

        if (is_folder, tail) not in self._matches_by_folder:
            self._matches_by_folder[is_folder, tail] = _group_by_ancestor(files)
        files_by_folder = self._matches_by_folder[is_folder, tail]

        for folder in table.parents:
            if folder in files_by_folder:
                return files_by_folder[folder]
        return files

    @functools.cached_property
    def _folders(self) -> set[Path]:
        folders: set[Path] = set()
        for parent in {file.parent for file in self._files}:
            folders.update((parent, *parent.parents))
        return folders

    @functools.cached_property
    def _full_stems(self) -> set[str]:
        return {fold_case(without_extension(file)) for file in self._files}

    @functools.cached_property
    def _files_by_tail(self) -> dict[tuple[str, ...], list[Path]]:
        """The index that has `cats/a.png` under ("cats", "a.png"), ("cats", "a"), ("a.png",) and ("a",)."""
        index = defaultdict(list)
        for file in self._files:
            *folders, name = self._parts(file)
            for start in range(len(folders) + 1):
                index[*folders[start:], name].append(file)
                index[*folders[start:], without_extension(name)].append(file)
        return index

    @functools.cached_property
    def _files_by_folder_tail(self) -> dict[tuple[str, ...], list[Path]]:
        """The index that has `clips/bear/0.png` under ("clips", "bear") and ("bear",)."""
        index = defaultdict(list)
        for file in self._files:
            folders = self._parts(file)[:-1]
            for start in range(len(folders)):
                index[folders[start:]].append(file)
        return index

    def _parts(self, file: Path) -> tuple[str, ...]:
        """Return the case-folded names on the way from the root to `file`."""
        return tuple(map(fold_case, file.parts[len(self._root.parts) :]))


def read_mentions(table: Path, index: MediaIndex, *, finds_folders: bool = False) -> list[Mention]:
    """Return the images and videos that `table` names. The result is empty for a table that cannot be read.

    If any name with an extension (`cat.png`) matches, only such names are returned. Names without one (`cat`) count
    only if at least half of them match a file, since a word in a list of prompts can equal a file's name by chance.
    """
    full_names = []
    bare_names = []
    bare_candidate_count = 0
    for candidate in _candidates(table, index.endings):
        files = index.find(candidate.name, near=table, finds_folders=finds_folders)
        has_extension = candidate.name.lower().endswith(index.endings)
        if not has_extension:
            bare_candidate_count += 1
        if not files:
            continue

        is_in_other_folder = _is_in_other_folder(candidate.name, files[0], table)
        mention = Mention(files, candidate.split, is_in_other_folder=is_in_other_folder, record=candidate.record)
        if has_extension:
            full_names.append(mention)
        else:
            bare_names.append(mention)

    if full_names:
        return full_names

    # A word may be a file's stem by chance, as in a list of prompts beside `cat.png`.
    is_list_of_names = 2 * len(bare_names) >= bare_candidate_count
    return bare_names if is_list_of_names else []


def _candidates(table: Path, extensions: tuple[str, ...]) -> Iterator[_Candidate]:
    """Yield every text in `table` that stands where a file's name could."""
    if not table.is_file() or not os.access(table, os.R_OK):
        return

    extension = table.suffix.lower()
    is_large = table.stat().st_size > _LARGEST_TABLE_BYTES
    if extension == ".parquet":
        yield from _parquet_candidates(table, extensions, is_large=is_large)
        return

    text = _text_of(table, is_large=is_large)
    documents = _json_documents(text) if extension in _JSON_EXTENSIONS else None
    if documents is None:
        yield from _line_candidates(text, extensions, delimiter=_DELIMITER_BY_EXTENSION.get(extension))
    else:
        yield from _json_candidates(documents, extensions, split=None)


def _text_of(table: Path, *, is_large: bool) -> str:
    """Return the text of a table. One that does not decode is searched as file names are stored, in raw bytes."""
    if is_large:
        with table.open("rb") as file:
            return os.fsdecode(file.read(_EXCERPT_BYTES))
    try:
        return read_text(table, "utf-8")
    except InputError:
        return os.fsdecode(table.read_bytes())


def _parquet_candidates(table: Path, extensions: tuple[str, ...], *, is_large: bool) -> Iterator[_Candidate]:
    """Yield the candidates in each row of a Parquet file, or only in its first rows if it `is_large`."""
    try:
        for number, values in parquet_records(table):
            yield from _json_candidates(dict(values), extensions, split=None, are_keys_names=False)
            if is_large and number > _EXCERPT_ROWS:
                return
    except InputError:
        return


def _json_documents(text: str) -> object:
    """Return the parsed JSON, or a list for JSON Lines, or None if the text is neither."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        pass
    try:
        return [json.loads(line) for line in text.split("\n") if line.strip()]
    except (ValueError, RecursionError):
        return None


def _json_candidates(
    value: object, extensions: tuple[str, ...], split: str | None, *, are_keys_names: bool = True
) -> Iterator[_Candidate]:
    """Yield the candidates in a JSON value, recursively.

    Args:
        value: The parsed JSON. In a list that belongs to a split, integers count as names: `{"val": [1, 2]}`.
        extensions: The extensions that identify a string as a file name.
        split: The split that the enclosing JSON assigns to everything in `value`, or None.
        are_keys_names: Whether the keys of `value` may be file names. This holds at the top level and directly under a
            split's key.
    """
    if isinstance(value, str):
        yield _Candidate(value, split)
    elif isinstance(value, list):
        for entry in value:
            if split and isinstance(entry, int):
                yield _Candidate(str(entry), split)
            yield from _json_candidates(entry, extensions, split, are_keys_names=False)
    elif isinstance(value, dict):
        yield from _object_candidates(
            value, extensions, _split_of_object(value) or split, are_keys_names=are_keys_names
        )


def _object_candidates(
    record: dict[str, object], extensions: tuple[str, ...], split: str | None, *, are_keys_names: bool
) -> Iterator[_Candidate]:
    """Yield the candidates in a JSON object. The arguments are those of `_json_candidates`. The layouts are:

    - A record: `{"image_id": "cat", "split": "val"}`. A string counts if its key or its extension suggests a file.
    - A map from files: `{"cat.png": "val"}` or `{"cat.png": {"split": "val"}}`.
    - A map from splits: `{"train": ["cat.png"], "val": ["dog.png"]}`.
    """
    for key, value in record.items():
        split_of_key = split_of_cell(key)
        if are_keys_names and not split_of_key:
            yield _Candidate(key, split_of_cell(value) or _split_of_object(value) or split)

        if isinstance(value, str):
            is_name_field = not are_keys_names and _NAME_KEY.search(key) is not None
            if is_name_field or value.lower().endswith(extensions):
                yield _Candidate(value, split, record)
        elif split_of_key:
            yield from _json_candidates(value, extensions, split_of_key)
        else:
            # In a list of tags or classes, only a text with a media extension can be a file.
            is_list_of_words = isinstance(value, list) and not _NAME_KEY.search(key)
            for candidate in _json_candidates(value, extensions, split, are_keys_names=False):
                if not is_list_of_words or candidate.name.lower().endswith(extensions):
                    yield candidate


def _split_of_object(record: object) -> str | None:
    """Return the split that a JSON object gives itself, as in `{"split": "test"}`."""
    if not isinstance(record, dict):
        return None
    for key, value in record.items():
        if _SPLIT_KEY.search(key) and split_of_cell(value):
            return split_of_cell(value)
    return None


def _line_candidates(text: str, extensions: tuple[str, ...], *, delimiter: str | None) -> Iterator[_Candidate]:
    """Yield the candidates in a line-based table, such as plain text, CSV or YAML.

    A line yields each field that has one of the `extensions`, or else its first field. Its split comes from another
    field, as in `cat.png,val`, or else from the last heading, such as `val:` or `[test]`.

    With a `delimiter`, the first line is read as a header, and each candidate's `record` has its line by column.
    """
    any_extension = "|".join(map(re.escape, extensions))
    leading_file_name = re.compile(rf".+?(?:{any_extension})(?=$|[\s#:'])", re.IGNORECASE)

    header = text.partition("\n")[0]
    columns = list(map(normalize_key, _cells(header, delimiter)))

    section = None
    for line in text.splitlines():
        fields = [field.strip(" '") for field in _FIELD_SEPARATOR.split(line.rstrip())]
        fields = list(filter(None, fields))
        if not fields:
            continue

        # A line such as `val:` or `[test]` heads the lines below it.
        if len(fields) == 1 and fields[0] != line.strip() and split_of_cell(fields[0]):
            section = split_of_cell(fields[0])
            continue

        # In a plain list, a name may have the characters that separate the fields of a table.
        if len(fields) > 1 and line.rstrip().lower().endswith(extensions):
            yield _Candidate(line.strip(), section)

        names, other_fields = _separate_file_names(fields, leading_file_name)
        split = next(filter(None, map(split_of_cell, other_fields)), section)
        record = dict(zip(columns, _cells(line, delimiter), strict=False))
        for name_in_line in names or [_TRAILING_NUMBERS.sub("", fields[0])]:
            yield _Candidate(name_in_line, split, record)


def _separate_file_names(fields: Sequence[str], leading_file_name: re.Pattern[str]) -> tuple[list[str], list[str]]:
    """Return the file names that start any of `fields`, and the rest of each field: `a.png val` gives both parts."""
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


def _cells(line: str, delimiter: str | None) -> list[str]:
    """Return the cells of one line of a CSV file. There are none without a `delimiter`, or if it does not parse."""
    if delimiter is None:
        return []
    try:
        return next(csv.reader([line], delimiter=delimiter), [])
    except csv.Error:
        return []


def _written_parts(name: str) -> tuple[str, ...]:
    """Return the case-folded names in a path that was written on any system."""
    parts = re.split(r"[\\/]", fold_case(name))
    return tuple(part for part in parts if part not in ("", ".", ".."))


def _is_in_other_folder(name: str, file: Path, table: Path) -> bool:
    """Return whether the path `name`, written in `table`, puts `file` in a different folder than it is really in.

    For example, `val2017/1.png` matches `train2017/1.png` by its name alone, and probably means another file.
    """
    parts = _written_parts(name)
    if len(parts) == 1:
        return False

    # The last part is the file, with or without its extension, or else the file's folder.
    local_path = Path(fold_case(os.path.abspath(file)))
    if parts[-1] not in (local_path.name, local_path.stem):
        local_path = local_path.parent
    if local_path.parent.name == parts[-2]:
        return False

    # A link gives one folder two names.
    written_path = table.parent / name
    return not (os.path.exists(written_path) and written_path.samefile(file))


def _group_by_ancestor(files: Iterable[Path]) -> dict[Path, list[Path]]:
    """Return the files below each folder, at any depth."""
    files_by_folder = defaultdict(list)
    for file in files:
        for folder in file.parents:
            files_by_folder[folder].append(file)
    return files_by_folder
