"""Measure start-up and step time with ten times the layers, data and sequence, and start-up among many ranks.

Start-up is from the job file to the first update's beginning, without the libraries' imports, which no job changes.
"""

import os
import shutil
import statistics
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmarks.runs import (
    TIMEOUT_SECONDS,
    Table,
    Tables,
    make_parser,
    plan_cpu_run,
    read_metrics,
    run_xb_in_process,
    start_fork_server,
)
from benchmarks.workloads import CORPUS_TOKENS, make_small_llama_job, with_changes, write_job_and_data
from xbackend.job.engine_spec import engine_names, engine_spec
from xbackend.launch.workers import run_workers
from xbackend.modeling.loading import fill_initial_weights, load_family
from xbackend.ranks import RankInfo
from xbackend.runplan import RunPlan
from xbackend.spec.registry import backend_spec, family_spec
from xbackend.training.batches import build_micro_batches
from xbackend.training.setup import load_data, load_engine

_STEPS = 5
_RANKS_PER_NODE = 8
#: The `[parallel]` table with which each engine starts among many ranks.
_LAYOUTS: dict[str, Table] = {
    "megatron": {"engine": "megatron", "tp": 2, "pp": 2},
    "deepspeed": {"engine": "deepspeed", "zero": 3},
    "mesh": {"engine": "mesh", "tp": 2, "zero": 3},
}


@dataclass(frozen=True, kw_only=True)
class _Sizes:
    layers: int
    seq_len: int
    #: Each figure is the median of this many runs.
    runs: int
    #: The numbers of ranks among which one rank starts.
    world_sizes: tuple[int, ...]


_FULL_SIZES = _Sizes(layers=4, seq_len=128, runs=3, world_sizes=(8, 128, 1024))
_TINY_SIZES = _Sizes(layers=1, seq_len=8, runs=1, world_sizes=(8,))


@dataclass(frozen=True)
class _Timing:
    startup_seconds: float
    update_seconds: float


def _time_job(tables: Tables, *, runs: int, corpus_tokens: int = CORPUS_TOKENS) -> _Timing:
    """Train a job `runs` times, and return its median times."""
    startup_seconds = []
    update_seconds = []
    with tempfile.TemporaryDirectory() as folder:
        job = write_job_and_data(Path(folder), tables, steps=_STEPS, corpus_tokens=corpus_tokens)
        output = Path(folder, "run")
        for _ in range(runs):
            started = time.time()
            run_xb_in_process("train", job, "--platform", "cpu", "--output", output)

            step_seconds = [update["step_seconds"] for update in read_metrics(output)]
            last_update_ended = (output / "metrics.jsonl").stat().st_mtime
            startup_seconds.append(last_update_ended - started - sum(step_seconds))
            update_seconds.append(statistics.median(step_seconds))
            shutil.rmtree(output)
    return _Timing(statistics.median(startup_seconds), statistics.median(update_seconds))


def _join_fake_group(**options: Any) -> None:
    """Join torch's fake process group, which has any number of ranks and whose collectives do nothing."""
    options["store"] = FakeStore()
    dist.init_process_group("fake", **options)


def time_first_rank_startup(rank_info: RankInfo, plan: RunPlan) -> float:
    """Return the seconds of rank 0's own work before its first update. The other ranks do not exist."""
    setup = plan.setup
    job = setup.job
    started = time.perf_counter()

    backend = backend_spec("cpu").load(job.backend)
    os.environ.update(RANK="0", WORLD_SIZE=str(job.world_size))
    first_rank = RankInfo(rank=0, world_size=job.world_size, local_rank=0, local_size=_RANKS_PER_NODE, rendezvous=None)
    with mock.patch.object(backend, "_join_group", _join_fake_group):
        backend.start(first_rank)

    family = load_family(setup.model, job.train.precision)
    splits = load_data(setup, family, backend)
    engine = load_engine(setup, family, backend)
    fill_initial_weights(engine.pieces("weight"), setup, family)
    build_micro_batches(job, family, splits.train, engine.dp_rank, 1)
    return time.perf_counter() - started


def _time_startup_among(world_size: int, *, engine: str, runs: int) -> float:
    """Return the median seconds that one of `world_size` ranks takes to start."""
    tables = with_changes(
        make_small_llama_job(),
        parallel=_LAYOUTS[engine],
        cluster={"nodes": world_size // _RANKS_PER_NODE, "devices_per_node": _RANKS_PER_NODE},
        train={"global_batch_size": 2 * world_size},
    )
    seconds: list[float] = []
    with tempfile.TemporaryDirectory() as folder:
        plan = plan_cpu_run(write_job_and_data(Path(folder), tables, steps=_STEPS))
        for _ in range(runs):
            seconds += run_workers(1, "benchmarks.scaling:time_first_rank_startup", plan, timeout=TIMEOUT_SECONDS)
    return statistics.median(seconds)


def _report_larger_jobs(sizes: _Sizes) -> None:
    """Print the times of a small job, and how they grow with ten times the layers, the data and the sequence."""
    base_job = make_small_llama_job(sizes.layers, sizes.seq_len)
    base = _time_job(base_job, runs=sizes.runs)
    print(f"the job: start-up {base.startup_seconds:.2f} s, update {base.update_seconds:.3f} s")

    def report(dimension: str, larger: _Timing) -> None:
        startup_ratio = larger.startup_seconds / base.startup_seconds
        update_ratio = larger.update_seconds / base.update_seconds
        print(f"10 x the {dimension}: start-up {startup_ratio:.1f}x, update {update_ratio:.1f}x", flush=True)

    report("layers", _time_job(make_small_llama_job(10 * sizes.layers, sizes.seq_len), runs=sizes.runs))
    report("data", _time_job(base_job, runs=sizes.runs, corpus_tokens=10 * CORPUS_TOKENS))
    report("sequence", _time_job(make_small_llama_job(sizes.layers, 10 * sizes.seq_len), runs=sizes.runs))


def main() -> None:
    options = make_parser(__doc__).parse_args()
    sizes = _TINY_SIZES if options.tiny else _FULL_SIZES
    engines = [engine_spec(name).runtime for name in engine_names()]
    start_fork_server(
        ["torch.testing._internal.distributed.fake_pg", "xbackend.training.run", family_spec("llama").runtime, *engines]
    )

    _report_larger_jobs(sizes)
    for engine in engine_names():
        figures = []
        for world_size in sizes.world_sizes:
            seconds = _time_startup_among(world_size, engine=engine, runs=sizes.runs)
            figures.append(f"{seconds:.2f} s among {world_size:,}")
        print(f"{engine}: {', '.join(figures)}")


if __name__ == "__main__":
    main()
