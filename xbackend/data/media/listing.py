"""From a folder, a manifest or a list to files with their captions. No media file is opened here."""

import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xbackend.data.media.tables import Record, csv_records, json_records, parse_json, plain, read_lines, read_text
from xbackend.data.sources import files_under
from xbackend.errors import InputError
from xbackend.job.schema import Data
from xbackend.messages import note

WINDOWS_DRIVE = re.compile(r"[A-Za-z]:[\\/]|\\\\")
IMAGE_ENDINGS = (".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")
_ENDINGS = (
    *IMAGE_ENDINGS,
    *(".avi", ".flv", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".ts", ".webm", ".wmv"),
    *(".3gp", ".m2ts", ".mxf", ".ogv"),
)
_IMAGE_KEYS = ("image", "image_path")
_FILE_KEYS = ("path", "file", "file_name", "filename", "file_path", "media_path", "video", "video_path", *_IMAGE_KEYS)
_TEXT_KEYS = ("text", "caption", "captions", "prompt", "cap", "description")
_NEXT_ROW = re.compile(rf"\n([^\n,;]+(?:{'|'.join(map(re.escape, _ENDINGS))}))[,;\t|]", re.I)
_MANIFESTS = ("metadata.csv", "metadata.jsonl", "videos.txt")


@dataclass(frozen=True, slots=True)
class Row:
    file: str
    #: Each makes a sample.
    captions: tuple[str, ...] = ()
    #: The manifest and line that name it.
    place: str | None = None
    #: The first frame, where that is not the video's own.
    image: str | None = None
    #: The part of the video to use, in its own frames.
    span: tuple[int, int | None] = (0, None)
    #: Why it cannot be used, if that is known already.
    problem: str | None = None


