"""Send a worker's error through a pipe to the `xb` process that started it, which prints one error for the job."""

import time
from dataclasses import dataclass
from multiprocessing.connection import Connection

from xbackend.errors import InputError, RunError

#: In a worker that `xb` itself started, this holds the pipe to its parent. Under a launcher it stays empty.
_pipes_to_parent: list[Connection] = []


@dataclass(frozen=True)
class WorkerFailure:
    """A worker's error. Ranks fail in a cascade, so the parent reports the one with the earliest time."""

    #: The `time.monotonic()` at which the error was sent.
    when: float
    error: InputError | RunError


def connect_to_parent(pipe: Connection) -> None:
    """Make `pipe` the place where this worker's errors go."""
    _pipes_to_parent.append(pipe)


def tell_parent(error: InputError | RunError) -> bool:
    """Send `error` to the parent process. Return False if a launcher started this worker, so that there is none."""
    for pipe in _pipes_to_parent:
        pipe.send(WorkerFailure(time.monotonic(), error))
    return bool(_pipes_to_parent)
