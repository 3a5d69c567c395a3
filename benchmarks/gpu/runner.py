"""Runs the GPU checks in subprocesses. A check that fails or times out does not stop the others."""

import contextlib
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path
from typing import IO, Literal

import psutil

CHECKOUT = Path(__file__).parents[2]
#: In a command, this text stands for a folder that the check has to itself.
SCRATCH = "{scratch}"
_CORES_PER_CHECK = 2

Status = Literal["passed", "failed", "timed out", "skipped", "unfinished"]


@dataclass(frozen=True)
class Check:
    """Commands that must all succeed within one time limit."""

    name: str
    #: Each command is a module and its arguments, for `python -m` in the checkout. They run in order until one fails.
    commands: Sequence[str]
    limit_seconds: float = 300
    #: Text that the output must contain. The default of "" accepts any output.
    expected_output: str = ""
    #: The check is skipped if this module is not installed.
    required_module: str | None = None
    #: A check that measures the GPU must have nothing running beside it.
    runs_alone: bool = False


@dataclass(frozen=True)
class Outcome:
    """A check's status and duration, and everything that its commands printed."""

    check: Check
    status: Status = "unfinished"
    seconds: float = 0.0
    output: str = ""


def run_checks(checks: Sequence[Check]) -> Iterator[Outcome]:
    """Start the checks in order, several at once where there are cores for it, and yield each outcome as it comes."""
    cores = len(os.sched_getaffinity(0))
    max_parallel_checks = max(cores // _CORES_PER_CHECK, 1)
    for runs_alone, group in groupby(checks, key=lambda check: check.runs_alone):
        pool = ThreadPoolExecutor(1 if runs_alone else max_parallel_checks)
        try:
            futures = [pool.submit(_run_check, check) for check in group]
            for future in as_completed(futures):
                yield future.result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)


def kill_descendants(process: psutil.Process) -> None:
    """Kill every process that `process` has started, directly or not."""
    for descendant in process.children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            descendant.kill()


def _run_check(check: Check) -> Outcome:
    """Run a check's commands with a scratch folder of their own, and collect their output."""
    if check.required_module and find_spec(check.required_module) is None:
        return Outcome(check, "skipped", output=f"The check needs {check.required_module}, which is not installed.")

    started = time.monotonic()
    deadline = started + check.limit_seconds
    with (
        tempfile.TemporaryDirectory(prefix="xb-gpu-") as scratch,
        tempfile.TemporaryFile("a+", errors="replace") as log,
    ):
        status: Status = "passed"
        for command in check.commands:
            print(f"$ python -m {command.replace(SCRATCH, 'SCRATCH')}", file=log, flush=True)
            arguments = [word.replace(SCRATCH, scratch) for word in shlex.split(command)]
            status = _run_module(arguments, _make_environment(check, scratch), log=log, deadline=deadline)
            if status != "passed":
                break
        log.seek(0)
        output = log.read()

    if status == "passed" and check.expected_output not in output:
        status = "failed"
        output += f"The output lacks {check.expected_output!r}.\n"
    return Outcome(check, status, time.monotonic() - started, output)


def _make_environment(check: Check, scratch: str) -> dict[str, str]:
    variables = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1", "TMPDIR": scratch}
    if not check.runs_alone:
        # Each check would take every core, and threads that spin on a busy core can slow a process tenfold.
        variables["OMP_NUM_THREADS"] = "1"
    return variables


def _run_module(arguments: list[str], variables: dict[str, str], *, log: IO[str], deadline: float) -> Status:
    """Run `python -m` with `arguments`. At `deadline`, on the monotonic clock, kill it and all that it has started."""
    command = [sys.executable, "-m", *arguments]
    with subprocess.Popen(command, cwd=CHECKOUT, env=variables, stdout=log, stderr=log) as process:
        try:
            exit_status = process.wait(deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            kill_descendants(psutil.Process(process.pid))
            process.kill()
            return "timed out"
    return "failed" if exit_status else "passed"
