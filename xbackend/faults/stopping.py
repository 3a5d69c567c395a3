"""Detect requests to stop training: a signal, the time limit, or a request from the launch script.

The training loop checks `StopRequest.reason` between updates, and then saves a checkpoint and exits.

Launchers such as torchrun do not reliably forward signals or exit statuses. So a rendered script, which is a launch
script from `xb render`, and its workers communicate by appending these lines to a shared status file:

    training TIMEOUT   from a worker: training begins, and a stop may take this many seconds
    saving PID         from a worker: this process has received a stop signal itself
    exit STATUS        from a worker: the script is to exit with this status
    stop SIGNAL        from the script: finish the update, save and end
    abandon            from the script: end without waiting for a save
"""

import contextlib
import os
import signal
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType

#: The signals that stop a run. Slurm warns of its time limit with SIGUSR1.
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)
#: The stop reason for a run that has reached its time limit. The other reasons are the names of signals.
TIME_LIMIT = "train.max_minutes"
#: Every reason to stop, after None for no reason. Ranks agree on a reason by its index here.
STOP_REASONS = (None, TIME_LIMIT, *[number.name for number in STOP_SIGNALS])
#: The environment variable that holds the path of the status file.
STATUS_FILE_VARIABLE = "XB_STATUS"

#: The seconds that this process may take to save. None until it has received a stop signal itself.
_own_save_seconds: float | None = None


def list_stop_signals() -> list[signal.Signals]:
    """Return the signals that stop this process. SIGHUP is left out if it is ignored, as it is under nohup."""
    heeded: list[signal.Signals] = list(STOP_SIGNALS)
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        heeded.remove(signal.SIGHUP)
    return heeded


def append_to_status_file(line: str) -> bool:
    """Append `line` to the status file. Return False if no rendered script started this process, or writing failed."""
    try:
        with open(os.environ[STATUS_FILE_VARIABLE], "a", encoding="ascii") as file:
            file.write(f"{line}\n")
    except (KeyError, OSError):
        return False
    return True


@dataclass
class ScriptStatus:
    """What a rendered script and its workers have written to their status file so far."""

    #: The job's `backend.timeout_seconds`, or 0 until training begins.
    timeout_seconds: float = 0.0
    #: The signal for which the script has asked its workers to stop.
    stop_signal: str | None = None
    #: The process ids of the workers that have received a signal themselves.
    saving_workers: set[int] = field(default_factory=set)
    #: Whether the script no longer waits for a save, as after a second Ctrl-C.
    is_abandoned: bool = False


def read_script_status() -> ScriptStatus:
    """Read the status file. The result is empty if no rendered script has started this process."""
    status = ScriptStatus()
    try:
        text = Path(os.environ[STATUS_FILE_VARIABLE]).read_text(encoding="ascii", errors="replace")
    except (KeyError, OSError):
        return status

    for line in text.splitlines():
        keyword, _, value = line.partition(" ")
        with contextlib.suppress(ValueError):  # Appends from several nodes can corrupt a line.
            if keyword == "training":
                status.timeout_seconds = float(value)
            elif keyword == "stop" and value in STOP_REASONS:
                status.stop_signal = status.stop_signal or value
            elif keyword == "saving":
                status.saving_workers.add(int(value))
            elif keyword == "abandon":
                status.is_abandoned = True
    return status


def announce_save(timeout_seconds: float) -> None:
    """Record that this process has received a stop signal, and needs up to `timeout_seconds` to save.

    The same signal may end the launcher. Without this record, the workers would then be ended too, before they save.
    """
    global _own_save_seconds
    if _own_save_seconds is None:
        _own_save_seconds = timeout_seconds
        append_to_status_file(f"saving {os.getpid()}")


def get_save_grace_seconds() -> float:
    """Return how long this process may outlive its launcher, which is 0 unless it has been asked to stop and save."""
    status = read_script_status()
    if status.is_abandoned:
        return 0.0
    if _own_save_seconds is not None:
        return _own_save_seconds
    if status.stop_signal:
        return status.timeout_seconds
    return 0.0


class StopRequest:
    """Tells the training loop whether this rank has been asked to stop.

    Creating one installs signal handlers, so that the stop signals no longer end the process. Only the first signal has
    an effect.
    """

    def __init__(self, deadline: float | None, *, timeout_seconds: float, listens_to_script: bool) -> None:
        """Begin to listen for requests to stop.

        Args:
            deadline: The `time.time()` at which the job's time limit runs out, if it has one.
            timeout_seconds: How long finishing the update and saving may take.
            listens_to_script: Whether this rank is the one on its node that reads a rendered script's status file.
        """
        self._deadline = deadline
        self._first_signal: str | None = None

        for number in list_stop_signals():
            signal.signal(number, self._handle_signal)
        _announce_save_on_signal(timeout_seconds)

        self._listens_to_script = False
        if listens_to_script:
            self._listens_to_script = append_to_status_file(f"training {timeout_seconds}")

    @property
    def reason(self) -> str | None:
        """The reason to stop that this rank knows of, as one of `STOP_REASONS`. Other ranks may not know of it yet."""
        if self._first_signal:
            return self._first_signal

        if self._listens_to_script:
            script_signal = read_script_status().stop_signal
            if script_signal:
                return script_signal

        if self._deadline is not None and time.time() >= self._deadline:
            return TIME_LIMIT
        return None

    def _handle_signal(self, number: int, _frame: FrameType | None) -> None:
        if self._first_signal is None:
            self._first_signal = signal.Signals(number).name


def _announce_save_on_signal(timeout_seconds: float) -> None:
    """Start a thread that announces a save as soon as a stop signal arrives.

    A signal handler would be too late, since Python runs none while the main thread is in a kernel or a collective.
    The interpreter does, however, write each signal's number to the wake-up descriptor at once.
    """
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))  # A child's signals are not this process's.

    def wait_for_stop_signal() -> None:
        while True:
            number = os.read(reader, 1)[0]
            if number in STOP_SIGNALS:
                announce_save(timeout_seconds)
                return

    threading.Thread(target=wait_for_stop_signal, name="signals", daemon=True).start()
