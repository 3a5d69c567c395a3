"""Work that one rank may take longer over than a collective waits: a save, an export, decoding or encoding."""

import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TypeVar

from xbackend.backend import Backend
from xbackend.faults.watchdog import Watchdog

T = TypeVar("T")
_CALLS_PER_TIMEOUT = 5
_LONGEST_PAUSE_SECONDS = 60


@dataclass(frozen=True)
class _RollCall:
    """What holds for at least one rank."""

    is_working: bool
    is_waiting: bool
    has_moved: bool


@dataclass(frozen=True)
class LongWork:
    """Ranks that are done wait in a series of short collectives, which a thread of each working rank answers.

    So no collective times out while the work goes on, and a rank that dies or freezes is noticed as in an update.
    """

    backend: Backend
    watchdog: Watchdog | None = None

    def run(self, work: Callable[[], T]) -> T:
        """Every rank calls it, each with its own `work`, which takes no collective. It returns once all are done."""
        done = threading.Event()
        answered: Future[None] = Future()
        threading.Thread(target=self._answer, args=(done, answered), name="roll call", daemon=True).start()
        try:
            with self.watchdog.long_work() if self.watchdog else contextlib.nullcontext():
                result = work()
        finally:
            done.set()
        answered.result()
        while self._roll_call(is_working=False, has_moved=False).is_working:
            self.alive()
        return result

    def on_first_rank(self, work: Callable[[], None]) -> None:
        """The others wait for it. If it fails, they are ended with it."""
        self.run(work if self.backend.rank == 0 else lambda: None)

    def alive(self) -> None:
        """Tell the watchdog that there has been progress."""
        if self.watchdog:
            self.watchdog.alive()

    def _answer(self, done: threading.Event, answered: Future[None]) -> None:
        pause = min(self.backend.intents.timeout_seconds / _CALLS_PER_TIMEOUT, _LONGEST_PAUSE_SECONDS)
        try:
            while not done.wait(pause):
                self.backend.select_device_in_thread()
                has_moved = self.watchdog is not None and self.watchdog.has_moved()
                ranks = self._roll_call(is_working=True, has_moved=has_moved)
                # This rank may be waiting for the work of another, such as for its part of a checkpoint.
                if ranks.has_moved:
                    self.alive()
                if ranks.is_waiting and self.watchdog:
                    self.watchdog.is_awaited = True
        except Exception as error:  # The working thread raises it.
            answered.set_exception(error)
        else:
            answered.set_result(None)

    def _roll_call(self, *, is_working: bool, has_moved: bool) -> _RollCall:
        return _RollCall(*map(bool, self.backend.max_over_ranks(is_working, not is_working, has_moved)))
