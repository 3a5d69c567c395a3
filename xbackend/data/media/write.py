"""Writes frames as a video or an image."""

from fractions import Fraction
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from xbackend.errors import RunError
from xbackend.files.atomic import atomic_write

#: Players agree on BT.601 only for videos up to this side, so a larger video is tagged as BT.709.
_LARGEST_UNTAGGED_SIDE = 576
#: The code point of BT.709 as a matrix, as primaries and as a transfer curve.
_BT709 = 1
#: Frame rates are stored as fractions. This denominator is large enough for NTSC rates such as 30000/1001.
_LARGEST_RATE_DENOMINATOR = 1001
#: With these, x264 writes the same bytes every time. With its macroblock tree, as in PyAV 18 on a processor with
#: AVX-512, the result depends on what was left in the memory that it allocates.
_X264_OPTIONS = {"crf": "17", "threads": "1", "mbtree": "0"}


def sample_file_extension(frames: int) -> str:
    """Return the file extension for a sample with this number of frames."""
    return ".mp4" if frames > 1 else ".png"


def write_media(path: Path, frames: NDArray[np.uint8], fps: float) -> None:
    """Atomically write `frames`, of shape (frames, height, width, 3), as an MP4 video or else as an image.

    The extension of `path` selects the format. An image gets only the first frame, and ignores `fps`.
    """
    try:
        with atomic_write(path, path.suffix) as temporary:
            if path.suffix.lower() == ".mp4":
                _write_video(temporary, frames, fps)
            else:
                Image.fromarray(frames[0]).save(temporary)
    except OSError as error:
        raise RunError(f"cannot write {path}: {error}.") from None


def _write_video(path: Path, frames: NDArray[np.uint8], fps: float) -> None:
    """Encode `frames` as H.264. Errors from FFmpeg are raised as OSError."""
    import av  # Only here, so that jobs without videos run without it.

    _, height, width, _ = frames.shape
    rate = Fraction(fps).limit_denominator(_LARGEST_RATE_DENOMINATOR)
    is_tagged = max(height, width) > _LARGEST_UNTAGGED_SIDE

    try:
        with av.open(str(path), "w") as container:
            stream = container.add_stream("libx264", rate, dict(_X264_OPTIONS))
            assert isinstance(stream, av.VideoStream)
            stream.height = height
            stream.width = width
            stream.pix_fmt = "yuv420p"
            if is_tagged:
                stream.codec_context.colorspace = _BT709
                stream.codec_context.color_primaries = _BT709
                stream.codec_context.color_trc = _BT709

            for pixels in frames:
                frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
                if is_tagged:
                    frame = frame.reformat(format="yuv420p", dst_colorspace="ITU709", dst_color_range="MPEG")
                container.mux(stream.encode(frame))

            # Flush the frames that the encoder has buffered.
            container.mux(stream.encode())
    except av.FFmpegError as error:
        raise OSError(str(error)) from error
