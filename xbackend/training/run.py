"""What one worker does, from a planned run to its last update."""

import contextlib
import secrets
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from xbackend.backend import Backend
from xbackend.checkpoint.state import restore
from xbackend.errors import InputError
from xbackend.launch.plan import RunPlan
from xbackend.launch.ranks import Placement
from xbackend.messages import note
from xbackend.seeds import derive_seed
from xbackend.spec.registry import backend_spec
from xbackend.training.aftermath import Aftermath
from xbackend.training.events import record_event
from xbackend.training.loop import Trainer
from xbackend.training.metrics import Metrics, Recorder, json_lines
from xbackend.training.peak import peak_flops
from xbackend.training.profile import Profiler
from xbackend.training.progress import progress
from xbackend.training.setup import fill_start, load_data, load_engine, load_family
from xbackend.training.trackers import trackers

_SHARING_SECONDS = 10


def run_worker(placement: Placement, plan: RunPlan) -> None:
    setup, job = plan.setup, plan.setup.job
    family = load_family(setup.model, job.train.precision)
    with backend_spec(setup.platform).load(job.backend, setup.emulate) as backend:
        backend.start(placement)
        _require_one_folder(plan.folder.path, backend)
        _require_one_start(plan, backend)
        splits = load_data(setup, family, backend)
        engine = load_engine(setup, family, backend)
        if plan.resume is None:
            fill_start(engine.pieces("weight"), setup, family)
            engine.start_average()
        else:
            restore(plan.resume, engine, job)
            if setup.model.lora:
                fill_start((piece for piece in engine.pieces("weight") if piece.is_frozen), setup, family)
        engine.weights_changed()
        aftermath = Aftermath(plan, family, engine, backend)
        peak = peak_flops(setup, backend) if backend.rank == 0 else 1
        steps = range(plan.start.step + 1, plan.steps + 1)
        profiler = Profiler(backend, plan.folder.profiles if plan.profile else None, steps)
        trainer = Trainer(job, family, backend, engine, splits, peak, profiler)
        backend.release_memory()
        with _reporting(plan, backend) if backend.rank == 0 else contextlib.nullcontext(_ignore) as report, aftermath:
            aftermath.before_training()
            trainer.train(plan.start, plan.steps, report, aftermath.after_update)


def _require_one_folder(folder: Path, backend: Backend) -> None:
    """Every rank writes its own part of a checkpoint, so all must see what the first one writes."""

    def highest(number: int) -> int:
        return int(backend.all_reduce(backend.to_device(torch.tensor([number])), "max"))

    number = secrets.randbelow(2**31) if backend.rank == 0 else 0
    if backend.rank == 0:
        (folder / f".shared-{number}").touch()
    mark, deadline = folder / f".shared-{highest(number)}", time.monotonic() + _SHARING_SECONDS
    # A network file system may take a moment. Listing the folder refreshes what it remembers.
    while mark not in folder.glob(".shared-*") and time.monotonic() < deadline:
        time.sleep(0.2)
    blind = highest(0 if mark.exists() else backend.rank)
    if backend.rank == 0:
        mark.unlink()
    if blind:
        raise InputError(
            f"rank {blind} does not see the files that rank 0 writes, so no checkpoint could be saved. "
            f"Put {folder} on storage that all nodes share."
        )


def _require_one_start(plan: RunPlan, backend: Backend) -> None:
    """Under a launcher, every worker has looked for the data and for a checkpoint on its own."""
    own = torch.tensor([plan.start.step, derive_seed(plan.setup.data_digest, plan.setup.samples_per_epoch) % 2**31])
    ends = backend.all_reduce(backend.to_device(torch.stack([own, -own], 1)), "max")
    (latest, earliest), data = ends.abs().tolist()
    if data[0] != data[1]:
        raise InputError("the workers have found different data. Run `xb check` on each node, and compare.")
    if latest != earliest:
        raise InputError(
            f"some workers would start after update {earliest} and others after {latest}. "
            f"Put {plan.folder.path} on storage that all nodes share."
        )


def _ignore(metrics: Metrics) -> None:
    """Only the first rank reports."""


@contextlib.contextmanager
def _reporting(plan: RunPlan, backend: Backend) -> Iterator[Recorder]:
    job, folder, model = plan.setup.job, plan.folder, plan.setup.model
    parallel = job.parallel
    folder.begin(job, plan.rehearsal, plan.start.step if plan.in_place else None)
    what = model.family.name + (f" with LoRA of rank {model.lora.rank}" if model.lora else "")
    note(
        f"training {what} in {job.train.precision} with {parallel.engine} on {job.world_size} x "
        f"{backend.describe()}: dp {job.dp}, tp {parallel.tp}, pp {parallel.pp}, cp {parallel.cp}, zero {parallel.zero}"
    )
    note(
        f"{plan.steps} updates of {job.global_batch_size} samples ({job.train.micro_batch_size} per micro-batch x "
        f"{job.micro_batches} micro-batches x dp {job.dp})"
        + f", {job.data.seq_len} tokens each"
        * (not model.sizes.media)
    )
    layout = {"engine": parallel.engine, "nodes": job.cluster.nodes, "devices_per_node": job.cluster.devices_per_node}
    layout |= {"dp": job.dp, "tp": parallel.tp, "pp": parallel.pp, "cp": parallel.cp, "zero": parallel.zero}
    began = f"resumed from {plan.resume.folder}" if plan.resume else "started"
    place = {"platform": plan.setup.platform, "emulated": plan.setup.emulate, "device": backend.describe()}
    record_event(folder.events, "start", plan.start.step, began, layout=layout, **place)
    last: Metrics = {}
    with contextlib.ExitStack() as stack:
        recorders = [last.update, stack.enter_context(json_lines(folder.metrics))]
        recorders += stack.enter_context(trackers(job, folder, plan.start.step + 1))
        recorders.append(stack.enter_context(progress(plan.steps, job.output.log_every_steps)))

        def report(metrics: Metrics) -> None:
            for record in recorders:
                record(metrics)

        yield report
    validation = f", validation loss {last['eval_loss']:.4f}" if "eval_loss" in last else ""
    verb = "Rehearsed" if plan.rehearsal else "Trained"
    print(f"{verb} {plan.steps} updates: loss {last['loss']:.4f}{validation}. Output in {folder.path}", flush=True)
