"""Generates a tiny captioned data set for rehearsals, which are trial runs that download nothing.

The images and videos are written to files, so that they pass through the same pipeline as a user's data.
"""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from xbackend.data.cache import unwritable_cache_error
from xbackend.data.media.write import sample_file_extension, write_media


class _Canvas(NamedTuple):
    width: int
    height: int
    video_frames: int


_COLOURS = {"red": (230, 40, 40), "green": (40, 200, 60), "blue": (50, 80, 240), "yellow": (240, 220, 50)}
_CANVASES = {"square": _Canvas(64, 64, video_frames=12), "wide": _Canvas(96, 64, video_frames=7)}
_BACKGROUND_LEVEL = 30
_DISC_RADIUS = 14
_ORBIT_RADIUS = 16
_FRAMES_PER_RADIAN = 4
_FRAME_RATE = 8


def write_rehearsal_data(cache: Path, *, is_video: bool) -> Path:
    """Return a folder in `cache` with captioned images or videos of orbiting discs. Existing files are reused."""
    folder = cache / ("rehearsal-videos" if is_video else "rehearsal-images")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".lock"):
            _write_missing_files(folder, is_video=is_video)
    except OSError as error:
        raise unwritable_cache_error(folder, error) from None
    return folder


def _write_missing_files(folder: Path, *, is_video: bool) -> None:
    """Write a picture and a caption for each colour and canvas, skipping those that an earlier call completed."""
    for quarter_turns, colour in enumerate(_COLOURS):
        for canvas_name, canvas in _CANVASES.items():
            # The caption is written last, so it marks a picture that is complete.
            caption_file = folder / f"{colour}-{canvas_name}.txt"
            if caption_file.exists():
                continue

            frame_count = canvas.video_frames if is_video else 1
            angles = np.arange(frame_count) / _FRAMES_PER_RADIAN + quarter_turns * math.pi / 2
            pixels = _draw_disc(canvas, _COLOURS[colour], angles)
            write_media(caption_file.with_suffix(sample_file_extension(frame_count)), pixels, fps=_FRAME_RATE)
            caption_file.write_text(f"a {colour} disc", encoding="utf-8")


def _draw_disc(canvas: _Canvas, rgb: tuple[int, int, int], angles: NDArray[np.floating]) -> NDArray[np.uint8]:
    """Return (frames, height, width, 3), with the disc at one of `angles` on its orbit in each frame."""
    angles = angles[:, None, None]
    rows, columns = np.ogrid[: canvas.height, : canvas.width]
    x_from_disc = columns - canvas.width / 2 - _ORBIT_RADIUS * np.cos(angles)
    y_from_disc = rows - canvas.height / 2 - _ORBIT_RADIUS * np.sin(angles)

    is_inside = np.hypot(x_from_disc, y_from_disc) < _DISC_RADIUS
    return np.where(is_inside[..., None], rgb, _BACKGROUND_LEVEL).astype(np.uint8)
