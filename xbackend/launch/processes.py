"""Creating a worker's process: as a new interpreter, or as a fork on a machine without devices.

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

from xbackend.faults.stop_reasons import STOP_SIGNALS
from xbackend.spec.registry import backend_specs

#: The environment variable that tells the fork server which modules to import.
PRELOAD_VARIABLE = "XB_PRELOAD"

_preloaded_modules: list[str] = []


def preload(objects: Iterable[str]) -> None:
    """Have the modules of these `module:name` paths imported once for all workers, if forking is safe here.

    Call this before the first worker starts. Without it, every worker is a new interpreter.
    """
    for path in objects:
        module, _, _ = path.partition(":")
        _preloaded_modules.append(module)


def start_process(target: Callable[..., None], *arguments: object) -> BaseProcess:
    """Start a process that calls `target(*arguments)`.

    The process starts with the stop signals (such as SIGTERM) blocked, and `target` must unblock them.
    """
    context = _multiprocessing_context()
    if isinstance(context, ForkServerContext):
        start_fork_server()
    else:
        _start_resource_tracker()

    process = context.Process(target=target, args=arguments)
    with _stop_signals_blocked():
        process.start()
    return process


def start_fork_server() -> None:
    """Start the fork server with the present environment, unless it is running. It begins its imports at once."""
    _start_resource_tracker()

    forkserver.set_forkserver_preload(["xbackend.launch.fork_server"])
    os.environ[PRELOAD_VARIABLE] = " ".join(_preloaded_modules)
    try:
        with _stop_signals_blocked():
            forkserver.ensure_running()
    finally:
        del os.environ[PRELOAD_VARIABLE]


def _start_resource_tracker() -> None:
    """Start multiprocessing's resource tracker, which it would otherwise start later without the signals blocked."""
    with _stop_signals_blocked():
        resource_tracker.ensure_running()


@functools.cache
def _multiprocessing_context() -> ForkServerContext | SpawnContext:
    """Choose, once for this process, between forking workers and starting each as a new interpreter."""
    if _preloaded_modules and not _may_have_devices() and _can_fork_from_server():
        return multiprocessing.get_context("forkserver")
    return multiprocessing.get_context("spawn")


def _may_have_devices() -> bool:
    """Return whether any backend detects an accelerator on this machine, or fails to find out."""
    accelerators = [spec for spec in backend_specs() if spec.is_accelerator]
    try:
        return any(spec.is_present() for spec in accelerators)
    except Exception:  # A vendor's probe can raise anything, which must not stop a job for another platform.
        return True


def _can_fork_from_server() -> bool:
    """Try one fork. The server exits without an answer if torch finds a device that no backend has detected."""
    start_fork_server()
    trial = multiprocessing.get_context("forkserver").Process()
    try:
        trial.start()
    except (EOFError, OSError):
        return False
    trial.join()
    return True


@contextlib.contextmanager
def _stop_signals_blocked() -> Iterator[None]:
    """Block the signals that stop a run, so that a process that is started inside the block inherits them blocked.

    A scheduler sends these signals to every process of a job. The fork server and the resource tracker must survive
    them, because the workers still need both while they save.
    """
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
