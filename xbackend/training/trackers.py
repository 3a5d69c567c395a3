"""Sending each update's metrics to the trackers that `[output]` asks for. No tracker can end or hold up the run.

The trackers are W&B, TensorBoard and VisualDL. Each runs in a thread of its own behind a queue. A tracker that fails or
falls too far behind is disabled: the user gets one warning, and the tracker gets no more updates. A recorder is a
function that takes one update's metrics.
"""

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
from xbackend.rundir.metrics import Metrics, Recorder
from xbackend.training.tracker_files import open_tensorboard, open_visualdl
from xbackend.training.tracker_points import to_tracker_points
from xbackend.training.tracker_wandb import open_wandb
from xbackend.training.wandb_relay import WANDB_CLOSING_SECONDS

#: A tracker that is this many updates behind is disabled.
_MAX_BACKLOG = 10_000
#: How long the run waits for the trackers to open, and to close.
_OPENING_SECONDS = 10
_CLOSING_SECONDS = WANDB_CLOSING_SECONDS + 5
#: How long the run waits for a tracker to close once the training or that tracker has failed.
_CLOSING_SECONDS_AFTER_FAILURE = 3


def require_trackers(job: Job) -> None:
    """Refuse a job that asks for a tracker whose library is not installed. Call this before any worker starts."""
    for name in ("wandb", "visualdl"):
        if getattr(job.output, name):
            require_extra(name, name, f"output.{name}")


@contextlib.contextmanager
def open_trackers(job: Job, folder: RunFolder, first_step: int) -> Iterator[list[Recorder]]:
    """Open the job's trackers, and yield a recorder for each that never blocks. Only rank 0 calls this.

    Updates from `first_step` on may have been recorded before, by a run that then failed. They are replaced.
    """
    longest_wait = job.backend.timeout_seconds / 4  # The watchdog could mistake a longer wait for a hang.

    threads = []
    if job.output.wandb:
        threads.append(_TrackerThread("W&B", open_wandb(job, folder, first_step)))
    if job.output.tensorboard:
        threads.append(_TrackerThread("TensorBoard", open_tensorboard(folder.tensorboard, first_step)))
    if job.output.visualdl:
        threads.append(_TrackerThread("VisualDL", open_visualdl(folder.visualdl, first_step)))

    training_failed = True
    try:
        deadline = time.monotonic() + min(_OPENING_SECONDS, longest_wait)
        for thread in threads:
            thread.wait_until_open(deadline)
        yield [thread.record for thread in threads]
        training_failed = False
    finally:
        closing_seconds = _CLOSING_SECONDS_AFTER_FAILURE if training_failed else _CLOSING_SECONDS
        deadline = time.monotonic() + min(closing_seconds, longest_wait)
        for thread in threads:
            thread.request_close(training_failed=training_failed)
        for thread in threads:
            thread.wait_until_closed(deadline)


class _TrainingFailed(Exception):
    """Raised inside a tracker's `with` block, to tell the tracker that the run has failed."""


class _TrackerThread:
    """A thread that opens, feeds and closes one tracker. At its first error, the tracker is disabled with a warning.

    Deadlines are values of `time.monotonic()`.
    """

    def __init__(self, name: str, tracker: AbstractContextManager[Recorder]) -> None:
        self._name = name
        self._training_failed = False
        #: The updates that the tracker has yet to get. None marks the end.
        self._backlog: queue.SimpleQueue[Metrics | None] = queue.SimpleQueue()
        self._opened = threading.Event()
        #: An atomic flag that is locked once the tracker is disabled. Only the thread that acquires it warns.
        self._disabled = threading.Lock()

        self._thread = threading.Thread(target=self._run, args=(tracker,), name=name, daemon=True)
        self._thread.start()

    def wait_until_open(self, deadline: float) -> None:
        """Wait until the tracker has opened or has failed to, but not beyond `deadline`."""
        self._opened.wait(deadline - time.monotonic())

    def record(self, metrics: Metrics) -> None:
        """Queue an update's metrics for the tracker."""
        if self._backlog.qsize() >= _MAX_BACKLOG:
            self._disable(f"it is {_MAX_BACKLOG:,} updates behind")
        if not self._disabled.locked():
            self._backlog.put(dict(metrics))

    def request_close(self, *, training_failed: bool) -> None:
        """Have the tracker close once it has processed its backlog."""
        self._training_failed = training_failed
        self._backlog.put(None)

    def wait_until_closed(self, deadline: float) -> None:
        """Wait for the thread until `deadline`. If it is still busy after a run that succeeded, give a warning."""
        seconds = max(deadline - time.monotonic(), 0)
        if self._disabled.locked():
            seconds = min(seconds, _CLOSING_SECONDS_AFTER_FAILURE)
        self._thread.join(seconds)

        if self._thread.is_alive() and not self._training_failed:
            self._disable("it has not finished writing")

    def _run(self, tracker: AbstractContextManager[Recorder]) -> None:
        """The thread's body: open the tracker, feed it, and close it. Any error disables the tracker."""
        try:
            with contextlib.suppress(_TrainingFailed), tracker as record:
                self._opened.set()
                self._feed(record)
                if self._training_failed:
                    raise _TrainingFailed
        except Exception as error:  # Whatever a tracker's library raises, training must continue.
            self._disable(getattr(error, "strerror", None) or str(error) or type(error).__name__)
        finally:
            self._opened.set()

    def _feed(self, record: Recorder) -> None:
        """Pass the backlog on to the tracker, until its end is marked or the tracker is disabled."""
        while not self._disabled.locked():
            metrics = self._backlog.get()
            if metrics is None:
                return
            for point in to_tracker_points(metrics):
                record(point)

    def _disable(self, cause: str) -> None:
        """Send the tracker no more updates. Only the first call gives a warning."""
        if self._disabled.acquire(blocking=False):
            with contextlib.suppress(OSError):  # The log may be on the disk that is full.
                note(f"warning: {self._name} gets no more updates: {cause}. Training and metrics.jsonl go on")
