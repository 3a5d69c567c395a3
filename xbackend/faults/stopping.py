"""Requests to stop: signals, the time limit, and a rendered script's word. A run obeys them between updates."""

import contextlib
import os
import signal
import time
from pathlib import Path
from types import FrameType

#: Slurm warns with SIGUSR1.
SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)
TIME_LIMIT = "train.max_minutes"
#: Ranks agree on a reason by its place here.
REASONS = (None, TIME_LIMIT, *(number.name for number in SIGNALS))
#: Names a file in which a rendered script and its workers write each other lines, since launchers pass on neither
#: signals nor exit statuses faithfully: `training` and `exit STATUS` from a worker, `stop SIGNAL` from the script.
SCRIPT_FILE = "XB_STATUS"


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


class StopRequest:
    """Once there is one, the signals no longer end this process. A repeated one means no more than the first."""

    def __init__(self, deadline: float | None, listens_to_script: bool) -> None:
        """`deadline` is as `time.time()` counts."""
        self._deadline = deadline
        self._signal: str | None = None
        for number in heeded_signals():
            signal.signal(number, self._receive)
        self._script = Path(os.environ[SCRIPT_FILE]) if listens_to_script and tell_script("training") else None

    def _receive(self, number: int, _: FrameType | None) -> None:
        self._signal = self._signal or signal.Signals(number).name

    @property
    def reason(self) -> str | None:
        """As this rank sees it."""
        is_late = self._deadline is not None and time.time() >= self._deadline
        return self._signal or self._from_script() or (TIME_LIMIT if is_late else None)

    def _from_script(self) -> str | None:
        with contextlib.suppress(OSError):
            words = self._script.read_text("ascii", "replace").split() if self._script else ()
            return next((word for word in words if word in REASONS), None)
        return None
