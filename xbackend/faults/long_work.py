"""Run work that may take one rank longer than a collective's timeout, such as a save, an export or encoding data.

With a plain barrier after such work, the faster ranks would time out. `LongWork` avoids that. Its `Backend` provides
the collective, `max_over_ranks`, and its `Watchdog` is the thread that ends the process if it stops making progress.
"""

import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TypeVar

from xbackend.backend import Backend
from xbackend.faults.watchdog import Watchdog

Result = TypeVar("Result")

#: A working rank answers a poll this many times within the timeout of a collective, and at least once a minute.
_POLLS_PER_TIMEOUT = 5
_MAX_SECONDS_BETWEEN_POLLS = 60


@dataclass(frozen=True)
class _PollResult:
    """The result of one poll: whether any rank is still working, is done and waiting, or has made progress."""

    any_working: bool
    any_waiting: bool
    any_progressed: bool


@dataclass(frozen=True)
class LongWork:
    """Runs work on every rank, and then acts as a barrier that does not time out while a rank is still working.

    Ranks that are done wait in a series of polls. A poll is a short collective, which a thread of each working rank
    answers. So no collective times out while the work goes on, and a rank that dies or freezes is noticed as it would
    be in an update.
    """

    backend: Backend
    watchdog: Watchdog | None = None

    def run(self, work: Callable[[], Result]) -> Result:
        """Run this rank's `work`, and return its result once all ranks are done. Every rank must call this.

        `work` must not use a collective, since the polls run beside it.
        """
        done = threading.Event()
        polling: Future[None] = Future()
        threading.Thread(target=self._answer_polls, args=(done, polling), name="long work", daemon=True).start()

        watched = self.watchdog.long_work() if self.watchdog else contextlib.nullcontext()
        try:
            with watched:
                result = work()
        finally:
            done.set()

        polling.result()  # The thread's last collective must end before this thread begins one.
        while self._poll(is_working=False, has_progressed=False).any_working:
            self.report_progress()
        return result

    def on_first_rank(self, work: Callable[[], None]) -> None:
        """Run `work` on rank 0, while the other ranks wait. Every rank must call this. A failure ends them all."""
        if self.backend.rank == 0:
            self.run(work)
        else:
            self.run(lambda: None)

    def report_progress(self) -> None:
        """Tell the watchdog that there has been progress."""
        if self.watchdog:
            self.watchdog.report_progress()

    def _answer_polls(self, done: threading.Event, polling: Future[None]) -> None:
        """Answer polls as a working rank until `done` is set, and then complete `polling`."""
        pause = min(self.backend.intents.timeout_seconds / _POLLS_PER_TIMEOUT, _MAX_SECONDS_BETWEEN_POLLS)
        try:
            while not done.wait(pause):
                self._answer_one_poll()
        except Exception as error:  # `run` re-raises it through `polling.result()`.
            polling.set_exception(error)
        else:
            polling.set_result(None)

    def _answer_one_poll(self) -> None:
        """Tell the other ranks whether this one's work is progressing, and tell the watchdog what they report."""
        self.backend.select_device_in_thread()
        has_progressed = self.watchdog is not None and self.watchdog.pop_progress_flag()
        ranks = self._poll(is_working=True, has_progressed=has_progressed)

        # This rank may be waiting for the work of another, such as for its part of a checkpoint.
        if ranks.any_progressed:
            self.report_progress()
        if ranks.any_waiting and self.watchdog:
            self.watchdog.is_awaited = True

    def _poll(self, *, is_working: bool, has_progressed: bool) -> _PollResult:
        """Exchange this rank's state with all other ranks. This is a collective."""
        working, waiting, progressed = self.backend.max_over_ranks(is_working, not is_working, has_progressed)
        return _PollResult(any_working=bool(working), any_waiting=bool(waiting), any_progressed=bool(progressed))
