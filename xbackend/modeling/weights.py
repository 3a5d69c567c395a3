"""Filling a rank's pieces with their starting weights, random or pretrained. No rank sees more than its share."""

import contextlib
import fnmatch
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open

from xbackend.errors import InputError
from xbackend.family import Family, Initial
from xbackend.job.adapters import HALVES, adapter_tensors, folded_scale, made_for
from xbackend.job.lora import LoraSettings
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
    stored = stored or stored_weights(path)
    for (name, shape), group in _by_tensor(pieces):
        with _opened(find_pretrained(name, shape, family, path, stored)) as values:
            for piece in group:
                piece.view.copy_(values[piece.slices])


def fill_merged(pieces: Iterable[Piece], family: Family, path: Path, adapter: LoraSettings) -> None:
    """The pretrained weights with `adapter` added, in fp32 and as PEFT merges it."""
    assert adapter.adapter is not None
    stored = stored_weights(path)
    halves = adapter_tensors(adapter.adapter)
    transposed = [linear.pattern for linear in (*family.plan.columns, *family.plan.rows) if linear.transposed]
    for piece in pieces:
        layer = piece.name.removesuffix(".weight")
        if layer + HALVES[0] not in halves:
            fill_pretrained([piece], family, path, stored)
            continue
        rows, columns = piece.slices
        with _opened(halves[layer + HALVES[0]]) as down, _opened(halves[layer + HALVES[1]]) as up:
            if any(fnmatch.fnmatchcase(layer, pattern) for pattern in transposed):
                product = (up[columns].float() @ down[:, rows].float()).T
            else:
                product = up[rows].float() @ down[:, columns].float()
        with _opened(find_pretrained(piece.name, piece.full_shape, family, path, stored)) as values:
            piece.view.copy_(values[piece.slices].float() + adapter.scale * product)


def fill_adapter(pieces: Iterable[Piece], weights: Path, source: str | None) -> None:
    stored = adapter_tensors(weights)
    factors = folded_scale(weights)
    for (name, shape), group in _by_tensor(pieces):
        factor = next(factors.get(half, 1.0) for half in HALVES if name.endswith(half))
        with _opened(find_in_adapter(name, shape, weights, stored, source)) as values:
            for piece in group:
                piece.view.copy_(values[piece.slices].float() / factor)


def find_pretrained(
    name: str, shape: tuple[int, ...], family: Family, path: Path, stored: Mapping[str, StoredTensor]
) -> StoredTensor:
    """Where the source keeps the model's tensor `name`. Raises InputError if it has none that fits."""
    advice = 'Make model.config match the files, or set model.init = "random".'
    return _find(name, shape, family.stored_names(name), stored, path, advice)


def find_in_adapter(
    name: str, shape: tuple[int, ...], weights: Path, stored: Mapping[str, StoredTensor], source: str | None
) -> StoredTensor:
    """The same for the half `name` of the adapter in the file `weights`."""
    advice = f"The adapter was made for {made_for(weights)}, and the job's model is {source or 'its model.config'}."
    return _find(name, shape, [name], stored, weights, advice)


def _find(
    name: str,
    shape: tuple[int, ...],
    candidates: Sequence[str],
    stored: Mapping[str, StoredTensor],
    path: Path,
    advice: str,
) -> StoredTensor:
    key = next((candidate for candidate in candidates if candidate in stored), None)
    if key is None:
        raise InputError(f"{path} has no weights for {name}. {advice}")
    tensor = stored[key]
    if tensor.shape != shape:
        raise InputError(f"{tensor.file}: {key} has the shape {tensor.shape}, but the model needs {shape}. {advice}")
    return tensor


def _by_tensor(pieces: Iterable[Piece]) -> Iterator[tuple[tuple[str, tuple[int, ...]], Iterator[Piece]]]:
    """Runs of pieces, each with the name and the whole shape of its tensor."""
    return itertools.groupby(pieces, key=lambda piece: (piece.name, piece.full_shape))


@contextlib.contextmanager
def _opened(tensor: StoredTensor) -> Iterator[Any]:
    """The tensor's values, of which slicing reads only a part."""
    try:
        # Opened per tensor: the pages of a mapped file count as this process's memory until it is closed.
        with safe_open(tensor.file, framework="pt") as file:
            yield file.get_slice(tensor.key)
    except (OSError, SafetensorError) as error:
        raise InputError(f"{tensor.file} cannot be read ({error}). Download or copy it again.") from None
