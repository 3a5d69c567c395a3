"""Converts the records of a manifest to rows.

A manifest is a CSV, JSON or Parquet table with one record per sample, such as `{"path": "cat.mp4", "text": "a cat",
"start_time": 2}`. Column names arrive normalised to lower case with underscores.
"""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from xbackend.data.media.caption_files import CaptionFiles
from xbackend.data.media.caption_json import CAPTION_LIKE_KEY, TEXT_KEYS
from xbackend.data.media.columns import ColumnReader
from xbackend.data.media.file_rules import uses_legacy_rules
from xbackend.data.media.formats import MEDIA_EXTENSION_PATTERN, MEDIA_EXTENSIONS
from xbackend.data.media.paths import PathResolver
from xbackend.data.media.rows import FileMessages, InvalidRowError, MediaRow, parse_captions
from xbackend.data.media.selection_columns import (
    add_frame_span,
    add_selection,
    find_selection_keys,
    lift_nested_selection,
)
from xbackend.data.media.tables import Record, flatten, normalize_key
from xbackend.errors import InputError
from xbackend.job.schema import Data
from xbackend.messages import note

#: A record's values, by the names of its columns.
_Values = Mapping[str, object]

#: If another column names the file, these columns name its conditioning image.
_IMAGE_KEYS = ("image", "image_path")
_FILE_KEYS = ("path", "file", "file_name", "filename", "file_path", "media_path", "video", "video_path", *_IMAGE_KEYS)
_CAPTION_PATH_KEYS = ("caption_path", "caption_file", "text_path", "text_file", "prompt_path", "prompt_file")

#: Matches a line like `dog.png,` inside a caption. That is the next CSV row, read as text after an unclosed quote.
_ROW_INSIDE_CAPTION = re.compile(rf"\n(?P<file>[^\n,;]+{MEDIA_EXTENSION_PATTERN})[,;\t|]", re.IGNORECASE)
_KEYS_IN_MESSAGE = 8


def get_file_keys(data: Data) -> Sequence[str]:
    """Return the names that the column of files may have, in order of preference."""
    if data.file_key:
        return [normalize_key(data.file_key)]
    return _FILE_KEYS


