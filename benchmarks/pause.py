"""Measure how long training waits for a background checkpoint, beside a blocking save of the same state."""

import itertools
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.comparison import Pair, format_ratios, measure_in_pairs
from benchmarks.runs import TIMEOUT_SECONDS, make_parser, plan_cpu_run, start_fork_server
from benchmarks.workloads import make_llama_job, write_job_and_data
from xbackend.checkpoint.saving import Saver
from xbackend.launch.workers import run_workers
from xbackend.modeling.loading import fill_initial_weights, load_family
from xbackend.ranks import RankInfo
from xbackend.rundir.manifest import Position
from xbackend.runplan import RunPlan
from xbackend.spec.registry import backend_spec
from xbackend.training.setup import load_engine


def measure(rank_info: RankInfo, plan: RunPlan, pairs: int) -> list[Pair[float]]:
    """Return the seconds that this rank waits for a blocking save and for a background save, `pairs` times."""
    setup = plan.setup
    family = load_family(setup.model, setup.job.train.precision)
    steps = itertools.count(1)
    with backend_spec(setup.platform).load(setup.job.backend) as backend:
        backend.start(rank_info)
        engine = load_engine(setup, family, backend)
        fill_initial_weights(engine.pieces("weight"), setup, family)
        saver = Saver(plan, engine, backend)
        saver.reserve_host_buffers()

        def time_save(*, blocking: bool) -> float:
            # This call is a barrier, so that all ranks start the save together.
            saver.on_first_rank(lambda: None)
            started = time.perf_counter()
            saver.save(Position(next(steps), 0), blocking=blocking)
            seconds = time.perf_counter() - started
            saver.wait()
            return seconds

        return measure_in_pairs(
            pairs, baseline=lambda: time_save(blocking=True), ours=lambda: time_save(blocking=False)
        )


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--pairs", type=int, default=5)
    options = parser.parse_args()

    start_fork_server(["xbackend.training.run"])
    with tempfile.TemporaryDirectory() as folder:
        job = write_job_and_data(Path(folder), make_llama_job("cpu", tiny=options.tiny), steps=1)
        plan = plan_cpu_run(job)
        ranks = plan.setup.job.world_size
        pairs_by_rank = run_workers(ranks, "benchmarks.pause:measure", plan, options.pairs, timeout=TIMEOUT_SECONDS)

    # Training waits for the slowest rank.
    slowest = []
    for pair_on_each_rank in zip(*pairs_by_rank, strict=True):
        blocking = max(pair.baseline for pair in pair_on_each_rank)
        background = max(pair.ours for pair in pair_on_each_rank)
        slowest.append(Pair(baseline=blocking, ours=background))

    ratios = format_ratios(pair.ours / pair.baseline for pair in slowest)
    background_seconds = statistics.median(pair.ours for pair in slowest)
    blocking_seconds = statistics.median(pair.baseline for pair in slowest)
    print(f"pause {ratios}: {background_seconds:.2f} s, beside {blocking_seconds:.2f} s")


if __name__ == "__main__":
    main()
