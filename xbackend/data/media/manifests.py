"""Turns the records of a manifest into rows, and reports each column that is not read."""

import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from xbackend.data.media.caption_files import CaptionFiles
from xbackend.data.media.caption_text import CAPTION_LIKE_KEY, TEXT_KEYS
from xbackend.data.media.folder_names import is_held_out
from xbackend.data.media.formats import IMAGE_ENDINGS, MEDIA_ENDING_PATTERN, MEDIA_ENDINGS
from xbackend.data.media.parts import add_frame_span, add_part, part_keys
from xbackend.data.media.paths import PathFinder
from xbackend.data.media.rows import BadRow, Row, Tally, as_captions
from xbackend.data.media.tables import Record, normalize_key
from xbackend.data.split_names import TRAIN, plain_split
from xbackend.errors import InputError
from xbackend.job.schema import Data
from xbackend.messages import note

#: A record's values, by the names of its columns.
_Values = Mapping[str, object]

#: Beside the column of a video, these name its first frame.
_IMAGE_KEYS = ("image", "image_path")
_FILE_KEYS = ("path", "file", "file_name", "filename", "file_path", "media_path", "video", "video_path", *_IMAGE_KEYS)
_CAPTION_PATH_KEYS = ("caption_path", "caption_file", "text_path", "text_file", "prompt_path", "prompt_file")

_SPLIT_KEY = re.compile(r"(?:\w+_)?split(?:_name)?|set|subset|partition|phase|fold")
#: A column of truth values, such as `is_train`.
_SPLIT_FLAG_KEY = re.compile(r"(?:is_?|for_|in_)?(?P<split>\w+?)(?:_image|_img)?")
_TRUTH_WORDS = {"true": True, "yes": True, "false": False, "no": False}

#: Inside a caption, this is the next row of a CSV file, which an open quote has swallowed.
_SWALLOWED_ROW = re.compile(rf"\n(?P<file>[^\n,;]+{MEDIA_ENDING_PATTERN})[,;\t|]", re.IGNORECASE)
#: Columns that, by their names, say which frames are meant.
_TIME_KEY = re.compile(r"start|begin|(?:^|_)(?:end|stop|span|range|offset)|timestamp|segment|frame_(?:idx|ind)")
#: Columns that, by their names, ask for another kind of training than is done.
_TRAINING_KEY = re.compile(r"crop|mask|condition|control|repeat|weight")
_KEYS_IN_MESSAGE = 8


def file_keys(data: Data) -> Sequence[str]:
    """Return the names that the column of files may have, in order of preference."""
    if data.file_key:
        return [normalize_key(data.file_key)]
    return _FILE_KEYS


