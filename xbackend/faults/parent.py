"""Send a worker's error through a pipe to the `xb` process that started it, which prints one error for the job."""

import time
from dataclasses import dataclass
from multiprocessing.connection import Connection

from xbackend.errors import InputError, RunError

#: The pipe to the parent of a worker that `xb` itself started. None under a launcher.
_pipe_to_parent: Connection | None = None


@dataclass(frozen=True)
class WorkerFailure:
    """A worker's error. Ranks fail in a cascade, so the parent reports the one with the earliest time."""

    #: The `time.monotonic()` at which the error was sent.
    sent_at: float
    error: InputError | RunError


def connect_to_parent(pipe: Connection) -> None:
    """Send this worker's errors through `pipe` from now on."""
    global _pipe_to_parent
    _pipe_to_parent = pipe


def send_error_to_parent(error: InputError | RunError) -> bool:
    """Send `error` to the parent process. Return False if a launcher started this worker, so that there is none."""
    if _pipe_to_parent is None:
        return False
    _pipe_to_parent.send(WorkerFailure(time.monotonic(), error))
    return True
