"""Starting a measured run, and reading its metrics."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import tomlkit

_TIMEOUT_SECONDS = 900


def write_job(folder: Path, job: dict[str, Any]) -> Path:
    path = folder / "job.toml"
    path.write_text(tomlkit.dumps(job))
    return path


def torchrun(ranks: int, module: str, *arguments: object) -> None:
    """Every contender starts this way, so that each has the same threads and its own copy of the libraries."""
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
