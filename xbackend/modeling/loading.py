"""Builds a job's model family, and fills a rank's weights with the values that a new run starts from."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from xbackend.family import Family
from xbackend.job.model import ResolvedModel
from xbackend.job.stored import stored_weights
from xbackend.messages import note
from xbackend.modeling.adapter_weights import fill_adapter, fill_merged
from xbackend.modeling.added_tokens import fill_with_added_tokens, find_vocabulary_weights
from xbackend.modeling.freezing import PartlyFrozenFamily
from xbackend.modeling.inventory import collect_source_warnings, describe_narrowed_parameters, describe_untrained_parts
from xbackend.modeling.lora import LoraFamily, is_lora_matrix
from xbackend.modeling.weights import fill_pretrained, fill_random
from xbackend.pieces import Piece
from xbackend.runplan import Setup
from xbackend.task import load_task


def load_family(model: ResolvedModel, precision: str) -> Family:
    """Return the family that the job's task trains, wrapped for the job's `[lora]` or its `model.freeze`."""
    family = load_task(model).load_family(precision)
    if model.lora is None:
        return PartlyFrozenFamily(family, model.freeze) if model.freeze else family
    settings = model.lora if model.task.allows_dropout else replace(model.lora, dropout=0.0)
    return LoraFamily(family, settings)


def print_source_warnings(model: ResolvedModel, family: Family, weights: Path | None) -> None:
    """Print warnings about unused files and tensors in `model.source`. Raises InputError for a missing tensor."""
    for warning in collect_source_warnings(model, family, weights):
        note(f"warning: {warning}")


def list_source_notes(model: ResolvedModel, family: Family, weights: Path | None) -> list[str]:
    """Return what a user should know about which parts of the model train, and in what precision."""
    notes = describe_untrained_parts(model, family, weights)
    notes += describe_narrowed_parameters(family)
    if isinstance(family, LoraFamily):
        notes += family.describe_coverage()
    return notes


def fill_initial_weights(pieces: Iterable[Piece], setup: Setup, family: Family, *, report: bool = True) -> None:
    """Fill `pieces`, the writable views of a rank's weights, with the values that a new run starts from.

    The base model's weights are random if `setup.weights` is None. Otherwise they are read from those files, with
    `model.merged_adapter` added if there is one. LoRA matrices and saved modules come from the job's adapter file if
    it names one. Without one, the matrices are newly initialised. Added tokens start from the mean of the old ones.
    With `report`, the warnings and notes about the source are printed first.
    """
    model = setup.model
    if report:
        print_source_warnings(model, family, setup.weights)
        for text in list_source_notes(model, family, setup.weights):
            note(text)

    remaining = list(pieces)
    fill = functools.partial(_fill_as_stored, setup=setup, family=family)
    if model.added_tokens:
        for name in sorted(find_vocabulary_weights(family)):
            # A tensor that is drawn at random has no old rows.
            if setup.weights is not None or _is_in_adapter(name, model):
                fill_with_added_tokens([piece for piece in remaining if piece.name == name], model.added_tokens, fill)
                remaining = [piece for piece in remaining if piece.name != name]
    fill(remaining)


def _is_in_adapter(name: str, model: ResolvedModel) -> bool:
    """Return whether the tensor `name` is a LoRA matrix, or belongs to a module that the continued adapter holds."""
    if is_lora_matrix(name):
        return True
    return model.lora is not None and name in model.lora.saved.tensors


def _fill_as_stored(pieces: Sequence[Piece], *, setup: Setup, family: Family) -> None:
    """Fill each piece from the source or from the adapter, or at random where the job has no such file."""
    model = setup.model
    seed = setup.job.train.seed
    base_pieces = []
    adapter_pieces = []
    for piece in pieces:
        if _is_in_adapter(piece.name, model):
            adapter_pieces.append(piece)
        else:
            base_pieces.append(piece)

    if setup.weights is None:
        fill_random(base_pieces, family, seed, no_zeros=setup.no_zeros)
    elif model.merged_adapter:
        fill_merged(base_pieces, family, setup.weights, model.merged_adapter)
    else:
        stored = stored_weights(setup.weights, format_1=model.format_1)
        fill_pretrained(base_pieces, family, setup.weights, stored)

    if not adapter_pieces:
        return
    if model.lora and model.lora.adapter:
        assert isinstance(family, LoraFamily)
        fill_adapter(adapter_pieces, family, model.lora.adapter, setup.job.model.source)
    else:
        fill_random(adapter_pieces, family, seed, no_zeros=setup.no_zeros)
