"""Messages for the user. They go to standard error, which leaves standard output to results."""

import contextlib
import errno
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from xbackend.secrets import list_unrecorded_values, mask_secrets

#: Where there is no terminal for a bar, progress gets a line this often.
_PROGRESS_LINE_SECONDS = 10
_STDOUT_DESCRIPTOR = 1
_STDERR_DESCRIPTOR = 2
#: The lists of the `collected_notes` blocks that are open, the innermost last.
_collectors: list[list[str]] = []


class FailSafeStream:
    """A text stream that flushes each write, and ignores a write that fails.

    Ctrl-C also ends a `tee` that reads the run's output. The broken pipe must not keep the run from saving.
    """

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError as failure:
            if failure.errno in (errno.EPIPE, errno.EIO):
                self._redirect_to_devnull()
        return len(text)

    def flush(self) -> None:
        """Do nothing, since `write` has flushed already."""

    def _redirect_to_devnull(self) -> None:
        """Point a broken stream at /dev/null, since Python would otherwise fail to flush it at exit."""
        with open(os.devnull, "w") as devnull:
            os.dup2(devnull.fileno(), self._stream.fileno())


def _is_first_process_on_machine() -> bool:
    """Return whether this is local rank 0 of a launcher's workers, or a process that no launcher started."""
    variables = ["LOCAL_RANK", "PADDLE_LOCAL_RANK"]
    # Other tools set DEVICE_ID too, so it is a rank only under MindSpore's launcher.
    if "MS_ROLE" in os.environ:
        variables.append("DEVICE_ID")

    for variable in variables:
        local_rank = os.environ.get(variable)
        if local_rank:
            return local_rank == "0"
    return True


def note(text: str) -> None:
    """Print a message, without its secrets, once per machine. Inside `collected_notes`, collect it instead."""
    text = without_secrets(text)
    if _collectors:
        _collectors[-1].append(text)
    elif _is_first_process_on_machine():
        FailSafeStream(sys.stderr).write(f"xb: {text}\n")


@contextlib.contextmanager
def collected_notes() -> Iterator[list[str]]:
    """Yield a list that receives the block's notes, which are then not printed."""
    notes: list[str] = []
    _collectors.append(notes)
    try:
        yield notes
    finally:
        _collectors.pop()


@contextlib.contextmanager
def redirected_output(descriptor: int = _STDERR_DESCRIPTOR) -> Iterator[None]:
    """Send what the block prints on standard output to the file `descriptor`, which by default is standard error.

    The descriptor of standard output is itself redirected, so this also holds for C++ code and for child processes.
    """
    sys.stdout.flush()
    with open(os.dup(_STDOUT_DESCRIPTOR), "wb") as original:
        os.dup2(descriptor, _STDOUT_DESCRIPTOR)
        try:
            yield
        finally:
            sys.stdout.flush()
            os.dup2(original.fileno(), _STDOUT_DESCRIPTOR)


def error(text: str) -> None:
    """Print an error, without its secrets, whichever rank this process is."""
    FailSafeStream(sys.stderr).write(f"xb: error: {without_secrets(text)}\n")


def without_secrets(text: str) -> str:
    """Mask the secrets in a message, which may quote the user's input or a library's error, and may be logged."""
    return mask_secrets(text, list_unrecorded_values())


@contextlib.contextmanager
def progress_bar(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """Show progress towards `total` items. Yields a function `advance(count)`, to call as more items finish.

    Progress is a bar on a terminal, and otherwise a line every few seconds. Only one process per machine shows it.
    """
    if not (total and _is_first_process_on_machine() and sys.stderr.isatty()):
        yield _ProgressLines(label, total).advance
        return

    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True)) as bar:
        task = bar.add_task(label, total=total)
        yield lambda count: bar.advance(task, count)


class _ProgressLines:
    """Progress for a log, where a bar would leave a line for every redraw."""

    def __init__(self, label: str, total: int) -> None:
        self._label = label
        self._total = total
        self._done = 0
        self._last_line_at = time.monotonic()

    def advance(self, count: int) -> None:
        self._done += count
        line_is_due = time.monotonic() - self._last_line_at > _PROGRESS_LINE_SECONDS
        if line_is_due and _is_first_process_on_machine():
            FailSafeStream(sys.stderr).write(f"xb: {self._label}: {self._done:,} of {self._total:,}\n")
            self._last_line_at = time.monotonic()
