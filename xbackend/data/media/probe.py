"""Decodes a whole image or video once, to measure its size and length and to detect damage.

Headers are often wrong, so frames are counted by decoding them.
"""

import functools
import hashlib
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from xbackend.data.media.animations import choose_decoder, iter_animation_frames
from xbackend.data.media.colour import ColourConversionError, frame_to_srgb
from xbackend.data.media.container import OpenVideo, describe_error, open_video
from xbackend.data.media.playback import read_display_transposes
from xbackend.data.media.stills import read_still

if TYPE_CHECKING:
    from av import VideoFrame

#: What the decoders raise for a file that is damaged.
DECODE_ERRORS = (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError, ColourConversionError)

#: The keyframes that a probe records for seeking are at least this many frames apart.
_FRAMES_PER_KEYFRAME = 100
#: A mask or a map of classes has no more colours than this.
_MAX_MASK_COLOURS = 32
_THUMBNAIL_SIZE = (8, 8)
#: A video's rate is variable if the gaps between its frames differ by more than this fraction of the median gap.
_MAX_GAP_SPREAD = 0.5
#: A video is truncated if it lacks more than this fraction of its header's duration, and more than this many frames.
_MAX_MISSING_FRACTION = 0.1
_MAX_MISSING_FRAMES = 3


class Keyframe(NamedTuple):
    """A frame that decoding can start at."""

    number: int
    #: The time since the video's first frame.
    seconds: float
    #: In the stream's own time base.
    timestamp: int


@dataclass(frozen=True, slots=True)
class Probe:
    """The properties of a decoded file. The cache stores the fields by position, so new ones go at the end."""

    #: Why the file cannot be used, or None if it can. If this is set, all other fields keep their defaults.
    skip_reason: str | None = None
    #: The SHA-256 of the file's bytes, in hexadecimal.
    digest: str = ""
    #: The displayed size, after rotation and with square pixels. It is therefore not always a whole number.
    width: float = 0
    height: float = 0
    frame_count: int = 0
    #: The duration of a video or an animation, and 0 for a still image.
    duration_seconds: float = 0.0
    has_variable_rate: bool = False
    #: `(number, seconds, timestamp)` for each recorded `Keyframe`. The JSON cache returns these as plain lists.
    keyframes: Sequence[Sequence[float]] = field(default_factory=tuple)
    #: A warning about a usable file. It completes "3 file(s) ...", as in "have several pages".
    warning: str | None = None
    #: Why the decoded colours are probably wrong, such as a damaged ICC profile, or None.
    colour_problem: str | None = None
    is_interlaced: bool = False
    #: Whether the file is a still image with at most `_MAX_MASK_COLOURS` distinct colours, as a mask is.
    has_few_colours: bool = False
    #: A still image reduced to 8x8 grey pixels, in hexadecimal, to recognise its copies. Empty for a video.
    thumbnail_hex: str = ""
    #: The left, top, right and bottom of the part that a manifest asks for, as fractions of the sides. `digest`,
    #: `width` and `height` are then that part's.
    crop: Sequence[float] | None = None

    @property
    def is_video(self) -> bool:
        return bool(self.duration_seconds)

    def decode_thumbnail(self) -> NDArray[np.int16]:
        """Return the thumbnail's 64 grey levels as int16, so that subtracting two thumbnails cannot wrap around."""
        return np.frombuffer(bytes.fromhex(self.thumbnail_hex), np.uint8).astype(np.int16)


