"""Starting a measured run, and reading its metrics."""

import argparse
import contextlib
import io
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import tomlkit

from xbackend.cli.app import main
from xbackend.job.checks import settle_layout
from xbackend.job.file import open_job
from xbackend.job.model import resolve_model
from xbackend.launch import processes
from xbackend.launch.environment import apply_environment, job_request
from xbackend.messages import collected_notes
from xbackend.runplan import RunPlan, plan_run, plan_setup
from xbackend.spec.registry import backend_spec

T = TypeVar("T")
_TIMEOUT_SECONDS = 900


def command_line(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--tiny", action="store_true", help="only show that it runs: the figures mean nothing")
    return parser


def write_job(folder: Path, job: dict[str, Any]) -> Path:
    path = folder / "job.toml"
    path.write_text(tomlkit.dumps(job))
    return path


def plan_of(path: Path) -> RunPlan:
    """On the CPU, for workers that are started from here on."""
    with collected_notes():
        model = resolve_model(file := open_job(str(path)))
        file = replace(file, job=settle_layout(file.job, model.sizes))
        apply_environment(backend_spec("cpu"), job_request(file.job))
        return plan_run(plan_setup(file, model, "cpu", emulate=False, no_zeros=False), rehearsal=False)


def torchrun(ranks: int, module: str, *arguments: object) -> None:
    launcher = ["torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", ranks]
    _run(module, *launcher, "-m", module, *arguments)


def xb(*arguments: object) -> None:
    _run("xb", "xbackend", *arguments)


def _run(name: str, *module_and_arguments: object) -> None:
    command = [sys.executable, "-m", *map(str, module_and_arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=_TIMEOUT_SECONDS)
    if result.returncode:
        sys.exit(f"{name} failed:\n{result.stdout}{result.stderr}")


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def xb_here(*arguments: object) -> None:
    """With workers from this process' fork server, and without its messages."""
    before, messages = dict(os.environ), io.StringIO()
    try:
        with contextlib.redirect_stderr(messages), contextlib.redirect_stdout(messages):
            main([*map(str, arguments)])
    except SystemExit as stop:
        if stop.code:
            sys.exit(f"xb failed:\n{messages.getvalue()}")
    finally:
        os.environ.clear()
        os.environ.update(before)


def start_fork_server(modules: Iterable[str]) -> None:
    """Now, before a run sets the allocator's variables. What its workers print goes to standard error.

    Leave the running benchmark out of `modules`: each worker runs it anew, and runpy warns if it is imported already.
    """
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    processes.preload(["benchmarks.workloads", *modules])
    results = os.dup(1)
    os.dup2(2, 1)
    processes.start_fork_server()
    os.dup2(results, 1)


def alternate(pairs: int, theirs: Callable[[], T], ours: Callable[[], T]) -> list[tuple[T, T]]:
    """They take turns, also in going first. A machine's first runs are its slowest, so a pair is discarded."""
    results = [(theirs(), ours()) if pair % 2 else (ours(), theirs())[::-1] for pair in range(pairs + 1)]
    return results[1:]


def spread(ratios: Iterable[float]) -> str:
    values = sorted(ratios)
    return f"{statistics.median(values):.2f}x ({values[0]:.2f} to {values[-1]:.2f})"
