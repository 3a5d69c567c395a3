"""TensorBoard's and VisualDL's logs.

Their records are the libraries' own, but not their writers. Those have threads of their own, which on a full disk print
a traceback (TensorBoard 2.22), or leave the next call waiting for good (VisualDL 2.5).
"""

import contextlib
import socket
import struct
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from xbackend.training.metrics import Metrics, Recorder

#: Before each of VisualDL's records.
_LENGTH = struct.Struct("<Q")


@contextlib.contextmanager
def tensorboard(folder: Path, first_step: int) -> Iterator[Recorder]:
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.summary.writer.record_writer import RecordWriter

    folder.mkdir(exist_ok=True)
    with (folder / f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}").open("ab") as file:

        def write(**fields: object) -> None:
            RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())
            file.flush()

        def record(metrics: Metrics) -> None:
            values = [Summary.Value(tag=key, simple_value=value) for key, value in metrics.items() if key != "step"]
            write(step=metrics["step"], summary=Summary(value=values))

        write(file_version="brain.Event:2")
        # Makes TensorBoard forget the updates that a resumed run is about to repeat.
        write(step=first_step, session_log=SessionLog(status=SessionLog.START))
        yield record


@contextlib.contextmanager
def visualdl(folder: Path, first_step: int) -> Iterator[Recorder]:
    """VisualDL shows one file of a folder, so a resumed run goes on in that file."""
    from visualdl.component.base_component import scalar
    from visualdl.writer.record_writer import RecordWriter

    folder.mkdir(exist_ok=True)
    with (folder / "vdlrecords.0000000000.log").open("a+b") as file:
        file.truncate(_bytes_before(file, first_step) if first_step > 1 else 0)

        def record(metrics: Metrics) -> None:
            for key in metrics.keys() - {"step"}:
                point = scalar(key, metrics[key], metrics["step"], walltime=round(time.time() * 1000))
                RecordWriter(file).write(point.SerializeToString())
            file.flush()

        yield record


def _bytes_before(file: BinaryIO, step: int) -> int:
    """Up to the first record of `step` or later, or one that a crash left torn."""
    from visualdl.proto.record_pb2 import Record

    size, kept = file.seek(0, 2), file.seek(0)
    while kept + _LENGTH.size <= size:
        (length,) = _LENGTH.unpack(file.read(_LENGTH.size))
        if not 0 < length <= size - kept - _LENGTH.size or Record.FromString(file.read(length)).values[0].id >= step:
            break
        kept += _LENGTH.size + length
    return kept
