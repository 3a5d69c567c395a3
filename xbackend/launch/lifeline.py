"""A worker ends with the launcher that started it, even one that was killed before it could pass the word on.

A worker that has been asked to stop saves first, since launchers die of the signals that stop a run.
"""

import contextlib
import os
import threading
import time
from pathlib import PurePath

import psutil

from xbackend.faults.stopping import SCRIPT_FILE, seconds_to_save
from xbackend.messages import error

_POLL_SECONDS = 0.5
#: Launchers that stay for as long as their workers, as a command line names them.
_LAUNCHERS = frozenset(
    (
        *("torchrun", "torch.distributed.run", "torch.distributed.launch"),
        *("deepspeed", "ds", "deepspeed.launcher.launch", "deepspeed.launcher.runner"),
        *("accelerate", "accelerate-launch", "accelerate.commands.launch"),
        *("paddle.distributed.launch", "fleetrun"),
    )
)
#: msrun leaves its workers behind on purpose, unless it is told to join them.
_MSRUN_JOINS = ("--join=true", "--join true")


def end_with_launcher() -> None:
    """Does nothing where no launcher has started this process: a shell may close, and leave a run going."""
    launchers = _launchers()
    if launchers:
        threading.Thread(target=_watch, args=(launchers,), daemon=True).start()


def _launchers() -> list[psutil.Process]:
    """The launchers among this process's ancestors. DeepSpeed's is two processes, and a wrapper may stand between."""
    found = []
    with contextlib.suppress(psutil.Error):
        ancestors = psutil.Process().parents()
        if ancestors and _is_unnamed_launcher(ancestors[0]):
            found.append(ancestors[0])
        for ancestor in ancestors:
            if _is_launcher(ancestor.cmdline()):
                found.append(ancestor)
    return found


def _is_unnamed_launcher(parent: psutil.Process) -> bool:
    """A rendered script may use a launcher of the user's, and any Python program may call torchrun's own code."""
    return SCRIPT_FILE in os.environ or ("TORCHELASTIC_RUN_ID" in os.environ and _is_python(parent.cmdline()))


def _is_python(command: list[str]) -> bool:
    return bool(command) and PurePath(command[0]).name.startswith("python")


def _is_launcher(command: list[str]) -> bool:
    """Every launcher is a Python program: `python [-u] [-m] PROGRAM ...`."""
    if not _is_python(command):
        return False
    program = next((PurePath(word).name for word in command[1:] if not word.startswith("-")), "")
    if program == "msrun":
        return any(option in " ".join(command).lower() for option in _MSRUN_JOINS)
    return program in _LAUNCHERS


def is_alive(process: psutil.Process) -> bool:
    """A process that has died stays listed until its parent asks for its status.

    This avoids `is_running`, which compares start times, and so may go wrong when the system's clock is set.
    """
    try:
        return bool(process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


def _watch(launchers: list[psutil.Process]) -> None:
    while all(is_alive(launcher) for launcher in launchers):
        time.sleep(_POLL_SECONDS)
    ended = time.monotonic()
    time.sleep(_POLL_SECONDS)  # A signal to every process may reach the launcher first.
    while time.monotonic() - ended < seconds_to_save():
        time.sleep(_POLL_SECONDS)
    try:
        error("the launcher has ended, so its workers end too. The checkpoints are whole.")
    finally:
        os._exit(1)  # An orderly exit would wait for collectives that can no longer finish.