class Lister:
    def __init__(self, data: Data, ours: set[Path], folder: Path | None = None) -> None:
        """The folders in `ours` hold no data of the user's. A manifest's paths start at `folder`, or else its own."""
        self._data, self._ours, self._folder = data, ours, folder
        self._folders: dict[str, dict[str, str]] = {}

    def rows(self, key: str, path: Path, captions: Path | None = None, images: Path | None = None) -> list[Row]:
        if not path.exists():
            raise InputError(f"{key}: there is no {path}. Paths start at the job file, or a script's working folder.")
        if path.is_dir() and (manifest := self._first_in(path, _MANIFESTS)):
            note(f"reading {manifest} in place of its folder")
            captions = captions or self._first_in(path, ("prompts.txt", "prompt.txt") * (manifest.suffix == ".txt"))
            path = manifest
        ending = path.suffix.lower() if path.is_file() else None
        if ending in (".txt", ".lst", ".list", ""):
            return self._from_lists(path, captions, images)
        if captions or images:
            raise InputError(f"{captions or images} goes with a list of files, but {key} is {path}. Leave it out.")
        if ending is None:
            return self._from_folder(path)
        if ending in (".csv", ".tsv"):
            return list(self._from_records(path, csv_records(path, self._file_keys().__contains__)))
        if ending in (".jsonl", ".ndjson", ".json"):
            return list(self._from_records(path, json_records(path)))
        if ending in _ENDINGS:
            return [self._captioned_beside(Row(str(path)))]
        raise InputError(f"{key}: {path} is no folder, CSV, JSON Lines or list of files. Save it as one of these.")

    def _from_folder(self, folder: Path) -> list[Row]:
        files = list(files_under(folder, self._ours | {folder.resolve()}))
        named: dict[str, Any] = {}
        for file in (file for file in files if file.name.lower() == "captions.json"):
            if not isinstance(content := parse_json(file, read_text(file)), dict):
                raise InputError(f'{file} must map file names to captions, like {{"a.png": ["A cat."]}}.')
            named |= {self._find(file.parent, name): _captions(str(file), value) for name, value in content.items()}
        media = [str(file) for file in files if file.suffix.lower() in _ENDINGS]
        others = [file for file in files if file.suffix.lower() not in (*_ENDINGS, ".txt", ".json")]
        if others:
            note(
                f"leaving out {len(others)} file(s) in {folder} that are no images or videos, such as {others[0].name}"
            )
        captions = {file: named.get(file, named.get(os.path.splitext(file)[0])) for file in media}
        return [self._captioned_beside(Row(file)) if own is None else Row(file, own) for file, own in captions.items()]

    def _from_lists(self, path: Path, captions: Path | None, images: Path | None) -> list[Row]:
        files = read_lines(path)
        beside = {other: read_lines(other) for other in (captions, images) if other}
        for other, lines in beside.items():
            if len(lines) != len(files):
                raise InputError(
                    f"{path} lists {len(files)} files, but {other} has {len(lines)} lines that are not blank. "
                    "They are matched by position, so each needs one line per file."
                )
        rows = [
            Row(
                self._find(path.parent, name),
                (beside[captions][index][1],) if captions else (),
                f"{path}:{number}",
                self._find(images.parent, beside[images][index][1]) if images else None,
            )
            for index, (number, name) in enumerate(files)
        ]
        return rows if captions else list(map(self._captioned_beside, rows))

    def _file_keys(self) -> Sequence[str]:
        return [plain(self._data.file_key)] if self._data.file_key else _FILE_KEYS

    def _from_records(self, path: Path, records: Iterable[Record]) -> Iterator[Row]:
        folder, stated = self._folder or path.parent, self._data.text_key != Data().text_key
        file_keys, text_keys = self._file_keys(), [plain(self._data.text_key)] if stated else _TEXT_KEYS
        for index, (number, record) in enumerate(records):
            place = f"{path}:{number}"
            named = [key for key in file_keys if key in record]
            if not named:
                is_map = next(iter(record), "").endswith(_ENDINGS)
                fix = "Save it as captions.json, and name its folder" if is_map else "Set data.file_key"
                raise InputError(f"{place}: none of its keys ({', '.join(list(record)[:8])}) names a file. {fix}.")
            file_key = next((key for key in named if record[key]), named[0])
            texts = [key for key in text_keys if key in record]
            if len(texts) > 1 and texts[0] != "text":
                raise InputError(f"{place}: both {texts[0]} and {texts[1]} could be the caption. Set data.text_key.")
            if not texts and stated:
                raise InputError(f"{place}: there is no {text_keys[0]} among {', '.join(record)}. Check data.text_key.")
            if not texts and not index and len(record) > 1:
                note(f"{path} has no caption among {', '.join(record)}: looking beside the files. See data.text_key")
            if texts and (swallowed := _NEXT_ROW.search(str(record[texts[0]]))):
                raise InputError(f"{place}: a quote is left open, so the caption runs into the row of {swallowed[1]}.")
            image = next((record[key] for key in _IMAGE_KEYS if key != file_key and record.get(key)), None)
            row = Row(
                self._find(folder, str(record[file_key] or "")),
                _captions(place, record[texts[0]]) if texts else (),
                place,
                image and self._find(folder, str(image)),
                (_frame(place, record, "start_frame") or 0, _frame(place, record, "end_frame")),
                None if record[file_key] else "the row names no file",
            )
            yield row if texts else self._captioned_beside(row)

    def _captioned_beside(self, row: Row) -> Row:
        folder, name = os.path.split(row.file)
        found = self._first_in(Path(folder), (f"{os.path.splitext(name)[0]}.txt", f"{name}.txt"))
        try:
            captions, problem = _captions(str(found), read_text(found)) if found else (), row.problem
        except InputError as error:
            captions, problem = (), str(error).rstrip(".")
        return Row(row.file, captions, row.place, row.image, row.span, problem)

    def _first_in(self, folder: Path, names: Iterable[str]) -> Path | None:
        return next((path for name in names if (path := Path(self._find(folder, name))).is_file()), None)

    def _find(self, folder: Path, written: str) -> str:
        """The file that a system without letter case would open. If there is none, the path as written."""
        written = written.strip()
        if written[:1] == written[-1:] == '"':
            written = written[1:-1]
        if os.path.exists(path := os.path.join(folder, os.path.expanduser(written))):
            return path
        if WINDOWS_DRIVE.match(written):
            return written
        path = os.path.normpath(os.path.join(folder, written.replace("\\", "/")))
        return self._in_any_case(path) or path

    def _in_any_case(self, path: str) -> str | None:
        if os.path.exists(path):
            return path
        parent, name = os.path.split(path)
        if parent not in self._folders:
            real = self._in_any_case(parent) if name else None
            names = sorted(os.listdir(real)) if real and os.path.isdir(real) and os.access(real, os.R_OK) else []
            self._folders[parent] = {_folded(other): os.path.join(str(real), other) for other in names}
        return self._folders[parent].get(_folded(name))


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _captions(place: str, value: object) -> tuple[str, ...]:
    entries: list[Any] = value if isinstance(value, list) else [] if value is None else [value]
    if not all(isinstance(entry, str) for entry in entries):
        raise InputError(f"{place}: a caption must be text or a list of texts, not {value!r}.")
    return tuple(filter(None, (entry.replace("\r\n", "\n").strip() for entry in entries)))


def _frame(place: str, record: Mapping[str, Any], key: str) -> int | None:
    if (value := record.get(key)) in (None, ""):
        return None
    if not (number := re.fullmatch(r"(\d+)(\.0)?", str(value))):
        raise InputError(f"{place}: {key} is {value!r}, but must be a whole number of frames.")
    return int(number[1])
