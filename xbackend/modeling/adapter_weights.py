"""Loads a saved LoRA adapter into one rank's shards: as the matrices to train, or merged into the base weights.

Each `Piece` is one shard. `piece.view` is the memory to fill, and `piece.slices` selects the same region of the
unsharded tensor. LoRA's `down` matrix is A, and `up` is B.
"""

import itertools
from collections.abc import Iterable
from pathlib import Path

from torch import Tensor

from xbackend.family import Family
from xbackend.job.adapters import LORA_MATRIX_SUFFIXES, read_folded_scale
from xbackend.job.lora import LoraSettings
from xbackend.job.stored import StoredTensor, stored_weights
from xbackend.modeling.lora import LoraFamily
from xbackend.modeling.stored_tensors import find_in_adapter, find_pretrained, open_tensor, read_region
from xbackend.modeling.weights import fill_pretrained
from xbackend.pieces import Piece


def fill_merged(pieces: Iterable[Piece], family: Family, path: Path, adapter: LoraSettings) -> None:
    """Fill pieces with the pretrained weights at `path` plus a stored adapter, added in fp32 as PEFT merges it."""
    assert adapter.adapter is not None
    stored = stored_weights(path)
    adapted_family = LoraFamily(family, adapter)
    matrices = adapted_family.read_adapter(adapter.adapter)
    down_suffix, up_suffix = LORA_MATRIX_SUFFIXES

    for piece in pieces:
        layer = adapted_family.find_adapted(piece.name)
        if layer is None:
            fill_pretrained([piece], family, path=path, stored=stored)
            continue

        product = _compute_lora_delta(
            piece,
            down=matrices[layer + down_suffix],
            up=matrices[layer + up_suffix],
            is_transposed=adapted_family.is_transposed(layer),
        )
        found = find_pretrained(piece.name, piece.full_shape, family=family, path=path, stored=stored)
        piece.view.copy_(read_region(found, piece.slices).float() + adapter.scale * product)


def _compute_lora_delta(piece: Piece, *, down: StoredTensor, up: StoredTensor, is_transposed: bool) -> Tensor:
    """Return the piece's share of `up @ down` in fp32. `up` ends in (outputs, rank), and `down` in (rank, inputs)."""
    *experts, outputs, inputs = piece.slices
    if is_transposed:
        *experts, inputs, outputs = piece.slices
    up_values = read_region(up, (*experts, outputs))
    down_values = read_region(down, (*experts, slice(None), inputs))
    product = up_values.float() @ down_values.float()
    return product.mT if is_transposed else product


def fill_adapter(pieces: Iterable[Piece], family: LoraFamily, weights: Path, source: str | None) -> None:
    """Fill pieces of LoRA matrices or saved modules from the adapter file `weights`. Errors name `source`."""
    stored = family.read_adapter(weights)
    # An export may have multiplied the adapter's scale into its matrices, which is undone here.
    factors = read_folded_scale(weights)

    for (name, shape), tensor_pieces in itertools.groupby(pieces, key=lambda piece: (piece.name, piece.full_shape)):
        suffix = next((suffix for suffix in LORA_MATRIX_SUFFIXES if name.endswith(suffix)), "")
        factor = factors.get(suffix, 1.0)
        found = find_in_adapter(name, shape, weights=weights, stored=stored, source=source)
        with open_tensor(found) as values:
            for piece in tensor_pieces:
                piece.view.copy_(values[piece.slices].float() / factor)
