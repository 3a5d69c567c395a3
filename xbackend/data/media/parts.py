"""The part of a video that a manifest's row means: reading its columns, and finding it in the file."""

import bisect
import json
import re
from collections.abc import Mapping
from dataclasses import replace

from xbackend.data.media.decode import Probe, frame_times
from xbackend.data.media.rows import BadRow, Row
from xbackend.errors import InputError

_FRAME_KEYS = ("start_frame", "end_frame")
#: The columns of a start and an end in time, and how many of their units make a second.
_TIME_KEYS = {
    ("start_time", "end_time"): 1,
    ("start_sec", "end_sec"): 1,
    ("start_seconds", "end_seconds"): 1,
    ("time_start", "time_end"): 1,
    ("start_ms", "end_ms"): 1000,
    ("start", "end"): 1,
}
_CLOCK = re.compile(r"(?:(\d+):)?(\d+):(\d+(?:[.,]\d+)?)")
#: With three digits after it, a comma could as well mark thousands.
_NUMBER = re.compile(r"(?:\d+(?:\.\d*|,\d\d?)?|\.\d+)(?:[eE][-+]?\d\d?)?")
#: People round an end up to whole seconds, and programs count a frame more than decodes.
_SPARE_SECONDS = 1
_SPARE_FRAMES = 2
#: Containers round their timestamps to this.
_MILLISECOND = 0.001


def part_keys(record: Mapping[str, object]) -> set[str]:
    """The columns of `record` that `with_part` understands."""
    keys = {*_FRAME_KEYS, *(key for pair in _TIME_KEYS for key in pair)}
    if any(start in record and end not in record for start, end in _TIME_KEYS):
        keys.add("duration")
    # Other manifests write a crop in other orders, so only Open-Sora-Plan's is read.
    if "cut" in record or "cap" in record:
        keys |= {"cut", "crop"}
    return keys


def with_frames(row: Row, record: Mapping[str, object]) -> Row:
    start, end = (_frame(key, record.get(key)) for key in _FRAME_KEYS)
    return replace(row, span=(start or 0, end))


def with_part(row: Row, record: Mapping[str, object]) -> Row:
    """Frames win over times. Raises BadRow."""
    if "crop" in part_keys(record) and _has(record, "crop"):
        left, right, top, bottom = _whole_numbers("crop", record["crop"], count=4)
        row = replace(row, crop=(left, top, right, bottom))
    if _has(record, *_FRAME_KEYS):
        return with_frames(row, record)
    if _has(record, "cut"):
        start, end = _whole_numbers("cut", record["cut"], count=2)
        return replace(row, span=(start, end))
    for (start_key, end_key), per_second in _TIME_KEYS.items():
        if _has(record, start_key, end_key):
            begins, ends = (_seconds(row, key, record.get(key), per_second) for key in (start_key, end_key))
            if end_key not in record and _has(record, "duration"):
                ends = (begins or 0) + (_seconds(row, "duration", record["duration"], per_second) or 0)
            return replace(row, seconds=(begins or 0, ends))
    return row


def _has(record: Mapping[str, object], *keys: str) -> bool:
    return any(record.get(key) not in (None, "") for key in keys)


def _frame(key: str, value: object) -> int | None:
    if value in (None, ""):
        return None
    number = re.fullmatch(r"(\d+)(\.0)?", str(value))
    if not number:
        raise BadRow(f"its {key} is {value!r}, but must be a whole number of frames")
    return int(number[1])


def _whole_numbers(key: str, value: object, count: int) -> list[int]:
    try:
        numbers = json.loads(value) if isinstance(value, str) else value
    except ValueError:
        numbers = None
    if not isinstance(numbers, list) or len(numbers) != count or not all(isinstance(one, int) for one in numbers):
        raise BadRow(f"its {key} is {value!r}, but must be a list of {count} whole numbers")
    if min(numbers) < 0:
        raise BadRow(f"its {key} is {value!r}, but must not be negative")
    return numbers


def _seconds(row: Row, key: str, value: object, per_second: int) -> float | None:
    if value in (None, ""):
        return None
    clock = _CLOCK.fullmatch(str(value))
    if clock:
        return 3600 * int(clock[1] or 0) + 60 * int(clock[2]) + float(clock[3].replace(",", "."))
    if not _NUMBER.fullmatch(str(value)):
        raise BadRow(f"its {key} is {value!r}, but must be a number or a time like 0:01:05.5")
    if key in ("start", "end"):
        raise InputError(
            f"{row.place}: {key} is {value}, which may count frames or seconds. Name the columns start_frame and "
            "end_frame, or start_time and end_time."
        )
    return float(str(value).replace(",", ".")) / per_second


def located(row: Row, found: Probe, *, is_resampled: bool) -> Row:
    """With its part as a `span` that lies in the file, or else with a problem.

    A video that `is_resampled` is read by time, and its span then counts frames of the average length.
    """
    if found.problem or not found.seconds:
        return row
    own_rate = found.frames / found.seconds
    start, end = row.seconds or row.span
    length = found.seconds if row.seconds else found.frames
    spare = _SPARE_SECONDS if row.seconds else _SPARE_FRAMES
    if end is not None and end > length + spare:
        if abs(end - start - length) <= spare:  # The file was cut from a longer one, of which the row still speaks.
            return replace(row, span=(0, None))
        if row.seconds:
            return replace(row, problem=f"its clip ends at {end:g} s, but it lasts {length:.2f} s")
        return replace(row, problem=f"its clip ends at frame {end}, but it has {length} frames")
    if not start and end is None:
        return row
    has_other_unit = bool(row.seconds) != is_resampled
    times = frame_times(row.file, found.digest) if found.has_variable_rate and has_other_unit else []

    def frame_at(edge: float) -> int:
        if row.seconds and times:
            return bisect.bisect_left(times, edge - _MILLISECOND)
        if row.seconds:
            return round(edge * own_rate)
        return round(times[int(edge)] * own_rate) if edge < len(times) else int(edge)

    return replace(row, span=(frame_at(start), None if end is None else frame_at(end)))


def cropped(row: Row, found: Probe) -> Probe:
    """The probe of what the row's crop leaves of the file."""
    if not row.crop or found.problem or row.crop == (0, 0, found.width, found.height):
        return found
    left, top, right, bottom = row.crop
    if not (left < right <= found.width and top < bottom <= found.height):
        return Probe(f"its crop does not lie within its {found.width:g}x{found.height:g} pixels")
    shares = (left / found.width, top / found.height, right / found.width, bottom / found.height)
    return replace(found, digest=f"{found.digest} {row.crop}", width=right - left, height=bottom - top, crop=shares)
