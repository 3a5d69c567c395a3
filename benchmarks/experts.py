"""Compare expert parallelism on two CPU ranks with transformers' Trainer, in speed and peak memory.

The model has 64 experts in each layer. Trainer first trains one such layer with each of transformers' implementations
of experts, and the fastest of them is then the baseline.
"""

import tempfile
from pathlib import Path

import psutil
import torch

from benchmarks.runs import MIB, Tables, make_parser, start_fork_server
from benchmarks.throughput import WARMUP_STEPS, compare_training, format_results, train_baseline
from benchmarks.workloads import make_experts_job, with_changes, write_job_and_data
from xbackend.job.engine_spec import engine_spec
from xbackend.spec.registry import family_spec

#: The implementations that run on a CPU. transformers' "auto" is "grouped_mm" there.
_IMPLEMENTATIONS = ("grouped_mm", "eager", "batched_mm")
_MATRICES_PER_EXPERT = 3
#: "batched_mm" has each copy of an expert, and then its gradient.
_BATCHED_MM_COPIES = 2


def _count_batched_mm_bytes(tables: Tables) -> int:
    """Return the memory, over all ranks, in which "batched_mm" keeps a copy of an expert for each choice of it."""
    config = tables["model"]["config"]
    tokens = tables["cluster"]["devices_per_node"] * tables["train"]["micro_batch_size"] * tables["data"]["seq_len"]
    choices = tokens * config["num_experts_per_tok"] * config["num_hidden_layers"]
    expert_elements = _MATRICES_PER_EXPERT * config["hidden_size"] * config["moe_intermediate_size"]
    return int(_BATCHED_MM_COPIES * choices * expert_elements * torch.float32.itemsize)


def _find_fastest_implementation(folder: Path, tables: Tables) -> str:
    """Try each implementation that fits in the machine's memory, and print its figures.

    The trial has one layer and one micro-batch, because "eager" takes minutes for the whole job.
    """
    global_batch_size = tables["cluster"]["devices_per_node"] * tables["train"]["micro_batch_size"]
    config = tables["model"]["config"] | {"num_hidden_layers": 1}
    tables = with_changes(tables, model={"config": config}, train={"global_batch_size": global_batch_size})
    job = write_job_and_data(folder, tables, steps=WARMUP_STEPS + 1)

    seconds = {}
    for name in _IMPLEMENTATIONS:
        needed_bytes = _count_batched_mm_bytes(tables) if name == "batched_mm" else 0
        if needed_bytes > psutil.virtual_memory().available:
            print(f"one layer with {name}: not run, since its copies of the experts need {needed_bytes / MIB:,.0f} MiB")
            continue
        result = train_baseline(job, "trainer", name, platform="cpu")
        seconds[name] = result.update_seconds
        peak = f"{result.peak_bytes / MIB:,.0f} MiB"
        print(f"one layer with {name}: {result.update_seconds:.3g} s per update, {peak}", flush=True)
    return min(seconds, key=lambda name: seconds[name])


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--pairs", type=int, default=5, help="pairs that count, after a discarded one")
    parser.add_argument("--steps", type=int, default=2, help="timed updates per run")
    parser.add_argument("--engine", choices=("megatron", "mesh"), default="megatron")
    parser.add_argument("--plain", action="store_true", help="train with backend.fused_kernels = false")
    options = parser.parse_args()

    tables = with_changes(
        make_experts_job(tiny=options.tiny),
        parallel={"engine": options.engine},
        backend={"fused_kernels": not options.plain},
    )
    runtimes = [engine_spec(options.engine).runtime, family_spec(tables["model"]["family"]).runtime]
    start_fork_server(["xbackend.training.run", "benchmarks.bare.trainer", *runtimes])

    with tempfile.TemporaryDirectory() as folder:
        fastest = _find_fastest_implementation(Path(folder), tables)
        job = write_job_and_data(Path(folder), tables, steps=WARMUP_STEPS + options.steps)
        pairs = compare_training(job, "trainer", fastest, platform="cpu", pairs=options.pairs)
    print(f"ep = 2 beside {fastest}: {format_results(pairs)}")


if __name__ == "__main__":
    main()
