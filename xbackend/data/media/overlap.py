"""Finds held-out pictures and videos that are trained on under another name."""

import filecmp
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from xbackend.data.media.decode import Probe

#: In levels of 255. Resizing a picture, or saving it as JPEG, changes its thumbnail by no more than this.
_MOST_DIFFERENCE = 2
#: Thumbnails with less contrast than this, such as those of line drawings, look alike whatever they show.
_LEAST_CONTRAST = 32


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
            held_out_by_excerpt[_middle_bytes(file)].append(file)

    for file in training_files:
        if os.path.getsize(file) not in held_out_by_size:
            continue
        candidates = held_out_by_excerpt.get(_middle_bytes(file), ())
        if any(other != file and filecmp.cmp(file, other, shallow=False) for other in candidates):
            yield file


def _middle_bytes(file: str) -> bytes:
    with open(file, "rb") as stream:
        stream.seek(os.path.getsize(file) // 2)
        return stream.read(256)


def find_look_alikes(training: Iterable[Probe], held_out: Mapping[str, Probe]) -> Iterator[str]:
    """Yield each held-out image whose thumbnail matches that of a training image with other bytes."""
    if not held_out:
        return

    training_images = {probe.digest: probe for probe in training if probe.thumbnail}
    if not training_images:
        return

    # (images, pixels), sorted by brightness, so that each held-out image is compared with few others.
    thumbnails = np.stack([_thumbnail(probe) for probe in training_images.values()])
    thumbnails = thumbnails[thumbnails.mean(axis=1).argsort()]
    brightness = thumbnails.mean(axis=1)

    for file, probe in held_out.items():
        if not probe.thumbnail or probe.digest in training_images:
            continue
        own = _thumbnail(probe)
        if np.ptp(own) < _LEAST_CONTRAST:
            continue

        first, stop = np.searchsorted(brightness, [own.mean() - 1, own.mean() + 1])
        differences = np.abs(thumbnails[first:stop] - own).max(axis=1)
        if (differences <= _MOST_DIFFERENCE).any():
            yield file


def _thumbnail(probe: Probe) -> NDArray[np.int16]:
    return np.frombuffer(bytes.fromhex(probe.thumbnail), np.uint8).astype(np.int16)
