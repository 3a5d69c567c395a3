"""Selects generated images and videos for the report, within a size budget, and embeds them as `data:` URLs.

A diffusion run writes its samples to `samples/step-<step>/<prompt number>.png` or `.mp4`. `page` calls `build_gallery`
with a `ReportedRun` for each run, which has the run's folder and its job settings.
"""

import base64
import contextlib
import io
import itertools
import re
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from xbackend.errors import InputError
from xbackend.files.documents import parse_json, read_document
from xbackend.report.runs import ReportedRun
from xbackend.rundir.folder import PROMPTS

#: The most files that are embedded. Browsers limit the number of video players on one page.
_MAX_SAMPLES = 200
#: An image with more bytes, or with a longer side, is shrunk to that side and embedded as a JPEG.
_MAX_PNG_BYTES = 150_000
_MAX_SIDE = 1024
_JPEG_QUALITY = 85
_BASE64_GROWTH = 4 / 3
#: An MP4 file begins with the length of its first box, in 4 bytes, and then this type.
_MP4_FIRST_BOX = b"ftyp"
_MP4_BOX_TYPE_OFFSET = 4
#: Matches a path such as `step-100/1.png`, which is the first prompt's image after update 100.
_SAMPLE_PATH = re.compile(r"step-(?P<step>[0-9]{1,15})(?:\.[0-9]+)?/(?P<number>[1-9][0-9]{0,8})\.(?:png|mp4)")


@dataclass(frozen=True)
class GeneratedFile:
    """An image or a video that a run generated from one prompt after one update."""

    run: ReportedRun
    step: int
    #: The prompt's position in `sample.prompts`, counted from 1.
    prompt_number: int
    path: Path

    @property
    def is_video(self) -> bool:
        return self.path.suffix == ".mp4"

    def read_prompt(self) -> str:
        """Return the prompt's text, from the list saved beside the file, or else from the job, or else "Sample N".

        The saved list comes first because a resumed run may have changed the job's prompts.
        """
        prompts = self.run.job.get("sample.prompts")
        recorded = self.path.parent / PROMPTS
        with contextlib.suppress(OSError, ValueError, InputError):
            prompts = parse_json(read_document(recorded), recorded)

        if isinstance(prompts, list) and self.prompt_number <= len(prompts):
            return str(prompts[self.prompt_number - 1])
        return f"Sample {self.prompt_number}"


@dataclass(frozen=True)
class EmbeddedFile:
    """A generated file that is included in the page."""

    file: GeneratedFile
    #: The file's content as a `data:` URL.
    url: str


@dataclass(frozen=True)
class Gallery:
    """The page's section of samples."""

    #: Under each prompt there is a row for each run, with the run's files in the order of their updates.
    rows_by_prompt: dict[str, list[list[EmbeddedFile]]]
    found_count: int
    shown_count: int
    unreadable_count: int


def build_gallery(runs: Sequence[ReportedRun], max_bytes: int) -> Gallery:
    """Embed the runs' generated files until they take `max_bytes` of the page.

    Files are taken from the runs in rotation, and from each run in an order that spreads them over its steps. A video
    that is too large is skipped, and the first image that is too large ends the embedding. Damaged files are only
    counted.
    """
    files = _interleave([_list_files_by_priority(run) for run in runs])

    embedded: list[EmbeddedFile] = []
    unreadable_count = 0
    bytes_left = max_bytes
    for file in files:
        if len(embedded) == _MAX_SAMPLES:
            break
        try:
            if not _may_fit(file, bytes_left):
                continue
            url = _encode_file(file)
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
            unreadable_count += 1
            continue

        if len(url) <= bytes_left:
            embedded.append(EmbeddedFile(file, url))
            bytes_left -= len(url)
        else:
            # Use up the budget. Otherwise every remaining image would be compressed, only to be left out too.
            bytes_left = 0

    return Gallery(
        rows_by_prompt=_arrange_in_rows(embedded),
        found_count=len(files),
        shown_count=len(embedded),
        unreadable_count=unreadable_count,
    )


