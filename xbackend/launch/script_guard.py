"""`python -m xbackend.launch.script_guard SCRIPT_PID LAUNCHER_PID SIGNAL`: clean up after a killed launch script.

A script that `xb render` wrote starts this guard beside its launcher (such as torchrun). A script that is killed cannot
stop its launcher, and a launcher that is killed cannot stop its workers. When either has gone, the guard waits for any
checkpoint that is being saved, and then ends the run's remaining processes on this node.

The workers report their state, such as that they are saving, in a status file whose path is in `STATUS_FILE_VARIABLE`.
"""

import contextlib
import os
import signal
import sys
import time

import psutil

from xbackend.faults.status_file import STATUS_FILE_VARIABLE, read_script_status
from xbackend.launch.lifeline import is_alive

_POLL_SECONDS = 0.2
#: The time that a launcher has to end before it is killed. srun needs a moment to end its tasks on the other nodes.
_LAUNCHER_GRACE_SECONDS = 5
#: A signal to every process may reach the workers this much later than the launcher.
_SIGNAL_DELAY_SECONDS = 1
#: A rendered script passes its job to the workers with this argument.
_WORKER_ARGUMENT = "env:XB_JOB"


def guard(script_pid: int, launcher_pid: int, stop_signal: signal.Signals) -> None:
    """Wait until the script or the launcher has gone, and then end the launcher and the workers.

    The script must be this process's parent, and the launcher must lead a process group of its own. `stop_signal` is
    the signal on which this launcher ends its workers.
    """
    with contextlib.suppress(psutil.NoSuchProcess):
        launcher = psutil.Process(launcher_pid)
        while os.getppid() == script_pid and is_alive(launcher):
            time.sleep(_POLL_SECONDS)

    _wait_for_save()
    _end_launcher(launcher_pid, stop_signal)

    for worker in _find_workers():
        with contextlib.suppress(psutil.Error):
            worker.kill()


def _wait_for_save() -> None:
    """Give workers that have been asked to stop up to the job's timeout to finish their update, save and exit."""
    started = time.monotonic()
    workers = _find_workers()
    while workers:
        status = read_script_status()
        waited_seconds = time.monotonic() - started
        if status.is_abandoned or waited_seconds >= status.timeout_seconds:
            return

        is_saving = status.stop_signal or any(worker.pid in status.saving_workers for worker in workers)
        if not is_saving and waited_seconds >= _SIGNAL_DELAY_SECONDS:
            return

        time.sleep(_POLL_SECONDS)
        workers = [worker for worker in workers if is_alive(worker)]


def _end_launcher(launcher_pid: int, stop_signal: signal.Signals) -> None:
    """Send the launcher's process group `stop_signal`, and kill what is left of the group after a grace period."""
    with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):
        launcher = psutil.Process(launcher_pid)
        os.killpg(launcher_pid, stop_signal)
        deadline = time.monotonic() + _LAUNCHER_GRACE_SECONDS
        while is_alive(launcher) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)

    with contextlib.suppress(ProcessLookupError):
        os.killpg(launcher_pid, signal.SIGKILL)


def _find_workers() -> list[psutil.Process]:
    """Return the script's workers on this node.

    Most launchers give each worker a session of its own, so the workers are recognised by the script's status file,
    whose path is in their environment.
    """
    workers = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if _WORKER_ARGUMENT not in process.cmdline():
                continue
            if process.environ().get(STATUS_FILE_VARIABLE) == os.environ[STATUS_FILE_VARIABLE]:
                workers.append(process)
    return workers


def main() -> None:
    signal_name = "SIG" + sys.argv[3].removeprefix("SIG")
    guard(script_pid=int(sys.argv[1]), launcher_pid=int(sys.argv[2]), stop_signal=signal.Signals[signal_name])


if __name__ == "__main__":
    main()
