"""Giving a worker its data and its engine."""

from xbackend.backend import Backend
from xbackend.data.media.plan import EncodedMedia
from xbackend.data.samples import Splits
from xbackend.diffusion.family import DiffusionFamily
from xbackend.engines.base import Engine
from xbackend.errors import InputError
from xbackend.family import Family
from xbackend.job.engine_spec import engine_spec
from xbackend.runplan import Setup


def load_data(setup: Setup, family: Family, backend: Backend) -> Splits:
    """Every rank calls it, before it has an engine: what `xb prepare` has not encoded is encoded now."""
    if isinstance(setup.data, EncodedMedia) and isinstance(family.base, DiffusionFamily):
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
