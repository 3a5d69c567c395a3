"""Over a long run with saves and evaluations, the memory, open files and threads of its processes must stay flat."""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.faults import LAYOUTS, job_for
from benchmarks.runs import command_line, write_job

_NAMES, _LOOK_SECONDS, _RUN_SECONDS = ("MiB", "open files", "threads"), 0.2, 3600
#: How much each may grow between the second tenth of the run and the last.
_ALLOWED = (8, 0, 0)


def _usage(command: psutil.Process) -> tuple[float, float, float]:
    """Each process's resident memory counts whole. Its share of common pages would move with other programs' use."""
    processes = [command, *command.children(recursive=True)]
    memory = sum(process.memory_info().rss for process in processes) / 2**20
    return memory, sum(process.num_fds() for process in processes), sum(process.num_threads() for process in processes)


def watch(folder: Path, layout: str, updates: int) -> dict[int, tuple[float, float, float]]:
    """The usage, by the updates that had been made."""
    job, seen = job_for(layout, blows=0), {}
    job["train"]["steps"], job["checkpoint"]["every_steps"], job["eval"]["every_steps"] = updates, 20, 50
    words = [sys.executable, "-m", "xbackend", "train", write_job(folder, job), "--platform", "cpu", "--output", folder]
    deadline = time.monotonic() + _RUN_SECONDS
    with (folder / "log").open("w") as log, psutil.Popen(words, stdout=log, stderr=subprocess.STDOUT) as command:
        while command.poll() is None and time.monotonic() < deadline:
            time.sleep(_LOOK_SECONDS)
            with contextlib.suppress(psutil.Error, FileNotFoundError):
                usage, made = _usage(command), (folder / "metrics.jsonl").read_bytes().count(b"\n")
                seen[made] = usage
        if command.poll() is None:
            command.kill()
    if command.returncode:
        sys.exit((folder / "log").read_text())
    return seen


def main() -> None:
    options = command_line(__doc__).parse_args()
    updates, is_flat = 300 if options.tiny else 5000, True
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    for layout in list(LAYOUTS)[: 1 if options.tiny else 3]:
        with tempfile.TemporaryDirectory() as folder:
            seen = watch(Path(folder), layout, updates)
        early, late = (
            map(
                statistics.median_low,
                zip(*(use for step, use in seen.items() if step * 10 // updates == n), strict=True),
            )
            for n in (1, 9)
        )
        changes = list(zip(_NAMES, early, late, _ALLOWED, strict=True))
        print(
            f"{layout}: {', '.join(f'{first:.0f} to {last:.0f} {name}' for name, first, last, _ in changes)}",
            flush=True,
        )
        is_flat &= all(last - first <= allowed for _, first, last, allowed in changes)
    if not (is_flat or options.tiny):
        sys.exit("not flat")


if __name__ == "__main__":
    main()
