"""Lock a run's output folder, so that two runs cannot write to it at once.

This calls `flock` directly instead of using filelock, because the holder writes its process id and host into the locked
file, for the other run's error message.
"""

import contextlib
import fcntl
import os
import re
import socket
from collections.abc import Iterator
from typing import BinaryIO

from xbackend.errors import InputError
from xbackend.messages import note
from xbackend.rundir.folder import RunFolder

#: The line that the holder of a lock writes into the lock file.
_HOLDER = re.compile(rb"process [0-9]+ on [!-~]+")
_MAX_HOLDER_BYTES = 1000


@contextlib.contextmanager
def lock_run_folder(folder: RunFolder) -> Iterator[None]:
    """Create the folder and hold its lock. Raises InputError if another run holds the lock.

    The operating system releases the lock when the process ends, however it ends. On a file system without locks,
    the run goes on with a note.
    """
    try:
        folder.path.mkdir(parents=True, exist_ok=True)
        lock_file = (folder.path / ".lock").open("a+b", buffering=0)
    except OSError as error:
        raise InputError(f"cannot make the folder {folder.path}: {error.strerror}. Use another --output.") from None

    with lock_file:
        try:
            fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _in_use_error(folder, lock_file) from None
        except OSError:
            note(f"{folder.path} cannot be locked on its file system, so do not start a second run in it")

        with contextlib.suppress(OSError):  # On a full disk, the lock works without the holder's name.
            lock_file.truncate(0)
            lock_file.write(f"process {os.getpid()} on {socket.gethostname()}\n".encode())
        yield


def _in_use_error(folder: RunFolder, lock_file: BinaryIO) -> InputError:
    """Return the error for a folder that is locked, with the holder's name if the lock file has one."""
    problem = f"another run is using {folder.path}"

    lock_file.seek(0)
    holder = _HOLDER.match(lock_file.read(_MAX_HOLDER_BYTES))
    if holder:
        problem += f": {holder[0].decode()}"

    return InputError(f"{problem}. Wait for it, end it, or use another --output.")
