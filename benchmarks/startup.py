"""Time `xb train` on 8 CPU ranks up to the end of the first update, beside the same command under torchrun."""

import functools
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.comparison import format_ratios, measure_in_pairs
from benchmarks.runs import make_parser, run_xb, run_xb_under_torchrun
from benchmarks.workloads import make_small_llama_job, with_changes, write_job_and_data

_RANKS = 8


def _time_first_update(launch: Callable[..., None], job: Path) -> float:
    """Train a job of one update with `launch`, and return the time until that update's metrics were written."""
    output = job.with_name("run")
    started = time.time()
    launch("train", job, "--platform", "cpu", "--output", output)
    seconds = (output / "metrics.jsonl").stat().st_mtime - started
    shutil.rmtree(output)
    return seconds


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--pairs", type=int, default=3)
    options = parser.parse_args()

    ranks = 1 if options.tiny else _RANKS
    tables = with_changes(make_small_llama_job(), cluster={"devices_per_node": ranks})
    torchrun = functools.partial(run_xb_under_torchrun, ranks=ranks)
    with tempfile.TemporaryDirectory() as folder:
        job = write_job_and_data(Path(folder), tables, steps=1)
        pairs = measure_in_pairs(
            options.pairs,
            baseline=lambda: _time_first_update(torchrun, job),
            ours=lambda: _time_first_update(run_xb, job),
        )

    ratios = format_ratios(pair.ours / pair.baseline for pair in pairs)
    our_seconds = statistics.median(pair.ours for pair in pairs)
    torchrun_seconds = statistics.median(pair.baseline for pair in pairs)
    print(f"start-up {ratios}: {our_seconds:.1f} s, beside {torchrun_seconds:.1f} s")


if __name__ == "__main__":
    main()
