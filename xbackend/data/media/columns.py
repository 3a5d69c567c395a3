"""Examines the columns of a table that remain after the file, caption and time span have been read.

A column such as `split` or `is_train` marks a `MediaRow` (a listed file) as held out for validation or testing. Other
columns are reported as unread, with a warning if their name suggests that they should affect training.

The table is a manifest, or the set of per-file JSON sidecars. A nested column has dots in its name, as in `meta.split`.
`split_of_cell` and `split_named_exactly` map a word such as `val` to the name of its split, and other text to None.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace

from xbackend.data.media.file_rules import uses_legacy_rules
from xbackend.data.media.folder_names import is_held_out
from xbackend.data.media.formats import IMAGE_EXTENSIONS
from xbackend.data.media.rows import FileMessages, MediaRow
from xbackend.data.media.tables import METADATA_PREFIXES
from xbackend.data.split_flags import read_truth_value, split_by_flag
from xbackend.data.split_names import TRAIN, is_column_of_splits, is_unassigned, split_named_exactly, split_of_cell
from xbackend.errors import InputError
from xbackend.job.schema import Data
from xbackend.messages import note

_SPLIT_KEY = re.compile(r"(?:\w+_)?split(?:_name)?|set|subset|partition|phase|fold")
#: These are about splits even if their values, such as 0 and 1, do not say which.
_CERTAIN_SPLIT_KEYS = ("split", "partition")
_FLAG_PREFIX = re.compile(r"^(?:is|in|for)_?")

#: Columns that, by their names, say which frames are meant.
_TIME_KEY = re.compile(r"start|begin|(?:^|[_.])(?:end|stop|span|range|offset)|timestamp|segment|frame_(?:idx|ind)")
#: Columns that, by their names, ask for another kind of training than is done.
_TRAINING_KEY = re.compile(r"crop|mask|condition|control|repeat|weight")
_KEYS_IN_NOTE = 30


class ColumnReader:
    """Assigns the rows of one table to splits. Call `add` for each row, and then `finish` to get the marked rows.

    Two phases are needed because a column of any name counts as a split column if all its values name splits. Warnings
    are added to `warnings`, and `table_name` is how messages refer to the table.
    """

    def __init__(self, table_name: str, data: Data, warnings: FileMessages) -> None:
        self._table_name = table_name
        self._data = data
        self._warnings = warnings
        self._rows: list[MediaRow] = []

        #: The columns that were not read so far, as a set that keeps its order.
        self.unread_keys: dict[str, None] = {}
        #: The first value of each unread column about time, by the column, the video and the part that was read.
        self._first_unread_times: dict[object, object] = {}
        #: For each unread column, the values that name a split, by the index of their row.
        self._split_cells: dict[str, dict[int, object]] = defaultdict(dict)
        #: The unread columns that have a value which names no split.
        self._keys_with_other_values: set[str] = set()
        #: For each column that may be about splits but cannot be read so, the first file with each value.
        self._unclear_cells: dict[str, dict[str, str]] = defaultdict(dict)

    def add(self, row: MediaRow, values: Mapping[str, object], read_keys: Collection[str | None]) -> None:
        """Append `row`, whose record has `values`. The columns in `read_keys` are ignored, as the caller has read them.

        A column that is named as a split column takes effect at once. Every other column is recorded as unread, and its
        value is kept for `finish`.
        """
        use_split_columns = not uses_legacy_rules(self._data) and self._data.named_splits

        for key, value in values.items():
            if not key or key in read_keys:
                continue

            is_for_evaluation = _parse_split_cell(key, value) if use_split_columns else None
            if is_for_evaluation is not None:
                if is_for_evaluation:
                    row = replace(row, is_held_out=True)
                continue

            if value in (None, ""):
                # An empty cell in the `split` column is no reason to report that column as unread.
                if key != "split":
                    self.unread_keys[key] = None
                continue

            self.unread_keys[key] = None
            self._check_unread_value(row, key, value)
            if use_split_columns:
                self._remember_possible_split(row, key, value)
        self._rows.append(row)

    def finish(self) -> list[MediaRow]:
        """Return all rows, after applying the columns that turned out to contain only split names.

        For example, a column `usage` with the values `train` and `test` holds out its `test` rows. A column that looks
        like a split but cannot be interpreted, such as `split` with 0 and 1, causes a warning.
        """
        for key, cells in self._split_cells.items():
            if key in self._keys_with_other_values or not is_column_of_splits(cells.values()):
                continue

            del self.unread_keys[key]
            for index, value in cells.items():
                if split_of_cell(value) != TRAIN:
                    self._rows[index] = replace(self._rows[index], is_held_out=True)

        for key, file_by_value in self._unclear_cells.items():
            if len(file_by_value) > 1:
                self._warn_about_ambiguous_column(key, file_by_value.values())
        return self._rows

    def note_unread_columns(self) -> None:
        """Print a note that lists the columns which had no effect. Call this after `finish`."""
        names = list(self.unread_keys)
        if len(names) > _KEYS_IN_NOTE:
            names = [*names[:_KEYS_IN_NOTE], "..."]
        if names:
            note(f"these columns of {self._table_name} are not read: {', '.join(names)}")

    def _remember_possible_split(self, row: MediaRow, key: str, value: object) -> None:
        """Record a value of an unread column, so that `finish` can decide whether the column assigns splits."""
        if split_of_cell(value):
            self._split_cells[key][len(self._rows)] = value
            return
        if not is_unassigned(value):
            self._keys_with_other_values.add(key)

        own_name = key.rpartition(".")[2]
        is_unclear_flag = _resembles_flag(own_name) and read_truth_value(value) is not None
        if is_unclear_flag or own_name in _CERTAIN_SPLIT_KEYS:
            self._unclear_cells[key].setdefault(str(value), row.file)

    def _warn_about_ambiguous_column(self, key: str, files: Collection[str]) -> None:
        warning = (
            f"{{}} differ in the column {key} of {self._table_name}, which does not say plainly which rows are held "
            "out, so it holds out none. To hold some out, write train, val or test in a column named split"
        )
        for file in files:
            self._warnings.add(warning, file)

    def _check_unread_value(self, row: MediaRow, key: str, value: object) -> None:
        """Warn if an unread column, such as `mask_path` or `clip_begin`, seems meant to change the sample.

        Raises InputError if two rows of one video differ only in such a time column, since both would then train on the
        same frames.
        """
        is_video = not row.file.lower().endswith(IMAGE_EXTENSIONS)
        is_about_time = is_video and _TIME_KEY.search(key) is not None

        # Outside metadata, a nested name may be a mere tag, as in `tags.mask`.
        name = key if key.startswith(METADATA_PREFIXES) else key.partition(".")[0]
        if is_about_time or _TRAINING_KEY.search(name):
            self._warnings.add(
                f"{{}} have a value for {key} in {self._table_name}, and are trained without it", row.file
            )

        # A nested time may as well say when a caption was written, so only a start counts there.
        outer_name, _, inner_name = key.partition(".")
        selects_frames = _TIME_KEY.search(outer_name) is not None or "start" in inner_name
        if is_video and selects_frames and not uses_legacy_rules(self._data):
            first_value = self._first_unread_times.setdefault((key, row.file, row.frame_span, row.time_span), value)
            if value != first_value:
                raise InputError(
                    f"{row.location}: the rows of {row.file} differ in {key}, which is not read, so they would all "
                    "train on the same frames. Give each its start_frame and end_frame, or its start_time and end_time."
                )


def _parse_split_cell(key: str, value: object) -> bool | None:
    """Return True if this cell holds its row out, False if it marks it for training, and None if it does neither.

    For example, `split=val` and `is_train=false` give True, `split=train` gives False, and `split=3` gives None.
    """
    if _SPLIT_KEY.fullmatch(key.rpartition(".")[2]):
        name = str(value).strip()
        if is_held_out(name):
            return True
        return False if split_named_exactly(name) else None

    split = split_by_flag(key, value)
    return None if split is None else split != TRAIN


@functools.lru_cache(maxsize=1024)
def _resembles_flag(name: str) -> bool:
    """Return whether a column is named like `is_valid` or `train`, which may flag a split, a sound row or a class."""
    return split_named_exactly(_FLAG_PREFIX.sub("", name)) is not None
