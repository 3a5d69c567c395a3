"""Monitor a run's workers from the parent process that started them.

Each rank regularly writes a heartbeat file, and runs a watchdog that notices when another rank stops. This monitor
covers the two cases that those watchdogs cannot: all ranks freezing at once (or the only rank), and a rank that the
kernel's out-of-memory (OOM) killer has ended.
"""

import contextlib
import signal
import threading
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from xbackend.faults.diagnosis import diagnose
from xbackend.faults.heartbeat import heartbeat_interval, is_writable, read_heartbeats
from xbackend.launch.workers import signal_workers

#: An OOM kill counts as recent for this many heartbeat intervals.
_RECENT_INTERVALS = 5
#: Frozen workers are killed this many intervals before the timeout, so that the job has ended by then.
_MARGIN_INTERVALS = 3


class WorkerMonitor:
    """Reads the heartbeats in `folder`, and kills the workers if all stay silent for nearly `timeout_seconds`."""

    def __init__(self, folder: Path, *, timeout_seconds: float, world_size: int) -> None:
        self._folder = folder
        self._timeout_seconds = timeout_seconds
        self._interval = heartbeat_interval(timeout_seconds, world_size)
        self._recent_oom_kill_counts = deque([_count_oom_kills()], maxlen=_RECENT_INTERVALS)
        #: Why the monitor has killed the workers, if it has.
        self.diagnosis: str | None = None

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Monitor the workers from a thread for as long as the block runs."""
        done = threading.Event()
        thread = threading.Thread(target=self._monitor, args=(done,), daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def saw_recent_oom_kill(self) -> bool:
        """Return whether the OOM killer has ended any process on this machine in the last few intervals."""
        return _count_oom_kills() > self._recent_oom_kill_counts[0]

    def _monitor(self, done: threading.Event) -> None:
        """Poll the heartbeats until `done` is set, and kill the workers if no heartbeat changes for too long.

        Time counts as silent only once training has begun, and while the folder is writable. Otherwise unchanged
        heartbeats do not prove that the workers are frozen.
        """
        previous = read_heartbeats(self._folder)
        silent_seconds = 0.0

        while not done.wait(self._interval):
            self._recent_oom_kill_counts.append(_count_oom_kills())

            heartbeats = read_heartbeats(self._folder)
            is_training = any(heartbeat.is_training for heartbeat in heartbeats.values())
            if heartbeats == previous and is_training and is_writable(self._folder):
                silent_seconds += self._interval
            else:
                silent_seconds = 0.0
            previous = heartbeats

            if silent_seconds >= self._timeout_seconds - _MARGIN_INTERVALS * self._interval:
                symptom = (
                    f"no rank has sent a heartbeat for nearly backend.timeout_seconds, {self._timeout_seconds:g} s"
                )
                self.diagnosis = diagnose(before=heartbeats, after=heartbeats, symptom=symptom)
                signal_workers(signal.SIGKILL)
                return


def _count_oom_kills() -> int:
    """Return how many processes the Linux OOM killer has ended since boot, or 0 on another system."""
    with contextlib.suppress(OSError), open("/proc/vmstat", encoding="ascii") as counters:
        for line in counters:
            name, _, count = line.partition(" ")
            if name == "oom_kill":
                return int(count)
    return 0
