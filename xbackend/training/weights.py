"""Filling a rank's pieces with their starting weights, random or pretrained. No rank sees more than its share."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open

from xbackend.errors import InputError
from xbackend.family import Family, Initial
from xbackend.job.adapters import adapter_tensors, made_for
from xbackend.job.stored import StoredTensor, stored_weights
from xbackend.pieces import Piece
from xbackend.seeds import derive_seed

#: A tensor is drawn in blocks of whole rows of about this many elements, each from a stream of its own.
#: Changing this changes every random model.
_BLOCK_ELEMENTS = 1 << 18
_TOY_STD = 0.02


def fill_random(pieces: Iterable[Piece], family: Family, seed: int, no_zeros: bool = False) -> None:
    """`no_zeros` also scatters biases and norms, whose constant start would hide a wrong split."""
    for piece in pieces:
        initial = family.initial(piece.name)
        if no_zeros:
            initial = Initial(initial.mean, initial.std or _TOY_STD)
        if initial.std == 0:
            piece.view.fill_(initial.mean)
        else:
            _draw(piece, initial, seed)


def _draw(piece: Piece, initial: Initial, seed: int) -> None:
    shape, (rows, *others) = piece.full_shape or (1,), piece.slices or (slice(0, 1),)
    view = torch.atleast_1d(piece.view)
    block_rows = max(1, _BLOCK_ELEMENTS // math.prod(shape[1:]))
    for first in range(rows.start - rows.start % block_rows, rows.stop, block_rows):
        low, high = max(first, rows.start), min(first + block_rows, rows.stop)
        # NumPy's, because torch draws other normal numbers on ARM hosts than on x86.
        generator = np.random.Generator(np.random.PCG64(derive_seed(seed, "weight", piece.name, first)))
        size = (high - first, *shape[1:])
        if initial.uniform:
            block = (generator.random(size, dtype=np.float32) - np.float32(0.5)) * np.float32(math.sqrt(12))
        else:
            block = generator.standard_normal(size, dtype=np.float32)
        values = block[(slice(low - first, None), *others)] * np.float32(initial.std) + np.float32(initial.mean)
        view[low - rows.start : high - rows.start] = torch.from_numpy(values)
    if initial.zero_row is not None and rows.start <= initial.zero_row < rows.stop:
        view[initial.zero_row - rows.start] = 0


def fill_pretrained(
    pieces: Iterable[Piece], family: Family, path: Path, stored: Mapping[str, StoredTensor] | None = None
) -> None:
    """`stored` is what `path` holds, where that has been read already."""
    advice = 'Make model.config match the files, or set model.init = "random".'
    _fill_stored(pieces, stored or stored_weights(path), family.stored_names, path, advice)


def fill_adapter(pieces: Iterable[Piece], weights: Path, source: str | None) -> None:
    advice = f"The adapter was made for {made_for(weights)}, and the job's model is {source or 'its model.config'}."
    _fill_stored(pieces, adapter_tensors(weights), lambda name: [name], weights, advice)


def _fill_stored(
    pieces: Iterable[Piece],
    stored: Mapping[str, StoredTensor],
    candidates: Callable[[str], Sequence[str]],
    folder: Path,
    advice: str,
) -> None:
    for (name, shape), group in itertools.groupby(pieces, key=lambda piece: (piece.name, piece.full_shape)):
        key = next((candidate for candidate in candidates(name) if candidate in stored), None)
        if key is None:
            raise InputError(f"{folder} has no weights for {name}. {advice}")
        file = stored[key].file
        if stored[key].shape != shape:
            raise InputError(f"{file}: {key} has the shape {stored[key].shape}, but the model needs {shape}. {advice}")
        try:
            # Opened per tensor: the pages of a mapped file count as this process's memory until it is closed.
            with safe_open(file, framework="pt") as opened:
                for piece in group:
                    piece.view.copy_(opened.get_slice(stored[key].key)[piece.slices])
        except (OSError, SafetensorError) as error:
            raise InputError(f"{file} cannot be read ({error}). Download or copy it again.") from None
