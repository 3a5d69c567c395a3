"""The worker side of `xb verify`: run a few updates with the job's real engine and parallel layout.

The result is a `Trace`, which is later compared with the reference's. Tensors are recorded as count sketches. These are
short linear projections, so the sketches of all ranks' shards add up to the sketch of the full tensor.
"""

import math
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np
import torch.distributed as dist

from xbackend.backend import Backend
from xbackend.data.samples import Dataset
from xbackend.engines.base import Engine, MicroBatch
from xbackend.family import Family
from xbackend.job.engine import format_parallel_degrees
from xbackend.job.schema import Job
from xbackend.modeling.loading import load_family
from xbackend.ranks import RankInfo
from xbackend.runplan import Setup
from xbackend.spec.registry import backend_spec
from xbackend.training.batches import build_micro_batches
from xbackend.training.setup import load_data, load_engine, load_starting_weights
from xbackend.training.starting_scores import with_starting_scores
from xbackend.verify.probe import LayerStatistics, UnitModules, merge_into_layers
from xbackend.verify.sketch import sketch_trained_weights
from xbackend.verify.trace import Trace, TrainingIdentity, Vector


@dataclass(frozen=True)
class _RankTrace:
    """What one rank has measured."""

    #: The loss and the gradient norm of each update, which every rank has for the global batch.
    losses: list[float]
    grad_norms: list[float]
    #: The activations and gradients that this rank saw in the first update.
    statistics: LayerStatistics
    #: This rank's term in the sketch of the final weights minus the initial ones.
    weight_change: Vector


def trace_engine(rank_info: RankInfo, setup: Setup, identity: TrainingIdentity) -> Trace | None:
    """Train for `identity.steps` updates in a worker. The first rank returns the trace, and the others return None."""
    job = setup.job
    family = load_family(setup.model, job.train.precision)

    with backend_spec(setup.platform).load(job.backend, setup.emulate) as backend:
        backend.start(rank_info)
        samples = load_data(setup, family, backend).train
        engine = load_engine(setup, family, backend)
        load_starting_weights(engine, setup, family, report=False)
        engine.weights_changed()
        samples = with_starting_scores(
            samples, job, family, score=engine.score, dp_rank=engine.dp_rank, steps=identity.steps
        )

        units = [unit.modules for unit in engine.layout.units]
        own_trace = _run_updates(engine, job=job, family=family, samples=samples, units=units, steps=identity.steps)

        # The list only gives the gather its length. Every element is replaced.
        rank_traces = [own_trace] * backend.world_size
        dist.all_gather_object(rank_traces, own_trace)
        produced_by = (
            f"{job.parallel.engine} on {job.world_size} x {backend.describe()} ({format_parallel_degrees(job)})"
        )

    if rank_info.rank > 0:
        return None
    return Trace(
        produced_by=produced_by,
        number_format=_find_number_format(job, backend),
        identity=identity,
        losses=own_trace.losses,
        grad_norms=own_trace.grad_norms,
        layers=merge_into_layers(units, [rank.statistics for rank in rank_traces]),
        weight_change=np.sum([rank.weight_change for rank in rank_traces], axis=0),
    )


def _run_updates(
    engine: Engine, *, job: Job, family: Family, samples: Dataset, units: UnitModules, steps: int
) -> _RankTrace:
    """Make `steps` updates at a constant learning rate, and read the activations and gradients of the first one."""
    starting_weights = sketch_trained_weights(engine.pieces("weight"))
    statistics = LayerStatistics()
    losses: list[float] = []
    grad_norms: list[float] = []

    step = 1
    while step <= steps:
        batches = build_micro_batches(job, family, samples, engine.dp_rank, step)
        if step == 1:
            # An earlier attempt at this update may have overflowed, so its statistics are discarded.
            statistics = LayerStatistics()
            with _recording_activations(statistics, engine, batches[0], units):
                loss = float(engine.backward(batches))
            statistics.add_gradients(engine.pieces("grad"), loss_scale=engine.gradient_scale)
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

    weight_change = sketch_trained_weights(engine.pieces("weight")) - starting_weights
    return _RankTrace(losses=losses, grad_norms=grad_norms, statistics=statistics, weight_change=weight_change)


def _recording_activations(
    statistics: LayerStatistics, engine: Engine, micro_batch: MicroBatch, units: UnitModules
) -> AbstractContextManager[None]:
    """Return the context in which the engine's blocks add their outputs to `statistics`."""
    if "token_counts" in micro_batch.batch:
        return statistics.recording_joined_activations(engine.layout)
    return statistics.recording_activations(engine.layout.model, units)


def _find_number_format(job: Job, backend: Backend) -> str:
    """Return the job's precision, or tf32 if its fp32 products are rounded. Only a real device rounds them."""
    if job.train.precision == "fp32" and job.backend.tf32 and not backend.computes_on_host:
        return "tf32"
    return job.train.precision
