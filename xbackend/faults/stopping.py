"""Requests to stop: signals, the time limit, and a rendered script's word. A run obeys them between updates."""

import contextlib
import os
import signal
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType

#: Slurm warns with SIGUSR1.
SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)
TIME_LIMIT = "train.max_minutes"
#: Ranks agree on a reason by its place here.
REASONS = (None, TIME_LIMIT, *(number.name for number in SIGNALS))
#: Names a file in which a rendered script and its workers write each other lines, since launchers pass on neither
#: signals nor exit statuses faithfully. A worker writes `training TIMEOUT`, `saving PID` and `exit STATUS`, and the
#: script `stop SIGNAL` and `abandon`.
SCRIPT_FILE = "XB_STATUS"
#: Once this process has been signalled to stop: the seconds that it may take to save.
_own_save_seconds: list[float] = []


def heeded_signals() -> list[signal.Signals]:
    """Under nohup, a closed terminal is no reason to stop."""
    return [number for number in SIGNALS if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN]


def tell_script(line: str) -> bool:
    """Whether a script has started this process, and has been told."""
    with contextlib.suppress(KeyError, OSError):
        with open(os.environ[SCRIPT_FILE], "a", encoding="ascii") as file:
            file.write(f"{line}\n")
        return True
    return False


@dataclass
class ScriptStatus:
    """What a rendered script and its workers have written so far."""

    #: The job's `backend.timeout_seconds`, or 0 until it trains.
    timeout_seconds: float = 0.0
    #: The signal for which the script has asked its workers to stop.
    stop_signal: str | None = None
    #: The ids of the workers that have had a signal themselves.
    saving_workers: set[int] = field(default_factory=set)
    #: After a second Ctrl-C, nothing waits for a save.
    is_abandoned: bool = False


def read_script_status() -> ScriptStatus:
    """Empty where no script has started this process."""
    status = ScriptStatus()
    try:
        lines = Path(os.environ[SCRIPT_FILE]).read_text("ascii", "replace").splitlines()
    except (KeyError, OSError):
        return status
    for line in lines:
        word, _, value = line.partition(" ")
        with contextlib.suppress(ValueError):  # Appends from several nodes can tear a line.
            if word == "training":
                status.timeout_seconds = float(value)
            elif word == "stop" and value in REASONS:
                status.stop_signal = status.stop_signal or value
            elif word == "saving":
                status.saving_workers.add(int(value))
            elif word == "abandon":
                status.is_abandoned = True
    return status


def announce_save(timeout_seconds: float) -> None:
    """This process has had a stop signal. The same signal may end its launcher, and must not cost the save."""
    if not _own_save_seconds:
        _own_save_seconds.append(timeout_seconds)
        tell_script(f"saving {os.getpid()}")


def seconds_to_save() -> float:
    """How long this process may outlive its launcher: 0 unless it has been asked to stop and save."""
    status = read_script_status()
    if status.is_abandoned:
        return 0.0
    if _own_save_seconds:
        return _own_save_seconds[0]
    return status.timeout_seconds if status.stop_signal else 0.0


class StopRequest:
    """Once there is one, the signals no longer end this process. A repeated one means no more than the first."""

    def __init__(self, deadline: float | None, *, timeout_seconds: float, listens_to_script: bool) -> None:
        """`deadline` is as `time.time()` counts."""
        self._deadline = deadline
        self._signal: str | None = None
        for number in heeded_signals():
            signal.signal(number, self._receive)
        self._announce_signals(timeout_seconds)
        self._listens_to_script = listens_to_script and tell_script(f"training {timeout_seconds}")

    @staticmethod
    def _announce_signals(timeout_seconds: float) -> None:
        """From a thread, since a handler does not run while the main thread is in a kernel or a collective."""
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))  # A child's signals are not this one's.

        def listen() -> None:
            while os.read(reader, 1)[0] not in SIGNALS:
                pass
            announce_save(timeout_seconds)

        threading.Thread(target=listen, name="signals", daemon=True).start()

    def _receive(self, number: int, _: FrameType | None) -> None:
        self._signal = self._signal or signal.Signals(number).name

    @property
    def reason(self) -> str | None:
        """As this rank sees it."""
        is_late = self._deadline is not None and time.time() >= self._deadline
        return self._signal or self._from_script() or (TIME_LIMIT if is_late else None)

    def _from_script(self) -> str | None:
        return read_script_status().stop_signal if self._listens_to_script else None
