"""Undoing torchrun's limit of one thread per worker, under which an offloaded optimizer would get a single core."""

import os

import psutil

_THREADS_VARIABLE = "OMP_NUM_THREADS"
#: torchrun sets this variable for its workers, and does not have it itself.
_WORKER_VARIABLE = "TORCHELASTIC_RUN_ID"


def drop_torchruns_thread_limit() -> None:
    """Unset OMP_NUM_THREADS if torchrun, and not the user, has set it to 1. Call this before torch is imported.

    The workers then share out the cores, as they do under `xb train` alone.
    """
    if _WORKER_VARIABLE not in os.environ or os.environ.get(_THREADS_VARIABLE) != "1":
        return

    torchrun_variables = _read_torchrun_environment()
    if torchrun_variables is None:
        return  # Who set the limit is unknown, so it stays.
    if _THREADS_VARIABLE not in torchrun_variables:
        del os.environ[_THREADS_VARIABLE]


def _read_torchrun_environment() -> dict[str, str] | None:
    """Return the initial environment of torchrun, or None if it cannot be read.

    torchrun is taken to be the nearest ancestor process that does not have `_WORKER_VARIABLE`.
    """
    try:
        for ancestor in psutil.Process().parents():
            variables: dict[str, str] = ancestor.environ()
            if _WORKER_VARIABLE not in variables:
                return variables
    except psutil.Error:
        return None
    return None
