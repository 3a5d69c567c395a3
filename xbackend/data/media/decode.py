"""Decoding images and videos as a viewer shows them: upright, in sRGB, and on white where they are transparent."""

import contextlib
import functools
import hashlib
import os
import re
import time
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageSequence

from xbackend.data.media.colour import UnknownColours, frame_to_srgb
from xbackend.data.media.container import open_video
from xbackend.data.media.container import reason as reason
from xbackend.data.media.formats import IMAGE_ENDINGS
from xbackend.data.media.playback import TimedFrame, deinterlaced, turns, upright
from xbackend.data.media.stills import on_white, open_image, read_still, shown, stated_colours

#: A probe remembers a keyframe about this often, to seek to.
_SEEK_FRAMES = 100
#: FFmpeg's own decoders for these drop the transparency.
_WITH_ALPHA = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
#: Of a container's duration.
_TICKS_PER_SECOND = 1_000_000
#: How long browsers show an animation's frame that states no duration.
_UNSTATED_MILLISECONDS = 100
#: A mask or a map of classes has no more colours than this.
_FLAT_COLOURS = 32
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
    #: Why it is skipped, though it decodes. `data.file_rules = 1` overlooks this.
    flaw: str | None = None
    is_interlaced: bool = False
    #: Whether it is an image of a few plain colours.
    is_flat: bool = False
    #: An image at 8x8 in grey, as hexadecimal digits, by which its copy in another format is known.
    thumbnail: str = ""
    #: The left, top, right and bottom of the part that a manifest asks for, as shares of the sides. `digest`, `width`
    #: and `height` are then that part's.
    crop: Sequence[float] | None = None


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
        return Probe(
            digest=digest,
            width=still.image.width,
            height=still.image.height,
            frames=1,
            doubt=still.doubt,
            flaw=still.flaw,
            is_flat=still.image.getcolors(_FLAT_COLOURS) is not None,
            thumbnail=still.image.convert("L").resize((8, 8), Image.Resampling.BOX).tobytes().hex(),
        )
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
    return Probe(None, digest, *first.image.size, len(gaps), sum(gaps), is_uneven, flaw=first.flaw)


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
        is_interlaced = False
        for frame in _decoded(container, stream):
            if time.monotonic() > deadline:
                raise TimeoutError
            times.append(len(times) / _rate(stream) if frame.time is None else frame.time)
            is_interlaced = is_interlaced or frame.interlaced_frame
            if len(times) == 1:
                sides = frame.width * float(stream.sample_aspect_ratio or 1), frame.height
                width, height = sides[::-1] if Image.Transpose.TRANSPOSE in turns(frame) else sides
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
    return Probe(None, digest, width, height, len(times), seconds, is_uneven, keyframes, is_interlaced=is_interlaced)


@functools.lru_cache(maxsize=1)
def frame_times(path: str, digest: str) -> list[float]:
    """When each frame of a video shows, in seconds from the first. `digest` tells a file that has changed."""
    if _kind(path) == "animation":
        return [start for start, _, _ in _animation(path)]
    with open_video(path) as (container, stream):
        packets = container.demux(stream)
        stamps = sorted(packet.pts for packet in packets if packet.pts is not None and not packet.is_discard)
        return [float((stamp - stamps[0]) * stream.time_base) for stamp in stamps]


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
    if not found.seconds:
        return np.stack([_fitted(read_still(path).image, found, size, stretch)] * len(moments))
    if _kind(path) == "animation":
        return np.stack([_fitted(image, found, size, stretch) for image in _animation_at(path, moments, in_seconds)])
    needed_scale = max(size[0] / found.width, size[1] / found.height)
    chosen, last, pixels = [], None, None
    for frame in _frames_at(path, found, moments, in_seconds):
        if frame is not last or pixels is None:
            last = frame
            image = on_white(frame_to_srgb(frame, needed_scale))
            pixels = _fitted(upright(image, frame), found, size, stretch)
        chosen.append(pixels)
    return np.stack(chosen)


def _frames_at(path: str, found: Probe, moments: Sequence[float], in_seconds: bool) -> Iterator[Any]:
    stored = _numbered(path, found, [key for key in found.keyframes if key[in_seconds] <= moments[0]])
    frames = deinterlaced(stored) if found.is_interlaced else stored
    with contextlib.closing(stored):
        (*_, showing), ahead = next(frames), next(frames, None)
        for moment in moments:
            while ahead is not None and (ahead.seconds if in_seconds else ahead.number) <= moment:
                showing, ahead = ahead.frame, next(frames, None)
            yield showing


def _numbered(path: str, found: Probe, keyframes: Sequence[Sequence[float]]) -> Generator[TimedFrame, None, None]:
    """From the last of `keyframes` on, or from the start."""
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
            yield TimedFrame(int(index), now - origin, frame)
            index += 1
    if origin is None and keyframes:
        yield from _numbered(path, found, ())  # Not every container seeks exactly.


def _fitted(image: Image.Image, found: Probe, size: tuple[int, int], stretch: bool) -> NDArray[np.uint8]:
    """Resized to cover `size`, and cropped in the middle. `found` gives the aspect, as pixels need not be square."""
    if found.crop:
        edges = [round(share * side) for share, side in zip(found.crop, image.size * 2, strict=True)]
        image = image.crop((edges[0], edges[1], edges[2], edges[3]))
    spare = 1.0 if stretch else (found.width / found.height) / (size[0] / size[1])
    left, top = image.width * (1 - min(1 / spare, 1)) / 2, image.height * (1 - min(spare, 1)) / 2
    return np.asarray(image.resize(size, Image.Resampling.BICUBIC, (left, top, image.width - left, image.height - top)))
