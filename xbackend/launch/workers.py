"""Starting workers on this machine, and ending them all when one fails."""

import contextlib
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import psutil

from xbackend.errors import InputError, RankError, RunError
from xbackend.faults.parent import WorkerFailure, connect_to_parent, tell_parent
from xbackend.faults.stopping import SIGNALS
from xbackend.launch.processes import start_process
from xbackend.libraries.extensions import hide_extensions
from xbackend.ranks import RankInfo
from xbackend.spec.registry import load_object

#: Ranks fail in a cascade. This is how long the first cause has to arrive.
_GRACE_SECONDS = 0.5
#: The workers of the present call.
_started: list[BaseProcess] = []


class RankLost(RankError):
    """A worker ended without a word. A negative status is a signal."""

    def __init__(self, rank: int, status: int) -> None:
        how = f"exited with status {status}" if status >= 0 else f"was killed by {signal.Signals(-status).name}"
        super().__init__(f"rank {rank} {how}.")
        self.rank, self.status = rank, status


def run_workers(count: int, function: str, *arguments: Any, timeout: float | None = None) -> list[Any]:
    """Call `function` (`module:name`) as `function(placement, *arguments)` in `count` processes.

    Returns each rank's result, or raises the error of the rank that failed first.
    """
    # As bytes, so that a worker imports the arguments' modules only once it has set itself up.
    call = pickle.dumps((function, arguments))
    with tempfile.TemporaryDirectory(prefix="xb-rendezvous-") as folder:
        rendezvous = (Path(folder) / "store").as_uri()
        processes, pipes = _started, []
        try:
            for rank in range(count):
                receiver, sender = multiprocessing.Pipe(duplex=False)
                rank_info = RankInfo(rank, count, rank, count, rendezvous)
                processes.append(start_process(_work, rank_info, call, dict(os.environ), sender))
                sender.close()
                pipes.append(receiver)
            results = _collect(processes, pipes, timeout)
            for started in processes:
                started.join(10 * _GRACE_SECONDS)
            return results
        finally:
            _end(processes)
            processes.clear()


def signal_workers(number: int) -> bool:
    """Whether there are any. It goes by their ids: multiprocessing would read exit statuses under `run_workers`."""
    ids = [process.pid for process in _started if process.pid]
    for pid in ids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)
    return bool(ids)


def _collect(processes: Sequence[BaseProcess], pipes: Sequence[Any], timeout: float | None) -> list[Any]:
    deadline = None if timeout is None else time.monotonic() + timeout
    results: dict[int, Any] = {}
    failures: list[WorkerFailure] = []
    while waiting := [pipe for rank, pipe in enumerate(pipes) if rank not in results]:
        ready = wait(waiting, None if deadline is None else max(deadline - time.monotonic(), 0))
        if not ready:
            break
        for rank in map(pipes.index, ready):
            try:
                results[rank] = pipes[rank].recv()
            except EOFError:
                # It said nothing, so it was killed, and the errors of the others only follow from that.
                processes[rank].join()
                results[rank] = WorkerFailure(0.0, RankLost(rank, processes[rank].exitcode or 0))
            if isinstance(results[rank], WorkerFailure):
                deadline = deadline if failures else time.monotonic() + _GRACE_SECONDS
                failures.append(results[rank])
    if failures:
        raise min(failures, key=lambda failure: failure.when).error
    if len(results) < len(pipes):
        raise RunError(f"the workers did not finish within {timeout} s")
    return [results[rank] for rank in range(len(pipes))]


def _end(processes: Sequence[BaseProcess]) -> None:
    """With what they have started. SIGTERM would only ask a worker to finish its update."""
    for process in filter(BaseProcess.is_alive, processes):
        with contextlib.suppress(psutil.Error):
            worker = psutil.Process(process.pid)
            for doomed in (worker, *worker.children(recursive=True)):
                with contextlib.suppress(psutil.Error):
                    doomed.kill()
    for process in processes:
        process.kill()
        process.join()


def _work(rank_info: RankInfo, call: bytes, variables: dict[str, str], pipe: Connection) -> None:
    # The fork server's environment is as old as the server.
    os.environ.clear()
    os.environ.update(variables, LOCAL_RANK=str(rank_info.local_rank))
    # Ctrl-C reaches every process of the terminal. The parent answers it for all.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
    connect_to_parent(pipe)
    threading.Thread(target=_die_with_parent, daemon=True).start()
    hide_extensions()
    try:
        function, arguments = pickle.loads(call)
        pipe.send(load_object(function)(rank_info, *arguments))
        return
    except (InputError, RunError) as error:
        tell_parent(error)
    except Exception:
        tell_parent(RankError(f"rank {rank_info.rank} failed:\n{traceback.format_exc()}"))
    sys.stderr.flush()
    os._exit(1)  # An orderly exit would wait for collectives that can no longer finish.


def _die_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
