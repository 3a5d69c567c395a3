"""How long training waits for a checkpoint, beside a blocking save of the same state."""

import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.runs import alternate, command_line, plan_of, spread, start_fork_server
from benchmarks.workloads import lay_out, llama
from xbackend.checkpoint.saving import Saver
from xbackend.launch.workers import run_workers
from xbackend.modeling.loading import fill_start, load_family
from xbackend.ranks import RankInfo
from xbackend.rundir.manifest import Position
from xbackend.runplan import RunPlan
from xbackend.spec.registry import backend_spec
from xbackend.training.setup import load_engine


def measure(rank_info: RankInfo, plan: RunPlan, pairs: int) -> list[tuple[float, float]]:
    setup, job = plan.setup, plan.setup.job
    family, steps = load_family(setup.model, job.train.precision), iter(range(1, 2 * pairs + 3))
    with backend_spec(setup.platform).load(job.backend) as backend:
        backend.start(rank_info)
        engine = load_engine(setup, family, backend)
        fill_start(engine.pieces("weight"), setup, family)
        saver = Saver(plan, engine, backend)
        saver.reserve()

        def pause(blocking: bool) -> float:
            saver.on_first_rank(lambda: None)
            started = time.perf_counter()
            saver.save(Position(next(steps), 0), blocking)
            seconds = time.perf_counter() - started
            saver.wait()
            return seconds

        return alternate(pairs, lambda: pause(True), lambda: pause(False))


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--pairs", type=int, default=5)
    options = parser.parse_args()
    start_fork_server(["xbackend.training.run"])
    with tempfile.TemporaryDirectory() as folder:
        plan = plan_of(lay_out(Path(folder), llama("cpu", options.tiny), steps=1))
        ranks = run_workers(plan.setup.job.world_size, "benchmarks.pause:measure", plan, options.pairs, timeout=900)
    slowest = [[max(times) for times in zip(*pair, strict=True)] for pair in zip(*ranks, strict=True)]
    blocking, pause = map(statistics.median, zip(*slowest, strict=True))
    print(f"pause {spread(b / a for a, b in slowest)}: {pause:.2f} s, beside {blocking:.2f} s")


if __name__ == "__main__":
    main()
