"""Images and videos that need no download, for rehearsals. They go to files, to be read like any others."""

import math
from pathlib import Path

import numpy as np
from filelock import FileLock

from xbackend.data.cache import unwritable
from xbackend.data.media.write import ending_for, write_media

_COLOURS = {"red": (230, 40, 40), "green": (40, 200, 60), "blue": (50, 80, 240), "yellow": (240, 220, 50)}
_SIZES = {"square": (64, 64), "wide": (96, 64)}


def write_generated(cache: Path, is_video: bool) -> Path:
    """A folder of discs that circle, each with its caption beside it."""
    folder = cache / f"rehearsal-{'videos' if is_video else 'images'}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".lock"):
            for number, (colour, rgb) in enumerate(_COLOURS.items()):
                for shape, (width, height) in _SIZES.items():
                    caption, frames = (
                        folder / f"{colour}-{shape}.txt",
                        (12 if shape == "square" else 7) if is_video else 1,
                    )
                    if not caption.exists():
                        turn = np.arange(frames)[:, None, None] / 4 + number * math.pi / 2
                        y, x = np.ogrid[:height, :width]
                        inside = np.hypot(x - width / 2 - 16 * np.cos(turn), y - height / 2 - 16 * np.sin(turn)) < 14
                        pixels = np.where(inside[..., None], rgb, 30).astype(np.uint8)
                        write_media(caption.with_suffix(ending_for(frames)), pixels, fps=8)
                        caption.write_text(f"a {colour} disc", encoding="utf-8")
    except OSError as error:
        raise unwritable(folder, error) from None
    return folder
