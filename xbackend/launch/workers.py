"""Starting workers on this machine, and ending them all when one fails.

Workers are forked from a server that has imported torch and the engine once. This process is not forked itself,
since a fork hangs once its parent has run a threaded operation.
"""

import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from xbackend.errors import InputError, RunError
from xbackend.launch.ranks import Placement
from xbackend.spec.registry import load_object

#: Ranks fail in a cascade. This is how long the first cause has to arrive, and a worker to obey SIGTERM.
_GRACE_SECONDS = 0.5
_CONTEXT = multiprocessing.get_context("forkserver")


@dataclass(frozen=True)
class _Failure:
    when: float
    error: InputError | RunError


def preload(objects: Iterable[str]) -> None:
    """Have the modules of these `module:name` paths imported once for all workers. Call before the first start."""
    _CONTEXT.set_forkserver_preload([path.partition(":")[0] for path in objects])


def run_workers(count: int, function: str, *arguments: Any, timeout: float | None = None) -> list[Any]:
    """Call `function` (`module:name`) as `function(placement, *arguments)` in `count` processes.

    Returns each rank's result, or raises the error of the rank that failed first.
    """
    with tempfile.TemporaryDirectory(prefix="xb-rendezvous-") as folder:
        rendezvous = (Path(folder) / "store").as_uri()
        processes: list[BaseProcess] = []
        pipes = []
        try:
            for rank in range(count):
                receiver, sender = _CONTEXT.Pipe(duplex=False)
                placement = Placement(rank, count, rank, count, rendezvous)
                process = _CONTEXT.Process(
                    target=_work, args=(placement, function, arguments, dict(os.environ), sender)
                )
                process.start()
                sender.close()
                processes.append(process)
                pipes.append(receiver)
            results = _collect(processes, pipes, timeout)
            for started in processes:
                started.join(10 * _GRACE_SECONDS)
            return results
        finally:
            _end(processes)


def _collect(processes: Sequence[BaseProcess], pipes: Sequence[Any], timeout: float | None) -> list[Any]:
    deadline = None if timeout is None else time.monotonic() + timeout
    results: dict[int, Any] = {}
    failures: list[_Failure] = []
    while waiting := [pipe for rank, pipe in enumerate(pipes) if rank not in results]:
        ready = wait(waiting, None if deadline is None else max(deadline - time.monotonic(), 0))
        if not ready:
            break
        for rank in map(pipes.index, ready):
            try:
                results[rank] = pipes[rank].recv()
            except EOFError:
                # It said nothing, so it was killed, and the errors of the others only follow from that.
                results[rank] = _Failure(0.0, RunError(f"rank {rank} {_how_it_ended(processes[rank])}"))
            if isinstance(results[rank], _Failure):
                deadline = deadline if failures else time.monotonic() + _GRACE_SECONDS
                failures.append(results[rank])
    if failures:
        raise min(failures, key=lambda failure: failure.when).error
    if len(results) < len(pipes):
        raise RunError(f"the workers did not finish within {timeout} s")
    return [results[rank] for rank in range(len(pipes))]


def _how_it_ended(process: BaseProcess) -> str:
    process.join()
    code = process.exitcode or 0
    if code >= 0:
        return f"exited with status {code}."
    hint = " The system may have run out of memory." if code == -signal.SIGKILL else ""
    return f"was killed by {signal.Signals(-code).name}.{hint}"


def _end(processes: Sequence[BaseProcess]) -> None:
    for process in processes:
        process.terminate()
    for process in processes:
        process.join(_GRACE_SECONDS)
        process.kill()
        process.join()


def _work(placement: Placement, function: str, arguments: Any, variables: dict[str, str], pipe: Connection) -> None:
    # The fork server's environment is as old as the server.
    os.environ.clear()
    os.environ.update(variables, LOCAL_RANK=str(placement.local_rank))
    # Ctrl-C reaches every process of the terminal. The parent answers it for all, and SIGTERM then ends this one.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_die_with_parent, daemon=True).start()
    try:
        pipe.send(load_object(function)(placement, *arguments))
        return
    except (InputError, RunError) as error:
        pipe.send(_Failure(time.monotonic(), error))
    except Exception:
        pipe.send(_Failure(time.monotonic(), RunError(f"rank {placement.rank} failed:\n{traceback.format_exc()}")))
    sys.stderr.flush()
    os._exit(1)  # An orderly exit would wait for collectives that can no longer finish.


def _die_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
