"""`python -m xbackend.launch.script_guard SCRIPT LAUNCHER SIGNAL`: what a rendered script leaves on guard.

A script that is killed cannot stop its launcher, and a launcher that is killed cannot stop its workers. The guard
outlives both. When either has gone, it ends what is left of the run on this node, once any stop has been saved.
"""

import contextlib
import os
import signal
import sys
import time

import psutil

from xbackend.faults.stopping import SCRIPT_FILE, read_script_status
from xbackend.launch.lifeline import is_alive

_POLL_SECONDS = 0.2
#: srun needs a moment to end its tasks on the other nodes.
_GRACE_SECONDS = 5
#: A signal to every process may reach the workers this much later than the launcher.
_SIGNAL_SECONDS = 1


def guard(script_id: int, launcher_id: int, stop: signal.Signals) -> None:
    """The script is this process's parent. The launcher leads a process group of its own."""
    with contextlib.suppress(psutil.NoSuchProcess):
        launcher = psutil.Process(launcher_id)
        while os.getppid() == script_id and is_alive(launcher):
            time.sleep(_POLL_SECONDS)
    _await_save()
    with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):
        launcher = psutil.Process(launcher_id)
        os.killpg(launcher_id, stop)
        deadline = time.monotonic() + _GRACE_SECONDS
        while is_alive(launcher) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(launcher_id, signal.SIGKILL)
    for worker in _workers():
        with contextlib.suppress(psutil.Error):
            worker.kill()


def _await_save() -> None:
    """Workers that have been asked to stop have the job's timeout to finish their update and save."""
    started = time.monotonic()
    workers = _workers()
    while workers:
        status = read_script_status()
        waited = time.monotonic() - started
        if status.is_abandoned or waited >= status.timeout_seconds:
            return
        is_saving = status.stop_signal or any(worker.pid in status.saving_workers for worker in workers)
        if not is_saving and waited >= _SIGNAL_SECONDS:
            return
        time.sleep(_POLL_SECONDS)
        workers = [worker for worker in workers if is_alive(worker)]


def _workers() -> list[psutil.Process]:
    """Most launchers give each worker a session of its own. The script's status file marks those that are ours."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            is_worker = "env:XB_JOB" in process.cmdline()
            if is_worker and process.environ().get(SCRIPT_FILE) == os.environ[SCRIPT_FILE]:
                found.append(process)
    return found


if __name__ == "__main__":
    guard(int(sys.argv[1]), int(sys.argv[2]), signal.Signals[f"SIG{sys.argv[3].removeprefix('SIG')}"])
