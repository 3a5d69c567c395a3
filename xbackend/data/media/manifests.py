"""From a manifest's records to rows, with a word on each column that is not read."""

import functools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from xbackend.data.media.caption_text import CAPTION_LIKE_KEY, TEXT_KEYS
from xbackend.data.media.folder_names import is_held_out
from xbackend.data.media.formats import IMAGE_ENDINGS, MEDIA_ENDINGS
from xbackend.data.media.parts import part_keys, with_frames, with_part
from xbackend.data.media.paths import PathFinder
from xbackend.data.media.rows import BadRow, Row, Tally, as_captions
from xbackend.data.media.tables import Record, plain
from xbackend.data.split_names import TRAIN, plain_split
from xbackend.errors import InputError
from xbackend.job.schema import Data
from xbackend.messages import note

_IMAGE_KEYS = ("image", "image_path")
_FILE_KEYS = ("path", "file", "file_name", "filename", "file_path", "media_path", "video", "video_path", *_IMAGE_KEYS)
_CAPTION_PATH_KEYS = ("caption_path", "caption_file", "text_path", "text_file", "prompt_path", "prompt_file")
_SPLIT_KEY = re.compile(r"(?:\w+_)?split(?:_name)?|set|subset|partition|phase|fold")
#: A column of truth values, such as `is_train`. The group is the name of its split.
_SPLIT_FLAG_KEY = re.compile(r"(?:is_?|for_|in_)?(\w+?)(?:_image|_img)?")
_TRUTH_VALUES = {
    "1": True,
    "1.0": True,
    "true": True,
    "yes": True,
    "0": False,
    "0.0": False,
    "false": False,
    "no": False,
}
_NEXT_ROW = re.compile(rf"\n([^\n,;]+(?:{'|'.join(map(re.escape, MEDIA_ENDINGS))}))[,;\t|]", re.I)
#: Columns that, by their names, say which frames are meant.
_SPEAKS_OF_TIME = re.compile(r"start|begin|(?:^|_)(?:end|stop|span|range|offset)|timestamp|segment|frame_(?:idx|ind)")
#: And those that ask for another kind of training than is done.
_SPEAKS_OF_TRAINING = re.compile(r"crop|mask|condition|control|repeat|weight")


def file_keys(data: Data) -> Sequence[str]:
    return [plain(data.file_key)] if data.file_key else _FILE_KEYS


@functools.cache
def _split_of_flag(key: str) -> str | None:
    flag = _SPLIT_FLAG_KEY.fullmatch(key)
    # `valid` most often says that a row is sound, and not that it is for validation.
    if not flag or key == "valid":
        return None
    return plain_split(flag[1])