class ManifestReader:
    """Reads one manifest, whose relative paths start at `root`."""

    def __init__(
        self,
        path: Path,
        data: Data,
        *,
        root: Path,
        paths: PathResolver,
        caption_files: CaptionFiles,
        warnings: FileMessages,
    ) -> None:
        self._path = path
        self._data = data
        self._root = root
        self._paths = paths
        self._caption_files = caption_files
        self._columns = ColumnReader(str(path), data, warnings)
        self._has_explicit_text_key = data.text_key != Data().text_key

    def read_rows(self, records: Iterable[Record]) -> list[MediaRow]:
        """Return a row for each record, and print a note that lists the columns which were not read.

        Each row passes through a `ColumnReader`, which marks it as held out if a column such as `split` says so.
        """
        for index, (number, values) in enumerate(records):
            location = f"{self._path}:{number}"
            file_key = self._find_file_key(location, values)
            text_key = self._find_text_key(location, values)
            if index == 0 and not text_key and len(values) > 1:
                columns = ", ".join(values)
                note(f"{self._path} has no caption among {columns}: looking beside the files. See data.text_key")

            read_keys = {file_key, text_key, *_IMAGE_KEYS}
            if not uses_legacy_rules(self._data):
                values = _flatten_nested_columns(values, read_keys)

            row = self._make_row(location, values, file_key=file_key, text_key=text_key)
            row = self._complete_captions(row, values, has_caption_column=text_key is not None)
            self._columns.add(row, values, read_keys | find_selection_keys(values))

        rows = self._columns.finish()
        self._columns.note_unread_columns()
        return rows

    def _find_file_key(self, location: str, values: _Values) -> str:
        """Return the column that names the file. If there are several, the first non-empty one is preferred."""
        present = [key for key in get_file_keys(self._data) if key in values]
        if present:
            filled = [key for key in present if values[key]]
            return (filled or present)[0]

        keys = list(values)[:_KEYS_IN_MESSAGE]
        advice = "Set data.file_key"
        if keys and keys[0].endswith(MEDIA_EXTENSIONS):
            advice = "Save it as captions.json, and name its folder"
        raise InputError(f"{location}: none of its keys ({', '.join(keys)}) names a file. {advice}.")

    def _find_text_key(self, location: str, values: _Values) -> str | None:
        """Return the caption's column, or None if there is none.

        `data.text_key` wins if the job sets it, and otherwise a column named `text`. Two other candidates, such as
        `caption` and `prompt`, raise InputError. A column such as `caption_path` is the last resort.
        """
        if self._has_explicit_text_key:
            explicit_key = normalize_key(self._data.text_key)
            if explicit_key not in values:
                raise InputError(
                    f"{location}: there is no {explicit_key} among {', '.join(values)}. Check data.text_key."
                )
            return explicit_key

        present = [key for key in TEXT_KEYS if key in values]
        if not present and not uses_legacy_rules(self._data):
            present = [key for key in _CAPTION_PATH_KEYS if key in values]
        if not present:
            return None

        if len(present) > 1 and present[0] != "text":
            raise InputError(f"{location}: both {present[0]} and {present[1]} could be the caption. Set data.text_key.")
        return present[0]

    def _make_row(self, location: str, values: _Values, *, file_key: str, text_key: str | None) -> MediaRow:
        """Return the row of one record. An invalid value sets the row's `skip_reason` instead of raising."""
        caption = values[text_key] if text_key else None
        embedded_row = _ROW_INSIDE_CAPTION.search(str(caption))
        if embedded_row:
            raise InputError(
                f"{location}: a quote is left open, so the caption runs into the row of {embedded_row['file']}."
            )

        written_path = values[file_key]
        if isinstance(written_path, dict | bytes):
            raise InputError(
                f"{location}: {file_key} contains the file's data instead of its path. Save the files into a folder."
            )

        row = MediaRow(
            file=self._paths.resolve(self._root, str(written_path or "")),
            location=location,
            conditioning_image=self._find_conditioning_image(values, file_key),
            skip_reason=None if written_path else "the row names no file",
        )
        try:
            row = replace(row, captions=parse_captions(caption))
            if uses_legacy_rules(self._data):
                return add_frame_span(row, values)
            return add_selection(row, values)
        except InvalidRowError as error:
            return replace(row, skip_reason=str(error))

    def _find_conditioning_image(self, values: _Values, file_key: str) -> str | None:
        """Return the path of a video's conditioning image, from a column such as `image`, or None if there is none."""
        for key in _IMAGE_KEYS:
            if key != file_key and values.get(key):
                return self._paths.resolve(self._root, str(values[key]))
        return None

    def _complete_captions(self, row: MediaRow, values: _Values, *, has_caption_column: bool) -> MediaRow:
        """Return `row` with its final captions, from its caption column or else from a sidecar such as `cat.txt`.

        Raises InputError if the row would get the default caption although it has a column such as `blip_caption`.
        """
        if has_caption_column:
            row = self._caption_files.follow_caption_paths(row, self._root)
            return self._caption_files.accept_listed_captions(row, self._path)

        row = self._caption_files.add_captions(row)
        gets_default = not row.captions and self._data.default_caption is not None
        if gets_default and self._caption_files.searches_other_locations:
            likely_keys = list(filter(CAPTION_LIKE_KEY.fullmatch, values))
            if likely_keys:
                raise InputError(
                    f"{row.location}: the column {likely_keys[0]} seems to hold the caption, but is not read. Name it "
                    "in data.text_key."
                )
        return row


def _flatten_nested_columns(values: _Values, unflattened_keys: Collection[str | None]) -> _Values:
    """Flatten `{"meta": {"split": "val"}}` to `{"meta.split": "val"}`, except for the columns in `unflattened_keys`."""
    whole = {key: value for key, value in values.items() if key in unflattened_keys}
    others = {key: value for key, value in values.items() if key not in unflattened_keys}
    return lift_nested_selection(whole | flatten(others))
