"""Probing many files at once, each within a time limit, and remembering the results until a file changes."""

import contextlib
import json
import os
import queue
import stat
import threading
import time
from collections.abc import Collection, Iterator
from dataclasses import astuple
from pathlib import Path

from filelock import FileLock

from xbackend.data.cache import unwritable
from xbackend.data.media.decode import Probe, probe, reason
from xbackend.data.media.rows import WINDOWS_DRIVE
from xbackend.data.media.walk import refuse_dangling
from xbackend.messages import progress_bar

#: Part of each remembered probe's key. Raise it when the same file would give another probe.
_VERSION = 3


def probe_files(files: Collection[str], memory: Path, timeout: float) -> dict[str, Probe]:
    """Of several processes that ask at once, one decodes, and the others read what it wrote to `memory`."""
    found: dict[str, Probe] = {}
    keys: dict[str, str] = {}
    for file in files:
        try:
            status = os.stat(file)
        except (OSError, ValueError) as error:
            found[file] = Probe(_why_missing(file, error))
            continue
        if stat.S_ISREG(status.st_mode):
            keys[file] = f"{_VERSION} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {file}"
        else:
            found[file] = Probe("it is not a file")
    try:
        memory.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{memory}.lock"), memory.open("a+", encoding="utf-8") as log:
            log.seek(0)
            known = dict(filter(None, map(_remembered, log)))
            found |= {file: known[key] for file, key in keys.items() if key in known}
            # So that the next rank neither waits for a slow file again nor comes to another verdict on it.
            late = {file: f"within {timeout:g} s: {key}" for file, key in keys.items() if file not in found}
            found |= {file: known[key] for file, key in late.items() if key in known}
            new = [file for file in keys if file not in found]
            with progress_bar("checking files", len(new)) as advance:
                for file, result, lasts in _probe_each(new, timeout):
                    found[file] = result
                    if lasts or result == _late(timeout):
                        # The line end comes first, to close a line that a kill left torn.
                        log.write("\n" + json.dumps([(keys if lasts else late)[file], *astuple(result)]))
                    advance(1)
    except OSError as error:
        raise unwritable(memory.parent, error) from None
    return found


def _why_missing(file: str, error: Exception) -> str:
    if WINDOWS_DRIVE.match(file):
        return "it is a path on a Windows drive. Write it relative to the file that lists it"
    refuse_dangling(file)
    return "there is no such file" if isinstance(error, FileNotFoundError) else f"it cannot be read ({reason(error)})"


def _remembered(line: str) -> tuple[str, Probe] | None:
    try:
        key, *values = json.loads(line)
        return key, Probe(*values)
    except (ValueError, TypeError):
        return None


def _late(timeout: float) -> Probe:
    return Probe(f"it did not decode within {timeout:g} seconds (to try again, raise prepare.file_timeout_seconds)")


def _probe_each(files: list[str], timeout: float) -> Iterator[tuple[str, Probe, bool]]:
    """Each file with its probe, and whether that will hold another time. A thread that hangs is left behind."""
    waiting, running = files[::-1], dict[str, float]()
    results: queue.SimpleQueue[tuple[str, Probe, bool]] = queue.SimpleQueue()
    late = _late(timeout)

    def work() -> None:
        with contextlib.suppress(IndexError):
            while file := waiting.pop():
                running[file] = deadline = time.monotonic() + timeout
                try:
                    result = file, probe(file, deadline), True
                except TimeoutError:
                    result = file, late, False
                except Exception as error:  # Whatever it is, the other files must still be reported.
                    result = file, Probe(f"it cannot be read ({reason(error)})"), False
                if running.pop(file, None) is None:
                    return
                results.put(result)

    for _ in range(min(os.cpu_count() or 1, 32, len(files))):
        threading.Thread(target=work, daemon=True).start()
    try:
        left = len(files)
        while left:
            for file, deadline in running.copy().items():
                if time.monotonic() > deadline and running.pop(file, None) is not None:
                    results.put((file, late, False))
                    threading.Thread(target=work, daemon=True).start()
            with contextlib.suppress(queue.Empty):
                yield results.get(timeout=0.1)
                left -= 1
    finally:
        waiting.clear()