def _interleave(files_by_run: Sequence[list[GeneratedFile]]) -> list[GeneratedFile]:
    """Return the first file of each run, then the second file of each run, and so on."""
    files = []
    for one_per_run in itertools.zip_longest(*files_by_run):
        files += [file for file in one_per_run if file is not None]
    return files


def _arrange_in_rows(embedded: Sequence[EmbeddedFile]) -> dict[str, list[list[EmbeddedFile]]]:
    """Group the files by their prompt's text, with a row for each run.

    A resumed run may have changed its prompts, so a new row also begins wherever the text of prompt N changes.
    """
    in_order = sorted(embedded, key=lambda item: (item.file.prompt_number, item.file.run.index, item.file.step))

    rows_by_prompt: dict[str, list[list[EmbeddedFile]]] = {}
    previous_row_key = None
    for item in in_order:
        prompt = item.file.read_prompt()
        row_key = (item.file.prompt_number, item.file.run.index, prompt)
        rows = rows_by_prompt.setdefault(prompt, [])
        if row_key != previous_row_key:
            rows.append([])
        rows[-1].append(item)
        previous_row_key = row_key
    return rows_by_prompt


def _list_files_by_priority(run: ReportedRun) -> list[GeneratedFile]:
    """Return the run's generated files, ordered so that any prefix of the list is spread over the whole run."""
    if run.folder is None:
        return []

    files = []
    for path in run.folder.samples.glob("step-*/*"):
        match = _SAMPLE_PATH.fullmatch(f"{path.parent.name}/{path.name}")
        if match:
            files.append(GeneratedFile(run, step=int(match["step"]), prompt_number=int(match["number"]), path=path))

    steps = sorted({file.step for file in files})
    priority_by_step = {}
    for priority, index in enumerate(_iterate_by_bisection(len(steps))):
        priority_by_step[steps[index]] = priority
    return sorted(files, key=lambda file: (priority_by_step[file.step], file.prompt_number))


def _iterate_by_bisection(count: int) -> Iterator[int]:
    """Yield every index below `count`: the last, the first, and then the middle of each gap, later gaps first.

    For 5, the order is 4, 0, 2, 3, 1.
    """
    if count > 0:
        yield count - 1
    if count > 1:
        yield 0

    gaps = deque([range(count - 1)])
    while gaps:
        gap = gaps.popleft()
        if len(gap) > 1:
            middle = (gap.start + gap.stop) // 2
            yield middle
            gaps.append(range(middle, gap.stop))
            gaps.append(range(gap.start, middle))


def _may_fit(file: GeneratedFile, bytes_left: int) -> bool:
    """Estimate, without reading the file, whether its `data:` URL fits. An image's size depends on its compression."""
    if not file.is_video:
        return bytes_left != 0
    if not file.path.is_file():
        return True  # `_encode_file` reports it as unreadable.
    return file.path.stat().st_size * _BASE64_GROWTH <= bytes_left


def _encode_file(file: GeneratedFile) -> str:
    """Return the file as a `data:` URL. A damaged file raises ValueError, or one of Pillow's errors."""
    if not file.path.is_file():
        raise ValueError(f"{file.path} is not a regular file")
    if not file.is_video:
        return _encode_image(file.path)

    content = file.path.read_bytes()
    if not content.startswith(_MP4_FIRST_BOX, _MP4_BOX_TYPE_OFFSET):
        raise ValueError(f"{file.path} is not an MP4 file")
    return _to_data_url("video/mp4", content)


def _encode_image(path: Path) -> str:
    """Return a small PNG as it is, and a large one as a smaller JPEG. Decoding it shows whether it is damaged."""
    with Image.open(path, formats=["PNG"]) as image:
        pixels = image.convert("RGB")
    if path.stat().st_size <= _MAX_PNG_BYTES and max(pixels.size) <= _MAX_SIDE:
        return _to_data_url("image/png", path.read_bytes())

    pixels.thumbnail((_MAX_SIDE, _MAX_SIDE))
    jpeg = io.BytesIO()
    pixels.save(jpeg, "JPEG", quality=_JPEG_QUALITY)
    return _to_data_url("image/jpeg", jpeg.getvalue())


def _to_data_url(media_type: str, content: bytes) -> str:
    encoded = base64.b64encode(content).decode()
    return f"data:{media_type};base64,{encoded}"
