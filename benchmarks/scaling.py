"""Start-up and step time with ten times the layers, data and sequence, and start-up among many simulated ranks.

Start-up is from the job file to the first update's beginning, without the libraries' imports, which no job changes.
"""

import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmarks.runs import command_line, plan_of, read_metrics, start_fork_server, xb_here
from benchmarks.workloads import TOKENS, Tables, changed, lay_out, small_llama
from xbackend.job.engine_spec import engine_names, engine_spec
from xbackend.launch.workers import run_workers
from xbackend.modeling.loading import fill_start, load_family
from xbackend.ranks import RankInfo
from xbackend.runplan import RunPlan
from xbackend.spec.registry import backend_spec, family_spec
from xbackend.training.batches import micro_batches
from xbackend.training.setup import load_data, load_engine

_STEPS = 5
_LAYOUTS = {"megatron": {"tp": 2, "pp": 2}, "deepspeed": {"zero": 3}, "mesh": {"tp": 2, "zero": 3}}


def _run(tables: Tables, tokens: int, runs: int) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        job, output, figures = lay_out(Path(folder), tables, _STEPS, tokens), Path(folder, "run"), []
        for _ in range(runs):
            started = time.time()
            xb_here("train", job, "--platform", "cpu", "--output", output)
            steps = [line["step_seconds"] for line in read_metrics(output)]
            figures.append(
                ((output / "metrics.jsonl").stat().st_mtime - started - sum(steps), statistics.median(steps))
            )
            shutil.rmtree(output)
    start, step = map(statistics.median, zip(*figures, strict=True))
    return start, step


def start_among(_: RankInfo, plan: RunPlan) -> float:
    """One rank's own work. Its collectives go to torch's fake process group, and take no time."""
    setup, job, started = plan.setup, plan.setup.job, time.perf_counter()
    backend: Any = backend_spec("cpu").load(job.backend)
    backend._join_group = lambda **options: dist.init_process_group("fake", **options | {"store": FakeStore()})
    os.environ.update(RANK="0", WORLD_SIZE=str(job.world_size))
    backend.start(RankInfo(0, job.world_size, 0, 8, None))
    family = load_family(setup.model, job.train.precision)
    splits, engine = load_data(setup, family, backend), load_engine(setup, family, backend)
    fill_start(engine.pieces("weight"), setup, family)
    micro_batches(job, family, splits.train, engine.dp_rank, 1)
    return time.perf_counter() - started


def _simulated(engine: str, ranks: int, runs: int) -> float:
    parallel, cluster = {"engine": engine, **_LAYOUTS[engine]}, {"nodes": ranks // 8, "devices_per_node": 8}
    tables = changed(small_llama(), parallel=parallel, cluster=cluster, train={"global_batch_size": 2 * ranks})
    with tempfile.TemporaryDirectory() as folder:
        plan = plan_of(lay_out(Path(folder), tables, _STEPS))
        times = (run_workers(1, "benchmarks.scaling:start_among", plan, timeout=600)[0] for _ in range(runs))
        seconds: float = statistics.median(times)
    return seconds


def main() -> None:
    tiny = command_line(__doc__).parse_args().tiny
    layers, seq_len, runs, clusters = (1, 8, 1, [8]) if tiny else (4, 128, 3, [8, 128, 1024])
    modules = ["torch.testing._internal.distributed.fake_pg", "xbackend.training.run", family_spec("llama").runtime]
    start_fork_server([*modules, *(engine_spec(name).runtime for name in engine_names())])
    start, step = _run(small_llama(layers, seq_len), TOKENS, runs)
    print(f"the job: start-up {start:.2f} s, update {step:.3f} s")
    for name, larger in {
        "layers": (small_llama(10 * layers, seq_len), TOKENS),
        "data": (small_llama(layers, seq_len), 10 * TOKENS),
        "sequence": (small_llama(layers, 10 * seq_len), TOKENS),
    }.items():
        figures = _run(*larger, runs)
        print(f"10 x the {name}: start-up {figures[0] / start:.1f}x, update {figures[1] / step:.1f}x", flush=True)
    for engine in engine_names():
        print(f"{engine}: " + ", ".join(f"{_simulated(engine, n, runs):.2f} s among {n:,}" for n in clusters))


if __name__ == "__main__":
    main()
