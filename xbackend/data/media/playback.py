"""What a player does to a video's frames as they are stored: it removes combing, and turns and mirrors them."""

import itertools
import struct
from collections import deque
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import TYPE_CHECKING, NamedTuple

from PIL import Image

if TYPE_CHECKING:
    from av import VideoFrame


class TimedFrame(NamedTuple):
    number: int
    #: From the video's first frame.
    seconds: float
    frame: "VideoFrame"


def turns(frame: "VideoFrame") -> list[Image.Transpose]:
    """What its display matrix does, to the nearest quarter turn. PyAV's `rotation` knows nothing of mirroring."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return []
    x_from_x, y_from_x, _, x_from_y, y_from_y = struct.unpack_from("5i", bytes(matrix))
    steps = []
    horizontal = x_from_x
    vertical = y_from_y
    if abs(y_from_x) > abs(x_from_x):
        steps.append(Image.Transpose.TRANSPOSE)
        horizontal = x_from_y
        vertical = y_from_x
    if horizontal < 0:
        steps.append(Image.Transpose.FLIP_LEFT_RIGHT)
    if vertical < 0:
        steps.append(Image.Transpose.FLIP_TOP_BOTTOM)
    return steps


def upright(image: Image.Image, frame: "VideoFrame") -> Image.Image:
    """`image` has the pixels of `frame`."""
    for step in turns(frame):
        image = image.transpose(step)
    return image


def deinterlaced(frames: Iterable[TimedFrame]) -> Iterator[TimedFrame]:
    """One frame for each, made of its first field by FFmpeg's bwdif. A progressive frame stays as it is."""
    import av

    # A broadcast can change its size, and a filter cannot.
    for (width, height, pixel_format), alike in itertools.groupby(frames, _layout):
        graph = av.filter.Graph()
        graph.link_nodes(
            graph.add_buffer(width=width, height=height, format=av.VideoFormat(pixel_format), time_base=Fraction(1)),
            graph.add("bwdif", "mode=send_frame:deint=interlaced"),
            graph.add("buffersink"),
        ).configure()
        # The filter needs the next frame, so it gives each one back a step late.
        waiting: deque[TimedFrame] = deque()
        for timed in alike:
            graph.vpush(timed.frame)
            waiting.append(timed)
            if len(waiting) > 1:
                yield waiting.popleft()._replace(frame=graph.vpull())
        graph.vpush(None)
        yield waiting.popleft()._replace(frame=graph.vpull())


def _layout(timed: TimedFrame) -> tuple[int, int, str]:
    return timed.frame.width, timed.frame.height, timed.frame.format.name
