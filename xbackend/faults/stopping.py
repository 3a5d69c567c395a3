"""Detect requests to stop training: a signal, the time limit, or a request from a launch script from `xb render`.

The training loop checks `StopRequest.reason` between updates, and then saves a checkpoint and exits.
"""

import os
import signal
import threading
import time
from types import FrameType

from xbackend.faults.status_file import announce_save, append_to_status_file, read_script_status
from xbackend.faults.stop_reasons import STOP_SIGNALS, TIME_LIMIT, list_stop_signals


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
            listens_to_script: Whether this rank is the one on its node that reads the launch script's status file.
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
