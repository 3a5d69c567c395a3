"""Decoding images and videos as a viewer shows them: upright, in RGB, and on white where they are transparent.

av is imported only where there is a video, so that other jobs run without it.
"""

import contextlib
import hashlib
import os
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from xbackend.data.media.listing import IMAGE_ENDINGS

#: A probe remembers a keyframe about this often, to seek to.
_SEEK_FRAMES = 100
#: FFmpeg's own decoders for these drop the transparency.
_WITH_ALPHA = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
#: Of a container's duration.
_TICKS_PER_SECOND = 1_000_000
#: What decoders raise for a file that is damaged.
ERRORS = (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError)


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


def probe(path: str, deadline: float) -> Probe:
    """Raises TimeoutError once `time.monotonic` passes the deadline."""
    if os.path.getsize(path) == 0:
        return Probe("it is empty")
    with open(path, "rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    try:
        if not _is_still(path):
            return _probe_video(path, digest, deadline)
        return Probe(None, digest, *_still(path).size, frames=1)
    except TimeoutError:
        raise
    except ERRORS as error:
        return Probe(f"it is corrupt or cut short ({reason(error)})")


def reason(error: Exception) -> str:
    return str(getattr(error, "strerror", None) or error).partition(" '")[0]


def _is_still(path: str) -> bool:
    if not path.lower().endswith(IMAGE_ENDINGS):
        return False
    with Image.open(path) as image:
        is_animated = image.format in ("GIF", "PNG", "WEBP") and getattr(image, "is_animated", False)
        if is_animated and image.format == "WEBP":
            raise NotImplementedError("FFmpeg has no decoder for animated WebP: convert it to mp4")
        return not is_animated


def _still(path: str) -> Image.Image:
    with Image.open(path) as image:
        return _on_white(ImageOps.exif_transpose(image))


def _on_white(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):
        # Pillow would clip 16-bit grey to white.
        image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    if not image.has_transparency_data:
        return image.convert("RGB")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


@contextlib.contextmanager
def _video(path: str) -> Iterator[tuple[Any, Any]]:
    import av

    try:
        # Opened here, and with no protocol allowed, so that a playlist posing as a video can reach nothing else.
        with (
            open(path, "rb") as file,
            av.open(file, options={"protocol_whitelist": "none"}, metadata_errors="ignore") as box,
        ):
            if not box.streams.video:
                raise ValueError("it has no video stream")
            yield box, box.streams.video[0]
    except av.FFmpegError as error:
        raise ValueError(reason(error)) from error


def _rate(stream: Any) -> float:
    return float(stream.average_rate or stream.guessed_rate or 25)


def _probe_video(path: str, digest: str, deadline: float) -> Probe:
    with _video(path) as (container, stream):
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
    return Probe(None, digest, width, height, len(times), seconds, bool(np.ptp(gaps) > 0.5 * usual), keyframes)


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
        return np.stack([_fitted(_still(path), whole, size, stretch)] * len(moments))
    chosen, last, pixels = [], None, None
    for frame in _frames_at(path, found, moments, in_seconds):
        if frame is not last or pixels is None:
            has_alpha = frame.format.has_palette or any(part.is_alpha for part in frame.format.components)
            image = _on_white(Image.fromarray(frame.to_ndarray(format="rgba" if has_alpha else "rgb24")))
            last, pixels = (
                frame,
                _fitted(image.rotate(90 * round(frame.rotation / 90), expand=True), whole, size, stretch),
            )
        chosen.append(pixels)
    return np.stack(chosen)


def _frames_at(path: str, found: Probe, moments: Sequence[float], in_seconds: bool) -> Iterator[Any]:
    frames = _numbered(path, found, [key for key in found.keyframes if key[in_seconds] <= moments[0]])
    with contextlib.closing(frames):
        (*_, shown), ahead = next(frames), next(frames, None)
        for moment in moments:
            while ahead is not None and ahead[in_seconds] <= moment:
                shown, ahead = ahead[2], next(frames, None)
            yield shown


def _numbered(path: str, found: Probe, keyframes: Sequence[Sequence[float]]) -> Any:
    """(index, seconds, frame), from the last of `keyframes` on, or from the start."""
    index, seconds, stamp = keyframes[-1] if keyframes else (0, 0.0, None)
    with _video(path) as (container, stream):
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
