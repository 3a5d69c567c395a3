"""Where this process is, as another of its threads sees it.

The stacks come from faulthandler, which makes no objects. `sys._current_frames` would keep the main thread's tensors
alive, to be freed on this one, and in Python 3.11.7 it deadlocks if a garbage collection falls inside it.
"""

import faulthandler
import os
import re
import tempfile
import threading
from collections.abc import Sequence
from traceback import FrameSummary

_MOST_FRAMES = 16
#: The helper threads whose work the main one may wait for.
_HELPERS = ("prefetch", "checkpoint")
_THREAD, _FRAME = re.compile(r"^.*[Tt]hread 0x(\w+) .*$", re.M), re.compile(r'File "(.*)", line (\S+) in (.*)')
_COLLECTIVE_FILE = re.compile(r"/(distributed/(?!checkpoint)|deepspeed/comm/)")
_WAITING_LINE = re.compile(r"\.(wait|synchronize|item|tolist|cpu)\(\)|run_backward\(|all_reduce\(|\bfloat\(")


def where() -> tuple[list[FrameSummary], str]:
    """The main thread's frames, outermost first, and as text those of every thread that matters."""
    stacks = _stacks()
    main = stacks.get(threading.main_thread().ident, [])
    text = as_text(main)
    for thread in threading.enumerate():
        own = stacks.get(thread.ident)
        if thread.name.startswith(_HELPERS) and own and not _is_idle(own):
            text += f"\n  Its thread {thread.name}:\n{as_text(own)}"
    return main, text


def _is_idle(frames: Sequence[FrameSummary]) -> bool:
    """An executor's thread that has no work, or one that polls for other ranks, which is no progress of its own."""
    is_polling = any(frame.filename.endswith("meeting.py") and frame.name == "_receive" for frame in frames)
    return is_polling or frames[-1].name == "_worker"


def _stacks() -> dict[int | None, list[FrameSummary]]:
    # In memory where it can be, since the disk may be full.
    with open(os.memfd_create("stacks"), "w+b") if hasattr(os, "memfd_create") else tempfile.TemporaryFile() as file:
        faulthandler.dump_traceback(file)
        file.seek(0)
        parts = _THREAD.split(file.read().decode("unicode_escape", "replace"))
    return {
        int(ident, 16): [
            FrameSummary(path, int(line) if line.isdecimal() else 0, name, lookup_line=False)
            for path, line, name in reversed(_FRAME.findall(text)[:_MOST_FRAMES])
        ]
        for ident, text in zip(parts[1::2], parts[2::2], strict=True)
    }


def as_text(frames: Sequence[FrameSummary]) -> str:
    lines = (f'  File "{f.filename}", line {f.lineno}, in {f.name}\n    {f.line}' for f in frames[-_MOST_FRAMES:])
    return "\n".join(lines)


def is_waiting(frames: Sequence[FrameSummary]) -> bool:
    """In a collective, or where the host waits for a device, which may be in one."""
    return any(_COLLECTIVE_FILE.search(f.filename) or _WAITING_LINE.search(f.line or "") for f in frames[-1:])
