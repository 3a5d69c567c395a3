"""The worker side of `xb verify`: runs a few updates with the job's real engine and parallel layout.

The result is a `Trace`, which is later compared with the reference's. Terms:

- A piece is the part of a parameter or gradient that one rank stores.
- A unit is a group of modules: the input layers, one transformer block, or the output layers.
- A sketch is a short linear projection of a tensor, so the sketches of all ranks add up to that of the whole.
- The movement is the change in the trained weights over all the updates.
- The `Subject` is the settings and digests that identify the training.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch.distributed as dist

from xbackend.backend import Backend
from xbackend.data.samples import Dataset
from xbackend.engines.base import Engine
from xbackend.family import Family
from xbackend.job.engine import degrees_in_words
from xbackend.job.schema import Job
from xbackend.modeling.loading import fill_initial_weights, load_family
from xbackend.ranks import RankInfo
from xbackend.runplan import Setup
from xbackend.spec.registry import backend_spec
from xbackend.training.batches import micro_batches
from xbackend.training.setup import load_data, load_engine
from xbackend.verify.probe import Readings, UnitModules, merge_into_layers
from xbackend.verify.sketch import sketch_trained_weights
from xbackend.verify.trace import Subject, Trace, Vector


@dataclass(frozen=True)
class _RankTrace:
    """What one rank has measured."""

    #: The loss and the gradient norm of each update, which every rank has for the global batch.
    losses: list[float]
    grad_norms: list[float]
    #: The activations and gradients that this rank saw in the first update.
    readings: Readings
    #: This rank's term in the sketch of the weights' movement.
    movement: Vector


def trace_engine(rank_info: RankInfo, setup: Setup, subject: Subject) -> Trace | None:
    """Train for `subject.steps` updates in a worker. The first rank returns the trace, and the others return None."""
    job = setup.job
    family = load_family(setup.model, job.train.precision)

    with backend_spec(setup.platform).load(job.backend, setup.emulate) as backend:
        backend.start(rank_info)
        samples = load_data(setup, family, backend).train
        engine = load_engine(setup, family, backend)
        fill_initial_weights(engine.pieces("weight"), setup, family, report=False)
        engine.weights_changed()

        units = [unit.modules for unit in engine.layout.units]
        own_trace = _run_updates(engine, job=job, family=family, samples=samples, units=units, steps=subject.steps)

        # The list only gives the gather its length. Every element is replaced.
        rank_traces = [own_trace] * backend.world_size
        dist.all_gather_object(rank_traces, own_trace)
        made_on = f"{job.parallel.engine} on {job.world_size} x {backend.describe()} ({degrees_in_words(job)})"

    if rank_info.rank > 0:
        return None
    return Trace(
        made_on=made_on,
        arithmetic=_arithmetic_in_use(job, backend),
        subject=subject,
        losses=own_trace.losses,
        grad_norms=own_trace.grad_norms,
        layers=merge_into_layers(units, [rank.readings for rank in rank_traces]),
        movement=np.sum([rank.movement for rank in rank_traces], axis=0),
    )


def _run_updates(
    engine: Engine, *, job: Job, family: Family, samples: Dataset, units: UnitModules, steps: int
) -> _RankTrace:
    """Make `steps` updates at a constant learning rate, and read the activations and gradients of the first one."""
    starting_weights = sketch_trained_weights(engine.pieces("weight"))
    readings = Readings()
    losses: list[float] = []
    grad_norms: list[float] = []

    step = 1
    while step <= steps:
        batches = micro_batches(job, family, samples, engine.dp_rank, step)
        if step == 1:
            # An earlier attempt at this update may have overflowed, so the readings start afresh.
            readings = Readings()
            with readings.recording_activations(engine.layout.model, units):
                loss = float(engine.backward(batches))
            readings.add_gradients(engine.pieces("grad"), loss_scale=engine.gradient_scale)
        else:
            loss = float(engine.backward(batches))

        result = engine.step(job.optimizer.lr)
        has_overflowed = result.grad_norm is None and result.loss_scale != 1
        if has_overflowed:
            # The engine has skipped the update and lowered its loss scale, so the same update is made again.
            continue

        losses.append(loss)
        grad_norms.append(math.nan if result.grad_norm is None else result.grad_norm)
        step += 1

    movement = sketch_trained_weights(engine.pieces("weight")) - starting_weights
    return _RankTrace(losses=losses, grad_norms=grad_norms, readings=readings, movement=movement)


def _arithmetic_in_use(job: Job, backend: Backend) -> str:
    """Return the job's precision, or tf32 if its fp32 products are rounded. Only a real device rounds them."""
    if job.train.precision == "fp32" and job.backend.tf32 and not backend.computes_on_host:
        return "tf32"
    return job.train.precision
