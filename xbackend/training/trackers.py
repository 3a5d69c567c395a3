"""Sending each update's figures to the trackers that `[output]` asks for."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

from xbackend.extras import require_extra
from xbackend.job.schema import Job
from xbackend.training.folder import RunFolder
from xbackend.training.metrics import Metrics, Recorder


def require_trackers(job: Job) -> None:
    """Before any worker starts."""
    for name in ("wandb", "visualdl"):
        if getattr(job.output, name):
            require_extra(name, name, f"output.{name}")


@contextlib.contextmanager
def trackers(job: Job, folder: RunFolder, first_step: int) -> Iterator[list[Recorder]]:
    """On the first rank. Updates from `first_step` on may have been recorded before, by a run that then failed."""
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(tensorboard(folder.tensorboard, first_step))] if job.output.tensorboard else []


@contextlib.contextmanager
def tensorboard(folder: Path, first_step: int) -> Iterator[Recorder]:
    # TensorBoard's own writer: torch's wrapper around it imports TensorFlow wherever that is installed.
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.summary.writer.event_file_writer import EventFileWriter

    with contextlib.closing(EventFileWriter(str(folder), flush_secs=10)) as writer:
        # Makes TensorBoard forget the updates that a resumed run is about to repeat.
        writer.add_event(Event(wall_time=time.time(), step=first_step, session_log=SessionLog(status=SessionLog.START)))

        def record(metrics: Metrics) -> None:
            if initial := [key for key in metrics if key.startswith("initial_")]:
                record({"step": 0} | {key.removeprefix("initial_"): metrics[key] for key in initial})
            figures = {key: x for key, x in metrics.items() if key not in ("step", *initial) and x is not None}
            summary = Summary(value=[Summary.Value(tag=key, simple_value=value) for key, value in figures.items()])
            writer.add_event(Event(wall_time=time.time(), step=metrics["step"], summary=summary))

        yield record
