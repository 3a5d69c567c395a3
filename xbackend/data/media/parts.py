"""Reads which part of a file a manifest's record selects: a span of a video, a crop box, or both.

`add_selection` runs during listing, and stores the record's values in the `MediaRow` as `span` (frames), `seconds` or `crop`.
`resolve_frame_span` and `crop_probe` run after decoding, and check these against the file's `Probe`, which has its real size
and length. `InvalidRowError` skips one row, whereas `InputError` stops the job.
"""

import bisect
import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from xbackend.data.media.probe import Probe, read_frame_times
from xbackend.data.media.rows import WHOLE_VIDEO, CropBox, FrameSpan, InvalidRowError, MediaRow, TimeSpan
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
_CLOCK_TIME = re.compile(r"(?:(?P<hours>\d+):)?(?P<minutes>\d+):(?P<seconds>\d+(?:[.,]\d+)?)")
#: With three digits after it, a comma could as well mark thousands, so that form is no number here.
_NUMBER = re.compile(r"(?:\d+(?:\.\d*|,\d\d?)?|\.\d+)(?:[eE][-+]?\d\d?)?")

#: How far a span may end past its video. People round up to whole seconds, and tools miscount by a frame or two.
_TOLERANCE_SECONDS = 1
_TOLERANCE_FRAMES = 2
#: Containers round their timestamps to this.
_MILLISECOND = 0.001


def find_selection_keys(values: _Values) -> set[str]:
    """Return the columns that `add_selection` understands in a record with these `values`."""
    keys = {"start_frame", "end_frame"}
    for columns in _TIME_COLUMNS:
        keys |= {columns.start, columns.end}
        if columns.start in values and columns.end not in values:
            keys.add("duration")

    # Other manifests write a crop in other orders, so only Open-Sora-Plan's is read, which these columns give away.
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
    """Read the start and the end in `columns`, each a number or a clock time such as `0:01:05.5`.

    A missing start is 0. If the record has no end column, the end is the start plus `duration`. Otherwise a missing end
    is None, the end of the video. A plain number under `start` or `end` has no known unit, and raises InputError.
    """

    def read_seconds(key: str) -> float:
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
        return float(text.replace(",", ".")) / columns.units_per_second

    start = read_seconds(columns.start) if _is_filled(values, columns.start) else 0
    if _is_filled(values, columns.end):
        return TimeSpan(start, read_seconds(columns.end))
    if columns.end not in values and _is_filled(values, "duration"):
        return TimeSpan(start, start + read_seconds("duration"))
    return TimeSpan(start, None)


def resolve_frame_span(row: MediaRow, probe: Probe, *, is_resampled: bool) -> MediaRow:
    """Return `row` with `span` set to the frames that its `seconds` or `span` select in the decoded video.

    If the part ends well past the video, the row gets a problem. The exception is a part as long as the whole file,
    such as 60-70 s for a video of 10 s: that file has already been cut from a longer one, and is used whole.

    `is_resampled` says that the job reads videos by time, at a fixed frame rate. The returned span then counts frames
    of the video's average duration, which differ from its stored frames only if its rate is variable.
    """
    if probe.skip_reason or not probe.is_video:
        return row

    is_in_seconds = row.time_span is not None
    start, end = row.time_span or row.frame_span
    length = probe.duration_seconds if is_in_seconds else probe.frame_count
    tolerance = _TOLERANCE_SECONDS if is_in_seconds else _TOLERANCE_FRAMES

    if end is not None and end > length + tolerance:
        if abs(end - start - length) <= tolerance:
            # The row's times refer to the longer video that this file was cut from.
            return replace(row, frame_span=WHOLE_VIDEO)
        if is_in_seconds:
            return replace(row, skip_reason=f"its clip ends at {end:g} s, but it lasts {length:.2f} s")
        return replace(row, skip_reason=f"its clip ends at frame {end}, but it has {length} frames")
    if not start and end is None:
        return row

    # Where the frames are unevenly spaced, only their own times convert between frames and seconds.
    times = []
    if probe.has_variable_rate and is_in_seconds != is_resampled:
        times = read_frame_times(row.file, probe.digest)
    average_rate = probe.frame_count / probe.duration_seconds

    def frame_at(edge: float) -> int:
        """Convert the start or the end of the requested part, in seconds or frames, to a frame of the result."""
        if is_in_seconds and times:
            return bisect.bisect_left(times, edge - _MILLISECOND)
        if is_in_seconds:
            return round(edge * average_rate)
        if edge < len(times):
            return round(times[int(edge)] * average_rate)
        return int(edge)

    end_frame = None if end is None else frame_at(end)
    return replace(row, frame_span=FrameSpan(frame_at(start), end_frame))


def crop_probe(probe: Probe, crop: CropBox) -> Probe:
    """Return `probe` with the size and the digest of the cropped picture, or a problem if `crop` does not fit."""
    if probe.skip_reason or crop == (0, 0, probe.width, probe.height):
        return probe
    if not (crop.left < crop.right <= probe.width and crop.top < crop.bottom <= probe.height):
        return Probe(skip_reason=f"its crop does not lie within its {probe.width:g}x{probe.height:g} pixels")

    shares = (crop.left / probe.width, crop.top / probe.height, crop.right / probe.width, crop.bottom / probe.height)
    return replace(
        probe,
        # The digest names the cached latents, so the spelling of the box must not change.
        digest=f"{probe.digest} {tuple(crop)}",
        width=crop.right - crop.left,
        height=crop.bottom - crop.top,
        crop=shares,
    )
