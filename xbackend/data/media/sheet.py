"""A contact sheet: samples as the model will see them, with their captions."""

import math
import os
import textwrap
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from xbackend.data.media.buckets import Clip, Example
from xbackend.data.media.decode import ERRORS, read_frames, reason
from xbackend.data.media.write import write_media
from xbackend.errors import InputError

#: A larger sheet is more than viewers open.
MOST_SAMPLES = 200
#: The side of the square that a frame is shown in, in pixels.
_CELL = 256
_MARGIN = 8
_COLUMNS = 4
_FONT_SIZE = 13
_LINE_HEIGHT = 17
_CAPTION_LINES = 4
#: Pillow finds these by name where the system has them. The first ones have Chinese, Japanese and Korean.
_FONTS = (
    *("NotoSansCJK-Regular.ttc", "wqy-microhei.ttc", "wqy-zenhei.ttc", "DroidSansFallbackFull.ttf"),
    *("Arial Unicode.ttf", "DejaVuSans.ttf"),
)

_Font = ImageFont.FreeTypeFont | ImageFont.ImageFont


def chosen(examples: Sequence[Example], count: int) -> list[Example]:
    """Distinct examples, from each bucket in turn and from all over it."""
    buckets: dict[object, list[Example]] = {}
    for example in {id(example): example for example in examples}.values():
        buckets.setdefault(example.clip.shape, []).append(example)
    shares = dict.fromkeys(buckets, 0)
    for _ in range(min(count, sum(map(len, buckets.values())))):
        unfinished = [shape for shape, bucket in buckets.items() if shares[shape] < len(bucket)]
        shares[min(unfinished, key=shares.__getitem__)] += 1
    return [
        bucket[index * len(bucket) // shares[shape]]
        for shape, bucket in buckets.items()
        for index in range(shares[shape])
    ]


def write_sheet(path: Path, examples: Sequence[Example]) -> None:
    """An image takes one cell. A video takes a row: the image that it starts from, if any, and then some frames."""
    font = _font()
    has_videos = any(example.clip.shape.frames > 1 for example in examples)
    columns = 1 if has_videos else min(_COLUMNS, len(examples))
    width = (_COLUMNS if has_videos else 1) * (_CELL + _MARGIN)
    height = _CELL + (1 + _CAPTION_LINES) * _LINE_HEIGHT + 2 * _MARGIN
    rows = math.ceil(len(examples) / columns)
    sheet = Image.new("RGB", (columns * width + _MARGIN, rows * height + _MARGIN), "gainsboro")
    for index, example in enumerate(examples):
        row, column = divmod(index, columns)
        panel = Image.new("RGB", (width - _MARGIN, height - _MARGIN), "gainsboro")
        for cell, frame in enumerate(_frames(example)):
            frame.thumbnail((_CELL, _CELL))
            panel.paste(frame, (cell * (_CELL + _MARGIN), _CELL - frame.height))
        _write_label(panel, index + 1, example, font)
        sheet.paste(panel, (_MARGIN + column * width, _MARGIN + row * height))
    write_media(path, np.asarray(sheet)[None], fps=1)


def _frames(example: Example) -> list[Image.Image]:
    first = _some_frames(example.image, 1) if example.image else []
    return first + _some_frames(example.clip, _COLUMNS - len(first))


def _some_frames(clip: Clip, count: int) -> list[Image.Image]:
    """Evenly spaced, from the first to the last."""
    indices = np.linspace(0, clip.shape.frames - 1, min(count, clip.shape.frames)).round().astype(int)
    moments = [clip.moments[index] for index in indices]
    size = (clip.shape.width, clip.shape.height)
    try:
        frames = read_frames(clip.file, clip.probe, moments, clip.in_seconds, size, clip.stretch)
    except ERRORS as error:
        raise InputError(f"{clip.file} no longer decodes ({reason(error)}). Run the command again.") from None
    return list(map(Image.fromarray, frames))


def _write_label(panel: Image.Image, number: int, example: Example, font: _Font) -> None:
    caption = _printable(example.caption)
    letter_width = max(font.getlength(caption[:200]) / max(len(caption[:200]), 1), 1)
    letters = max(int(0.9 * panel.width / letter_width), 8)
    title = f"{number}. {example.clip.shape}: {_printable(os.path.basename(example.clip.file))}"
    lines = [title, *textwrap.wrap(caption, letters, max_lines=_CAPTION_LINES, placeholder="...")]
    for index, line in enumerate(lines):
        ImageDraw.Draw(panel).text((0, _CELL + _MARGIN // 2 + index * _LINE_HEIGHT), line, "black", font)


def _printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in text)


def _font() -> _Font:
    for name in _FONTS:
        try:
            return ImageFont.truetype(name, _FONT_SIZE)
        except OSError:
            continue
    return ImageFont.load_default(_FONT_SIZE)
