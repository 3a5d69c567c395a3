"""Decoding images and videos as a viewer shows them: upright, in sRGB, and on white where they are transparent."""

import contextlib
import hashlib
import os
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageSequence

from xbackend.data.media.colour import UnknownColours, frame_to_srgb
from xbackend.data.media.container import open_video
from xbackend.data.media.container import reason as reason
from xbackend.data.media.formats import IMAGE_ENDINGS
from xbackend.data.media.stills import on_white, open_image, read_still, shown, stated_colours

#: A probe remembers a keyframe about this often, to seek to.
_SEEK_FRAMES = 100
#: FFmpeg's own decoders for these drop the transparency.
_WITH_ALPHA = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
#: Of a container's duration.
_TICKS_PER_SECOND = 1_000_000
#: How long browsers show an animation's frame that states no duration.
_UNSTATED_MILLISECONDS = 100
_INTERLACED = "are interlaced, and are trained with their combing. Deinterlace them"
#: What decoders raise for a file that is damaged.
ERRORS = (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError, UnknownColours)


@dataclass(frozen=True, slots=True)
class Probe:
    """What decoding a whole file found. No header is believed."""

    problem: str | None = None
    digest: str = ""
    width: float = 0
    height: float = 0
    frames: int = 0
    #: 0 for an image.
    seconds: float = 0.0
    has_variable_rate: bool = False
    #: Each keyframe's index, seconds from the start, and timestamp.
    keyframes: Sequence[Sequence[float]] = field(default_factory=tuple)
    #: What may be wrong with a file that can be used, as the rest of a sentence about files.
    doubt: str | None = None


