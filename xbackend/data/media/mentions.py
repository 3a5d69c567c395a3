"""Finds the images and videos that a list or a table names, whatever its layout, and the split that it gives each."""

import csv
import functools
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from xbackend.data.media.formats import MEDIA_ENDINGS
from xbackend.data.media.paths import fold_case, without_ending
from xbackend.data.media.tables import normalize_key, parquet_records, read_text
from xbackend.data.split_names import split_named_exactly, split_of_cell
from xbackend.errors import InputError

_JSON_ENDINGS = (".json", ".jsonl", ".ndjson")
TABLE_ENDINGS = (*_JSON_ENDINGS, ".txt", ".lst", ".list", ".csv", ".tsv", ".yaml", ".yml", ".parquet", ".token")
_DELIMITER_BY_ENDING = {".csv": ",", ".tsv": "\t"}

#: A larger table, such as the outlines of a detection data set, is judged by its first lines.
_LARGEST_TABLE_BYTES = 64 << 20
_EXCERPT_BYTES = 1 << 20
_EXCERPT_ROWS = 1000

_FIELD_SEPARATOR = re.compile(r"""[\t,;|"\[\]{}]|: |:$|^\s*- """)
#: In a list of a classification data set, numbers follow each name, as in `2008_000008 -1`.
_TRAILING_NUMBERS = re.compile(r"(?<=\S)(?: +-?[\d.]+)+$")
#: A JSON value under such a key may be a file's name without its ending.
_NAME_KEY = re.compile(r"(?:id|key|name|file|image|img|video|clip|path)s?$", re.IGNORECASE)
_SPLIT_KEY = re.compile(r"split|^(?:set|subset|partition|phase|fold)$", re.IGNORECASE)


@dataclass(frozen=True)
class Mention:
    """A file or folder that a table names."""

    files: Sequence[Path]
    #: The split that the table's own content gives it, as in `a.png,test` or `{"test": ["a.png"]}`.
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
    """The images and videos below a folder, looked up by any tail of their paths, with or without the ending.

    A text corpus passes the `endings` of its own files, in small letters.
    """

    def __init__(self, root: Path, files: Iterable[Path], endings: tuple[str, ...] = MEDIA_ENDINGS) -> None:
        self.endings = endings
        self._root = root
        self._files = [file for file in files if file.suffix.lower() in endings]
        #: For each tail that fits several files, those files by every folder above them. It is filled on demand.
        self._namesakes_by_folder: dict[tuple[bool, tuple[str, ...]], dict[Path, list[Path]]] = {}

    def is_sidecar(self, path: Path) -> bool:
        """Return whether `path` goes with a single image or video, as `cat.txt` or `cat.info.json` with `cat.mp4`."""
        stem = without_ending(path)
        if fold_case(stem) in self._full_stems or fold_case(without_ending(stem)) in self._full_stems:
            return True

        # `labels/cat.txt` goes with `images/cat.jpg`, but `test.txt` does not go with `images/test.jpg`.
        name = without_ending(path.name)
        return (fold_case(name),) in self._files_by_tail and split_named_exactly(name) is None

    def has_media_below(self, folder: Path) -> bool:
        return folder in self._folders

    def find(self, name: str, *, near: Path, finds_folders: bool = False) -> list[Path]:
        """Return the files that `name` means in a table at `near`. Of several that fit, the nearest are meant."""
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

        if (is_folder, tail) not in self._namesakes_by_folder:
            self._namesakes_by_folder[is_folder, tail] = _group_by_ancestor(files)
        files_by_folder = self._namesakes_by_folder[is_folder, tail]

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
        return {fold_case(without_ending(file)) for file in self._files}

    @functools.cached_property
    def _files_by_tail(self) -> dict[tuple[str, ...], list[Path]]:
        """The index that has `cats/a.png` under ("cats", "a.png"), ("cats", "a"), ("a.png",) and ("a",)."""
        index = defaultdict(list)
        for file in self._files:
            *folders, name = self._parts(file)
            for start in range(len(folders) + 1):
                index[*folders[start:], name].append(file)
                index[*folders[start:], without_ending(name)].append(file)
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
    """Return the images and videos that `table` names. A table that cannot be read names none."""
    full_names = []
    bare_names = []
    bare_candidate_count = 0
    for candidate in _candidates(table, index.endings):
        files = index.find(candidate.name, near=table, finds_folders=finds_folders)
        has_ending = candidate.name.lower().endswith(index.endings)
        if not has_ending:
            bare_candidate_count += 1
        if not files:
            continue

        is_in_other_folder = _is_in_other_folder(candidate.name, files[0], table)
        mention = Mention(files, candidate.split, is_in_other_folder=is_in_other_folder, record=candidate.record)
        if has_ending:
            full_names.append(mention)
        else:
            bare_names.append(mention)

    if full_names:
        return full_names

    # A word may be a file's stem by chance, as in a list of prompts beside `cat.png`.
    is_list_of_names = 2 * len(bare_names) >= bare_candidate_count
    return bare_names if is_list_of_names else []


