"""Reads animated WebP and AVIF files through Pillow, since FFmpeg does not read them whole."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from PIL import Image, ImageSequence

from xbackend.data.media.formats import IMAGE_EXTENSIONS
from xbackend.data.media.stills import open_image, read_colour_tags, render_frame

#: How long browsers show a frame that states no duration.
_DEFAULT_FRAME_MILLISECONDS = 100


class AnimationFrame(NamedTuple):
    start_seconds: float
    end_seconds: float
    #: The open file, as it stands at this frame.
    image: Image.Image


def choose_decoder(path: str) -> Literal["still", "animation", "video"]:
    """Return how a file is read: a still or an animation through Pillow, or a video through FFmpeg."""
    if not path.lower().endswith(IMAGE_EXTENSIONS):
        return "video"

    with open_image(path) as image:
        if image.format in ("GIF", "PNG") and getattr(image, "is_animated", False):
            return "video"
        if image.format in ("WEBP", "AVIF") and getattr(image, "is_animated", False):
            return "animation"
    return "still"


def iter_animation_frames(path: str) -> Iterator[AnimationFrame]:
    """Yield each frame with its display interval. All share one Pillow image, so use each before taking the next."""
    elapsed_milliseconds = 0
    with open_image(path) as image:
        for frame in ImageSequence.Iterator(image):
            # Pillow knows a frame's duration only once it is loaded.
            frame.load()
            start_milliseconds = elapsed_milliseconds
            elapsed_milliseconds += frame.info.get("duration") or _DEFAULT_FRAME_MILLISECONDS
            yield AnimationFrame(start_milliseconds / 1000, elapsed_milliseconds / 1000, frame)


def read_animation_images(path: str, positions: Sequence[float], *, in_seconds: bool) -> Iterator[Image.Image]:
    """Yield the sRGB image that shows at each of the rising `positions`, which are seconds or else frame numbers."""
    waiting = deque(positions)
    for number, frame in enumerate(iter_animation_frames(path)):
        if number == 0:
            tags = read_colour_tags(path, frame.image)

        end = frame.end_seconds if in_seconds else number + 1
        is_last = number + 1 == getattr(frame.image, "n_frames", 1)
        while waiting and (is_last or waiting[0] < end):
            waiting.popleft()
            yield render_frame(frame.image, tags).image
        if not waiting:
            return