def probe_file(path: str, deadline: float) -> Probe:
    """Decode the file at `path`. An empty or damaged file gives a probe with a `skip_reason`.

    Raises:
        TimeoutError: If `time.monotonic()` passes `deadline` between two frames.
        OSError: If the file cannot be opened.
    """
    if os.path.getsize(path) == 0:
        return Probe(skip_reason="it is empty")
    with open(path, "rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()

    try:
        decoder = choose_decoder(path)
        if decoder == "video":
            with open_video(path) as video:
                return _probe_video(video, digest, deadline)
        if decoder == "animation":
            return _probe_animation(path, digest, deadline)
        return _probe_still(path, digest)
    except TimeoutError:
        raise  # It is an OSError, but says nothing about the file.
    except ColourConversionError as error:
        return Probe(skip_reason=str(error))
    except DECODE_ERRORS as error:
        return Probe(skip_reason=f"it is corrupt or cut short ({describe_error(error)})")


@functools.lru_cache(maxsize=1)
def read_frame_times(path: str, digest: str) -> list[float]:
    """Return when each frame of a video shows, in seconds from the first. `digest` only keys the cached result."""
    if choose_decoder(path) == "animation":
        return [frame.start_seconds for frame in iter_animation_frames(path)]

    with open_video(path) as video:
        timestamps = []
        for packet in video.container.demux(video.stream):
            if packet.pts is not None and not packet.is_discard:
                timestamps.append(packet.pts)
        timestamps.sort()
        return [video.to_seconds(timestamp - timestamps[0]) for timestamp in timestamps]


def _probe_still(path: str, digest: str) -> Probe:
    still = read_still(path)
    thumbnail = still.image.convert("L").resize(_THUMBNAIL_SIZE, Image.Resampling.BOX)
    return Probe(
        digest=digest,
        width=still.image.width,
        height=still.image.height,
        frame_count=1,
        warning=still.warning,
        colour_problem=still.colour_problem,
        has_few_colours=still.image.getcolors(_MAX_MASK_COLOURS) is not None,
        thumbnail_hex=thumbnail.tobytes().hex(),
    )


def _probe_animation(path: str, digest: str, deadline: float) -> Probe:
    """Probe an animated WebP or AVIF file, which is treated as a video."""
    durations = []
    for frame in iter_animation_frames(path):
        _check_deadline(deadline)
        durations.append(frame.end_seconds - frame.start_seconds)

    first_frame = read_still(path)
    return Probe(
        digest=digest,
        width=first_frame.image.width,
        height=first_frame.image.height,
        frame_count=len(durations),
        duration_seconds=sum(durations),
        has_variable_rate=_has_variable_rate(durations, median_gap=float(np.median(durations))),
        colour_problem=first_frame.colour_problem,
    )


def _probe_video(video: OpenVideo, digest: str, deadline: float) -> Probe:
    """Decode every frame of `video`, and measure its duration from the frames' timestamps.

    A video that is much shorter than its header states, such as an interrupted download, gets a `skip_reason`. A
    damaged frame, or a video without frames, raises ValueError.
    """
    times: list[float] = []
    keyframes: list[Keyframe] = []
    is_interlaced = False

    for number, frame in enumerate(video.decode(raise_on_damage=True)):
        _check_deadline(deadline)
        times.append(video.get_frame_time(frame, number))
        is_interlaced = is_interlaced or frame.interlaced_frame

        last_keyframe_number = keyframes[-1].number if keyframes else 0
        if number == 0:
            width, height = _compute_display_size(video, frame)
            frame_to_srgb(frame, needed_scale=0.01)  # Raises now if the colours cannot be converted.
        elif frame.key_frame and frame.pts is not None and number >= last_keyframe_number + _FRAMES_PER_KEYFRAME:
            keyframes.append(Keyframe(number, times[-1] - times[0], frame.pts))
    if not times:
        raise ValueError("it has no frames")

    header_gap = 1 / video.header_frame_rate
    gaps = np.diff(times) if len(times) > 1 else np.array([header_gap])
    median_gap = float(np.median(gaps)) or header_gap
    last_duration = video.to_seconds(frame.duration) if frame.duration else median_gap
    seconds = times[-1] - times[0] + last_duration

    header_seconds = video.header_seconds - max(times[0], 0)
    tolerance = max(_MAX_MISSING_FRACTION * header_seconds, _MAX_MISSING_FRAMES * median_gap)
    if header_seconds - seconds > tolerance:
        return Probe(skip_reason=f"it is cut short: only {seconds:.2f} of its {header_seconds:.2f} seconds decode")

    return Probe(
        digest=digest,
        width=width,
        height=height,
        frame_count=len(times),
        duration_seconds=seconds,
        has_variable_rate=_has_variable_rate(gaps, median_gap),
        keyframes=keyframes,
        is_interlaced=is_interlaced,
    )


def _compute_display_size(video: OpenVideo, frame: "VideoFrame") -> tuple[float, float]:
    """Return the width and the height at which a player shows `frame`."""
    width = frame.width * float(video.stream.sample_aspect_ratio or 1)
    if Image.Transpose.TRANSPOSE in read_display_transposes(frame):
        return frame.height, width
    return width, frame.height


def _has_variable_rate(gaps: ArrayLike, median_gap: float) -> bool:
    """Return whether the `gaps` between frames, in seconds, vary enough to count as a variable frame rate."""
    return bool(np.ptp(np.asarray(gaps)) > _MAX_GAP_SPREAD * median_gap)


def _check_deadline(deadline: float) -> None:
    if time.monotonic() > deadline:
        raise TimeoutError
