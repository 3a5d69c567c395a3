"""Reads the columns of a manifest that select a part of a file: a span of a video, a crop box, or both.

The values are only parsed here. `selection` checks them against the file once it has been decoded.
"""

import functools
import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from xbackend.data.media.rows import CropBox, FrameSpan, InvalidRowError, MediaRow, TimeSpan
from xbackend.data.media.tables import METADATA_PREFIXES
from xbackend.errors import InputError

#: A record's values, by the names of its columns.
_Values = Mapping[str, object]


class _TimeColumns(NamedTuple):
    start: str
    end: str
    units_per_second: int = 1


_TIME_COLUMNS = (
    _TimeColumns("start_time", "end_time"),
    _TimeColumns("start_sec", "end_sec"),
    _TimeColumns("start_seconds", "end_seconds"),
    _TimeColumns("time_start", "time_end"),
    _TimeColumns("start_ms", "end_ms", units_per_second=1000),
    _TimeColumns("start", "end"),
)
#: Matches `1:05`, `0:01:05.5` and `00:01:05,500`.
_CLOCK_TIME = re.compile(r"(?:(?P<hours>\d+):)?(?P<minutes>\d+):(?P<seconds>\d+(?:[.,]\d+)?)")
#: Matches `2`, `2.5`, `2,5` and `4E+00`. It rejects `2,500`, where the comma could be a thousands separator.
_NUMBER = re.compile(r"(?:\d+(?:\.\d*|,\d\d?)?|\.\d+)(?:[eE][-+]?\d\d?)?")


def find_selection_keys(values: _Values) -> set[str]:
    """Return the columns that `add_selection` understands in a record with these `values`."""
    keys = {"start_frame", "end_frame"}
    for columns in _TIME_COLUMNS:
        keys |= {columns.start, columns.end}
        if columns.start in values and columns.end not in values:
            keys.add("duration")

    # The order of a crop's four numbers varies, so `crop` is read only in Open-Sora-Plan's manifests, which have these.
    if "cut" in values or "cap" in values:
        keys |= {"cut", "crop"}
    return keys


def lift_nested_selection(values: dict[str, object]) -> dict[str, object]:
    """Rename columns such as `meta.start_time` to `start_time`, unless a top-level column already selects a part.

    Metadata can contain anything, so a column is renamed only if its value is a number or a clock time, and its name
    implies a unit. `meta.start` is not renamed.
    """
    nested_keys = [key for key in values if key.startswith(METADATA_PREFIXES)]
    if not nested_keys or any(_is_filled(values, key) for key in find_selection_keys(values)):
        return values

    key_by_name = {key.partition(".")[2]: key for key in nested_keys}
    names = find_selection_keys(key_by_name) - {"start", "end", "cut", "crop"}

    lifted = dict(values)
    for name, key in key_by_name.items():
        text = str(values[key])
        if name in names and (_NUMBER.fullmatch(text) or _CLOCK_TIME.fullmatch(text)):
            lifted[name] = lifted.pop(key)
    return lifted


def add_frame_span(row: MediaRow, values: _Values) -> MediaRow:
    """Return `row` with the span in the columns `start_frame` and `end_frame`. Raises InvalidRowError."""
    start = _read_frame_number(values, "start_frame")
    end = _read_frame_number(values, "end_frame")
    return replace(row, frame_span=FrameSpan(start or 0, end))


def add_selection(row: MediaRow, values: _Values) -> MediaRow:
    """Return `row` with the crop and the span in its record's `values`. A malformed value raises InvalidRowError.

    The span comes from the first of these that is filled: `start_frame` and `end_frame`, Open-Sora-Plan's `cut`
    (`[start, end]` in frames), or a pair of `_TIME_COLUMNS`. Open-Sora-Plan's `crop` is `[left, right, top, bottom]`.
    """
    if "crop" in find_selection_keys(values) and _is_filled(values, "crop"):
        left, right, top, bottom = _read_whole_numbers(values, "crop", count=4)
        row = replace(row, crop=CropBox(left=left, top=top, right=right, bottom=bottom))

    if _is_filled(values, "start_frame") or _is_filled(values, "end_frame"):
        return add_frame_span(row, values)
    if _is_filled(values, "cut"):
        start, end = _read_whole_numbers(values, "cut", count=2)
        return replace(row, frame_span=FrameSpan(start, end))

    for columns in _TIME_COLUMNS:
        if _is_filled(values, columns.start) or _is_filled(values, columns.end):
            return replace(row, time_span=_read_time_span(row, values, columns))
    return row


def _is_filled(values: _Values, key: str) -> bool:
    return values.get(key) not in (None, "")


def _read_frame_number(values: _Values, key: str) -> int | None:
    """Return the whole number in the column `key`, or None if it is empty. Any other value raises InvalidRowError."""
    if not _is_filled(values, key):
        return None

    # pandas writes a column of whole numbers as floats if one of them is missing.
    number = re.fullmatch(r"(\d+)(\.0)?", str(values[key]))
    if not number:
        raise InvalidRowError(f"its {key} is {values[key]!r}, but must be a whole number of frames")
    return int(number[1])


def _read_whole_numbers(values: _Values, key: str, count: int) -> list[int]:
    """Return the list of `count` numbers in a column. A CSV file has it as JSON text."""
    value = values[key]
    try:
        numbers = json.loads(value) if isinstance(value, str) else value
    except ValueError:
        numbers = None

    if not isinstance(numbers, list) or len(numbers) != count or not all(isinstance(item, int) for item in numbers):
        raise InvalidRowError(f"its {key} is {value!r}, but must be a list of {count} whole numbers")
    if min(numbers) < 0:
        raise InvalidRowError(f"its {key} is {value!r}, but must not be negative")
    return numbers


def _read_time_span(row: MediaRow, values: _Values, columns: _TimeColumns) -> TimeSpan:
    """Read the start and the end in `columns`.

    A missing start is 0. If the record has no end column, the end is the start plus `duration`. Otherwise a missing end
    is None, the end of the video.
    """
    read_seconds = functools.partial(_read_seconds, row, values, units_per_second=columns.units_per_second)

    start = read_seconds(columns.start) if _is_filled(values, columns.start) else 0
    if _is_filled(values, columns.end):
        return TimeSpan(start, read_seconds(columns.end))
    if columns.end not in values and _is_filled(values, "duration"):
        return TimeSpan(start, start + read_seconds("duration"))
    return TimeSpan(start, None)


def _read_seconds(row: MediaRow, values: _Values, key: str, *, units_per_second: int) -> float:
    """Convert the number or the clock time, such as `0:01:05.5`, in the column `key` to seconds.

    Raises:
        InvalidRowError: If the value is neither. Only this row is skipped.
        InputError: For a plain number under `start` or `end`, whose unit is unknown. This stops the job.
    """
    text = str(values[key])
    clock = _CLOCK_TIME.fullmatch(text)
    if clock:
        whole_minutes = 60 * int(clock["hours"] or 0) + int(clock["minutes"])
        return 60 * whole_minutes + float(clock["seconds"].replace(",", "."))

    if not _NUMBER.fullmatch(text):
        raise InvalidRowError(f"its {key} is {values[key]!r}, but must be a number or a time like 0:01:05.5")
    if key in ("start", "end"):
        raise InputError(
            f"{row.location}: {key} is {text}, which may count frames or seconds. Name the columns start_frame and "
            "end_frame, or start_time and end_time."
        )
    return float(text.replace(",", ".")) / units_per_second
