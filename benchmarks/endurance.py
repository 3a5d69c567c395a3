"""Check that the memory, open files and threads of a long run with saves and evaluations stay flat."""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.faults import LAYOUTS, make_fault_job
from benchmarks.runs import MIB, make_parser, write_job
from benchmarks.workloads import with_changes

#: The amount of each resource that a run's processes use together, by the resource's printed name.
_Usage = dict[str, float]

_POLL_SECONDS = 0.2
_RUN_TIMEOUT_SECONDS = 3600
#: How much the use of each resource may grow between the second tenth of the run and the last tenth.
_ALLOWED_GROWTH = {"MiB": 8, "open files": 0, "threads": 0}


def _measure_usage(command: psutil.Process) -> _Usage:
    """Add up the usage of a command and its descendants.

    Shared pages count in full for each process, since a proportional share would move with other programs' use.
    """
    processes = [command, *command.children(recursive=True)]
    return {
        "MiB": sum(process.memory_info().rss for process in processes) / MIB,
        "open files": sum(process.num_fds() for process in processes),
        "threads": sum(process.num_threads() for process in processes),
    }


def _train_and_sample_usage(folder: Path, layout: str, updates: int) -> dict[int, _Usage]:
    """Train in `folder`, and return samples of the run's usage by the number of updates that it had made."""
    tables = with_changes(
        make_fault_job(layout, faults=0),
        train={"steps": updates},
        checkpoint={"every_steps": 20},
        eval={"every_steps": 50},
    )
    job = write_job(folder, tables)
    argv = [sys.executable, "-m", "xbackend", "train", job, "--platform", "cpu", "--output", folder]

    usage_by_update = {}
    deadline = time.monotonic() + _RUN_TIMEOUT_SECONDS
    with (folder / "log").open("w") as log, psutil.Popen(argv, stdout=log, stderr=subprocess.STDOUT) as command:
        while command.poll() is None and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            # A process may end while it is read, and the metrics appear only after the first update.
            with contextlib.suppress(psutil.Error, FileNotFoundError):
                usage = _measure_usage(command)
                updates_made = (folder / "metrics.jsonl").read_bytes().count(b"\n")
                usage_by_update[updates_made] = usage
        if command.poll() is None:
            command.kill()

    if command.returncode:
        sys.exit((folder / "log").read_text())
    return usage_by_update


def _median_usage(usage_by_update: dict[int, _Usage], *, tenth: int, updates: int) -> _Usage:
    """Return each resource's median use in one tenth of the run, counted from 0."""
    samples = [usage for update, usage in usage_by_update.items() if update * 10 // updates == tenth]
    medians = {}
    for resource in _ALLOWED_GROWTH:
        medians[resource] = statistics.median_low(usage[resource] for usage in samples)
    return medians


def main() -> None:
    options = make_parser(__doc__).parse_args()
    updates = 300 if options.tiny else 5000
    # The first three layouts have one engine each.
    layout_count = 1 if options.tiny else 3
    os.environ.setdefault("OMP_NUM_THREADS", "1")

    is_flat = True
    for layout in list(LAYOUTS)[:layout_count]:
        with tempfile.TemporaryDirectory() as folder:
            usage_by_update = _train_and_sample_usage(Path(folder), layout, updates)
        early = _median_usage(usage_by_update, tenth=1, updates=updates)
        late = _median_usage(usage_by_update, tenth=9, updates=updates)

        changes = []
        for resource, allowed_growth in _ALLOWED_GROWTH.items():
            changes.append(f"{early[resource]:.0f} to {late[resource]:.0f} {resource}")
            if late[resource] - early[resource] > allowed_growth:
                is_flat = False
        print(f"{layout}: {', '.join(changes)}", flush=True)

    if not is_flat and not options.tiny:
        sys.exit("The use of a resource has grown during a run.")


if __name__ == "__main__":
    main()
