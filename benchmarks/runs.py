"""Writes a benchmark's job file, runs `xb` on it, and reads the run's metrics."""

import argparse
import contextlib
import io
import json
import os
import subprocess
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import tomlkit

from xbackend.cli.app import main
from xbackend.job.checks import resolve_layout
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

MIB = 2**20
TIMEOUT_SECONDS = 900
_STDOUT_FD = 1
_STDERR_FD = 2


@dataclass(frozen=True)
class ResolvedJob:
    """A job whose devices and batch are filled in, with the model that it names."""

    job: Job
    model: ResolvedModel


def make_parser(description: str | None) -> argparse.ArgumentParser:
    """Return a parser with the `--tiny` flag, which most benchmarks have."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--tiny", action="store_true", help="only show that it runs: the figures mean nothing")
    return parser


def write_job(folder: Path, tables: Tables) -> Path:
    path = folder / "job.toml"
    path.write_text(tomlkit.dumps(tables))
    return path


def resolve_job(file: JobFile) -> ResolvedJob:
    """Resolve a job's model, and fill in its device count and batch sizes, without printing notes."""
    with collected_notes():
        model = resolve_model(file)
        return ResolvedJob(resolve_layout(file.job, model.sizes), model)


def plan_cpu_run(path: Path) -> RunPlan:
    """Plan the job at `path` on the CPU, and set the job's variables for the workers that start from now on."""
    with collected_notes():
        file = open_job(str(path))
        resolved = resolve_job(file)
        apply_environment(backend_spec("cpu"), job_request(resolved.job))
        setup = plan_setup(replace(file, job=resolved.job), resolved.model, "cpu", emulate=False, no_zeros=False)
        return plan_run(setup, rehearsal=False)


def run_xb(*arguments: object) -> None:
    """Run `xb` in a new process. If it fails, exit with its output."""
    _run_module("xbackend", *arguments)


def run_xb_under_torchrun(*arguments: object, ranks: int) -> None:
    """Run `xb` as `ranks` processes that torchrun starts. If it fails, exit with its output."""
    launcher_options = ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", ranks]
    _run_module("torch.distributed.run", *launcher_options, "-m", "xbackend", *arguments)


def _run_module(module: str, *arguments: object) -> None:
    command = [sys.executable, "-m", module, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    if result.returncode:
        sys.exit(f"{module} failed:\n{result.stdout}{result.stderr}")


def run_xb_in_process(*arguments: object) -> None:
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

    # The server inherits these descriptors, so standard output is redirected only while it starts.
    original_stdout = os.dup(_STDOUT_FD)
    os.dup2(_STDERR_FD, _STDOUT_FD)
    processes.start_fork_server()
    os.dup2(original_stdout, _STDOUT_FD)
