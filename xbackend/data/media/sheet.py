"""Draws a contact sheet for `xb check`: an image of samples as the model will see them, with their captions.

The sheet is a grid of panels, one per example. A panel has a square cell for each frame that it shows, and a label.
"""

import math
import os
import textwrap
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from xbackend.data.media.buckets import Clip, Example
from xbackend.data.media.decode import read_clip
from xbackend.data.media.write import write_media

#: The most samples on one sheet. Image viewers fail to open much larger images.
MAX_SHEET_SAMPLES = 200

_CELLS_PER_ROW = 4
_CAPTION_LINES = 4
_BACKGROUND = "gainsboro"

# These are in pixels. A cell is the square that one frame is shown in.
_CELL_SIDE = 256
_MARGIN = 8
_FONT_SIZE = 13
_LINE_HEIGHT = 17

#: The mean letter width, by which a caption is wrapped, is measured over this many letters.
_MEASURED_LETTERS = 200
#: The fraction of a panel's width that a line of text should fill.
_LINE_FILL = 0.9
_FEWEST_LETTERS_PER_LINE = 8

#: Pillow finds these by name where the system has them. The first ones have Chinese, Japanese and Korean.
_FONT_FILES = (
    "NotoSansCJK-Regular.ttc",
    "wqy-microhei.ttc",
    "wqy-zenhei.ttc",
    "DroidSansFallbackFull.ttf",
    "Arial Unicode.ttf",
    "DejaVuSans.ttf",
)

_Font = ImageFont.FreeTypeFont | ImageFont.ImageFont


def choose_examples(examples: Sequence[Example], count: int) -> list[Example]:
    """Choose up to `count` distinct examples, divided equally among the buckets (shapes) and evenly spaced in each."""
    # A repeated example appears several times as the same object.
    distinct = {id(example): example for example in examples}
    buckets = defaultdict(list)
    for example in distinct.values():
        buckets[example.clip.shape].append(example)

    quotas = dict.fromkeys(buckets, 0)
    for _ in range(min(count, len(distinct))):
        not_exhausted = [shape for shape in buckets if quotas[shape] < len(buckets[shape])]
        least_shown = min(not_exhausted, key=lambda shape: quotas[shape])
        quotas[least_shown] += 1

    selection = []
    for shape, bucket in buckets.items():
        for index in range(quotas[shape]):
            selection.append(bucket[index * len(bucket) // quotas[shape]])
    return selection


def write_sheet(path: Path, examples: Sequence[Example]) -> None:
    """Write a sheet with a panel for each example. A panel is one cell wide, or a whole row if there are videos."""
    if any(example.clip.shape.frames > 1 for example in examples):
        column_count = 1
        cells_per_panel = _CELLS_PER_ROW
    else:
        column_count = min(_CELLS_PER_ROW, len(examples))
        cells_per_panel = 1
    row_count = math.ceil(len(examples) / column_count)

    column_width = cells_per_panel * (_CELL_SIDE + _MARGIN)
    label_height = (1 + _CAPTION_LINES) * _LINE_HEIGHT
    row_height = _CELL_SIDE + label_height + 2 * _MARGIN
    sheet = Image.new("RGB", (column_count * column_width + _MARGIN, row_count * row_height + _MARGIN), _BACKGROUND)

    font = _load_font()
    for index, example in enumerate(examples):
        panel = Image.new("RGB", (column_width - _MARGIN, row_height - _MARGIN), _BACKGROUND)
        _draw_frames(panel, example)
        _draw_label(panel, example, number=index + 1, font=font)

        row, column = divmod(index, column_count)
        sheet.paste(panel, (_MARGIN + column * column_width, _MARGIN + row * row_height))

    write_media(path, np.asarray(sheet)[None], fps=1)


def _draw_frames(panel: Image.Image, example: Example) -> None:
    """Draw the image that the example starts from, if it has one, and then frames of its clip."""
    frames = []
    if example.conditioning_frame:
        frames += _read_spread_frames(example.conditioning_frame, count=1)
    frames += _read_spread_frames(example.clip, count=_CELLS_PER_ROW - len(frames))

    for cell, frame in enumerate(frames):
        frame.thumbnail((_CELL_SIDE, _CELL_SIDE))
        panel.paste(frame, (cell * (_CELL_SIDE + _MARGIN), _CELL_SIDE - frame.height))


def _read_spread_frames(clip: Clip, count: int) -> list[Image.Image]:
    """Return up to `count` frames, evenly spaced from the clip's first to its last."""
    indices = np.linspace(0, clip.shape.frames - 1, min(count, clip.shape.frames))
    positions = [clip.frame_positions[index] for index in indices.round().astype(int)]
    return [Image.fromarray(pixels) for pixels in read_clip(clip, positions)]


def _draw_label(panel: Image.Image, example: Example, *, number: int, font: _Font) -> None:
    """Write the example's number, bucket and file below its frames, and then the start of its caption."""
    caption = _replace_unprintable(example.caption)
    measured = caption[:_MEASURED_LETTERS]
    letter_width = max(font.getlength(measured) / max(len(measured), 1), 1)
    letters_per_line = max(int(_LINE_FILL * panel.width / letter_width), _FEWEST_LETTERS_PER_LINE)

    file_name = _replace_unprintable(os.path.basename(example.clip.file))
    lines = [f"{number}. {example.clip.shape}: {file_name}"]
    lines += textwrap.wrap(caption, letters_per_line, max_lines=_CAPTION_LINES, placeholder="...")

    draw = ImageDraw.Draw(panel)
    for index, line in enumerate(lines):
        top = _CELL_SIDE + _MARGIN // 2 + index * _LINE_HEIGHT
        draw.text((0, top), line, fill="black", font=font)


def _replace_unprintable(text: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in text)


def _load_font() -> _Font:
    """Return the first of `_FONT_FILES` that is installed, or else Pillow's built-in font."""
    for name in _FONT_FILES:
        try:
            return ImageFont.truetype(name, _FONT_SIZE)
        except OSError:
            continue
    return ImageFont.load_default(_FONT_SIZE)
