"""Deinterlaces, rotates and mirrors a video's decoded frames, as a player does before it shows them."""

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
    """A decoded frame with its position in the video."""

    number: int
    #: The time since the video's first frame.
    seconds: float
    frame: "VideoFrame"


class _FrameLayout(NamedTuple):
    width: int
    height: int
    pixel_format: str


def read_display_transposes(frame: "VideoFrame") -> list[Image.Transpose]:
    """Return the steps that apply the frame's display matrix, to the nearest quarter turn.

    The matrix is read here because PyAV's `rotation` knows nothing of mirroring.
    """
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return []
    x_from_x, y_from_x, _, x_from_y, y_from_y = struct.unpack_from("5i", bytes(matrix))

    steps = []
    if abs(y_from_x) > abs(x_from_x):
        steps.append(Image.Transpose.TRANSPOSE)
        horizontal = x_from_y
        vertical = y_from_x
    else:
        horizontal = x_from_x
        vertical = y_from_y

    if horizontal < 0:
        steps.append(Image.Transpose.FLIP_LEFT_RIGHT)
    if vertical < 0:
        steps.append(Image.Transpose.FLIP_TOP_BOTTOM)
    return steps


def apply_display_matrix(image: Image.Image, frame: "VideoFrame") -> Image.Image:
    """Turn and mirror `image`, which has the pixels of `frame`, as the frame's display matrix says."""
    for step in read_display_transposes(frame):
        image = image.transpose(step)
    return image


def deinterlace(frames: Iterable[TimedFrame]) -> Iterator[TimedFrame]:
    """Yield one frame for each, made of its first field by FFmpeg's bwdif. A progressive frame stays as it is."""
    import av

    # A broadcast can change its size and a filter cannot, so each run of same-sized frames gets its own filter.
    for layout, run_of_frames in itertools.groupby(frames, _get_layout):
        graph = av.filter.Graph()
        source = graph.add_buffer(
            width=layout.width,
            height=layout.height,
            format=av.VideoFormat(layout.pixel_format),
            time_base=Fraction(1),
        )
        deinterlacer = graph.add("bwdif", "mode=send_frame:deint=interlaced")
        graph.link_nodes(source, deinterlacer, graph.add("buffersink")).configure()

        # The filter needs the next frame, so it gives each one back a step late.
        waiting: deque[TimedFrame] = deque()
        for timed in run_of_frames:
            graph.vpush(timed.frame)
            waiting.append(timed)
            if len(waiting) > 1:
                yield waiting.popleft()._replace(frame=graph.vpull())

        graph.vpush(None)
        yield waiting.popleft()._replace(frame=graph.vpull())


def _get_layout(timed: TimedFrame) -> _FrameLayout:
    return _FrameLayout(timed.frame.width, timed.frame.height, timed.frame.format.name)
