"""Messages for the user. They go to standard error, which leaves standard output to results."""

import contextlib
import errno
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from xbackend.secrets import masked, unrecorded_values

_REPORT_SECONDS = 10
_collectors: list[list[str]] = []


class Forgiving:
    """A stream whose failure ends nothing. Ctrl-C also ends the `tee` that reads it, and the run has yet to save."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError as failure:
            if failure.errno in (errno.EPIPE, errno.EIO):  # For good, and Python would fail to flush it as it exits.
                with open(os.devnull, "w") as nowhere:
                    os.dup2(nowhere.fileno(), self._stream.fileno())
        return len(text)

    def flush(self) -> None:
        """Each write has."""


def _speaks() -> bool:
    """Of the workers that a launcher started on a machine, only the first does."""
    names = ("LOCAL_RANK", "PADDLE_LOCAL_RANK", *["DEVICE_ID"] * ("MS_ROLE" in os.environ))
    return next(filter(None, map(os.environ.get, names)), "0") == "0"


def note(text: str) -> None:
    """Say something once per machine."""
    text = without_secrets(text)
    if _collectors:
        _collectors[-1].append(text)
    elif _speaks():
        Forgiving(sys.stderr).write(f"xb: {text}\n")


@contextlib.contextmanager
def collected_notes() -> Iterator[list[str]]:
    """Notes go to this list, and are not printed."""
    _collectors.append([])
    try:
        yield _collectors[-1]
    finally:
        _collectors.pop()


def error(text: str) -> None:
    Forgiving(sys.stderr).write(f"xb: error: {without_secrets(text)}\n")


def without_secrets(text: str) -> str:
    """A message may quote the user's input or a library's error, and a rendered script logs it."""
    return masked(text, unrecorded_values())


@contextlib.contextmanager
def progress_bar(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """A bar on a terminal, and elsewhere a line now and then. The function that it gives moves it on."""
    if total and _speaks() and sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import MofNCompleteColumn, Progress

        with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=Console(stderr=True)) as bar:
            task = bar.add_task(label, total=total)
            yield lambda count: bar.advance(task, count)
        return
    done, reported = 0, time.monotonic()

    def advance(count: int) -> None:
        nonlocal done, reported
        done += count
        if time.monotonic() - reported > _REPORT_SECONDS and _speaks():
            print(f"xb: {label}: {done:,} of {total:,}", file=sys.stderr, flush=True)
            reported = time.monotonic()

    yield advance
