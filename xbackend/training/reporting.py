"""The first rank's account of a run: what is trained and how, and each update's figures."""

import contextlib
from collections.abc import Iterator

from xbackend.backend import Backend
from xbackend.job.engine import degrees, degrees_in_words
from xbackend.messages import note
from xbackend.rundir.events import record_event
from xbackend.rundir.metrics import Metrics, Recorder, json_lines
from xbackend.runplan import RunPlan
from xbackend.training.progress import progress
from xbackend.training.trackers import trackers


@contextlib.contextmanager
def reporting(plan: RunPlan, backend: Backend) -> Iterator[Recorder]:
    if backend.rank != 0:
        yield lambda _: None
        return
    job, folder = plan.setup.job, plan.folder
    _announce(plan, backend)
    with contextlib.ExitStack() as stack:
        recorders = [stack.enter_context(json_lines(folder.metrics))]
        recorders += stack.enter_context(trackers(job, folder, plan.start.step + 1))
        recorders.append(stack.enter_context(progress(plan.steps, job.output.log_every_steps)))

        def report(metrics: Metrics) -> None:
            for record in recorders:
                record(metrics)

        yield report


def _announce(plan: RunPlan, backend: Backend) -> None:
    job, model, events = plan.setup.job, plan.setup.model, plan.folder.events
    parallel = job.parallel
    what = model.family.name + (f" with LoRA of rank {model.lora.rank}" if model.lora else "")
    note(
        f"training {what} in {job.train.precision} with {parallel.engine} on {job.world_size} x "
        f"{backend.describe()}: {degrees_in_words(job)}"
    )
    batch = (
        f"{plan.steps} updates of {job.global_batch_size} samples ({job.train.micro_batch_size} per micro-batch x "
        f"{job.micro_batches} micro-batches x dp {job.dp})"
    )
    tokens = model.task.fixed_tokens(job)
    if tokens:
        batch += f", {tokens} tokens each"
    note(batch)
    for damage in plan.damaged:
        record_event(events, "damage", plan.start.step, damage.finding)
    record_event(
        events,
        "start",
        plan.start.step,
        f"resumed from {plan.resume.folder}" if plan.resume else "started",
        layout={"engine": parallel.engine, "nodes": job.cluster.nodes, "devices_per_node": job.cluster.devices_per_node}
        | degrees(job),
        platform=plan.setup.platform,
        emulated=plan.setup.emulate,
        device=backend.describe(),
    )
