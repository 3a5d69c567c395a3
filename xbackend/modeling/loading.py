"""From a resolved model to its family, and to the weights that a run starts from."""

from collections.abc import Iterable
from pathlib import Path

from xbackend.family import Family
from xbackend.job.model import ResolvedModel
from xbackend.job.stored import stored_weights
from xbackend.messages import note
from xbackend.modeling.inventory import source_warnings
from xbackend.modeling.lora import LoraFamily, is_adapter
from xbackend.modeling.weights import fill_adapter, fill_merged, fill_pretrained, fill_random
from xbackend.pieces import Piece
from xbackend.runplan import Setup
from xbackend.task import load_task


def load_family(model: ResolvedModel, precision: str) -> Family:
    """Return the model as its task trains it, with the job's LoRA around it."""
    family = load_task(model).load_family(precision)
    if model.lora:
        return LoraFamily(family, model.lora)
    return family


def report_source(model: ResolvedModel, family: Family, weights: Path | None) -> None:
    """Warn of whatever the source holds that the model will not use. Raises InputError if it lacks a tensor."""
    for warning in source_warnings(model, family, weights):
        note(f"warning: {warning}")


def fill_start(pieces: Iterable[Piece], setup: Setup, family: Family, report: bool = True) -> None:
    """Fill a rank's pieces with the weights that the job begins with. `report` also calls `report_source`."""
    model = setup.model
    seed = setup.job.train.seed
    if report:
        report_source(model, family, setup.weights)

    base_pieces = []
    adapter_pieces = []
    for piece in pieces:
        if is_adapter(piece.name):
            adapter_pieces.append(piece)
        else:
            base_pieces.append(piece)

    if setup.weights is None:
        fill_random(base_pieces, family, seed, setup.no_zeros)
    elif model.merged_adapter:
        fill_merged(base_pieces, family, setup.weights, model.merged_adapter)
    else:
        stored = stored_weights(setup.weights, format_1=model.format_1)
        fill_pretrained(base_pieces, family, setup.weights, stored)

    if model.lora and model.lora.adapter:
        fill_adapter(adapter_pieces, model.lora.adapter, setup.job.model.source)
    else:
        fill_random(adapter_pieces, family, seed, setup.no_zeros)
