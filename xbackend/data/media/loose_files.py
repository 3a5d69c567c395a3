"""Finds the captions of a folder's loose images and videos, which are those that no manifest lists.

A file's caption comes from the first source that has one:

1. A `captions.json` that maps file names to captions.
2. The file's own caption file, such as `cat.txt`.
3. The metadata of kohya's fine-tuning scripts, such as `meta_cap.json`.
4. The name of a parent folder such as `10_ohwx woman`, if the job has no `data.default_caption`.
"""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from xbackend.data.media.caption_files import CaptionFiles
from xbackend.data.media.companions import COMPANIONS_LEFT_OUT, find_companions
from xbackend.data.media.file_index import MediaIndex
from xbackend.data.media.file_rules import uses_legacy_rules
from xbackend.data.media.formats import (
    CAPTION_EXTENSIONS,
    EXTENSIONS_SINCE_RULES_2,
    MEDIA_EXTENSIONS,
    UNREADABLE_EXTENSIONS,
)
from xbackend.data.media.keyed_captions import KOHYA_METADATA, read_kohya_metadata
from xbackend.data.media.missed_captions import refuse_missed_captions
from xbackend.data.media.paths import PathResolver, without_extension
from xbackend.data.media.rows import CaptionMatch, InvalidRowError, ListingLog, MediaRow, parse_captions
from xbackend.data.media.tables import parse_json, read_text
from xbackend.data.media.walk import FolderEntry
from xbackend.errors import InputError
from xbackend.job.schema import Data

_CAPTIONS_JSON = "captions.json"

_STRAY_CAPTIONS = "leaving out {} of text whose names match no image or video"
_NOT_MEDIA = "leaving out {} that are not images or videos"
_CAPTIONED_BY_FOLDER = "{} have no caption, so the words in their folder's name are used as the caption"


