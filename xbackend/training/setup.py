"""From a planned job to a family, its data and an engine that holds the starting weights."""

from collections.abc import Iterable
from pathlib import Path

from xbackend.backend import Backend
from xbackend.data.media.plan import EncodedMedia
from xbackend.data.samples import Splits
from xbackend.diffusion.family import MediaFamily
from xbackend.diffusion.overrides import require_known_overrides
from xbackend.engines.base import Engine
from xbackend.errors import InputError
from xbackend.family import Family
from xbackend.job.model import ResolvedModel
from xbackend.job.stored import stored_weights
from xbackend.launch.plan import Setup
from xbackend.messages import note
from xbackend.pieces import Piece
from xbackend.spec.engine import engine_spec
from xbackend.training.inventory import source_warnings
from xbackend.training.lora import LoraFamily, is_adapter
from xbackend.training.weights import fill_adapter, fill_merged, fill_pretrained, fill_random


def load_family(model: ResolvedModel, precision: str) -> Family:
    family = model.family.load(model.config, precision)
    if isinstance(family, MediaFamily):
        family.objective = model.objective
        if not model.format_1:
            require_known_overrides(model)
    return LoraFamily(family, model.lora) if model.lora else family


def load_data(setup: Setup, family: Family, backend: Backend) -> Splits:
    """Every rank calls it, before it has an engine: what `xb prepare` has not encoded is encoded now."""
    if isinstance(setup.data, EncodedMedia) and isinstance(family.base, MediaFamily):
        from xbackend.diffusion.encode import encode_missing

        encode_missing(setup.job, setup.model, family.base, setup.data, backend)
    return setup.data.splits(setup.job)


def load_engine(setup: Setup, family: Family, backend: Backend) -> Engine:
    """With no weights filled in."""
    job = setup.job
    if not backend.supports(family.dtype):
        raise InputError(
            f"train.precision is {job.train.precision}, which {backend.describe()} lacks. Use fp16 or fp32."
        )
    return engine_spec(job.parallel.engine).load(job, family, backend)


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
