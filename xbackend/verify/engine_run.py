"""Tracing a job as it is configured."""

import math

import numpy as np
import torch.distributed as dist

from xbackend.job.engine import degrees_in_words
from xbackend.modeling.loading import fill_start, load_family
from xbackend.ranks import RankInfo
from xbackend.runplan import Setup
from xbackend.spec.registry import backend_spec
from xbackend.training.batches import micro_batches
from xbackend.training.setup import load_data, load_engine
from xbackend.verify.probe import Readings, layers_of
from xbackend.verify.sketch import sketch_together
from xbackend.verify.trace import Subject, Trace


def trace_engine(rank_info: RankInfo, setup: Setup, subject: Subject) -> Trace | None:
    """The first rank returns the trace."""
    job = setup.job
    family = load_family(setup.model, job.train.precision)
    with backend_spec(setup.platform).load(job.backend, setup.emulate) as backend:
        backend.start(rank_info)
        samples = load_data(setup, family, backend).train
        engine = load_engine(setup, family, backend)
        fill_start(engine.pieces("weight"), setup, family, report=False)
        engine.weights_changed()
        units, readings = [unit.modules for unit in engine.layout.units], Readings()
        start = sketch_together(engine.pieces("weight"))
        losses: list[float] = []
        norms: list[float] = []
        while (step := len(losses) + 1) <= subject.steps:
            hooks = readings.watch(engine.layout.model, units) if step == 1 else []
            loss = float(engine.backward(micro_batches(job, family, samples, engine.dp_rank, step)))
            for hook in hooks:
                hook.remove()
            if step == 1:
                readings.add_gradients(engine.pieces("grad"), engine.gradient_scale)
            result = engine.step(job.optimizer.lr)
            if result.grad_norm is None and result.loss_scale != 1:
                # It overflowed and was skipped, so it is made again at the lower scale.
                if step == 1:
                    readings.clear()
                continue
            losses.append(loss)
            norms.append(math.nan if result.grad_norm is None else result.grad_norm)
        own = readings, sketch_together(engine.pieces("weight")) - start
        ranks = [own] * backend.world_size
        dist.all_gather_object(ranks, own)
        made_on = f"{job.parallel.engine} on {job.world_size} x {backend.describe()} ({degrees_in_words(job)})"
    if rank_info.rank > 0:
        return None
    reduced = job.train.precision == "fp32" and job.backend.tf32 and not backend.computes_on_host
    return Trace(
        made_on=made_on,
        arithmetic="tf32" if reduced else job.train.precision,
        subject=subject,
        losses=losses,
        grad_norms=norms,
        layers=layers_of(units, [rank[0] for rank in ranks]),
        movement=np.sum([rank[1] for rank in ranks], axis=0),
    )
