"""Writing TensorBoard's and VisualDL's log files.

The records are made by the libraries' own code, but their writers are not used. Those run threads which, on a full
disk, print a traceback (TensorBoard 2.22) or make the next call hang (VisualDL 2.5).

Each `open_*` function yields a recorder, which is a function that logs one update's metrics. A resumed run repeats the
updates from `first_step` on, so their old records are removed first.
"""

import contextlib
import os
import socket
import struct
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from xbackend.rundir.metrics import Metrics, Recorder

#: In both formats, each record begins with the length of its content.
_RECORD_LENGTH = struct.Struct("<Q")
#: TensorBoard has a checksum of this size after a record's length, and another after its content.
_TENSORBOARD_CHECKSUM_BYTES = 4


@contextlib.contextmanager
def open_tensorboard(folder: Path, first_step: int) -> Iterator[Recorder]:
    """Yield a recorder that writes a new event file in `folder`. Older files are truncated before `first_step`."""
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.summary.writer.record_writer import RecordWriter

    def step_of(content: bytes) -> int:
        event = Event.FromString(content)
        if not event.HasField("summary"):
            return 0  # An event without values is always kept.
        return int(event.step)

    folder.mkdir(exist_ok=True)
    # Not every reader obeys the START event below: TensorBoard's own fast loader drops old values only tag by tag.
    for path in folder.glob("events.out.tfevents.*"):
        with contextlib.suppress(PermissionError), path.open("r+b") as old_file:
            _truncate_log(old_file, from_step=first_step, step_of=step_of, checksum_bytes=_TENSORBOARD_CHECKSUM_BYTES)

    name = f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}"
    with (folder / name).open("ab") as file:

        def write_event(**fields: object) -> None:
            event = Event(wall_time=time.time(), **fields)
            RecordWriter(file).write(event.SerializeToString())
            file.flush()

        def record(metrics: Metrics) -> None:
            values = []
            for tag, value in metrics.items():
                if tag != "step":
                    values.append(Summary.Value(tag=tag, simple_value=value))
            write_event(step=metrics["step"], summary=Summary(value=values))

        write_event(file_version="brain.Event:2")
        # This makes a TensorBoard that is running forget the updates that a resumed run is about to repeat.
        write_event(step=first_step, session_log=SessionLog(status=SessionLog.START))
        yield record


@contextlib.contextmanager
def open_visualdl(folder: Path, first_step: int) -> Iterator[Recorder]:
    """Yield a recorder that appends to the log in `folder`, after truncating that log before `first_step`.

    VisualDL shows only one file of a folder, so a resumed run goes on in the same file.
    """
    from visualdl.component.base_component import scalar
    from visualdl.proto.record_pb2 import Record
    from visualdl.writer.record_writer import RecordWriter

    def step_of(content: bytes) -> int:
        return int(Record.FromString(content).values[0].id)

    folder.mkdir(exist_ok=True)
    with (folder / "vdlrecords.0000000000.log").open("a+b") as file:
        if first_step > 1:
            _truncate_log(file, from_step=first_step, step_of=step_of, checksum_bytes=0)
        else:
            file.truncate(0)

        def record(metrics: Metrics) -> None:
            for tag in metrics.keys() - {"step"}:
                milliseconds = round(time.time() * 1000)
                point = scalar(tag, metrics[tag], metrics["step"], walltime=milliseconds)
                RecordWriter(file).write(point.SerializeToString())
            file.flush()

        yield record


def _truncate_log(file: BinaryIO, *, from_step: int, step_of: Callable[[bytes], int], checksum_bytes: int) -> None:
    """Cut a log at its first record of update `from_step` or later, or at a record that a crash left incomplete.

    A record consists of a length, a checksum, the content and another checksum. `step_of` reads the content's update.
    """
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

    file_bytes = file.seek(0, os.SEEK_END)
    kept_bytes = 0
    while kept_bytes + _RECORD_LENGTH.size <= file_bytes:
        file.seek(kept_bytes)
        (content_bytes,) = _RECORD_LENGTH.unpack(file.read(_RECORD_LENGTH.size))
        record_end = kept_bytes + _RECORD_LENGTH.size + content_bytes + 2 * checksum_bytes
        if content_bytes == 0 or record_end > file_bytes:
            break

        file.seek(checksum_bytes, os.SEEK_CUR)
        try:
            step = step_of(file.read(content_bytes))
        except DecodeError:
            break
        if step >= from_step:
            break
        kept_bytes = record_end

    file.truncate(kept_bytes)
