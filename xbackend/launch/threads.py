"""Undoing torchrun's limit of one thread per worker, under which an offloaded optimizer would get a single core."""

import os

import psutil

_THREADS = "OMP_NUM_THREADS"
#: torchrun gives this to its workers, and does not have it itself.
_MARK_OF_A_WORKER = "TORCHELASTIC_RUN_ID"


def drop_torchruns_thread_limit() -> None:
    """The workers then share out the cores, as under `xb train` alone. Call it before torch is imported.

    A limit that the user has set stays: then torchrun was started with it too.
    """
    if _MARK_OF_A_WORKER not in os.environ or os.environ.get(_THREADS) != "1":
        return
    try:
        for ancestor in psutil.Process().parents():
            started_with = ancestor.environ()
            if _MARK_OF_A_WORKER not in started_with:
                if _THREADS not in started_with:
                    del os.environ[_THREADS]
                return
    except psutil.Error:
        return  # Who set the limit is unknown, so it stays.
