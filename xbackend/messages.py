"""Messages for the user. They go to standard error, which leaves standard output to results."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator

_REPORT_SECONDS = 10
_collectors: list[list[str]] = []


def _speaks() -> bool:
    """Of the workers that a launcher started on a machine, only the first does."""
    names = ("LOCAL_RANK", "PADDLE_LOCAL_RANK", *["DEVICE_ID"] * ("MS_ROLE" in os.environ))
    return next(filter(None, map(os.environ.get, names)), "0") == "0"


def note(text: str) -> None:
    """Say something once per machine."""
    if _collectors:
        _collectors[-1].append(text)
    elif _speaks():
        print(f"xb: {text}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def collected_notes() -> Iterator[list[str]]:
    """Notes go to this list, and are not printed."""
    _collectors.append([])
    try:
        yield _collectors[-1]
    finally:
        _collectors.pop()


def error(text: str) -> None:
    print(f"xb: error: {text}", file=sys.stderr, flush=True)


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
