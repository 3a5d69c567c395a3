"""A worker's watch over itself: it sends the rank's heartbeat, notices a stall, and explains a failure."""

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
from dataclasses import replace
from pathlib import Path
from typing import NoReturn, Self

import psutil

from xbackend.errors import InputError, OutOfMemory, RankError, RunError
from xbackend.faults import stacks
from xbackend.faults.diagnosis import diagnose
from xbackend.faults.heartbeat import Heartbeat, interval, read_heartbeats, write_heartbeat
from xbackend.ranks import RankInfo, launcher_rank_info
from xbackend.secrets import masked, unrecorded_values, without_values

#: A rank that has sent no heartbeat for this many intervals is silent.
_LISTENING_INTERVALS = 3
_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|bad_alloc|OutOfMemoryError|^MemoryError", re.I)
_COLLECTIVE = re.compile(r"^Dist\w*Error|gloo|nccl|hccl|connection (closed|reset)|timed out waiting", re.I)
_STANDARD_ERROR = 2
#: However short the timeout, one call in long work may take this long. A file system shows no progress within a sync.
_LEAST_LONG_WORK_SECONDS = 60
#: More than this, read or written between two heartbeats, is progress of long work. Collectives and logs take less.
_IDLE_BYTES = 1 << 14


class Watchdog:
    """Around a rank's work. It turns whatever is raised there into an error for the user."""

    def __init__(
        self, folder: Path, rank_info: RankInfo, timeout: float, abandon: Callable[[RunError], NoReturn]
    ) -> None:
        """`abandon` ends the process from another thread."""
        self._folder, self._rank, self._timeout, self._abandon = folder, rank_info.rank, timeout, abandon
        self._interval, self._is_launched = interval(timeout, rank_info.world_size), launcher_rank_info() is not None
        self._step, self._is_training, self._ticks, self._counts = 0, False, 0, itertools.count()
        self._writing = threading.Lock()
        self._unrecorded_values = unrecorded_values()
        self._is_in_long_work = False
        self._has_moved = False
        #: Whether other ranks wait for this one's long work. Before training, only that makes a standstill a stall.
        #: It counts only within long work, since another thread may set it just after the work has ended.
        self.is_awaited = False
        self._done, self._thread = threading.Event(), threading.Thread(target=self._keep, name="watch", daemon=True)

    def at(self, step: int) -> None:
        """Training has finished update `step`, and goes on."""
        is_first = not self._is_training
        self._step = step
        self._is_training = True
        self.alive()
        if is_first:
            self._beat()  # At once, or a failure in the first second would pass for one while starting.

    def alive(self) -> None:
        """There has been progress that the stack need not show."""
        self._ticks += 1

    @contextlib.contextmanager
    def long_work(self) -> Iterator[None]:
        """Around a save or an export, in which reading and writing count as progress too."""
        self.is_awaited = False
        self._is_in_long_work = True
        try:
            yield
        finally:
            self.alive()
            self._is_in_long_work = False

    def has_moved(self) -> bool:
        """Whether this rank's own work has gone on since the last call."""
        has_moved = self._has_moved
        self._has_moved = False
        return has_moved

    def _beat(self) -> Heartbeat:
        with self._writing:
            heartbeat = self._heartbeat()
            self._write(heartbeat)
        return heartbeat

    def _write(self, heartbeat: Heartbeat) -> None:
        """An error may quote a value of `[env]`, and a stack's paths may begin with one."""
        stack = without_values(heartbeat.stack, self._unrecorded_values)
        error = heartbeat.error and masked(heartbeat.error, self._unrecorded_values)
        write_heartbeat(self._folder, replace(heartbeat, stack=stack, error=error))

    def __enter__(self) -> Self:
        faulthandler.enable(_STANDARD_ERROR)
        self._thread.start()
        return self

    def __exit__(self, _: object, error: BaseException | None, *__: object) -> None:
        self._done.set()
        self._thread.join()
        faulthandler.cancel_dump_traceback_later()
        last = replace(self._heartbeat(), has_ended=True)
        if error:
            last = replace(last, stack=stacks.as_text(traceback.extract_tb(error.__traceback__)))
        if not isinstance(error, Exception):
            self._write(replace(last, is_waiting=error is None))
            return
        summary = f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]
        is_known = isinstance(error, InputError | RunError)
        is_memory = not is_known and _OUT_OF_MEMORY.search(summary)
        if isinstance(error, RuntimeError) and not is_memory and _COLLECTIVE.search(summary):
            raise self._blame(replace(last, is_waiting=True), f"rank {self._rank} met {summary.rstrip('.')}") from None
        self._write(replace(last, error=str(error) if is_known else summary))
        when = last.when
        if is_memory:
            raise OutOfMemory(f"rank {self._rank} ran out of memory {when}: {summary}") from None
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise RunError(
                f"rank {self._rank} cannot write {error.filename or 'its files'} {when}: {error.strerror}. "
                "The checkpoints are whole. Make room, and run it again."
            ) from None
        if not is_known:
            raise RankError(f"rank {self._rank} failed {when}:\n{''.join(traceback.format_exception(error))}") from None

    def _heartbeat(self) -> Heartbeat:
        frames, text = stacks.where()
        place = self._rank, socket.gethostname(), os.getpid()
        return Heartbeat(*place, next(self._counts), self._step, self._is_training, text, stacks.is_waiting(frames))

    def _keep(self) -> None:
        # Early enough to end the job within the timeout, and before a library aborts it with less to say.
        patience = self._timeout - 2 * _LISTENING_INTERVALS * self._interval
        last_stack = ""
        last_ticks = self._ticks
        still_seconds = 0.0
        checked = time.monotonic()
        transferred_bytes = 0
        while True:
            heartbeat = self._beat()
            if self._is_training:
                # For a call that hangs with the GIL held, which stops this thread too. `xb train` ends its own workers.
                faulthandler.dump_traceback_later(patience, file=_STANDARD_ERROR, exit=self._is_launched)
            # The time for which the whole job was suspended does not count.
            still_seconds += min(time.monotonic() - checked, 2 * self._interval)
            checked = time.monotonic()

            is_in_long_work = self._is_in_long_work
            has_moved = heartbeat.stack != last_stack or (is_in_long_work and transferred_bytes > _IDLE_BYTES)
            if has_moved:
                self._has_moved = True
            can_stall = self._is_training or (is_in_long_work and self.is_awaited)
            if has_moved or self._ticks != last_ticks or not can_stall:
                still_seconds = 0.0
            last_stack = heartbeat.stack
            last_ticks = self._ticks

            if still_seconds >= patience and (not is_in_long_work or still_seconds >= _LEAST_LONG_WORK_SECONDS):
                faulthandler.cancel_dump_traceback_later()
                symptom = f"nothing has moved for nearly backend.timeout_seconds, {self._timeout:g} s"
                if still_seconds > self._timeout:
                    symptom = f"nothing has moved for {still_seconds:.0f} s"
                self._abandon(self._blame(replace(heartbeat, has_ended=True), symptom))

            # Counted only over the pause, which leaves out this thread's own writing.
            bytes_before = _bytes_transferred()
            if self._done.wait(self._interval):
                return
            transferred_bytes = _bytes_transferred() - bytes_before

    def _blame(self, last: Heartbeat, symptom: str) -> RankError:
        self._write(last)
        before = read_heartbeats(self._folder)
        time.sleep(_LISTENING_INTERVALS * self._interval)
        return RankError(diagnose(before, read_heartbeats(self._folder), symptom))


def _bytes_transferred() -> int:
    """All that this process has read and written, or 0 on a system that does not tell."""
    try:
        counters = psutil.Process().io_counters()
        return int(counters.read_chars + counters.write_chars)
    except (AttributeError, OSError, ValueError, psutil.Error):
        return 0