class Manifest:
    def __init__(self, path: Path, folder: Path, data: Data, paths: PathFinder, doubts: Tally) -> None:
        """The paths in it start at `folder`."""
        self._path = path
        self._folder = folder
        self._data = data
        self._paths = paths
        self._doubts = doubts
        self._states_text_key = data.text_key != Data().text_key
        self._unread: dict[str, None] = {}
        #: The first value of each unread column about time, by the column, the video and the part that was read.
        self._unread_times: dict[object, object] = {}

    def rows(self, records: Iterable[Record]) -> Iterator[tuple[Row, bool]]:
        """Each with whether its record has a column for the caption."""
        for index, (number, record) in enumerate(records):
            place = f"{self._path}:{number}"
            file_key = self._file_key(place, record)
            text_key = self._text_key(place, record)
            if not text_key and not index and len(record) > 1:
                columns = ", ".join(record)
                note(f"{self._path} has no caption among {columns}: looking beside the files. See data.text_key")
            row = self._row(place, record, file_key, text_key)
            read = {file_key, text_key, "split", *self._split_columns(record), *_IMAGE_KEYS, *part_keys(record)}
            self._mind_unread(row, {key: value for key, value in record.items() if key and key not in read})
            yield row, text_key is not None
        if self._unread:
            note(f"these columns of {self._path} are not read: {', '.join(self._unread)}")

    def refuse_unread_captions(self, row: Row) -> None:
        """Stop before the default caption replaces one that stands in a column of an unusual name."""
        for key in filter(CAPTION_LIKE_KEY.fullmatch, self._unread):
            raise InputError(
                f"{row.place}: the column {key} seems to hold the caption, but is not read. Name it in data.text_key."
            )

    def _split_columns(self, record: Mapping[str, object]) -> dict[str, bool]:
        """Return each column that gives the record to a split, with whether that split is held out."""
        columns: dict[str, bool] = {}
        if self._data.file_rules == 1 or not self._data.named_splits:
            return columns
        for key, value in record.items():
            if _SPLIT_KEY.fullmatch(key):
                name = str(value).strip()
                if is_held_out(name) or plain_split(name):
                    columns[key] = is_held_out(name)
                continue
            split = _split_of_flag(key)
            is_set = _TRUTH_VALUES.get(str(value).lower()) if split else None
            if is_set is not None:
                columns[key] = is_set != (split == TRAIN)
        return columns

    def _file_key(self, place: str, record: Mapping[str, object]) -> str:
        named = [key for key in file_keys(self._data) if key in record]
        if not named:
            is_map = next(iter(record), "").endswith(MEDIA_ENDINGS)
            fix = "Save it as captions.json, and name its folder" if is_map else "Set data.file_key"
            raise InputError(f"{place}: none of its keys ({', '.join(list(record)[:8])}) names a file. {fix}.")
        return next((key for key in named if record[key]), named[0])

    def _text_key(self, place: str, record: Mapping[str, object]) -> str | None:
        text_keys = [plain(self._data.text_key)] if self._states_text_key else TEXT_KEYS
        texts = [key for key in text_keys if key in record]
        if not texts and not self._states_text_key and self._data.file_rules > 1:
            texts = [key for key in _CAPTION_PATH_KEYS if key in record]
        if len(texts) > 1 and texts[0] != "text":
            raise InputError(f"{place}: both {texts[0]} and {texts[1]} could be the caption. Set data.text_key.")
        if not texts and self._states_text_key:
            raise InputError(f"{place}: there is no {text_keys[0]} among {', '.join(record)}. Check data.text_key.")
        if not texts:
            return None
        swallowed = _NEXT_ROW.search(str(record[texts[0]]))
        if swallowed:
            raise InputError(f"{place}: a quote is left open, so the caption runs into the row of {swallowed[1]}.")
        return texts[0]

    def _row(self, place: str, record: Mapping[str, object], file_key: str, text_key: str | None) -> Row:
        if isinstance(record[file_key], dict | bytes):
            raise InputError(f"{place}: {file_key} holds a file, and not its path. Save the files into a folder.")
        image = next((record[key] for key in _IMAGE_KEYS if key != file_key and record.get(key)), None)
        row = Row(
            file=self._paths.find(self._folder, str(record[file_key] or "")),
            place=place,
            image=self._paths.find(self._folder, str(image)) if image else None,
            problem=None if record[file_key] else "the row names no file",
            is_held_out=any(self._split_columns(record).values()),
        )
        try:
            row = replace(row, captions=as_captions(record[text_key]) if text_key else ())
            return with_frames(row, record) if self._data.file_rules == 1 else with_part(row, record)
        except BadRow as error:
            return replace(row, problem=str(error))

    def _mind_unread(self, row: Row, unread: Mapping[str, object]) -> None:
        self._unread |= dict.fromkeys(unread)
        is_video = not row.file.lower().endswith(IMAGE_ENDINGS)
        for key, value in unread.items():
            speaks_of_time = is_video and _SPEAKS_OF_TIME.search(key)
            if value in (None, "") or not (speaks_of_time or _SPEAKS_OF_TRAINING.search(key)):
                continue
            self._doubts.add(f"{{}} have a value for {key} in {self._path}, and are trained without it", row.file)
            if not speaks_of_time or self._data.file_rules == 1:
                continue
            if self._unread_times.setdefault((key, row.file, row.span, row.seconds), value) != value:
                raise InputError(
                    f"{row.place}: the rows of {row.file} differ in {key}, which is not read, so they would all train "
                    "on the same frames. Give each its start_frame and end_frame, or its start_time and end_time."
                )
