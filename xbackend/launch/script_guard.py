"""`python -m xbackend.launch.script_guard SCRIPT LAUNCHER SIGNAL`: what a rendered script leaves on guard.

A script that is killed cannot stop its launcher, and a launcher that is killed cannot stop its workers. The guard
outlives both. When either has gone, it ends what is left of the run on this node.
"""

import contextlib
import os
import signal
import sys
import time

import psutil

from xbackend.faults.stopping import SCRIPT_FILE
from xbackend.launch.lifeline import is_alive

_POLL_SECONDS = 0.2
#: srun needs a moment to end its tasks on the other nodes.
_GRACE_SECONDS = 5


def guard(script_id: int, launcher_id: int, stop: signal.Signals) -> None:
    """The script is this process's parent. The launcher leads a process group of its own."""
    with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):
        launcher = psutil.Process(launcher_id)
        while os.getppid() == script_id and is_alive(launcher):
            time.sleep(_POLL_SECONDS)
        os.killpg(launcher_id, stop)
        deadline = time.monotonic() + _GRACE_SECONDS
        while is_alive(launcher) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(launcher_id, signal.SIGKILL)
    _kill_workers()


def _kill_workers() -> None:
    """Most launchers give each worker a session of its own. The script's status file marks those that are ours."""
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            is_worker = "env:XB_JOB" in process.cmdline()
            if is_worker and process.environ().get(SCRIPT_FILE) == os.environ[SCRIPT_FILE]:
                process.kill()


if __name__ == "__main__":
    guard(int(sys.argv[1]), int(sys.argv[2]), signal.Signals[f"SIG{sys.argv[3].removeprefix('SIG')}"])
