"""What one worker does, from a planned run to its last update."""

import contextlib
from collections.abc import Iterator

from xbackend.backend import Backend
from xbackend.data.tokens import open_splits
from xbackend.engines.base import Engine
from xbackend.errors import InputError
from xbackend.family import Family
from xbackend.launch.plan import RunPlan
from xbackend.launch.ranks import Placement
from xbackend.messages import note
from xbackend.spec.engine import engine_spec
from xbackend.spec.registry import backend_spec
from xbackend.training.loop import Trainer
from xbackend.training.metrics import Metrics, Recorder, json_lines, tensorboard
from xbackend.training.progress import progress
from xbackend.training.weights import fill_pretrained, fill_random


def run_worker(placement: Placement, plan: RunPlan) -> None:
    job = plan.job
    family = plan.model.family.load(plan.model.config, job.train.precision)
    splits = open_splits(plan.corpora, job.data, plan.model.sizes.vocabulary, job.train.seed)
    with backend_spec(plan.platform).load(job.backend, plan.emulate) as backend:
        backend.start(placement)
        engine = _start_engine(plan, family, backend)
        with _reporting(plan, backend) if backend.rank == 0 else contextlib.nullcontext(_ignore) as report:
            Trainer(job, family, backend, engine, splits).train(plan.steps, report)


def _start_engine(plan: RunPlan, family: Family, backend: Backend) -> Engine:
    job = plan.job
    if not backend.supports(family.dtype):
        raise InputError(
            f"train.precision is {job.train.precision}, which {backend.describe()} lacks. Use fp16 or fp32."
        )
    engine = engine_spec(job.parallel.engine).load(job, family, backend)
    if plan.weights is None:
        fill_random(engine.pieces("weight"), family, job.train.seed, no_zeros=plan.rehearsal)
    else:
        fill_pretrained(engine.pieces("weight"), family, plan.weights)
    engine.weights_changed()
    backend.release_memory()
    return engine


def _ignore(metrics: Metrics) -> None:
    """Only the first rank reports."""


@contextlib.contextmanager
def _reporting(plan: RunPlan, backend: Backend) -> Iterator[Recorder]:
    job, folder, parallel = plan.job, plan.folder, plan.job.parallel
    folder.begin(job, plan.rehearsal)
    note(
        f"training {plan.model.family.name} in {job.train.precision} with {parallel.engine} on {job.world_size} x "
        f"{backend.describe()}: dp {job.dp}, tp {parallel.tp}, pp {parallel.pp}, cp {parallel.cp}, zero {parallel.zero}"
    )
    note(
        f"{plan.steps} updates of {job.global_batch_size} samples ({job.train.micro_batch_size} per micro-batch x "
        f"{job.micro_batches} micro-batches x dp {job.dp}), {job.data.seq_len} tokens each"
    )
    last: Metrics = {}
    with contextlib.ExitStack() as stack:
        recorders = [last.update, stack.enter_context(json_lines(folder.metrics))]
        if job.output.tensorboard:
            recorders.append(stack.enter_context(tensorboard(folder.tensorboard)))
        recorders.append(stack.enter_context(progress(plan.steps, job.output.log_every_steps)))

        def report(metrics: Metrics) -> None:
            for record in recorders:
                record(metrics)

        yield report
    validation = f", validation loss {last['eval_loss']:.4f}" if "eval_loss" in last else ""
    verb = "Rehearsed" if plan.rehearsal else "Trained"
    print(f"{verb} {plan.steps} updates: loss {last['loss']:.4f}{validation}. Output in {folder.path}", flush=True)
