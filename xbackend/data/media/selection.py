"""Applies the time span and the crop that a manifest selects to a file whose real size and length are known."""

import bisect
from dataclasses import replace

from xbackend.data.media.probe import Probe, read_frame_times
from xbackend.data.media.rows import WHOLE_VIDEO, CropBox, FrameSpan, MediaRow

#: How far a span may end past its video. People round up to whole seconds, and tools miscount by a frame or two.
_TOLERANCE_SECONDS = 1
_TOLERANCE_FRAMES = 2
#: Containers round their timestamps to milliseconds.
_TIMESTAMP_PRECISION_SECONDS = 0.001


def resolve_frame_span(row: MediaRow, probe: Probe, *, is_resampled: bool) -> MediaRow:
    """Return `row` with `frame_span` set to the frames that it selects in the decoded video.

    If the span ends well past the video, the row gets a `skip_reason`. The exception is a span as long as the whole
    file, such as 60-70 s for a video of 10 s: that file has already been cut from a longer one, and is used whole.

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

    def to_frame_number(boundary: float) -> int:
        """Convert the start or the end of the requested span, in seconds or frames, to a frame of the result."""
        if is_in_seconds and times:
            return bisect.bisect_left(times, boundary - _TIMESTAMP_PRECISION_SECONDS)
        if is_in_seconds:
            return round(boundary * average_rate)
        if boundary < len(times):
            return round(times[int(boundary)] * average_rate)
        return int(boundary)

    end_frame = None if end is None else to_frame_number(end)
    return replace(row, frame_span=FrameSpan(to_frame_number(start), end_frame))


def crop_probe(probe: Probe, crop: CropBox) -> Probe:
    """Return `probe` with the size and the digest of the cropped picture, or a `skip_reason` if `crop` does not fit."""
    if probe.skip_reason or crop == (0, 0, probe.width, probe.height):
        return probe
    if not (crop.left < crop.right <= probe.width and crop.top < crop.bottom <= probe.height):
        return Probe(skip_reason=f"its crop does not lie within its {probe.width:g}x{probe.height:g} pixels")

    fractions = (crop.left / probe.width, crop.top / probe.height, crop.right / probe.width, crop.bottom / probe.height)
    return replace(
        probe,
        # Cache keys include the digest, so changing this format would invalidate existing caches.
        digest=f"{probe.digest} {tuple(crop)}",
        width=crop.right - crop.left,
        height=crop.bottom - crop.top,
        crop=fractions,
    )
