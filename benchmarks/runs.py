"""What the benchmarks share: writing a job, starting a run, reading its metrics, and comparing two contenders."""

import argparse
import contextlib
import io
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic, TypeVar

import tomlkit

from xbackend.cli.app import main
from xbackend.job.checks import settle_layout
from xbackend.job.file import JobFile, open_job
from xbackend.job.model import ResolvedModel, resolve_model
from xbackend.job.schema import Job
from xbackend.launch import processes
from xbackend.launch.environment import apply_environment, job_request
from xbackend.messages import collected_notes
from xbackend.runplan import RunPlan, plan_run, plan_setup
from xbackend.spec.registry import backend_spec

#: The keys and values of one TOML table, or of one line of a run's metrics.
Table = dict[str, Any]
#: A job file's tables by name.
Tables = dict[str, Table]
Result = TypeVar("Result")

MIB = 2**20
TIMEOUT_SECONDS = 900
_STDOUT = 1
_STDERR = 2


@dataclass(frozen=True)
class SettledJob:
    """A job whose devices and batch are filled in, with the model that it names."""

    job: Job
    model: ResolvedModel


@dataclass(frozen=True)
class Pair(Generic[Result]):
    """One measurement of a baseline, and one of xbackend that was taken next to it in time."""

    baseline: Result
    ours: Result


def command_line(description: str | None) -> argparse.ArgumentParser:
    """Return a parser with the `--tiny` flag, which most benchmarks have."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--tiny", action="store_true", help="only show that it runs: the figures mean nothing")
    return parser


def write_job(folder: Path, tables: Tables) -> Path:
    path = folder / "job.toml"
    path.write_text(tomlkit.dumps(tables))
    return path


def settle(file: JobFile) -> SettledJob:
    """Resolve a job's model and settle its layout, without printing notes."""
    with collected_notes():
        model = resolve_model(file)
        return SettledJob(settle_layout(file.job, model.sizes), model)


def plan_cpu_run(path: Path) -> RunPlan:
    """Plan the job at `path` on the CPU, and set the job's variables for the workers that start from now on."""
    with collected_notes():
        file = open_job(str(path))
        settled = settle(file)
        apply_environment(backend_spec("cpu"), job_request(settled.job))
        setup = plan_setup(replace(file, job=settled.job), settled.model, "cpu", emulate=False, no_zeros=False)
        return plan_run(setup, rehearsal=False)


def xb(*arguments: object) -> None:
    """Run `xb` in a new process. If it fails, exit with its output."""
    _run_module("xbackend", *arguments)


def xb_under_torchrun(*arguments: object, ranks: int) -> None:
    """Run `xb` as `ranks` processes that torchrun starts. If it fails, exit with its output."""
    launcher_options = ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", ranks]
    _run_module("torch.distributed.run", *launcher_options, "-m", "xbackend", *arguments)


def _run_module(module: str, *arguments: object) -> None:
    command = [sys.executable, "-m", module, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    if result.returncode:
        sys.exit(f"{module} failed:\n{result.stdout}{result.stderr}")


def xb_in_process(*arguments: object) -> None:
    """Run `xb` here, so that its workers come from this process's fork server. Show its output only if it fails."""
    output = io.StringIO()
    try:
        with restored_environment(), contextlib.redirect_stderr(output), contextlib.redirect_stdout(output):
            main([str(argument) for argument in arguments])
    except SystemExit as stop:
        if stop.code:
            sys.exit(f"xb failed:\n{output.getvalue()}")


@contextlib.contextmanager
def restored_environment() -> Iterator[None]:
    """Undo, on leaving, the changes that a run makes to this process's environment variables."""
    variables = dict(os.environ)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(variables)


def read_metrics(run: Path) -> list[Table]:
    """Return the metrics of each update of the run in the folder `run`."""
    lines = (run / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def start_fork_server(modules: Iterable[str]) -> None:
    """Start the workers' fork server with `modules` imported, before a run sets the allocator's variables.

    What the workers print goes to standard error. Leave the running benchmark out of `modules`: each worker runs it
    anew, and runpy warns if it is imported already.
    """
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    processes.preload(["benchmarks.workloads", *modules])

    original_stdout = os.dup(_STDOUT)
    os.dup2(_STDERR, _STDOUT)
    processes.start_fork_server()
    os.dup2(original_stdout, _STDOUT)


def measure_in_pairs(pairs: int, *, baseline: Callable[[], Result], ours: Callable[[], Result]) -> list[Pair[Result]]:
    """Measure both contenders `pairs` times. They take turns at going first.

    A machine's first runs are its slowest, so one more pair is measured first and discarded.
    """
    results = []
    for index in range(pairs + 1):
        if index % 2:
            baseline_result = baseline()
            our_result = ours()
        else:
            our_result = ours()
            baseline_result = baseline()
        results.append(Pair(baseline_result, our_result))
    return results[1:]


def format_ratios(ratios: Iterable[float]) -> str:
    """Format the median of some ratios, and their range."""
    values = sorted(ratios)
    return f"{statistics.median(values):.2f}x ({values[0]:.2f} to {values[-1]:.2f})"