class LooseFileReader:
    """Creates rows for the images and videos among the `entries` below `root`, and logs all other entries."""

    def __init__(
        self,
        root: Path,
        entries: Sequence[FolderEntry],
        data: Data,
        *,
        paths: PathResolver,
        caption_files: CaptionFiles,
        log: ListingLog,
    ) -> None:
        self._root = root
        self._entries = entries
        self._data = data
        self._paths = paths
        self._caption_files = caption_files
        self._log = log

        media_extensions = set(MEDIA_EXTENSIONS)
        if uses_legacy_rules(data):
            media_extensions -= set(EXTENSIONS_SINCE_RULES_2)
        self._media_by_path = {str(entry.path): entry for entry in entries if entry.extension in media_extensions}
        self._files_per_stem = Counter(map(without_extension, self._media_by_path))
        self._index = MediaIndex(root, [entry.path for entry in entries])

    def read_rows(self) -> list[MediaRow]:
        """Return a row for each image and video except masks and control images, and log all other files.

        A picture in an unreadable format, such as `IMG_1.CR2`, gets a row with a `skip_reason`, so that it is
        reported.

        Raises:
            InputError: If a file would get a fallback caption although an unread file seems to have its real one.
        """
        row_by_file = self._make_captioned_rows()
        if self._caption_files.searches_other_locations:
            row_by_file = self._add_kohya_captions(row_by_file)
        if not uses_legacy_rules(self._data):
            row_by_file = self._remove_companions(row_by_file)

        rows = []
        for file, row in row_by_file.items():
            rows.append(apply_folder_names(row, self._media_by_path[file], data=self._data, log=self._log))
        if self._caption_files.searches_other_locations:
            self._refuse_missed_captions(rows)

        for entry in self._entries:
            if self._is_unreadable_picture(entry):
                problem = f"{entry.path.suffix} files cannot be read. Convert it to PNG, JPEG or MP4"
                rows.append(MediaRow(str(entry.path), skip_reason=problem))
            elif str(entry.path) not in self._media_by_path:
                log_other_file(entry, self._log)
        return rows

    def _make_captioned_rows(self) -> dict[str, MediaRow]:
        """Return a row for each image and video, with its captions from `captions.json` or else from its own file."""
        json_files = [entry.path for entry in self._entries if entry.path.name.lower() == _CAPTIONS_JSON]
        folders_with_json = {json_file.parent for json_file in json_files}
        json_captions = self._read_captions_json(json_files)

        rows = {}
        for file in self._media_by_path:
            path = os.path.normpath(file)
            stem = without_extension(path)
            if path in json_captions:
                row = MediaRow(file, json_captions[path])
                rows[file] = self._caption_files.accept_listed_captions(row, _CAPTIONS_JSON)
            elif stem in json_captions:
                row = MediaRow(file, json_captions[stem], caption_match=CaptionMatch.BY_STEM)
                rows[file] = self._caption_files.accept_listed_captions(row, _CAPTIONS_JSON)
            elif self._data.captions_json == "only" and Path(file).parent in folders_with_json:
                rows[file] = MediaRow(file, caption_match=CaptionMatch.NONE)
            else:
                rows[file] = self._make_row_from_sidecar(file)
        return rows

    def _read_captions_json(self, json_files: Sequence[Path]) -> dict[str, tuple[str, ...]]:
        """Return the captions in `json_files` by normalised path. A path lacks its extension if the JSON omits it."""
        known_stems = set(map(os.path.normpath, self._files_per_stem))
        captions = {}
        for json_file in json_files:
            self._log.text_files_read.add(str(json_file))
            content = parse_json(json_file, read_text(json_file, self._caption_files.encoding))
            if not isinstance(content, dict):
                raise InputError(f'{json_file} must map file names to captions, like {{"a.png": ["A cat."]}}.')

            for name, value in content.items():
                path = os.path.normpath(self._paths.resolve(json_file.parent, name))
                try:
                    captions[path] = parse_captions(value)
                except InvalidRowError as error:
                    raise InputError(f"{json_file}: for {name}, {error}.") from None
                if path not in known_stems and not os.path.exists(path):
                    self._log.warnings.add(f"{{}} have a caption in {json_file}, but do not exist", name)
        return captions

    def _make_row_from_sidecar(self, file: str) -> MediaRow:
        """Return the row of `file` with the captions from its own caption file, or without captions if it has none."""
        # If both `cat.jpg` and `cat.png` exist, `cat.txt` is ambiguous, so `cat.jpg.txt` takes precedence.
        shares_stem = self._files_per_stem[without_extension(file)] > 1
        if shares_stem and not uses_legacy_rules(self._data):
            own_captions = self._caption_files.read_by_full_name(file)
            if own_captions is not None:
                return MediaRow(file, own_captions)

        row = self._caption_files.add_captions(MediaRow(file))
        match = CaptionMatch.BY_STEM if row.captions else CaptionMatch.NONE
        return replace(row, caption_match=match)

    def _add_kohya_captions(self, row_by_file: Mapping[str, MediaRow]) -> dict[str, MediaRow]:
        """Return the rows with missing captions taken from kohya's metadata files, preferring the most processed."""
        sources = [entry.path for entry in self._entries if entry.path.name.lower() in KOHYA_METADATA]
        sources.sort(key=lambda source: KOHYA_METADATA.index(source.name.lower()))

        completed = dict(row_by_file)
        for source in sources:
            captions = read_kohya_metadata(source, self._caption_files.encoding, self._index)
            if captions:
                self._log.text_files_read.add(str(source))
            for file, caption in captions.items():
                if not completed[file].captions:
                    completed[file] = MediaRow(file, (caption,))
        return completed

    def _remove_companions(self, row_by_file: Mapping[str, MediaRow]) -> dict[str, MediaRow]:
        """Return the rows except masks and control images, such as `cat_mask.png`, which are logged as left out."""
        captions = {file: row.captions for file, row in row_by_file.items() if row.captions}
        remaining = dict(row_by_file)
        for file in find_companions(self._root, list(row_by_file), captions):
            self._log.left_out.add(COMPANIONS_LEFT_OUT, file)
            del remaining[file]
        return remaining

    def _refuse_missed_captions(self, rows: Sequence[MediaRow]) -> None:
        """Raise InputError if a file would get a fallback caption while an unread file seems to have its real one."""
        has_default = self._data.default_caption is not None
        with_fallback_caption = []
        for row in rows:
            if row.caption_match is CaptionMatch.NONE and (has_default or row.captions):
                with_fallback_caption.append(row.file)

        read = set(map(os.path.normpath, self._log.text_files_read))
        unread = (entry.path for entry in self._entries if os.path.normpath(entry.path) not in read)
        refuse_missed_captions(with_fallback_caption, unread, self._index)

    def _is_unreadable_picture(self, entry: FolderEntry) -> bool:
        """Return whether `entry` is a picture such as a camera's raw file, with no readable one of the same name."""
        if uses_legacy_rules(self._data) or entry.extension not in UNREADABLE_EXTENSIONS:
            return False
        return without_extension(entry.path) not in self._files_per_stem


def apply_folder_names(row: MediaRow, entry: FolderEntry, *, data: Data, log: ListingLog) -> MediaRow:
    """Return `row` with the split, the repeats and the fallback caption that the folders above `entry` give it."""
    if entry.is_held_out:
        row = replace(row, is_held_out=True)
    if entry.repeat_folder is None:
        return row

    if not row.captions and data.default_caption is None:
        log.warnings.add(_CAPTIONED_BY_FOLDER, row.file)
        row = replace(row, captions=(entry.repeat_folder.fallback_caption,))
    return replace(row, repeats=entry.repeat_folder.repeats)


def log_other_file(entry: FolderEntry, log: ListingLog) -> None:
    """Log a file that is not an image or a video as left out, unless it was read as a caption or a manifest."""
    if str(entry.path) in log.text_files_read:
        return

    message = _STRAY_CAPTIONS if entry.extension in CAPTION_EXTENSIONS else _NOT_MEDIA
    log.left_out.add(message, entry.path)
