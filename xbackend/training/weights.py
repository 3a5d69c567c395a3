"""Filling a rank's pieces with their starting weights, random or pretrained. No rank sees more than its share."""

import itertools
import json
import math
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open

from xbackend.errors import InputError
from xbackend.family import Family, Initial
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
            _fill_normal(piece, initial, seed)


def _fill_normal(piece: Piece, initial: Initial, seed: int) -> None:
    shape, (rows, *others) = piece.full_shape or (1,), piece.slices or (slice(0, 1),)
    view = torch.atleast_1d(piece.view)
    block_rows = max(1, _BLOCK_ELEMENTS // math.prod(shape[1:]))
    for first in range(rows.start - rows.start % block_rows, rows.stop, block_rows):
        low, high = max(first, rows.start), min(first + block_rows, rows.stop)
        # NumPy's, because torch draws other normal numbers on ARM hosts than on x86.
        generator = np.random.Generator(np.random.PCG64(derive_seed(seed, "weight", piece.name, first)))
        block = generator.standard_normal((high - first, *shape[1:]), dtype=np.float32)
        values = block[(slice(low - first, None), *others)] * np.float32(initial.std) + np.float32(initial.mean)
        view[low - rows.start : high - rows.start] = torch.from_numpy(values)
    if initial.zero_row is not None and rows.start <= initial.zero_row < rows.stop:
        view[initial.zero_row - rows.start] = 0


def fill_pretrained(pieces: Iterable[Piece], family: Family, folder: Path) -> None:
    files = _files_by_tensor(folder)
    for name, group in itertools.groupby(pieces, key=lambda piece: piece.name):
        stored = next((candidate for candidate in family.stored_names(name) if candidate in files), None)
        if stored is None:
            raise InputError(
                f'{folder} has no weights for {name}. Make model.config match the files, or set model.init = "random".'
            )
        # Opened per tensor: the pages of a mapped file count as this process's memory until it is closed.
        with _open(files[stored]) as file:
            source = file.get_slice(stored)
            for piece in group:
                if tuple(source.get_shape()) != piece.full_shape:
                    raise InputError(
                        f"{files[stored]}: {stored} has the shape {tuple(source.get_shape())}, but the model needs "
                        f'{piece.full_shape}. Make model.config match the files, or set model.init = "random".'
                    )
                piece.view.copy_(source[piece.slices])


def _open(path: Path) -> safe_open:
    try:
        return safe_open(path, framework="pt")
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path} cannot be read ({error}). Download or copy it again.") from None


def _files_by_tensor(folder: Path) -> dict[str, Path]:
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists():
        with _open(single) as file:
            return dict.fromkeys(file.keys(), single)
    try:
        return {name: folder / file for name, file in json.loads(index.read_bytes())["weight_map"].items()}
    except FileNotFoundError:
        raise InputError(
            f"{folder} has no {single.name} or {index.name}. For weights in another format, load the model with "
            'transformers and call save_pretrained. To train from scratch, set model.init = "random".'
        ) from None
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{index} is damaged ({error!r}). Download or copy it again.") from None
