"""From the command to the end of the first update on 8 CPU ranks: `xb train`, beside the same under torchrun."""

import functools
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.runs import alternate, command_line, spread, torchrun, xb
from benchmarks.workloads import changed, lay_out, small_llama

_RANKS = 8


def _seconds(start: Callable[..., None], job: Path) -> float:
    output, started = job.with_name("run"), time.time()
    start("train", job, "--platform", "cpu", "--output", output)
    seconds = (output / "metrics.jsonl").stat().st_mtime - started
    shutil.rmtree(output)
    return seconds


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--pairs", type=int, default=3)
    options = parser.parse_args()
    ranks = 1 if options.tiny else _RANKS
    launched = functools.partial(torchrun, ranks, "xbackend")
    with tempfile.TemporaryDirectory() as folder:
        job = lay_out(Path(folder), changed(small_llama(), cluster={"devices_per_node": ranks}), steps=1)
        results = alternate(options.pairs, lambda: _seconds(launched, job), lambda: _seconds(xb, job))
    theirs, ours = map(statistics.median, zip(*results, strict=True))
    print(f"start-up {spread(b / a for a, b in results)}: {ours:.1f} s, beside {theirs:.1f} s")


if __name__ == "__main__":
    main()
