"""From a folder, a manifest or a list to files with their captions. No media file is opened here."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from xbackend.data.media.folder_names import companions, is_held_out
from xbackend.data.media.formats import CAPTION_ENDINGS, MEDIA_ENDINGS, UNREAD_ENDINGS
from xbackend.data.media.paths import PathFinder
from xbackend.data.media.rows import Row, Tally, as_captions
from xbackend.data.media.tables import Record, csv_records, json_records, parse_json, plain, read_lines, read_text
from xbackend.data.media.walk import Found, Walker, refuse_dangling
from xbackend.errors import InputError
from xbackend.job.schema import Data
from xbackend.messages import note

_IMAGE_KEYS = ("image", "image_path")
_FILE_KEYS = ("path", "file", "file_name", "filename", "file_path", "media_path", "video", "video_path", *_IMAGE_KEYS)
_TEXT_KEYS = ("text", "caption", "captions", "prompt", "cap", "description")
_NEXT_ROW = re.compile(rf"\n([^\n,;]+(?:{'|'.join(map(re.escape, MEDIA_ENDINGS))}))[,;\t|]", re.I)
_MANIFESTS = ("metadata.csv", "metadata.jsonl", "videos.txt")

_HELD_OUT = "leaving out {} held out for validation or testing. To validate on them, set eval.path"
_FOR_TRAINING = "eval.path leaves out {} that its manifest does not hold out"
_COMPANIONS = "leaving out {} that are masks or control images. To train on a folder of them, name it in data.path"
_UNLISTED = "leaving out {} that their folder's manifest or list does not name"
_STRAY_CAPTIONS = "leaving out {} of text that no image or video is named like"
_OTHERS = "leaving out {} that are no images or videos"
_NAMED_BY_FOLDER = "{} have no caption, and get the words in their folder's name"


class Lister:
    def __init__(self, data: Data, ours: set[Path], folder: Path | None = None) -> None:
        """The folders in `ours` hold no data of the user's. A manifest's paths start at `folder`, or else its own."""
        self._data = data
        self._folder = folder
        self._paths = PathFinder()
        #: Files that are no samples, and are not meant to be.
        self.left_out = Tally()
        #: Files that may not be trained as their owner thinks.
        self.doubts = Tally()
        #: The captions, lists and manifests that were read.
        self.texts_read: set[str] = set()
        self._walker = Walker(data, ours, self.left_out)

    def rows(
        self,
        key: str,
        path: Path,
        captions: Path | None = None,
        images: Path | None = None,
        *,
        has_repeats: bool = False,
    ) -> list[Row]:
        """With `has_repeats` the job says how often `path` repeats, so the number in its own name does not count."""
        refuse_dangling(path)
        if not path.exists():
            raise InputError(f"{key}: there is no {path}. Paths start at the job file, or a script's working folder.")
        is_for_training = key == "data.path"
        if path.is_dir():
            files = self._walker.files(path, counts_own_name=is_for_training and not has_repeats)
            rows = self._from_folder(key, path, files, captions, images)
        else:
            rows = self._from_file(key, path, captions, images)
        return self._own_split(rows, is_for_training, is_named=path.is_file())

    def _own_split(self, rows: list[Row], is_for_training: bool, is_named: bool) -> list[Row]:
        """A manifest that the job names is taken whole, unless it has rows of both kinds."""
        kinds = {row.is_held_out for row in rows}
        if len(kinds) == 1 and (is_named or not is_for_training):
            return rows
        kept = []
        for row in rows:
            if row.is_held_out != is_for_training:
                kept.append(row)
            else:
                self.left_out.add(_HELD_OUT if is_for_training else _FOR_TRAINING, row.file)
        return kept

    def _from_file(self, key: str, path: Path, captions: Path | None, images: Path | None) -> list[Row]:
        ending = path.suffix.lower()
        self.texts_read |= {str(text) for text in (path, captions, images) if text}
        if ending in (".txt", ".lst", ".list", ""):
            return self._from_lists(path, captions, images)
        _refuse_lists(key, path, captions or images)
        if ending in (".csv", ".tsv"):
            records = csv_records(path, self._data.encoding, self._file_keys().__contains__)
            return list(self._from_records(path, records))
        if ending in (".jsonl", ".ndjson", ".json"):
            return list(self._from_records(path, json_records(path, self._data.encoding)))
        if ending in MEDIA_ENDINGS:
            return [self._captioned(Row(str(path)))]
        raise InputError(f"{key}: {path} is no folder, CSV, JSON Lines or list of files. Save it as one of these.")

    def _from_folder(
        self, key: str, root: Path, files: list[Found], captions: Path | None, images: Path | None
    ) -> list[Row]:
        """A folder with a manifest is read through it, with all that is below."""
        manifests = _topmost_manifests(files) if self._data.folder_manifests else {}
        if root not in manifests:
            _refuse_lists(key, root, captions or images)
        by_path = {os.path.normpath(found.file): found for found in files}
        rows = []
        for manifest in manifests.values():
            if manifest.is_held_out and key == "data.path":
                continue
            for row in self._through_manifest(key, manifest.file, captions, images):
                found = by_path.get(os.path.normpath(row.file), manifest)
                rows.append(self._as_found(row, found))
        listed = {os.path.normpath(name) for row in rows for name in (row.file, row.image) if name}
        loose = []
        for found in (found for path, found in by_path.items() if path not in listed):
            if found.is_held_out and key == "data.path":
                self.left_out.add(_HELD_OUT, found.file)
            elif not manifests or manifests.keys().isdisjoint(found.file.parents):
                loose.append(found)
            elif found.file.suffix.lower() in MEDIA_ENDINGS:
                self.left_out.add(_UNLISTED, found.file)
            else:
                self._count_other(found.file)
        return [*self._from_loose_files(root, loose), *rows]

    def _through_manifest(self, key: str, manifest: Path, captions: Path | None, images: Path | None) -> list[Row]:
        note(f"reading {manifest} in place of its folder")
        if manifest.suffix.lower() == ".txt":
            captions = captions or self._paths.first_in(manifest.parent, ("prompts.txt", "prompt.txt"))
        return self._from_file(key, manifest, captions, images)

    def _from_loose_files(self, root: Path, files: list[Found]) -> list[Row]:
        media = {str(found.file): found for found in files if found.file.suffix.lower() in MEDIA_ENDINGS}
        stems = {os.path.splitext(file)[0] for file in media}
        named = self._named_captions(files, known=set(map(os.path.normpath, stems)))
        rows = {}
        for file in media:
            path = os.path.normpath(file)
            own = named.get(path, named.get(os.path.splitext(path)[0]))
            rows[file] = self._captioned(Row(file)) if own is None else self._compared(Row(file, own), "captions.json")
        for file in list(companions(root, list(media), {file for file, row in rows.items() if row.captions})):
            self.left_out.add(_COMPANIONS, file)
            del rows[file]
        kept = [self._as_found(row, media[file]) for file, row in rows.items()]
        for found in files:
            stem, ending = os.path.splitext(found.file)
            if ending.lower() in UNREAD_ENDINGS and stem not in stems:
                problem = f"{ending} files cannot be read. Convert it to PNG, JPEG or MP4"
                kept.append(Row(str(found.file), problem=problem))
            elif str(found.file) not in media:
                self._count_other(found.file)
        return kept

    def _count_other(self, file: Path) -> None:
        if str(file) not in self.texts_read:
            self.left_out.add(_STRAY_CAPTIONS if file.suffix.lower() in CAPTION_ENDINGS else _OTHERS, file)

    def _as_found(self, row: Row, found: Found) -> Row:
        """With what the names of its folders say."""
        if found.is_held_out:
            row = replace(row, is_held_out=True)
        if found.concept is None:
            return row
        if not row.captions and self._data.default_caption is None:
            self.doubts.add(_NAMED_BY_FOLDER, row.file)
            row = replace(row, captions=(found.concept.words,))
        return replace(row, repeats=found.concept.repeats)

    def _named_captions(self, files: list[Found], known: set[str]) -> dict[str, tuple[str, ...]]:
        """What each `captions.json` says, by the path or the stem of a file. `known` are the files' stems."""
        named = {}
        for file in (found.file for found in files if found.file.name.lower() == "captions.json"):
            self.texts_read.add(str(file))
            content = parse_json(file, read_text(file, self._data.encoding))
            if not isinstance(content, dict):
                raise InputError(f'{file} must map file names to captions, like {{"a.png": ["A cat."]}}.')
            for name, value in content.items():
                path = os.path.normpath(self._paths.find(file.parent, name))
                named[path] = as_captions(str(file), value)
                if path not in known and not os.path.exists(path):
                    self.doubts.add(f"{{}} have a caption in {file}, but are not there", name)
        return named

    def _from_lists(self, path: Path, captions: Path | None, images: Path | None) -> list[Row]:
        files = read_lines(path, self._data.encoding)
        beside = {other: read_lines(other, self._data.encoding) for other in (captions, images) if other}
        for other, lines in beside.items():
            if len(lines) != len(files):
                raise InputError(
                    f"{path} lists {len(files)} files, but {other} has {len(lines)} lines that are not blank. "
                    "They are matched by position, so each needs one line per file."
                )
        rows = [
            Row(
                self._paths.find(path.parent, name),
                (beside[captions][index][1],) if captions else (),
                f"{path}:{number}",
                self._paths.find(images.parent, beside[images][index][1]) if images else None,
            )
            for index, (number, name) in enumerate(files)
        ]
        return [self._compared(row, captions) if captions else self._captioned(row) for row in rows]

    def _file_keys(self) -> Sequence[str]:
        return [plain(self._data.file_key)] if self._data.file_key else _FILE_KEYS

    def _from_records(self, path: Path, records: Iterable[Record]) -> Iterator[Row]:
        folder, stated = self._folder or path.parent, self._data.text_key != Data().text_key
        file_keys, text_keys = self._file_keys(), [plain(self._data.text_key)] if stated else _TEXT_KEYS
        for index, (number, record) in enumerate(records):
            place = f"{path}:{number}"
            named = [key for key in file_keys if key in record]
            if not named:
                is_map = next(iter(record), "").endswith(MEDIA_ENDINGS)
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
                self._paths.find(folder, str(record[file_key] or "")),
                as_captions(place, record[texts[0]]) if texts else (),
                place,
                image and self._paths.find(folder, str(image)),
                (_frame(place, record, "start_frame") or 0, _frame(place, record, "end_frame")),
                None if record[file_key] else "the row names no file",
                is_held_out=is_held_out(str(record.get("split") or "").strip()),
            )
            yield self._compared(row, path) if texts else self._captioned(row)

    def _captioned(self, row: Row) -> Row:
        """With the caption in the file beside it."""
        beside = self._captions_beside(row.file)
        if len(set(beside)) > 1:
            self.doubts.add("{} have several caption files that disagree. NAME.txt comes first: keep one", row.file)
        if not beside:
            return row
        return replace(row, captions=self._or_empty(beside[0]))

    def _or_empty(self, captions: tuple[str, ...]) -> tuple[str, ...]:
        """For a caption that is there, and may be blank."""
        if not captions and self._data.empty_captions == "keep":
            return ("",)
        return captions

    def _compared(self, row: Row, source: object) -> Row:
        """A row with captions from `source`, which win over those beside its file."""
        try:
            agrees = all(_agree(beside[0], row.captions) for beside in self._captions_beside(row.file) if beside)
        except InputError:  # A file that is not used need not be readable.
            agrees = False
        if not agrees:
            doubt = f"{{}} have a caption in {source} and another in a file beside them. The first is used"
            self.doubts.add(f"{doubt}: remove the one that is out of date", row.file)
        return replace(row, captions=self._or_empty(row.captions))

    def _captions_beside(self, file: str) -> list[tuple[str, ...]]:
        folder, name = os.path.split(file)
        names = [f"{stem}{ending}" for ending in CAPTION_ENDINGS for stem in (os.path.splitext(name)[0], name)]
        texts = list(self._paths.files_in(Path(folder), names))
        self.texts_read.update(map(str, texts))
        return [as_captions(str(text), read_text(text, self._data.encoding)) for text in texts]


def _agree(text: str, captions: tuple[str, ...]) -> bool:
    """Whether a file's text is one of the captions, or has them all, a line each."""
    lines = tuple(filter(None, map(str.strip, text.split("\n"))))
    return text in captions or lines == captions


def _topmost_manifests(files: list[Found]) -> dict[Path, Found]:
    """By their folders."""
    manifests: dict[Path, Found] = {}
    for name in _MANIFESTS:
        for found in files:
            if found.file.name.lower() == name:
                manifests.setdefault(found.file.parent, found)
    return {folder: found for folder, found in sorted(manifests.items()) if manifests.keys().isdisjoint(folder.parents)}


def _refuse_lists(key: str, path: Path, other_list: Path | None) -> None:
    if other_list:
        raise InputError(f"{other_list} goes with a list of files, but {key} is {path}. Leave it out.")


def _frame(place: str, record: Mapping[str, Any], key: str) -> int | None:
    if (value := record.get(key)) in (None, ""):
        return None
    if not (number := re.fullmatch(r"(\d+)(\.0)?", str(value))):
        raise InputError(f"{place}: {key} is {value!r}, but must be a whole number of frames.")
    return int(number[1])
