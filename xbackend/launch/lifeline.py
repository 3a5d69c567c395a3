"""Make a worker exit when its launcher (such as torchrun) dies, so that no orphaned worker keeps holding a device.

A worker that has received a stop signal first gets time to save a checkpoint, because the same signal often kills the
launcher.
"""

import contextlib
import os
import threading
import time
from pathlib import PurePath

import psutil

from xbackend import messages
from xbackend.faults.status_file import STATUS_FILE_VARIABLE, get_save_grace_seconds

_POLL_SECONDS = 0.5
#: The program and module names of launchers that normally keep running for as long as their workers do.
_LAUNCHER_PROGRAMS = {
    "torchrun",
    "torch.distributed.run",
    "torch.distributed.launch",
    "deepspeed",
    "ds",
    "deepspeed.launcher.launch",
    "deepspeed.launcher.runner",
    "accelerate",
    "accelerate-launch",
    "accelerate.commands.launch",
    "paddle.distributed.launch",
    "fleetrun",
}
#: msrun leaves its workers behind on purpose, unless it has one of these options.
_MSRUN_JOIN_OPTIONS = ("--join=true", "--join true")


def end_with_launcher() -> None:
    """Start a thread that ends this process once its launcher has ended.

    Without a launcher this does nothing, since a shell may close and leave a run going.
    """
    launchers = _find_launchers()
    if launchers:
        threading.Thread(target=_exit_after_any, args=(launchers,), daemon=True).start()


def is_alive(process: psutil.Process) -> bool:
    """Return whether the process is running. A zombie, which has died but is still listed, is not.

    This avoids psutil's `is_running`, which compares start times, and so may go wrong when the system's clock is set.
    """
    try:
        return bool(process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


def _find_launchers() -> list[psutil.Process]:
    """Return the launchers among this process's ancestors.

    There can be several, since DeepSpeed's launcher is two processes, and there can be wrapper processes in between.
    """
    launchers = []
    with contextlib.suppress(psutil.Error):
        ancestors = psutil.Process().parents()
        if ancestors and _environment_shows_launcher(parent=ancestors[0]):
            launchers.append(ancestors[0])
        for ancestor in ancestors:
            if _is_launcher_command(ancestor.cmdline()):
                launchers.append(ancestor)
    return launchers


def _environment_shows_launcher(parent: psutil.Process) -> bool:
    """Return whether this process's environment shows its parent to be a launcher, whatever the parent is called."""
    if STATUS_FILE_VARIABLE in os.environ:
        return True  # A rendered script has started the parent, which may be a launcher of the user's own.
    # Any Python program may call torchrun's code.
    return "TORCHELASTIC_RUN_ID" in os.environ and _is_python_command(parent.cmdline())


def _is_python_command(command: list[str]) -> bool:
    if not command:
        return False
    return PurePath(command[0]).name.startswith("python")


def _is_launcher_command(command: list[str]) -> bool:
    """Return whether a command line runs a known launcher. Each is a Python program: `python [-u] [-m] PROGRAM ...`."""
    if not _is_python_command(command):
        return False

    operands = [word for word in command[1:] if not word.startswith("-")]
    if not operands:
        return False

    program = PurePath(operands[0]).name
    if program == "msrun":
        command_line = " ".join(command).lower()
        return any(option in command_line for option in _MSRUN_JOIN_OPTIONS)
    return program in _LAUNCHER_PROGRAMS


def _exit_after_any(launchers: list[psutil.Process]) -> None:
    """Wait until one of the launchers has ended, allow time for a save that is under way, and end this process."""
    while all(is_alive(launcher) for launcher in launchers):
        time.sleep(_POLL_SECONDS)
    launcher_end_time = time.monotonic()

    time.sleep(_POLL_SECONDS)  # A signal to every process may reach the launcher first.
    while time.monotonic() - launcher_end_time < get_save_grace_seconds():
        time.sleep(_POLL_SECONDS)

    try:
        messages.error("the launcher has ended, so its workers end too. The checkpoints are intact.")
    finally:
        os._exit(1)  # An orderly exit would wait for collectives that can no longer finish.
