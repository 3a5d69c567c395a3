"""Rank 0's reporting: the start-up summary, the run's event log, and each update's metrics.

The metrics go to recorders, which are functions that take one update's metrics as a dict. There is one for
metrics.jsonl, one for each tracker such as TensorBoard, and one for the progress display.
"""

import contextlib
from collections.abc import Iterator

from xbackend.backend import Backend
from xbackend.job.engine import format_parallel_degrees, parallel_degrees
from xbackend.messages import note
from xbackend.rundir.events import record_event
from xbackend.rundir.metrics import Metrics, Recorder, open_metrics_file
from xbackend.runplan import RunPlan
from xbackend.training.progress import open_progress_display
from xbackend.training.trackers import open_trackers


@contextlib.contextmanager
def open_reporting(plan: RunPlan, backend: Backend) -> Iterator[Recorder]:
    """Announce the run, and yield the function that sends an update's metrics to the file, trackers and terminal.

    On every rank but the first, that function does nothing.
    """
    if backend.rank != 0:
        yield lambda metrics: None
        return

    job = plan.setup.job
    _print_run_summary(plan, backend)
    _record_start(plan, backend)
    with contextlib.ExitStack() as stack:
        recorders = [stack.enter_context(open_metrics_file(plan.folder.metrics))]
        recorders += stack.enter_context(open_trackers(job, plan.folder, plan.start.step + 1))
        recorders.append(stack.enter_context(open_progress_display(plan.steps, job.output.log_every_steps)))

        def report(metrics: Metrics) -> None:
            for record in recorders:
                record(metrics)

        yield report


def _print_run_summary(plan: RunPlan, backend: Backend) -> None:
    """Tell the user what is trained, on what, and in which batches."""
    job = plan.setup.job
    model = plan.setup.model

    subject = model.family.name
    if model.lora:
        subject += f" with LoRA of rank {model.lora.rank}"
    note(
        f"training {subject} in {job.train.precision} with {job.parallel.engine} on {job.world_size} x "
        f"{backend.describe()}: {format_parallel_degrees(job)}"
    )

    batches = (
        f"{plan.steps} updates of {job.global_batch_size} samples ({job.train.micro_batch_size} per micro-batch x "
        f"{job.micro_batches} micro-batches x dp {job.dp})"
    )
    tokens = model.task.fixed_tokens(job)
    if tokens:
        batches += f", {tokens} tokens each"
    note(batches)


def _record_start(plan: RunPlan, backend: Backend) -> None:
    """Append to the run's event log one event for each damaged checkpoint that was skipped, and one for this start."""
    job = plan.setup.job
    events = plan.folder.events
    for damage in plan.damaged:
        record_event(events, "damage", plan.start.step, damage.description)

    layout = {
        "engine": job.parallel.engine,
        "nodes": job.cluster.nodes,
        "devices_per_node": job.cluster.devices_per_node,
        **parallel_degrees(job),
    }
    record_event(
        events,
        "start",
        plan.start.step,
        f"resumed from {plan.resume.folder}" if plan.resume else "started",
        layout=layout,
        platform=plan.setup.platform,
        emulated=plan.setup.emulate,
        device=backend.describe(),
    )
