"""Take a snapshot of this process's stacks, for the watchdog thread to detect stalls and put in its heartbeats.

The stacks come from faulthandler, which makes no objects. `sys._current_frames` would keep the main thread's tensors
alive, to be freed on the calling thread, and in Python 3.11.7 it deadlocks if a garbage collection falls inside it.
"""

import faulthandler
import os
import re
import tempfile
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from traceback import FrameSummary
from typing import BinaryIO

#: Only this many of a stack's innermost frames are kept.
_MAX_FRAMES = 16
#: Name prefixes of the helper threads whose work the main thread may wait for.
_HELPER_THREADS = ("prefetch", "checkpoint")
#: The file and the function in which the thread of a background save polls for the other ranks.
_BARRIER_FILE = "checkpoint/barrier.py"
_BARRIER_POLL_FUNCTION = "_receive"

#: Matches `Thread 0x00007f3a (most recent call first):` in faulthandler's dump, and captures the thread's id.
_THREAD_LINE = re.compile(r"^.*[Tt]hread 0x(\w+) .*$", re.MULTILINE)
#: Matches `File "train.py", line 12 in main`, and captures the path, the line number and the function.
_FRAME_LINE = re.compile(r'File "(.*)", line (\S+) in (.*)')

#: The source files of torch's and DeepSpeed's collectives.
_COLLECTIVE_FILE = re.compile(r"/(distributed/(?!checkpoint)|deepspeed/comm/)")
#: A line of source at which the host waits for a collective or for its device, such as `work.wait()` or `float(loss)`.
_WAITING_LINE = re.compile(r"\.(wait|synchronize|item|tolist|cpu)\(\)|run_backward\(|all_reduce\(|\bfloat\(")


@dataclass(frozen=True)
class StackSnapshot:
    """Where this process was at one moment."""

    #: The stacks of the main thread and of each busy helper thread, laid out as in a traceback.
    text: str
    #: Whether the main thread was in a collective, or was waiting for its device, which may be in one.
    is_waiting: bool


def snapshot_stacks() -> StackSnapshot:
    """Return where the main thread is now, and where its helper threads are if they are busy."""
    stacks = _dump_stacks_by_thread_id()
    main_frames = stacks.get(threading.main_thread().ident, [])

    text = format_frames(main_frames)
    for thread in threading.enumerate():
        frames = stacks.get(thread.ident)
        if thread.name.startswith(_HELPER_THREADS) and frames and not _is_idle(frames):
            text += f"\n  Its thread {thread.name}:\n{format_frames(frames)}"

    return StackSnapshot(text=text, is_waiting=_is_waiting(main_frames))


def format_frames(frames: Sequence[FrameSummary]) -> str:
    """Lay out the innermost of these frames, which come outermost first, as a traceback does."""
    lines = []
    for frame in frames[-_MAX_FRAMES:]:
        lines.append(f'  File "{frame.filename}", line {frame.lineno}, in {frame.name}')
        lines.append(f"    {frame.line}")
    return "\n".join(lines)


def _is_waiting(frames: Sequence[FrameSummary]) -> bool:
    """Return whether the innermost frame is in a collective, or at a line that waits for the device."""
    if not frames:
        return False
    innermost = frames[-1]
    return bool(_COLLECTIVE_FILE.search(innermost.filename) or _WAITING_LINE.search(innermost.line or ""))


def _is_idle(frames: Sequence[FrameSummary]) -> bool:
    """Return whether a helper thread has no work, or only polls for other ranks, which does not count as progress."""
    if frames[-1].name == "_worker":  # This is where a ThreadPoolExecutor's thread waits for work.
        return True
    return any(frame.filename.endswith(_BARRIER_FILE) and frame.name == _BARRIER_POLL_FUNCTION for frame in frames)


def _dump_stacks_by_thread_id() -> dict[int | None, list[FrameSummary]]:
    """Return every thread's frames, outermost first."""
    with _open_scratch_file() as file:
        faulthandler.dump_traceback(file)
        file.seek(0)
        dump = file.read().decode("unicode_escape", "replace")

    # After what precedes the first thread, the parts alternate between a thread's id and its frames.
    parts = _THREAD_LINE.split(dump)[1:]
    stacks: dict[int | None, list[FrameSummary]] = {}
    for hexadecimal_id, text in zip(parts[::2], parts[1::2], strict=True):
        stacks[int(hexadecimal_id, 16)] = _parse_frames(text)
    return stacks


def _open_scratch_file() -> BinaryIO:
    """Open a nameless file for faulthandler, which needs a descriptor. It is in memory if possible: disks fill up."""
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("stacks"), "w+b")
    return tempfile.TemporaryFile()


def _parse_frames(text: str) -> list[FrameSummary]:
    """Return the innermost frames of one thread's dump, outermost first. The dump has them the other way round."""
    innermost_first = _FRAME_LINE.findall(text)[:_MAX_FRAMES]
    frames = []
    for path, line, function in reversed(innermost_first):
        line_number = int(line) if line.isdecimal() else 0
        frames.append(FrameSummary(path, line_number, function, lookup_line=False))
    return frames
