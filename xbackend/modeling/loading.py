"""Builds a job's model family, and fills a rank's weights with the values that a new run starts from."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from xbackend.family import Family
from xbackend.job.model import ResolvedModel
from xbackend.job.stored import stored_weights
from xbackend.messages import note
from xbackend.modeling.adapter_weights import fill_adapter, fill_merged
from xbackend.modeling.inventory import collect_source_warnings
from xbackend.modeling.lora import LoraFamily, is_lora_matrix
from xbackend.modeling.weights import fill_pretrained, fill_random
from xbackend.pieces import Piece
from xbackend.runplan import Setup
from xbackend.task import load_task


def load_family(model: ResolvedModel, precision: str) -> Family:
    """Return the family that the job's task trains, wrapped in a LoraFamily if the job uses LoRA."""
    family = load_task(model).load_family(precision)
    if model.lora is None:
        return family
    settings = model.lora if model.task.allows_dropout else replace(model.lora, dropout=0.0)
    return LoraFamily(family, settings)


def print_source_warnings(model: ResolvedModel, family: Family, weights: Path | None) -> None:
    """Print warnings about unused files and tensors in `model.source`. Raises InputError for a missing tensor."""
    for warning in collect_source_warnings(model, family, weights):
        note(f"warning: {warning}")


def fill_initial_weights(pieces: Iterable[Piece], setup: Setup, family: Family, *, report: bool = True) -> None:
    """Fill `pieces`, the writable views of a rank's weights, with the values that a new run starts from.

    The base model's weights are random if `setup.weights` is None. Otherwise they are read from those files, with
    `model.merged_adapter` added if there is one. LoRA matrices come from the job's adapter file if it names one, and
    are otherwise newly initialised. With `report`, the warnings of `print_source_warnings` are printed first.
    """
    model = setup.model
    seed = setup.job.train.seed
    if report:
        print_source_warnings(model, family, setup.weights)

    base_pieces = []
    adapter_pieces = []
    for piece in pieces:
        if is_lora_matrix(piece.name):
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

    if model.lora and model.lora.adapter:
        fill_adapter(adapter_pieces, model.lora.adapter, setup.job.model.source)
    else:
        fill_random(adapter_pieces, family, seed, no_zeros=setup.no_zeros)
