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
    return LoraFamily(family, model.lora) if model.lora else family


def report_source(model: ResolvedModel, family: Family, weights: Path | None) -> None:
    for warning in source_warnings(model, family, weights):
        note(f"warning: {warning}")


def fill_start(pieces: Iterable[Piece], setup: Setup, family: Family, report: bool = True) -> None:
    """The weights that the job begins with. `report` says what the source holds beside them."""
    if report:
        report_source(setup.model, family, setup.weights)
    pieces, seed, lora = list(pieces), setup.job.train.seed, setup.model.lora
    base, adapters = ([piece for piece in pieces if is_adapter(piece.name) == wanted] for wanted in (False, True))
    if setup.weights is None:
        fill_random(base, family, seed, setup.no_zeros)
    elif setup.model.merged_adapter:
        fill_merged(base, family, setup.weights, setup.model.merged_adapter)
    else:
        fill_pretrained(base, family, setup.weights, stored_weights(setup.weights, format_1=setup.model.format_1))
    if lora and lora.adapter:
        fill_adapter(adapters, lora.adapter, setup.job.model.source)
    else:
        fill_random(adapters, family, seed, setup.no_zeros)