def _candidates(table: Path, endings: tuple[str, ...]) -> Iterator[_Candidate]:
    """Yield every text in `table` that stands where a file's name could."""
    if not table.is_file() or not os.access(table, os.R_OK):
        return

    ending = table.suffix.lower()
    is_large = table.stat().st_size > _LARGEST_TABLE_BYTES
    if ending == ".parquet":
        yield from _parquet_candidates(table, endings, is_large=is_large)
        return

    text = _text_of(table, is_large=is_large)
    documents = _json_documents(text) if ending in _JSON_ENDINGS else None
    if documents is None:
        yield from _line_candidates(text, endings, delimiter=_DELIMITER_BY_ENDING.get(ending))
    else:
        yield from _json_candidates(documents, endings, split=None)


def _text_of(table: Path, *, is_large: bool) -> str:
    """Return the text of a table. One that does not decode is searched as file names are stored, in raw bytes."""
    if is_large:
        with table.open("rb") as file:
            return os.fsdecode(file.read(_EXCERPT_BYTES))
    try:
        return read_text(table, "utf-8")
    except InputError:
        return os.fsdecode(table.read_bytes())


def _parquet_candidates(table: Path, endings: tuple[str, ...], *, is_large: bool) -> Iterator[_Candidate]:
    try:
        for number, values in parquet_records(table):
            yield from _json_candidates(dict(values), endings, split=None, are_keys_names=False)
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
    value: object, endings: tuple[str, ...], split: str | None, *, are_keys_names: bool = True
) -> Iterator[_Candidate]:
    """Yield the candidates in a JSON value that belongs to `split`. Only the keys at the top may be names of files."""
    if isinstance(value, str):
        yield _Candidate(value, split)
    elif isinstance(value, list):
        for entry in value:
            if split and isinstance(entry, int):
                yield _Candidate(str(entry), split)
            yield from _json_candidates(entry, endings, split, are_keys_names=False)
    elif isinstance(value, dict):
        yield from _object_candidates(value, endings, _split_of_object(value) or split, are_keys_names=are_keys_names)


def _object_candidates(
    record: dict[str, object], endings: tuple[str, ...], split: str | None, *, are_keys_names: bool
) -> Iterator[_Candidate]:
    """Yield the candidates in a JSON object, which is a record, a map from files, or a map from splits."""
    for key, value in record.items():
        split_of_key = split_of_cell(key)
        if are_keys_names and not split_of_key:
            yield _Candidate(key, split_of_cell(value) or _split_of_object(value) or split)

        if isinstance(value, str):
            is_name_field = not are_keys_names and _NAME_KEY.search(key) is not None
            if is_name_field or value.lower().endswith(endings):
                yield _Candidate(value, split, record)
        elif split_of_key:
            yield from _json_candidates(value, endings, split_of_key)
        else:
            # In a list of tags or classes, only a text with a media ending can be a file.
            is_list_of_words = isinstance(value, list) and not _NAME_KEY.search(key)
            for candidate in _json_candidates(value, endings, split, are_keys_names=False):
                if not is_list_of_words or candidate.name.lower().endswith(endings):
                    yield candidate


def _split_of_object(record: object) -> str | None:
    """Return the split that a JSON object gives itself, as in `{"split": "test"}`."""
    if not isinstance(record, dict):
        return None
    for key, value in record.items():
        if _SPLIT_KEY.search(key) and split_of_cell(value):
            return split_of_cell(value)
    return None


def _line_candidates(text: str, endings: tuple[str, ...], *, delimiter: str | None) -> Iterator[_Candidate]:
    """Yield each field that has one of the `endings`, or else the first field of its line.

    With a `delimiter`, the first line is taken for a header, and each candidate has its line as a record.
    """
    any_ending = "|".join(map(re.escape, endings))
    leading_file_name = re.compile(rf".+?(?:{any_ending})(?=$|[\s#:'])", re.IGNORECASE)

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
        if len(fields) > 1 and line.rstrip().lower().endswith(endings):
            yield _Candidate(line.strip(), section)

        names = []
        other_fields = []
        for field in fields:
            name = leading_file_name.match(field)
            if name:
                names.append(name[0])
                other_fields.append(field[name.end() :])
            else:
                other_fields.append(field)

        split = next(filter(None, map(split_of_cell, other_fields)), section)
        record = dict(zip(columns, _cells(line, delimiter), strict=False))
        for name_in_line in names or [_TRAILING_NUMBERS.sub("", fields[0])]:
            yield _Candidate(name_in_line, split, record)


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
    """Return whether the path `name` in `table` has folders, and nothing but its last part fits `file`."""
    parts = _written_parts(name)
    if len(parts) == 1:
        return False

    # The last part is the file, with or without its ending, or else the file's folder.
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
