"""Detects overlap between the training data and the held-out (validation and test) data.

Files are compared by content, so links and renamed copies are found too.
"""

import filecmp
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from xbackend.data.media.probe import Probe
from xbackend.data.media.rows import FileMessages, FrameSpan, MediaRow
from xbackend.messages import note

#: Resizing a picture or saving it as JPEG changes no pixel of its 8x8 thumbnail by more than this, out of 255.
_MAX_DIFFERENCE = 2
#: Thumbnails with less contrast than this, such as those of line drawings, look alike whatever they show.
_MIN_CONTRAST = 32
_EXCERPT_BYTES = 256

_IN_EVAL_PATH = "{} of data.path are in eval.path too, and are not trained on"


def remove_held_out_rows(
    training: list[MediaRow], held_out: list[MediaRow], probes: Mapping[str, Probe]
) -> list[MediaRow]:
    """Return the training rows that share no frame with a held-out row, and print a note about the others.

    If that would remove every row, the job evidently validates on its training data on purpose, and all rows are kept.
    """
    if not held_out:
        return training

    held_out_spans = defaultdict(list)
    for row in held_out:
        if not row.skip_reason:
            held_out_spans[_get_content_key(row, probes)].append(row.frame_span)

    kept = []
    removed = FileMessages()
    for row in training:
        spans = held_out_spans.get(_get_content_key(row, probes), [])
        if any(_spans_overlap(row.frame_span, span) for span in spans):
            removed.add(_IN_EVAL_PATH, row.file)
        else:
            kept.append(row)
    if not kept:
        return training

    for line in removed.format_lines():
        note(line)
    return kept


def _get_content_key(row: MediaRow, probes: Mapping[str, Probe]) -> str:
    """Return the key by which files are compared: the hash of the row's file, or its path if it did not decode."""
    probe = probes.get(row.file)
    if probe and probe.digest:
        return probe.digest
    return row.file


def _spans_overlap(span: FrameSpan, other: FrameSpan) -> bool:
    """Return whether two spans share a frame. An `end` of None means the end of the video."""
    stops = [end for end in (span.end, other.end) if end is not None]
    return max(span.start, other.start) < min(stops, default=math.inf)


def find_copies(training_files: Iterable[str], held_out_files: Iterable[str]) -> Iterator[str]:
    """Yield each training file that has the same bytes as a held-out one. Only files of equal size are read."""
    held_out_by_size = defaultdict(list)
    for file in held_out_files:
        if os.path.isfile(file) and os.access(file, os.R_OK):
            held_out_by_size[os.path.getsize(file)].append(file)
    if not held_out_by_size:
        return

    # Uncompressed pictures all have one size, so the middle of each file narrows the search further.
    held_out_by_excerpt = defaultdict(list)
    for files in held_out_by_size.values():
        for file in files:
            held_out_by_excerpt[_read_middle_bytes(file)].append(file)

    for file in training_files:
        if os.path.getsize(file) not in held_out_by_size:
            continue
        candidates = held_out_by_excerpt.get(_read_middle_bytes(file), ())
        if any(other != file and filecmp.cmp(file, other, shallow=False) for other in candidates):
            yield file


def _read_middle_bytes(file: str) -> bytes:
    with open(file, "rb") as stream:
        stream.seek(os.path.getsize(file) // 2)
        return stream.read(_EXCERPT_BYTES)


def find_near_duplicates(training: Iterable[Probe], held_out: Mapping[str, Probe]) -> Iterator[str]:
    """Yield each held-out image that looks like a training image but has different bytes, such as a resized copy.

    Two images look alike if their thumbnails differ by at most `_MAX_DIFFERENCE` in each pixel, and by about one level
    or less in mean brightness. `held_out` maps paths to probes.
    """
    if not held_out:
        return

    training_images = {probe.digest: probe for probe in training if probe.thumbnail_hex}
    if not training_images:
        return

    # (images, pixels), sorted by brightness, so that each held-out image is compared with few others.
    thumbnails = np.stack([probe.decode_thumbnail() for probe in training_images.values()])
    thumbnails = thumbnails[thumbnails.mean(axis=1).argsort()]
    brightness = thumbnails.mean(axis=1)

    for file, probe in held_out.items():
        if not probe.thumbnail_hex or probe.digest in training_images:
            continue
        thumbnail = probe.decode_thumbnail()
        if np.ptp(thumbnail) < _MIN_CONTRAST:
            continue

        first, stop = np.searchsorted(brightness, [thumbnail.mean() - 1, thumbnail.mean() + 1])
        differences = np.abs(thumbnails[first:stop] - thumbnail).max(axis=1)
        if (differences <= _MAX_DIFFERENCE).any():
            yield file
