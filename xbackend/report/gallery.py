"""Choosing the generated images and videos that a page has room for, and embedding them."""

import base64
import contextlib
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from xbackend.errors import InputError
from xbackend.files.documents import parse_json, read_document
from xbackend.report.runs import Run
from xbackend.rundir.folder import PROMPTS

#: A browser gives a page only so many players.
_MOST_SAMPLES = 200
#: A larger file, or a longer side, becomes a JPEG of this side.
_LARGEST_IMAGE_BYTES, _LONGEST_SIDE = 150_000, 1024
_SAMPLE = re.compile(r"step-([0-9]{1,15})(?:\.[0-9]+)?/([1-9][0-9]{0,8})\.(?:png|mp4)")


@dataclass(frozen=True)
class Sample:
    run: Run
    step: int
    #: Its prompt's place in `sample.prompts`, from 1.
    number: int
    path: Path

    @property
    def is_video(self) -> bool:
        return self.path.suffix == ".mp4"

    @property
    def prompt(self) -> str:
        """A resume may change the prompts, so those that lie beside the sample come before the job's."""
        prompts = self.run.job.get("sample.prompts")
        recorded = self.path.parent / PROMPTS
        with contextlib.suppress(OSError, ValueError, InputError):
            prompts = parse_json(read_document(recorded), recorded)
        if isinstance(prompts, list) and self.number <= len(prompts):
            return str(prompts[self.number - 1])
        return f"Sample {self.number}"


@dataclass(frozen=True)
class Gallery:
    #: By prompt, a row for each run. A row has its samples in order of update, each with its `data:` address.
    rows: dict[str, list[list[tuple[Sample, str]]]]
    found: int
    shown: int
    unreadable: int


def gallery(runs: Sequence[Run], budget: int) -> Gallery:
    """`budget` is in bytes of the page. The runs take turns."""
    found = [sample for turn in itertools.zip_longest(*map(_by_priority, runs)) for sample in turn if sample]
    chosen: list[tuple[Sample, str]] = []
    unreadable = 0
    for sample in found:
        if len(chosen) == _MOST_SAMPLES:
            break
        try:
            address = _video(sample.path, budget) if sample.is_video else _image(sample.path) if budget else None
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
            unreadable += 1
            continue
        if address and len(address) <= budget:
            chosen.append((sample, address))
            budget -= len(address)
        elif address:
            budget = 0  # Or else every other image would be compressed, only to be left out too.
    chosen.sort(key=lambda pair: (pair[0].number, pair[0].run.index, pair[0].step))
    rows: dict[str, list[list[tuple[Sample, str]]]] = {}
    for _, group in itertools.groupby(chosen, lambda pair: (pair[0].number, pair[0].run.index, pair[0].prompt)):
        row = list(group)
        rows.setdefault(row[0][0].prompt, []).append(row)
    return Gallery(rows, len(found), len(chosen), unreadable)


def _by_priority(run: Run) -> list[Sample]:
    if run.folder is None:
        return []
    matches = {path: _SAMPLE.fullmatch("/".join(path.parts[-2:])) for path in run.folder.samples.glob("step-*/*")}
    samples = [Sample(run, int(found[1]), int(found[2]), path) for path, found in matches.items() if found]
    steps = sorted({sample.step for sample in samples})
    priority = {steps[index]: place for place, index in enumerate(_ever_finer(len(steps)))}
    return sorted(samples, key=lambda sample: (priority[sample.step], sample.number))


def _ever_finer(count: int) -> Iterator[int]:
    """The last index and the first, then the middle of each gap in turn."""
    yield from dict.fromkeys([count - 1, 0][:count])
    gaps = [(0, count - 1)]
    for low, high in gaps:
        if high - low > 1:
            yield (middle := (low + high) // 2)
            gaps += [(middle, high), (low, middle)]


def _video(path: Path, budget: int) -> str | None:
    """None if it does not fit."""
    if not path.is_file():
        raise ValueError("no file")
    if path.stat().st_size * 4 / 3 > budget:
        return None
    content = path.read_bytes()
    if content[4:8] != b"ftyp":
        raise ValueError("no MP4")
    return _address("video/mp4", content)


def _image(path: Path) -> str:
    if not path.is_file():
        raise ValueError("no file")
    with Image.open(path, formats=["PNG"]) as image:
        pixels = image.convert("RGB")
    if path.stat().st_size <= _LARGEST_IMAGE_BYTES and max(pixels.size) <= _LONGEST_SIDE:
        return _address("image/png", path.read_bytes())
    pixels.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    pixels.save(smaller := io.BytesIO(), "JPEG", quality=85)
    return _address("image/jpeg", smaller.getvalue())


def _address(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"
