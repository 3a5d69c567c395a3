"""Loads a worker's datasets, its engine and the engine's starting weights.

A `Setup` is the job with its resolved model and prepared data. The job's task, such as language modelling or diffusion,
opens the data. The engine distributes the model that `family` builds over the ranks.
"""

import functools

import torch

from xbackend.backend import Backend
from xbackend.data.samples import Splits
from xbackend.engines.base import Engine
from xbackend.errors import InputError
from xbackend.family import Family
from xbackend.files import torch_pickle
from xbackend.job.engine_spec import engine_spec
from xbackend.modeling.loading import fill_initial_weights
from xbackend.runplan import Setup
from xbackend.task import load_task


def load_data(setup: Setup, family: Family, backend: Backend) -> Splits:
    """Open the job's data. Every rank calls this before it has an engine, since a task may need the device for it."""
    return load_task(setup.model).open_data(setup, family, backend)


def load_engine(setup: Setup, family: Family, backend: Backend) -> Engine:
    """Lay the model out on the ranks with the job's engine. Its weights are yet to be filled in."""
    job = setup.job
    if not backend.supports(family.dtype):
        raise InputError(
            f"train.precision is {job.train.precision}, which {backend.describe()} does not support. Use fp16 or fp32."
        )
    return engine_spec(job.parallel.engine).load(job, family, backend)


def load_starting_weights(
    engine: Engine, setup: Setup, family: Family, *, only_frozen: bool = False, report: bool = True
) -> None:
    """Give the engine the weights that a new run starts from. Call `engine.weights_changed` afterwards.

    With `report`, warnings about the files of `model.source` are printed first.
    """
    pieces = [piece for piece in engine.pieces("weight") if piece.is_frozen or not only_frozen]
    fill_initial_weights(pieces, setup, family, report=report)

    fill = functools.partial(fill_initial_weights, setup=setup, family=family, report=False)
    # Like transformers, cast to the precision and then quantize. From fp32, a source in NF4 gets its own codes back.
    engine.fill_nf4_weights(fill, torch.float32 if setup.model.is_source_nf4 else family.dtype)
    torch_pickle.release_memory()