def probe(path: str, deadline: float) -> Probe:
    """Raises TimeoutError once `time.monotonic` passes the deadline."""
    if os.path.getsize(path) == 0:
        return Probe("it is empty")
    with open(path, "rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    try:
        kind = _kind(path)
        if kind == "video":
            return _probe_video(path, digest, deadline)
        if kind == "animation":
            return _probe_animation(path, digest, deadline)
        still = read_still(path)
        return Probe(None, digest, *still.image.size, frames=1, doubt=still.doubt)
    except TimeoutError:
        raise
    except UnknownColours as error:
        return Probe(str(error))
    except ERRORS as error:
        return Probe(f"it is corrupt or cut short ({reason(error)})")


def _kind(path: str) -> Literal["still", "animation", "video"]:
    """An animation is what moves but is left to Pillow, since FFmpeg does not read it whole."""
    if not path.lower().endswith(IMAGE_ENDINGS):
        return "video"
    with open_image(path) as image:
        if image.format not in ("GIF", "PNG", "WEBP", "AVIF") or not getattr(image, "is_animated", False):
            return "still"
        return "video" if image.format in ("GIF", "PNG") else "animation"


def _animation(path: str) -> Iterator[tuple[float, float, Image.Image]]:
    """Each frame's start and end in seconds, and the open file as it stands at that frame."""
    milliseconds = 0
    with open_image(path) as image:
        for frame in ImageSequence.Iterator(image):
            frame.load()
            start = milliseconds
            milliseconds += frame.info.get("duration") or _UNSTATED_MILLISECONDS
            yield start / 1000, milliseconds / 1000, frame


def _probe_animation(path: str, digest: str, deadline: float) -> Probe:
    gaps = []
    for start, end, _ in _animation(path):
        if time.monotonic() > deadline:
            raise TimeoutError
        gaps.append(end - start)
    first = read_still(path)
    is_uneven = bool(np.ptp(gaps) > 0.5 * np.median(gaps))
    return Probe(None, digest, *first.image.size, len(gaps), sum(gaps), is_uneven, doubt=first.doubt)


def _animation_at(path: str, moments: Sequence[float], in_seconds: bool) -> Iterator[Image.Image]:
    waiting = list(moments)
    for index, (_, end, frame) in enumerate(_animation(path)):
        if index == 0:
            tags = stated_colours(path, frame)
        is_last = index + 1 == getattr(frame, "n_frames", 1)
        while waiting and (is_last or waiting[0] < (end if in_seconds else index + 1)):
            waiting.pop(0)
            yield shown(frame, tags).image
        if not waiting:
            return


def _rate(stream: Any) -> float:
    return float(stream.average_rate or stream.guessed_rate or 25)


def _probe_video(path: str, digest: str, deadline: float) -> Probe:
    with open_video(path) as (container, stream):
        times: list[float] = []
        keyframes: list[tuple[int, float, int]] = []
        remembered = 0
        for frame in _decoded(container, stream):
            if time.monotonic() > deadline:
                raise TimeoutError
            times.append(len(times) / _rate(stream) if frame.time is None else frame.time)
            if len(times) == 1:
                sides = frame.width * float(stream.sample_aspect_ratio or 1), frame.height
                width, height = sides[::-1] if round(frame.rotation / 90) % 2 else sides
                doubt = _INTERLACED if frame.interlaced_frame else None
                frame_to_srgb(frame, needed_scale=0.01)  # Colours that cannot be converted are found now.
            elif frame.key_frame and frame.pts is not None and len(times) > _SEEK_FRAMES + remembered:
                remembered = len(times) - 1
                keyframes.append((remembered, times[-1] - times[0], frame.pts))
        if not times:
            raise ValueError("it has no frames")
        gaps = np.diff(times) if len(times) > 1 else np.array([1 / _rate(stream)])
        usual = float(np.median(gaps)) or 1 / _rate(stream)
        last = float(frame.duration * stream.time_base) if frame.duration else usual
        seconds, stated = times[-1] - times[0] + last, _stated_seconds(container, stream) - max(times[0], 0)
    if stated - seconds > max(0.1 * stated, 3 * usual):
        return Probe(f"it is cut short: only {seconds:.2f} of its {stated:.2f} seconds decode")
    is_uneven = bool(np.ptp(gaps) > 0.5 * usual)
    return Probe(None, digest, width, height, len(times), seconds, is_uneven, keyframes, doubt)


def _decoded(container: Any, stream: Any, is_strict: bool = True) -> Iterator[Any]:
    import av

    codec = stream.codec_context
    if codec.name in _WITH_ALPHA and "1" in (stream.metadata.get(tag) for tag in ("alpha_mode", "ALPHA_MODE")):
        codec = av.CodecContext.create(_WITH_ALPHA[codec.name], "r")
    for packet in container.demux(stream):
        frames = codec.decode(packet)
        for frame in frames:
            frame.time_base = stream.time_base
        if is_strict and (packet.is_corrupt or any(frame.is_corrupt for frame in frames)):
            raise ValueError("a frame is damaged")
        yield from frames


def _stated_seconds(container: Any, stream: Any) -> float:
    if tag := re.fullmatch(r"(\d+):(\d+):([\d.]+)", stream.metadata.get("DURATION", "")):
        return 3600 * int(tag[1]) + 60 * int(tag[2]) + float(tag[3])
    if stream.duration:
        return float(stream.duration * stream.time_base)
    return float((container.duration or 0) / _TICKS_PER_SECOND) if len(container.streams) == 1 else 0.0


def read_frames(
    path: str, found: Probe, moments: Sequence[float], in_seconds: bool, size: tuple[int, int], stretch: bool
) -> NDArray[np.uint8]:
    """(moments, height, width, 3): the frame that shows at each moment, which is in seconds or else an index."""
    whole = (found.width, found.height)
    if not found.seconds:
        return np.stack([_fitted(read_still(path).image, whole, size, stretch)] * len(moments))
    if _kind(path) == "animation":
        return np.stack([_fitted(image, whole, size, stretch) for image in _animation_at(path, moments, in_seconds)])
    needed_scale = max(size[0] / found.width, size[1] / found.height)
    chosen, last, pixels = [], None, None
    for frame in _frames_at(path, found, moments, in_seconds):
        if frame is not last or pixels is None:
            last = frame
            image = on_white(frame_to_srgb(frame, needed_scale))
            pixels = _fitted(image.rotate(90 * round(frame.rotation / 90), expand=True), whole, size, stretch)
        chosen.append(pixels)
    return np.stack(chosen)


def _frames_at(path: str, found: Probe, moments: Sequence[float], in_seconds: bool) -> Iterator[Any]:
    frames = _numbered(path, found, [key for key in found.keyframes if key[in_seconds] <= moments[0]])
    with contextlib.closing(frames):
        (*_, showing), ahead = next(frames), next(frames, None)
        for moment in moments:
            while ahead is not None and ahead[in_seconds] <= moment:
                showing, ahead = ahead[2], next(frames, None)
            yield showing


def _numbered(path: str, found: Probe, keyframes: Sequence[Sequence[float]]) -> Any:
    """(index, seconds, frame), from the last of `keyframes` on, or from the start."""
    index, seconds, stamp = keyframes[-1] if keyframes else (0, 0.0, None)
    with open_video(path) as (container, stream):
        if stamp is not None:
            container.seek(int(stamp), stream=stream)
        origin = None
        for frame in _decoded(container, stream, is_strict=False):
            if origin is None and stamp is not None and frame.pts != stamp:
                if frame.pts is not None and frame.pts < stamp:
                    continue
                break
            now = index / _rate(stream) if frame.time is None else frame.time
            origin = now - seconds if origin is None else origin
            yield index, now - origin, frame
            index += 1
    if origin is None and keyframes:
        yield from _numbered(path, found, ())  # Not every container seeks exactly.


def _fitted(image: Image.Image, shown: tuple[float, float], size: tuple[int, int], stretch: bool) -> NDArray[np.uint8]:
    """Resized to cover `size`, and cropped in the middle. `shown` gives the aspect, as pixels need not be square."""
    spare = 1.0 if stretch else (shown[0] / shown[1]) / (size[0] / size[1])
    left, top = image.width * (1 - min(1 / spare, 1)) / 2, image.height * (1 - min(spare, 1)) / 2
    return np.asarray(image.resize(size, Image.Resampling.BICUBIC, (left, top, image.width - left, image.height - top)))
