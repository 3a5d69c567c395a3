"""How a worker's process is made: as a new interpreter, or on a machine without devices as a fork.

A fork comes from a server that has imported the libraries once for all workers, which saves seconds. The command's
own process is never forked, since a fork hangs once its parent has run a threaded operation.
"""

import contextlib
import functools
import multiprocessing
import os
import signal
from collections.abc import Callable, Iterable, Iterator
from multiprocessing import forkserver, resource_tracker
from multiprocessing.context import ForkServerContext, SpawnContext
from multiprocessing.process import BaseProcess

from xbackend.faults.stopping import SIGNALS
from xbackend.spec.registry import backend_specs

#: Tells the fork server which modules to import.
PRELOAD_VARIABLE = "XB_PRELOAD"
_preloaded: list[str] = []


def preload(objects: Iterable[str]) -> None:
    """Have the modules of these `module:name` paths imported once for all workers, if forking is safe here.

    Call it before the first worker starts. Without it, every worker is a new interpreter.
    """
    _preloaded.extend(path.partition(":")[0] for path in objects)


def start_process(target: Callable[..., None], *arguments: object) -> BaseProcess:
    """The process begins with the signals that stop a run blocked, and must unblock them."""
    context = _context()
    _start_helpers(with_fork_server=isinstance(context, ForkServerContext))
    process = context.Process(target=target, args=arguments)
    with _signals_blocked():
        process.start()
    return process


def start_fork_server() -> None:
    """Let the server begin its imports now, with the present environment."""
    _start_helpers(with_fork_server=True)


@functools.cache
def _context() -> ForkServerContext | SpawnContext:
    if _preloaded and not _may_have_devices() and _fork_server_answers():
        return multiprocessing.get_context("forkserver")
    return multiprocessing.get_context("spawn")


def _may_have_devices() -> bool:
    accelerators = [spec for spec in backend_specs() if spec.is_accelerator]
    try:
        return any(spec.is_present() for spec in accelerators)
    except Exception:  # A vendor's probe can raise anything, which must not stop a job for another platform.
        return True


def _fork_server_answers() -> bool:
    """The server ends without an answer if torch finds a device that no backend has detected."""
    start_fork_server()
    trial = multiprocessing.get_context("forkserver").Process()
    try:
        trial.start()
    except (EOFError, OSError):
        return False
    trial.join()
    return True


def _start_helpers(with_fork_server: bool) -> None:
    """They ignore the signals that stop a run: a scheduler sends those to every process, and workers need them."""
    with _signals_blocked():
        resource_tracker.ensure_running()
    if not with_fork_server:
        return
    forkserver.set_forkserver_preload(["xbackend.launch.fork_server"])
    os.environ[PRELOAD_VARIABLE] = " ".join(_preloaded)
    try:
        with _signals_blocked():
            forkserver.ensure_running()
    finally:
        del os.environ[PRELOAD_VARIABLE]


@contextlib.contextmanager
def _signals_blocked() -> Iterator[None]:
    before = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
