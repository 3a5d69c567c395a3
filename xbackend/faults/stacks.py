"""Where this process is, as another of its threads sees it."""

import contextlib
import gc
import re
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from traceback import FrameSummary

_MOST_FRAMES = 16
#: The helper threads whose work the main one may wait for.
_HELPERS = ("prefetch", "checkpoint")
_COLLECTIVE_FILE = re.compile(r"/(distributed/(?!checkpoint)|deepspeed/comm/)")
_WAITING_LINE = re.compile(r"\.(wait|synchronize|item|tolist|cpu)\(\)|run_backward\(|all_reduce\(|\bfloat\(")


@contextlib.contextmanager
def _without_collecting() -> Iterator[None]:
    """Python 3.11.7 may collect garbage while it holds a lock to list the frames, and then deadlocks."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_collecting()
def where() -> tuple[list[FrameSummary], str]:
    """The main thread's frames, outermost first, and as text those of every thread that matters."""
    frames = sys._current_frames()
    main = traceback.extract_stack(frames[threading.main_thread().ident or 0], _MOST_FRAMES)
    text = as_text(main)
    for thread in threading.enumerate():
        if thread.name.startswith(_HELPERS) and (frame := frames.get(thread.ident or 0)):
            own = traceback.extract_stack(frame, _MOST_FRAMES)
            if own[-1].name != "_worker":  # Where an executor's thread idles.
                text += f"\n  Its thread {thread.name}:\n{as_text(own)}"
    return list(main), text


def as_text(frames: Sequence[FrameSummary]) -> str:
    return "\n".join(
        f'  File "{f.filename}", line {f.lineno}, in {f.name}\n    {f.line}' for f in frames[-_MOST_FRAMES:]
    )


def is_waiting(frames: Sequence[FrameSummary]) -> bool:
    """In a collective, or where the host waits for a device, which may be in one."""
    return bool(_COLLECTIVE_FILE.search(frames[-1].filename) or _WAITING_LINE.search(frames[-1].line or ""))
