"""Run a function in worker processes on this machine, one per rank, and kill all of them if one fails.

Each worker sends one message to the parent through a pipe: either the function's result, or a `WorkerFailure` with the
error and the time at which it happened. The ranks can form a process group through a file store in a temporary folder.
"""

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
from typing import Any, TypeAlias

import psutil

from xbackend.errors import InputError, RankError, RunError
from xbackend.faults.parent import WorkerFailure, connect_to_parent, send_error_to_parent
from xbackend.faults.stop_reasons import STOP_SIGNALS
from xbackend.launch.processes import start_process
from xbackend.libraries.extensions import hide_extensions
from xbackend.ranks import RankInfo
from xbackend.spec.registry import load_object

#: Whatever a worker's function returns. The function is named by a string, so its type is not known here.
WorkerResult: TypeAlias = Any

#: One rank's failure makes the others fail too. After the first report, wait this long for the one with the root cause.
_FAILURE_GRACE_SECONDS = 0.5
#: A worker that has sent its result has this long to exit before it is killed.
_EXIT_SECONDS = 5

#: The processes of the `run_workers` call that is under way, by rank. A signal handler finds them here.
_running_workers: list[BaseProcess] = []


class RankLost(RankError):
    """A worker ended without sending a result or an error. A negative `status` is the signal that killed it."""

    def __init__(self, rank: int, status: int) -> None:
        if status >= 0:
            super().__init__(f"rank {rank} exited with status {status}.")
        else:
            super().__init__(f"rank {rank} was killed by {_signal_name(-status)}.")
        self.rank = rank
        self.status = status


def _signal_name(number: int) -> str:
    """Return a name such as "SIGKILL", or "signal 35" for a real-time signal, which has no name."""
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def run_workers(count: int, function: str, *arguments: object, timeout: float | None = None) -> list[WorkerResult]:
    """Call `function`, which is given as `module:name`, as `function(rank_info, *arguments)` in `count` processes.

    Returns each rank's result, or raises the error of the rank that failed first. No worker outlives the call.
    """
    # The call travels as bytes, so that a worker imports the arguments' modules only once it has set itself up.
    pickled_call = pickle.dumps((function, arguments))

    with tempfile.TemporaryDirectory(prefix="xb-rendezvous-") as folder:
        rendezvous = (Path(folder) / "store").as_uri()
        pipes = []
        try:
            for rank in range(count):
                rank_info = RankInfo(
                    rank=rank, world_size=count, local_rank=rank, local_size=count, rendezvous=rendezvous
                )
                pipes.append(_start_worker(rank_info, pickled_call))

            results = _collect_results(_running_workers, pipes, timeout)
            for process in _running_workers:
                process.join(_EXIT_SECONDS)
            return results
        finally:
            _kill_workers(_running_workers)
            _running_workers.clear()


def signal_workers(number: int) -> bool:
    """Send a signal to the running workers, and return whether there are any.

    This goes by process id, since multiprocessing's own methods would take exit statuses that `run_workers` needs.
    """
    pids = [process.pid for process in _running_workers if process.pid]
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)
    return bool(pids)


def _start_worker(rank_info: RankInfo, pickled_call: bytes) -> Connection:
    """Start one worker, add it to the running ones, and return the pipe on which its result or failure will arrive."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = start_process(_worker_main, rank_info, pickled_call, dict(os.environ), sender)
    _running_workers.append(process)
    sender.close()  # With the worker holding the only sending end, its death shows as the end of the pipe.
    return receiver


def _collect_results(
    processes: Sequence[BaseProcess], pipes: Sequence[Connection], timeout: float | None
) -> list[WorkerResult]:
    """Wait for each rank's result. If ranks fail, raise the error that happened first."""
    deadline = None
    if timeout is not None:
        deadline = time.monotonic() + timeout

    pending = dict(enumerate(pipes))
    results: dict[int, WorkerResult] = {}
    failures: list[WorkerFailure] = []
    while pending:
        ready_ranks = _wait_for_messages(pending, deadline)
        if not ready_ranks:
            break

        for rank in ready_ranks:
            message = _receive_message(rank, pending.pop(rank), processes[rank])
            if isinstance(message, WorkerFailure):
                if not failures:
                    deadline = time.monotonic() + _FAILURE_GRACE_SECONDS
                failures.append(message)
            else:
                results[rank] = message

    if failures:
        earliest = min(failures, key=lambda failure: failure.sent_at)
        raise earliest.error
    if pending:
        raise RunError(f"the workers did not finish within {timeout} s")
    return [results[rank] for rank in range(len(pipes))]


def _wait_for_messages(pipes: dict[int, Connection], deadline: float | None) -> list[int]:
    """Return the ranks whose pipes can be read, as soon as there are any. At the deadline, the list is empty."""
    seconds_left = None
    if deadline is not None:
        seconds_left = max(deadline - time.monotonic(), 0)

    rank_by_pipe: dict[object, int] = {pipe: rank for rank, pipe in pipes.items()}
    ready_pipes = wait(list(pipes.values()), seconds_left)
    return [rank_by_pipe[pipe] for pipe in ready_pipes]


def _receive_message(rank: int, pipe: Connection, process: BaseProcess) -> WorkerResult | WorkerFailure:
    """Return what the worker has sent, or a failure if it has ended without sending anything."""
    try:
        return pipe.recv()
    except EOFError:
        # The worker was killed, and the errors of the others only follow from that. So its failure counts as first.
        process.join()
        return WorkerFailure(sent_at=0.0, error=RankLost(rank, process.exitcode or 0))


def _kill_workers(processes: Sequence[BaseProcess]) -> None:
    """Kill the workers and their descendants with SIGKILL. SIGTERM would only ask a worker to finish its update."""
    for process in processes:
        if not process.is_alive():
            continue
        with contextlib.suppress(psutil.Error):
            worker = psutil.Process(process.pid)
            process_tree = [worker, *worker.children(recursive=True)]
            for member in process_tree:
                with contextlib.suppress(psutil.Error):
                    member.kill()

    for process in processes:
        process.kill()
        process.join()


def _worker_main(rank_info: RankInfo, pickled_call: bytes, variables: dict[str, str], pipe: Connection) -> None:
    """Set up a new worker's process, make the call, and send its result or its error to the parent."""
    # A forked worker has the fork server's environment, which is as old as the server.
    os.environ.clear()
    os.environ.update(variables, LOCAL_RANK=str(rank_info.local_rank))

    # Ctrl-C reaches every process of the terminal. The parent answers it for all.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)

    connect_to_parent(pipe)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    hide_extensions()

    try:
        function_path, arguments = pickle.loads(pickled_call)
        function = load_object(function_path)
        pipe.send(function(rank_info, *arguments))
        return
    except (InputError, RunError) as error:
        send_error_to_parent(error)
    except Exception:
        send_error_to_parent(RankError(f"rank {rank_info.rank} failed:\n{traceback.format_exc()}"))

    sys.stderr.flush()
    os._exit(1)  # An orderly exit would wait for collectives that can no longer finish.


def _exit_with_parent() -> None:
    """Wait until the process that started this worker has ended, and then end the worker."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
