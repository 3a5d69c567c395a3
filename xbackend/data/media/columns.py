"""Examines the columns of a manifest that remain after the file, caption and time span have been read.

A column such as `split` or `is_train` marks a row as held out for validation or testing. Other columns are reported as
unread, with a warning if their name suggests that they should affect training. A nested column has dots in its name, as
in `meta.split`.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace

from xbackend.data.media.file_rules import uses_legacy_rules
from xbackend.data.media.folder_names import is_held_out
from xbackend.data.media.formats import IMAGE_EXTENSIONS
from xbackend.data.media.rows import FileMessages, FrameSpan, MediaRow, TimeSpan
from xbackend.data.media.tables import METADATA_PREFIXES
from xbackend.data.split_flags import parse_boolean, split_by_flag
from xbackend.data.split_names import (
    TEST,
    TRAIN,
    is_column_of_splits,
    is_unassigned,
    split_named_exactly,
    split_of_cell,
)
from xbackend.errors import InputError
from xbackend.job.schema import Data
from xbackend.messages import note

#: Matches the names of columns that assign splits, such as `split`, `data_split_name` and `subset`.
_SPLIT_KEY = re.compile(r"(?:\w+_)?split(?:_name)?|set|subset|partition|phase|fold")
#: These columns get a warning if their values, such as 0 and 1, do not name a split.
_CERTAIN_SPLIT_KEYS = ("split", "partition")
#: Matches the `is_` of `is_train`.
_FLAG_PREFIX = re.compile(r"^(?:is|in|for)_?")

#: Matches the names of columns that seem to select frames, such as `clip_begin` and `timestamps`.
_TIME_KEY = re.compile(r"start|begin|(?:^|[_.])(?:end|stop|span|range|offset)|timestamp|segment|frame_(?:idx|ind)")
#: Matches the names of columns that seem meant to change training, such as `mask_path` and `loss_weight`.
_TRAINING_KEY = re.compile(r"crop|mask|condition|control|repeat|weight")
_MAX_KEYS_IN_NOTE = 30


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
        self._unread_keys: dict[str, None] = {}
        #: The first value seen in each unread time column, keyed by (column, file, frame span, time span).
        self._first_unread_times: dict[tuple[str, str, FrameSpan, TimeSpan | None], object] = {}
        #: For each unread column, the values that name a split, by the index of their row.
        self._split_cells: dict[str, dict[int, object]] = defaultdict(dict)
        #: The unread columns that have a value which names no split.
        self._keys_with_other_values: set[str] = set()
        #: For each column that may be about splits but cannot be read so, the first file with each value.
        self._ambiguous_cells: dict[str, dict[str, str]] = defaultdict(dict)

    def add(self, row: MediaRow, values: Mapping[str, object], read_keys: Collection[str | None]) -> None:
        """Append `row`, whose record has `values`. The columns in `read_keys` are ignored, as the caller has read them.

        A column that is named as a split column takes effect at once. Every other column is recorded as unread, and its
        value is kept for `finish`.
        """
        use_split_columns = not uses_legacy_rules(self._data) and self._data.named_splits

        for key, value in values.items():
            if not key or key in read_keys:
                continue

            split = _parse_split_cell(key, value) if use_split_columns else None
            if split is not None:
                if split != TRAIN:
                    row = replace(row, is_held_out=True)
                continue

            if value in (None, ""):
                # An empty cell in the `split` column should not get that column reported as unread.
                if key != "split":
                    self._unread_keys[key] = None
                continue

            self._unread_keys[key] = None
            self._warn_about_unread_value(row, key)
            self._refuse_indistinguishable_clips(row, key, value)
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

            del self._unread_keys[key]
            for index, value in cells.items():
                if split_of_cell(value) != TRAIN:
                    self._rows[index] = replace(self._rows[index], is_held_out=True)

        for key, file_by_value in self._ambiguous_cells.items():
            if len(file_by_value) > 1:
                self._warn_about_ambiguous_column(key, file_by_value.values())
        return self._rows

    def note_unread_columns(self) -> None:
        """Print a note that lists the columns which had no effect. Call this after `finish`."""
        names = list(self._unread_keys)
        if len(names) > _MAX_KEYS_IN_NOTE:
            names = [*names[:_MAX_KEYS_IN_NOTE], "..."]
        if names:
            note(f"these columns of {self._table_name} are not read: {', '.join(names)}")

    def _remember_possible_split(self, row: MediaRow, key: str, value: object) -> None:
        """Record a value of an unread column, so that `finish` can decide whether the column assigns splits."""
        if split_of_cell(value):
            self._split_cells[key][len(self._rows)] = value
            return
        if not is_unassigned(value):
            self._keys_with_other_values.add(key)

        leaf_name = key.rpartition(".")[2]
        is_ambiguous_flag = _resembles_flag(leaf_name) and parse_boolean(value) is not None
        if is_ambiguous_flag or leaf_name in _CERTAIN_SPLIT_KEYS:
            self._ambiguous_cells[key].setdefault(str(value), row.file)

    def _warn_about_ambiguous_column(self, key: str, files: Collection[str]) -> None:
        warning = (
            f"{{}} differ in the column {key} of {self._table_name}, whose values do not clearly name a split, so "
            "no rows are held out. To hold some out, write train, val or test in a column named split"
        )
        for file in files:
            self._warnings.add(warning, file)

    def _warn_about_unread_value(self, row: MediaRow, key: str) -> None:
        """Log a warning if an unread column, such as `mask_path` or `clip_begin`, seems meant to change the sample."""
        is_time_column = _may_be_video(row) and _TIME_KEY.search(key) is not None

        # Outside metadata, a nested name such as `tags.mask` is only a label, so just the outer name is tested.
        name = key if key.startswith(METADATA_PREFIXES) else key.partition(".")[0]
        if is_time_column or _TRAINING_KEY.search(name):
            warning = f"{{}} have a value for {key} in {self._table_name}, and are trained without it"
            self._warnings.add(warning, row.file)

    def _refuse_indistinguishable_clips(self, row: MediaRow, key: str, value: object) -> None:
        """Raise InputError if two rows select the same frames of a video, but differ in the unread time column `key`.

        Such rows are meant as different clips, and their captions would all be paired with the same frames.
        """
        if uses_legacy_rules(self._data) or not _may_be_video(row):
            return

        # A nested `meta.timestamp` may say when the caption was written, so among nested names only a start counts.
        outer_name, _, inner_name = key.partition(".")
        if not _TIME_KEY.search(outer_name) and "start" not in inner_name:
            return

        first_value = self._first_unread_times.setdefault((key, row.file, row.frame_span, row.time_span), value)
        if value != first_value:
            raise InputError(
                f"{row.location}: the rows of {row.file} differ in {key}, which is not read, so they would all "
                "train on the same frames. Give each its start_frame and end_frame, or its start_time and end_time."
            )


def _may_be_video(row: MediaRow) -> bool:
    return not row.file.lower().endswith(IMAGE_EXTENSIONS)


def _parse_split_cell(key: str, value: object) -> str | None:
    """Return TRAIN or TEST if the column `key` is named for splits and `value` selects one, and otherwise None.

    TEST stands for any held-out split. For example, `split=val` and `is_train=false` give TEST, `split=train` gives
    TRAIN, and `split=3` gives None.
    """
    if not _SPLIT_KEY.fullmatch(key.rpartition(".")[2]):
        return split_by_flag(key, value)

    name = str(value).strip()
    if is_held_out(name):
        return TEST
    return split_named_exactly(name)


@functools.lru_cache(maxsize=1024)
def _resembles_flag(name: str) -> bool:
    """Return whether a column is named like `is_valid` or `train`, which could mean a split or something else."""
    return split_named_exactly(_FLAG_PREFIX.sub("", name)) is not None
