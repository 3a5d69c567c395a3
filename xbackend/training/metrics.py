"""Writing each update's figures to metrics.jsonl and to TensorBoard."""

import contextlib
import json
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path

Metrics = dict[str, float | None]
Recorder = Callable[[Metrics], None]


@contextlib.contextmanager
def json_lines(path: Path) -> Iterator[Recorder]:
    with path.open("a", encoding="utf-8") as file:

        def record(metrics: Metrics) -> None:
            # JSON has no NaN.
            finite = {key: value if math.isfinite(value or 0) else None for key, value in metrics.items()}
            print(json.dumps(finite), file=file, flush=True)

        yield record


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