class ManifestReader:
    """Reads one manifest, whose relative paths start at `root`."""

    def __init__(
        self, path: Path, data: Data, *, root: Path, paths: PathFinder, caption_files: CaptionFiles, doubts: Tally
    ) -> None:
        self._path = path
        self._data = data
        self._root = root
        self._paths = paths
        self._caption_files = caption_files
        self._doubts = doubts
        self._has_stated_text_key = data.text_key != Data().text_key

        #: The columns that were not read so far, as a set that keeps its order.
        self._unread_keys: dict[str, None] = {}
        #: The first value of each unread column about time, by the column, the video and the part that was read.
        self._first_unread_times: dict[object, object] = {}

    def read_rows(self, records: Iterable[Record]) -> list[Row]:
        rows: list[Row] = []
        for number, values in records:
            place = f"{self._path}:{number}"
            file_key = self._find_file_key(place, values)
            text_key = self._find_text_key(place, values)
            if not rows and not text_key and len(values) > 1:
                columns = ", ".join(values)
                note(f"{self._path} has no caption among {columns}: looking beside the files. See data.text_key")

            row = self._make_row(place, values, file_key=file_key, text_key=text_key)
            split_columns = self._read_split_columns(values)
            if any(split_columns.values()):
                row = replace(row, is_held_out=True)

            read_keys = {file_key, text_key, "split", *split_columns, *_IMAGE_KEYS, *part_keys(values)}
            for key, value in values.items():
                if key and key not in read_keys:
                    self._log_unread_value(row, key, value)

            rows.append(self._complete_captions(row, has_caption_column=text_key is not None))

        if self._unread_keys:
            note(f"these columns of {self._path} are not read: {', '.join(self._unread_keys)}")
        return rows

    def _find_file_key(self, place: str, values: _Values) -> str:
        """Return the column that names the file. Of several, one that is filled wins."""
        present = [key for key in file_keys(self._data) if key in values]
        if present:
            filled = [key for key in present if values[key]]
            return (filled or present)[0]

        keys = list(values)[:_KEYS_IN_MESSAGE]
        advice = "Set data.file_key"
        if keys and keys[0].endswith(MEDIA_ENDINGS):
            advice = "Save it as captions.json, and name its folder"
        raise InputError(f"{place}: none of its keys ({', '.join(keys)}) names a file. {advice}.")

    def _find_text_key(self, place: str, values: _Values) -> str | None:
        """Return the column that holds the caption, or None if there is none."""
        if self._has_stated_text_key:
            stated_key = normalize_key(self._data.text_key)
            if stated_key not in values:
                raise InputError(f"{place}: there is no {stated_key} among {', '.join(values)}. Check data.text_key.")
            return stated_key

        present = [key for key in TEXT_KEYS if key in values]
        if not present and self._data.file_rules > 1:
            present = [key for key in _CAPTION_PATH_KEYS if key in values]
        if not present:
            return None

        if len(present) > 1 and present[0] != "text":
            raise InputError(f"{place}: both {present[0]} and {present[1]} could be the caption. Set data.text_key.")
        return present[0]

    def _make_row(self, place: str, values: _Values, *, file_key: str, text_key: str | None) -> Row:
        """Return the row of one record. A bad value becomes the row's problem, so that the other rows still train."""
        caption = values[text_key] if text_key else None
        swallowed = _SWALLOWED_ROW.search(str(caption))
        if swallowed:
            raise InputError(f"{place}: a quote is left open, so the caption runs into the row of {swallowed['file']}.")

        written_path = values[file_key]
        if isinstance(written_path, dict | bytes):
            raise InputError(f"{place}: {file_key} holds a file, and not its path. Save the files into a folder.")

        row = Row(
            file=self._paths.find(self._root, str(written_path or "")),
            place=place,
            image=self._find_first_frame(values, file_key),
            problem=None if written_path else "the row names no file",
        )
        try:
            row = replace(row, captions=as_captions(caption))
            if self._data.file_rules == 1:
                return add_frame_span(row, values)
            return add_part(row, values)
        except BadRow as error:
            return replace(row, problem=str(error))

    def _find_first_frame(self, values: _Values, file_key: str) -> str | None:
        for key in _IMAGE_KEYS:
            if key != file_key and values.get(key):
                return self._paths.find(self._root, str(values[key]))
        return None

    def _read_split_columns(self, values: _Values) -> dict[str, bool]:
        """Return each column that gives the record to a split, with whether that split is held out."""
        if self._data.file_rules == 1 or not self._data.named_splits:
            return {}

        columns = {}
        for key, value in values.items():
            if _SPLIT_KEY.fullmatch(key):
                name = str(value).strip()
                if is_held_out(name) or plain_split(name):
                    columns[key] = is_held_out(name)
                continue

            flagged_split = _split_of_flag(key)
            is_set = _read_truth_value(value) if flagged_split else None
            if is_set is not None:
                columns[key] = not is_set if flagged_split == TRAIN else is_set
        return columns

    def _log_unread_value(self, row: Row, key: str, value: object) -> None:
        """Remember a column that is not read, and warn or stop if its name says that it should change the sample."""
        self._unread_keys[key] = None
        if value in (None, ""):
            return

        is_video = not row.file.lower().endswith(IMAGE_ENDINGS)
        is_about_time = is_video and _TIME_KEY.search(key) is not None
        if is_about_time or _TRAINING_KEY.search(key):
            self._doubts.add(f"{{}} have a value for {key} in {self._path}, and are trained without it", row.file)

        if is_about_time and self._data.file_rules > 1:
            first_value = self._first_unread_times.setdefault((key, row.file, row.span, row.seconds), value)
            if value != first_value:
                raise InputError(
                    f"{row.place}: the rows of {row.file} differ in {key}, which is not read, so they would all train "
                    "on the same frames. Give each its start_frame and end_frame, or its start_time and end_time."
                )

    def _complete_captions(self, row: Row, *, has_caption_column: bool) -> Row:
        """Check the captions that `row` has from its column. With no such column, find its caption file."""
        if has_caption_column:
            row = self._caption_files.follow_caption_paths(row, self._root)
            return self._caption_files.accept_listed_captions(row, self._path)

        row = self._caption_files.add_captions(row)
        gets_default = not row.captions and self._data.default_caption is not None
        if gets_default and self._caption_files.looks_elsewhere:
            likely_keys = list(filter(CAPTION_LIKE_KEY.fullmatch, self._unread_keys))
            if likely_keys:
                raise InputError(
                    f"{row.place}: the column {likely_keys[0]} seems to hold the caption, but is not read. Name it in "
                    "data.text_key."
                )
        return row


@functools.cache
def _split_of_flag(key: str) -> str | None:
    """Return the split that a column such as `is_train` flags, or None for any other column."""
    flag = _SPLIT_FLAG_KEY.fullmatch(key)
    # `valid` most often says that a row is sound, and not that it is for validation.
    if not flag or key == "valid":
        return None
    return plain_split(flag["split"])


def _read_truth_value(value: object) -> bool | None:
    """Return what a word such as `yes`, or 0 or 1 in any spelling, stands for, and None for any other value."""
    text = str(value).lower()
    try:
        number = float(text.replace(",", "."))
    except ValueError:
        return _TRUTH_WORDS.get(text)
    return bool(number) if number in (0, 1) else None
