"""A worker's watch over itself: it sends the rank's pulse, notices a stall, and explains a failure."""

import errno
import faulthandler
import itertools
import os
import re
import socket
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NoReturn, Self

from xbackend.errors import InputError, OutOfMemory, RankError, RunError
from xbackend.faults import stacks
from xbackend.faults.diagnosis import diagnose
from xbackend.faults.pulse import Pulse, interval, read_pulses, write_pulse
from xbackend.launch.ranks import Placement, launcher_placement

#: A rank that has sent no pulse for this many intervals is silent.
_LISTENING_INTERVALS = 3
_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|bad_alloc|OutOfMemoryError|^MemoryError", re.I)
_COLLECTIVE = re.compile(r"^Dist\w*Error|gloo|nccl|hccl|connection (closed|reset)|timed out waiting", re.I)
_STANDARD_ERROR = 2


class Watch:
    """Around a rank's work. It turns whatever is raised there into an error for the user."""

    def __init__(
        self, folder: Path, placement: Placement, timeout: float, abandon: Callable[[RunError], NoReturn]
    ) -> None:
        """`abandon` ends the process from another thread."""
        self._folder, self._rank, self._timeout, self._abandon = folder, placement.rank, timeout, abandon
        self._interval, self._is_launched = interval(timeout, placement.world_size), launcher_placement() is not None
        self._step, self._is_training, self._ticks, self._counts = 0, False, 0, itertools.count()
        self._writing = threading.Lock()
        self._done, self._thread = threading.Event(), threading.Thread(target=self._keep, name="watch", daemon=True)

    def at(self, step: int) -> None:
        """Training has finished update `step`, and goes on. A stall is only looked for from the first call on."""
        self._step, self._is_training = step, True
        self._ticks += 1
        if self._ticks == 1:
            self._beat()  # At once, or a failure in the first second would pass for one while starting.

    def _beat(self) -> Pulse:
        with self._writing:
            write_pulse(self._folder, pulse := self._pulse())
        return pulse

    def __enter__(self) -> Self:
        faulthandler.enable(_STANDARD_ERROR)
        self._thread.start()
        return self

    def __exit__(self, _: object, error: BaseException | None, *__: object) -> None:
        self._done.set()
        self._thread.join()
        faulthandler.cancel_dump_traceback_later()
        last = replace(self._pulse(), has_ended=True)
        if error:
            last = replace(last, stack=stacks.as_text(traceback.extract_tb(error.__traceback__)))
        if not isinstance(error, Exception):
            write_pulse(self._folder, replace(last, is_waiting=error is None))
            return
        summary = f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]
        is_known = isinstance(error, InputError | RunError)
        is_memory = not is_known and _OUT_OF_MEMORY.search(summary)
        if isinstance(error, RuntimeError) and not is_memory and _COLLECTIVE.search(summary):
            raise self._blame(replace(last, is_waiting=True), f"rank {self._rank} met {summary.rstrip('.')}") from None
        write_pulse(self._folder, replace(last, error=str(error) if is_known else summary))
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

    def _pulse(self) -> Pulse:
        frames, text = stacks.where()
        place = self._rank, socket.gethostname(), os.getpid()
        return Pulse(*place, next(self._counts), self._step, self._is_training, text, stacks.is_waiting(frames))

    def _keep(self) -> None:
        # Early enough to end the job within the timeout, and before a library aborts it with less to say.
        patience = self._timeout - 2 * _LISTENING_INTERVALS * self._interval
        seen, still, checked = None, 0.0, time.monotonic()
        while True:
            pulse = self._beat()
            if self._is_training:
                # For a call that hangs with the GIL held, which stops this thread too. `xb train` ends its own workers.
                faulthandler.dump_traceback_later(patience, file=_STANDARD_ERROR, exit=self._is_launched)
            # The time for which the whole job was suspended does not count.
            passed, checked = min(time.monotonic() - checked, 2 * self._interval), time.monotonic()
            still = still + passed if self._is_training and seen == (self._ticks, pulse.stack) else 0.0
            seen = self._ticks, pulse.stack
            if still >= patience:
                faulthandler.cancel_dump_traceback_later()
                symptom = f"nothing has moved for nearly backend.timeout_seconds, {self._timeout:g} s"
                self._abandon(self._blame(replace(pulse, has_ended=True), symptom))
            if self._done.wait(self._interval):
                return

    def _blame(self, last: Pulse, symptom: str) -> RankError:
        write_pulse(self._folder, last)
        before = read_pulses(self._folder)
        time.sleep(_LISTENING_INTERVALS * self._interval)
        return RankError(diagnose(before, read_pulses(self._folder), symptom))
