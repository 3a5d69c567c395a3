"""TensorBoard's and VisualDL's logs.

Their records are the libraries' own, but not their writers. Those have threads of their own, which on a full disk print
a traceback (TensorBoard 2.22), or leave the next call waiting for good (VisualDL 2.5).
"""

import contextlib
import socket
import struct
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from xbackend.rundir.metrics import Metrics, Recorder

#: Before each record, in both formats.
_LENGTH = struct.Struct("<Q")
#: TensorBoard has a checksum after a record's length, and another after its content.
_CHECKSUM_BYTES = 4


@contextlib.contextmanager
def tensorboard(folder: Path, first_step: int) -> Iterator[Recorder]:
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.summary.writer.record_writer import RecordWriter

    def step_of(content: bytes) -> int:
        event = Event.FromString(content)
        return int(event.step) if event.HasField("summary") else 0

    folder.mkdir(exist_ok=True)
    # Not every reader heeds the mark below: TensorBoard's own fast loader drops old values only tag by tag.
    for path in folder.glob("events.out.tfevents.*"):
        with contextlib.suppress(PermissionError), path.open("r+b") as earlier:
            earlier.truncate(_bytes_before(earlier, first_step, step_of, _CHECKSUM_BYTES))
    with (folder / f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}").open("ab") as file:

        def write(**fields: object) -> None:
            RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())
            file.flush()

        def record(metrics: Metrics) -> None:
            values = [Summary.Value(tag=key, simple_value=value) for key, value in metrics.items() if key != "step"]
            write(step=metrics["step"], summary=Summary(value=values))

        write(file_version="brain.Event:2")
        # Makes a TensorBoard that is running forget the updates that a resumed run is about to repeat.
        write(step=first_step, session_log=SessionLog(status=SessionLog.START))
        yield record


@contextlib.contextmanager
def visualdl(folder: Path, first_step: int) -> Iterator[Recorder]:
    """VisualDL shows one file of a folder, so a resumed run goes on in that file."""
    from visualdl.component.base_component import scalar
    from visualdl.proto.record_pb2 import Record
    from visualdl.writer.record_writer import RecordWriter

    def step_of(content: bytes) -> int:
        return int(Record.FromString(content).values[0].id)

    folder.mkdir(exist_ok=True)
    with (folder / "vdlrecords.0000000000.log").open("a+b") as file:
        file.truncate(_bytes_before(file, first_step, step_of, checksum_bytes=0) if first_step > 1 else 0)

        def record(metrics: Metrics) -> None:
            for key in metrics.keys() - {"step"}:
                point = scalar(key, metrics[key], metrics["step"], walltime=round(time.time() * 1000))
                RecordWriter(file).write(point.SerializeToString())
            file.flush()

        yield record


def _bytes_before(file: BinaryIO, step: int, step_of: Callable[[bytes], int], checksum_bytes: int) -> int:
    """Up to the first record of `step` or later, or one that a crash left torn."""
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

    size = file.seek(0, 2)
    kept = 0
    while kept + _LENGTH.size <= size:
        file.seek(kept)
        (length,) = _LENGTH.unpack(file.read(_LENGTH.size))
        end = kept + _LENGTH.size + length + 2 * checksum_bytes
        if length == 0 or end > size:
            break
        file.seek(checksum_bytes, 1)
        try:
            if step_of(file.read(length)) >= step:
                break
        except DecodeError:
            break
        kept = end
    return kept
