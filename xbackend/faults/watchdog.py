"""`Watchdog`, which runs in each worker to write its heartbeats, detect a stall, and explain a failure.

A `Heartbeat` is a rank's status (its step and its stacks), rewritten about once a second in a folder that all ranks
share. After a stall or a failed collective, `diagnose` compares all ranks' heartbeats to name the rank at fault. Long
work is an operation such as a save or an export, in which the stacks may stay the same for a long time.
"""

import contextlib
import errno
import faulthandler
import itertools
import os
import re
import socket
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from types import TracebackType
from typing import NoReturn, Self

import psutil

from xbackend.errors import InputError, OutOfMemory, RankError, RunError
from xbackend.faults.diagnosis import diagnose
from xbackend.faults.heartbeat import Heartbeat, heartbeat_interval, read_heartbeats, write_heartbeat
from xbackend.faults.stacks import format_frames, snapshot_stacks
from xbackend.ranks import RankInfo, launcher_rank_info
from xbackend.secrets import list_unrecorded_values, mask_secrets, mask_values
from xbackend.spec.registry import backend_specs

#: A rank that has sent no heartbeat for this many intervals is silent.
_SILENT_INTERVALS = 3
#: In long work, a rank may be idle this long even if the timeout is shorter, because an fsync shows no progress.
_MIN_LONG_WORK_SECONDS = 60
#: In long work, more bytes of I/O than this between two heartbeats count as progress. Collectives and logs use fewer.
_IDLE_BYTES = 1 << 14
_STDERR = 2

#: These match the first line of an exception, which reads "Type: message".
_OUT_OF_MEMORY = re.compile(
    r"out of memory|can't allocate memory|bad_alloc|OutOfMemoryError|^MemoryError", re.IGNORECASE
)
_LOST_CONNECTION = re.compile(r"^Dist\w*Error|connection (closed|reset)|timed out waiting", re.IGNORECASE)


@dataclass(frozen=True)
class _Activity:
    """What the watchdog's thread sees of its rank at one heartbeat. Comparing two of these shows progress."""

    monotonic_time: float
    stack: str
    #: The number of calls of `Watchdog.report_progress` so far.
    progress_reports: int
    is_in_long_work: bool = False
    #: The bytes that the process has read and written since the previous heartbeat.
    transferred_bytes: int = 0

    def shows_work_since(self, previous: "_Activity") -> bool:
        """Return whether the stacks have changed, or long work has read or written."""
        is_transferring = self.is_in_long_work and self.transferred_bytes > _IDLE_BYTES
        return self.stack != previous.stack or is_transferring


