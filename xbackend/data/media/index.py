"""Decodes many files in parallel, each with a time limit, and caches each probe until its file changes."""

import json
import os
import queue
import stat
import threading
import time
from collections.abc import Collection, Iterator, Mapping
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import TextIO

from filelock import FileLock

from xbackend.data.cache import unwritable_cache_error
from xbackend.data.media.container import describe_error
from xbackend.data.media.paths import WINDOWS_DRIVE, refuse_dangling_link
from xbackend.data.media.probe import Probe, probe_file
from xbackend.messages import progress_bar

#: Part of each cached probe's key. Increment it when the same file would give a different probe.
_PROBE_VERSION = 3
_MAX_THREADS = 32
_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class _ProbeResult:
    file: str
    probe: Probe
    timed_out: bool = False
    #: Whether reading failed for a reason that may be temporary, such as permissions. Such a result is not cached.
    is_transient: bool = False


def probe_files(files: Collection[str], cache_path: Path, timeout: float) -> dict[str, Probe]:
    """Return the probe of each file, giving each `timeout` seconds to decode.

    Results are kept in the JSON Lines file at `cache_path`. If several processes call this at once, one decodes, and
    the others read its results.
    """
    probes = {}
    keys = {}
    for file in files:
        try:
            status = os.stat(file)
        except (OSError, ValueError) as error:
            probes[file] = Probe(skip_reason=_explain_missing_file(file, error))
            continue

        if stat.S_ISREG(status.st_mode):
            keys[file] = f"{_PROBE_VERSION} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {file}"
        else:
            probes[file] = Probe(skip_reason="it is not a file")

    try:
        cache_path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{cache_path}.lock"), cache_path.open("a+", encoding="utf-8") as cache_file:
            probes |= _probe_with_cache(keys, cache_file, timeout)
    except OSError as error:
        raise unwritable_cache_error(cache_path.parent, error) from None
    return probes


def _explain_missing_file(file: str, error: Exception) -> str:
    """Return the problem message for a file whose `os.stat` raised `error`. A dangling link raises InputError."""
    if WINDOWS_DRIVE.match(file):
        return "it is a path on a Windows drive. Write it relative to the file that lists it"

    refuse_dangling_link(file)
    if isinstance(error, FileNotFoundError):
        return "there is no such file"
    return f"it cannot be read ({describe_error(error)})"


def _probe_with_cache(keys: Mapping[str, str], cache_file: TextIO, timeout: float) -> dict[str, Probe]:
    """Return the probe of each file, from `cache_file` or else by decoding it and appending it to `cache_file`.

    `keys` maps each file to its cache key, which includes the file's size and modification time.
    """

    # A timeout is cached too, so that other ranks skip the same files without waiting again.
    def make_timeout_key(file: str) -> str:
        return f"within {timeout:g} s: {keys[file]}"

    cached = _read_cache(cache_file)
    probes = {}
    for file, key in keys.items():
        probe = cached.get(key) or cached.get(make_timeout_key(file))
        if probe:
            probes[file] = probe

    new_files = [file for file in keys if file not in probes]
    with progress_bar("checking files", len(new_files)) as advance:
        for result in _ProbePool(new_files, timeout).run():
            probes[result.file] = result.probe
            if not result.is_transient:
                key = make_timeout_key(result.file) if result.timed_out else keys[result.file]
                # The newline comes first, to end a partial line left by a process that was killed.
                cache_file.write("\n" + json.dumps([key, *astuple(result.probe)]))
            advance(1)
    return probes


def _read_cache(cache_file: TextIO) -> dict[str, Probe]:
    """Return the cached probes by their keys. A partly written line is ignored."""
    cache_file.seek(0)
    probes = {}
    for line in cache_file:
        try:
            key, *fields = json.loads(line)
            probes[key] = Probe(*fields)
        except (ValueError, TypeError):
            continue
    return probes


class _ProbePool:
    """Probes files on daemon threads. Unlike an executor, it can leave behind a thread that hangs in a decoder."""

    def __init__(self, files: list[str], timeout: float) -> None:
        self._timeout = timeout
        self._file_count = len(files)
        self._pending_files = files[::-1]
        #: The deadline of each file being decoded. Only the thread that removes a file's entry reports its result.
        self._deadlines: dict[str, float] = {}
        self._results: queue.SimpleQueue[_ProbeResult] = queue.SimpleQueue()

    def run(self) -> Iterator[_ProbeResult]:
        """Start the threads, and yield each file's result as it becomes ready."""
        for _ in range(min(os.cpu_count() or 1, _MAX_THREADS, self._file_count)):
            self._start_thread()

        try:
            for _ in range(self._file_count):
                yield self._wait_for_result()
        finally:
            self._pending_files.clear()

    def _start_thread(self) -> None:
        threading.Thread(target=self._work, daemon=True).start()

    def _wait_for_result(self) -> _ProbeResult:
        """Block until the next file is finished or has timed out."""
        while True:
            self._replace_overdue_threads()
            try:
                return self._results.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                continue

    def _replace_overdue_threads(self) -> None:
        """Report a timeout for each file past its deadline, and start a thread to replace the one that is stuck."""
        for file, deadline in self._deadlines.copy().items():
            if time.monotonic() > deadline and self._deadlines.pop(file, None) is not None:
                self._results.put(self._make_timeout_result(file))
                self._start_thread()

    def _work(self) -> None:
        """Probe waiting files until none is left, or until this thread has been replaced."""
        while True:
            try:
                file = self._pending_files.pop()
            except IndexError:
                return

            deadline = time.monotonic() + self._timeout
            self._deadlines[file] = deadline
            result = self._probe(file, deadline)
            if self._deadlines.pop(file, None) is None:
                return
            self._results.put(result)

    def _probe(self, file: str, deadline: float) -> _ProbeResult:
        try:
            return _ProbeResult(file, probe_file(file, deadline))
        except TimeoutError:
            return self._make_timeout_result(file)
        except Exception as error:  # Whatever it is, the other files must still be reported.
            return _ProbeResult(
                file, Probe(skip_reason=f"it cannot be read ({describe_error(error)})"), is_transient=True
            )

    def _make_timeout_result(self, file: str) -> _ProbeResult:
        problem = (
            f"it did not decode within {self._timeout:g} seconds (to try again, raise prepare.file_timeout_seconds)"
        )
        return _ProbeResult(file, Probe(skip_reason=problem), timed_out=True)
