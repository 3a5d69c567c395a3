"""Writing frames as a video or an image."""

from fractions import Fraction
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from xbackend.errors import RunError
from xbackend.files.atomic import atomic_write

_LARGEST_UNTAGGED = 576
#: Its code point as a matrix, as primaries and as a transfer curve.
_BT709 = 1


def ending_for(frames: int) -> str:
    return ".mp4" if frames > 1 else ".png"


def write_media(path: Path, frames: NDArray[np.uint8], fps: float) -> None:
    """`frames` is (frames, height, width, 3). The file appears whole or not at all."""
    try:
        with atomic_write(path, path.suffix) as own:
            if path.suffix.lower() == ".mp4":
                _write_video(own, frames, fps)
            else:
                Image.fromarray(frames[0]).save(own)
    except OSError as error:
        raise RunError(f"cannot write {path}: {error}.") from None


def _write_video(path: Path, frames: NDArray[np.uint8], fps: float) -> None:
    import av  # Only here, so that jobs without videos run without it.

    try:
        with av.open(str(path), "w") as container:
            # On one thread, x264 writes the same bytes every time.
            options = {"crf": "17", "threads": "1"}
            stream = container.add_stream("libx264", Fraction(fps).limit_denominator(1001), options)
            assert isinstance(stream, av.VideoStream)
            stream.height, stream.width = frames.shape[1:3]
            stream.pix_fmt = "yuv420p"
            # Players agree on BT.601 only for small videos, so a larger one says what it is.
            is_tagged = max(frames.shape[1:3]) > _LARGEST_UNTAGGED
            if is_tagged:
                codec = stream.codec_context
                codec.colorspace = codec.color_primaries = codec.color_trc = _BT709
            for pixels in frames:
                frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
                if is_tagged:
                    frame = frame.reformat(format="yuv420p", dst_colorspace="ITU709", dst_color_range="MPEG")
                container.mux(stream.encode(frame))
            container.mux(stream.encode())
    except av.FFmpegError as error:
        raise OSError(str(error)) from error
