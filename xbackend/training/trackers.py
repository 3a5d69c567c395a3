"""Sending each update's figures to the trackers that `[output]` asks for. None of them can end or hold up the run."""

import contextlib
import queue
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager

from xbackend.job.schema import Job
from xbackend.libraries.extras import require_extra
from xbackend.messages import note
from xbackend.rundir.folder import RunFolder
from xbackend.rundir.metrics import Metrics, Recorder, points
from xbackend.training.tracker_files import tensorboard, visualdl
from xbackend.training.tracker_wandb import CLOSING_SECONDS, wandb

#: A tracker that is this many updates behind is given up.
_BACKLOG = 10_000
_OPENING_SECONDS, _CLOSING_SECONDS = 10, CLOSING_SECONDS + 5
#: In place of the latter, once the training or the tracker has failed.
_FAILING_SECONDS = 3


def require_trackers(job: Job) -> None:
    """Before any worker starts."""
    for name in ("wandb", "visualdl"):
        if getattr(job.output, name):
            require_extra(name, name, f"output.{name}")


@contextlib.contextmanager
def trackers(job: Job, folder: RunFolder, first_step: int) -> Iterator[list[Recorder]]:
    """On the first rank. Updates from `first_step` on may have been recorded before, by a run that then failed."""
    wanted = {
        "W&B": (job.output.wandb, wandb(job, folder, first_step)),
        "TensorBoard": (job.output.tensorboard, tensorboard(folder.tensorboard, first_step)),
        "VisualDL": (job.output.visualdl, visualdl(folder.visualdl, first_step)),
    }
    patience = job.backend.timeout_seconds / 4  # A longer wait could pass for a hang.
    feeds = [_Feed(name, tracker) for name, (is_on, tracker) in wanted.items() if is_on]
    has_failed = True
    try:
        deadline = time.monotonic() + min(_OPENING_SECONDS, patience)
        for feed in feeds:
            feed.opened.wait(deadline - time.monotonic())
        yield [feed.record for feed in feeds]
        has_failed = False
    finally:
        deadline = time.monotonic() + min(_FAILING_SECONDS if has_failed else _CLOSING_SECONDS, patience)
        for feed in feeds:
            feed.end(has_failed)
        for feed in feeds:
            feed.join(deadline)


class _TrainingFailed(Exception):
    """Raised inside a tracker, to tell it how the run ended."""


class _Feed:
    """A thread that opens, feeds and closes one tracker. Its first fault is a warning, and its end."""

    def __init__(self, name: str, tracker: AbstractContextManager[Recorder]) -> None:
        self._name, self._has_failed = name, False
        self._backlog: queue.SimpleQueue[Metrics | None] = queue.SimpleQueue()
        self.opened, self._given_up = threading.Event(), threading.Lock()
        self._thread = threading.Thread(target=self._feed, args=(tracker,), name=name, daemon=True)
        self._thread.start()

    def record(self, metrics: Metrics) -> None:
        if self._backlog.qsize() >= _BACKLOG:
            self._give_up(f"it is {_BACKLOG:,} updates behind")
        if not self._given_up.locked():
            self._backlog.put(dict(metrics))

    def end(self, has_failed: bool) -> None:
        self._has_failed = has_failed
        self._backlog.put(None)

    def join(self, deadline: float) -> None:
        left = max(deadline - time.monotonic(), 0)
        self._thread.join(min(left, _FAILING_SECONDS) if self._given_up.locked() else left)
        if self._thread.is_alive() and not self._has_failed:
            self._give_up("it has not finished writing")

    def _feed(self, tracker: AbstractContextManager[Recorder]) -> None:
        try:
            with contextlib.suppress(_TrainingFailed), tracker as record:
                self.opened.set()
                while not self._given_up.locked() and (metrics := self._backlog.get()) is not None:
                    for point in points(metrics):
                        record(point)
                if self._has_failed:
                    raise _TrainingFailed
        except Exception as error:  # Whatever a tracker's library raises, the training is worth more.
            self._give_up(getattr(error, "strerror", None) or str(error) or type(error).__name__)
        finally:
            self.opened.set()

    def _give_up(self, cause: str) -> None:
        if self._given_up.acquire(blocking=False):
            with contextlib.suppress(OSError):  # The log may be on the disk that is full.
                note(f"warning: {self._name} gets no more updates: {cause}. Training and metrics.jsonl go on")