class Watchdog:
    """A context manager around all of a rank's work.

    Within the block, a thread writes a heartbeat at every interval, and ends the process if the rank makes no progress
    for nearly the job's timeout. Progress is a change in the rank's stacks, or a call of `report_step` or
    `report_progress`. An exception that leaves the block is turned into an error that names the rank at fault.
    """

    def __init__(
        self, folder: Path, rank_info: RankInfo, timeout_seconds: float, abort: Callable[[RunError], NoReturn]
    ) -> None:
        """Set up the watchdog, which starts when its block is entered.

        Args:
            folder: The folder of all ranks' heartbeat files.
            timeout_seconds: The job's `backend.timeout_seconds`.
            abort: Reports a stall and ends the process. It is called from the watchdog's thread.
        """
        self._folder = folder
        self._rank = rank_info.rank
        self._timeout_seconds = timeout_seconds
        self._abort = abort
        self._interval = heartbeat_interval(timeout_seconds, rank_info.world_size)
        # This leaves time to diagnose a stall within the timeout, before a library aborts the job with a vaguer error.
        self._stall_seconds = timeout_seconds - 2 * _SILENT_INTERVALS * self._interval
        self._is_under_launcher = launcher_rank_info() is not None
        self._values_to_hide = list_unrecorded_values()

        self._step = 0
        self._is_training = False
        self._is_in_long_work = False
        #: Counts the calls of `report_progress`.
        self._progress_reports = 0
        #: Whether the stacks have changed, or long work has read or written, since the last `pop_progress_flag`.
        self._has_progressed = False
        #: Whether other ranks are waiting for this rank's long work. Before training begins, a rank can stall only
        #: while this is true. It is ignored outside long work, since another thread may set it just after the end.
        self.is_awaited = False

        self._heartbeat_counter = itertools.count()
        self._heartbeat_lock = threading.Lock()
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._monitor, name="watchdog", daemon=True)

    def __enter__(self) -> Self:
        faulthandler.enable(_STDERR)
        self._thread.start()
        return self

    def __exit__(
        self, error_type: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        """Stop the thread and write the rank's final heartbeat. If the block has failed, explain the failure."""
        self._done.set()
        self._thread.join()
        faulthandler.cancel_dump_traceback_later()

        final = replace(self._current_heartbeat(), has_ended=True)
        if error is None:
            self._write(replace(final, is_waiting=True))  # A rank that has finished is never blamed for a stall.
            return

        final = replace(final, stack=format_frames(traceback.extract_tb(error.__traceback__)))
        if not isinstance(error, Exception):  # It is a KeyboardInterrupt or a SystemExit.
            self._write(replace(final, is_waiting=False))
            return

        explanation = self._record_failure(error, final)
        if explanation is not None:
            raise explanation from None

    def report_step(self, step: int) -> None:
        """Report that training has finished update `step`, and goes on."""
        is_first_call = not self._is_training
        self._step = step
        self._is_training = True
        self.report_progress()
        if is_first_call:
            self._send_heartbeat()  # Otherwise a failure in the first second would be reported as one during start-up.

    def report_progress(self) -> None:
        """Report progress that the stacks may not show."""
        self._progress_reports += 1

    @contextlib.contextmanager
    def long_work(self) -> Iterator[None]:
        """Mark a block as long work, such as a save or an export, in which reading and writing count as progress."""
        self.is_awaited = False
        self._is_in_long_work = True
        try:
            yield
        finally:
            self.report_progress()
            self._is_in_long_work = False

    def pop_progress_flag(self) -> bool:
        """Return whether this rank's stacks or I/O have shown progress since the last call, and reset that flag."""
        has_progressed = self._has_progressed
        self._has_progressed = False
        return has_progressed

    def _monitor(self) -> None:
        """Write a heartbeat at every interval, and end the process if it has stalled. This runs in its own thread."""
        previous = _Activity(monotonic_time=time.monotonic(), stack="", progress_reports=self._progress_reports)
        idle_seconds = 0.0
        transferred_bytes = 0

        while True:
            heartbeat = self._send_heartbeat()
            if self._is_training:
                self._restart_native_timer()

            current = _Activity(
                monotonic_time=time.monotonic(),
                stack=heartbeat.stack,
                progress_reports=self._progress_reports,
                is_in_long_work=self._is_in_long_work,
                transferred_bytes=transferred_bytes,
            )
            if current.shows_work_since(previous):
                self._has_progressed = True

            idle_seconds = self._advance_idle_seconds(idle_seconds, previous, current)
            if idle_seconds >= self._max_idle_seconds(is_in_long_work=current.is_in_long_work):
                self._abort_for_stall(heartbeat, idle_seconds)
            previous = current

            # The bytes are counted only over the pause, which leaves out this thread's own writing.
            bytes_before = _count_io_bytes()
            if self._done.wait(self._interval):
                return
            transferred_bytes = _count_io_bytes() - bytes_before

    def _advance_idle_seconds(self, idle_seconds: float, previous: _Activity, current: _Activity) -> float:
        """Return how long the rank has been idle at `current`, given its `idle_seconds` at `previous`."""
        if current.shows_work_since(previous) or current.progress_reports != previous.progress_reports:
            return 0.0

        # Before training begins, a rank may take any time, unless other ranks are waiting for its long work.
        can_stall = self._is_training or (current.is_in_long_work and self.is_awaited)
        if not can_stall:
            return 0.0

        # A much longer gap than the interval means that the whole job was suspended, and that time does not count.
        elapsed_seconds = current.monotonic_time - previous.monotonic_time
        return idle_seconds + min(elapsed_seconds, 2 * self._interval)

    def _max_idle_seconds(self, *, is_in_long_work: bool) -> float:
        """Return how long the rank may show no progress before it counts as stalled."""
        if is_in_long_work:
            return max(self._stall_seconds, _MIN_LONG_WORK_SECONDS)
        return self._stall_seconds

    def _restart_native_timer(self) -> None:
        """Have faulthandler dump the stacks unless this is called again in time.

        This catches a call that hangs with the GIL held, which stops the watchdog's thread too. Under a launcher the
        process then exits. `xb train` ends its own workers.
        """
        faulthandler.dump_traceback_later(self._stall_seconds, file=_STDERR, exit=self._is_under_launcher)

    def _abort_for_stall(self, heartbeat: Heartbeat, idle_seconds: float) -> None:
        """Find the rank that has caused the stall, report it, and end the process."""
        faulthandler.cancel_dump_traceback_later()

        symptom = f"nothing has moved for nearly backend.timeout_seconds, {self._timeout_seconds:g} s"
        if idle_seconds > self._timeout_seconds:
            symptom = f"nothing has moved for {idle_seconds:.0f} s"

        final = replace(heartbeat, has_ended=True)
        self._abort(self._find_rank_at_fault(final, symptom))

    def _record_failure(self, error: Exception, final: Heartbeat) -> RunError | None:
        """Write the final heartbeat of a rank that has raised `error`, and return the error to raise in its place.

        A failed collective is blamed on another rank, after a diagnosis. Running out of memory or disk space gets a
        short message, and any other exception gets its traceback. The result is None for InputError and RunError, which
        are already worded for the user.
        """
        summary = f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]
        is_user_facing = isinstance(error, InputError | RunError)
        is_out_of_memory = not is_user_facing and bool(_OUT_OF_MEMORY.search(summary))

        # A collective fails when another rank dies or hangs, so this rank records no error of its own.
        if isinstance(error, RuntimeError) and not is_out_of_memory and _is_collective_failure(summary):
            symptom = f"rank {self._rank} got {summary.rstrip('.')}"
            return self._find_rank_at_fault(replace(final, is_waiting=True), symptom)

        if is_user_facing:
            self._write(replace(final, error=str(error)))
            return None

        self._write(replace(final, error=summary))
        if is_out_of_memory:
            return OutOfMemory(f"rank {self._rank} ran out of memory {final.progress_phrase}: {summary}")
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            return RunError(
                f"rank {self._rank} cannot write {error.filename or 'its files'} {final.progress_phrase}: "
                f"{error.strerror}. The checkpoints are intact. Make room, and run it again."
            )
        full_traceback = "".join(traceback.format_exception(error))
        return RankError(f"rank {self._rank} failed {final.progress_phrase}:\n{full_traceback}")

    def _find_rank_at_fault(self, final: Heartbeat, symptom: str) -> RankError:
        """Write this rank's final heartbeat, wait to see which ranks are still alive, and return the diagnosis."""
        self._write(final)
        before = read_heartbeats(self._folder)
        time.sleep(_SILENT_INTERVALS * self._interval)
        after = read_heartbeats(self._folder)
        return RankError(diagnose(before, after, symptom))

    def _send_heartbeat(self) -> Heartbeat:
        """Write the rank's present state, and return it. The lock keeps an older state from replacing a newer one."""
        with self._heartbeat_lock:
            heartbeat = self._current_heartbeat()
            self._write(heartbeat)
        return heartbeat

    def _current_heartbeat(self) -> Heartbeat:
        stacks = snapshot_stacks()
        return Heartbeat(
            rank=self._rank,
            host=socket.gethostname(),
            pid=os.getpid(),
            count=next(self._heartbeat_counter),
            step=self._step,
            is_training=self._is_training,
            stack=stacks.text,
            is_waiting=stacks.is_waiting,
        )

    def _write(self, heartbeat: Heartbeat) -> None:
        """Write a heartbeat without the values of `[env]`, which an error may quote and a stack's paths may contain."""
        stack = mask_values(heartbeat.stack, self._values_to_hide)
        error = heartbeat.error
        if error:
            error = mask_secrets(error, self._values_to_hide)
        write_heartbeat(self._folder, replace(heartbeat, stack=stack, error=error))


def _is_collective_failure(summary: str) -> bool:
    """Return whether an exception's first line reports a lost connection, or names a backend's collective library."""
    if _LOST_CONNECTION.search(summary):
        return True
    libraries = [spec.collectives for spec in backend_specs() if spec.collectives]
    return any(library in summary.lower() for library in libraries)


def _count_io_bytes() -> int:
    """Return the bytes that this process has read and written so far, or 0 if the system has no such counter."""
    try:
        counters = psutil.Process().io_counters()
        return int(counters.read_chars + counters.write_chars)
    except (AttributeError, OSError, ValueError, psutil.Error):
        return 0
