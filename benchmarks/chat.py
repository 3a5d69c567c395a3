"""Compare the speed and peak memory of chat and DPO training with TRL's, on conversations of uneven length.

Each run is one epoch on one device. Both sides have the same model, rows, precision, recompute, optimizer and global
batch. A run's time is that of its updates and of DPO's reference, without loading, tokenizing and saving. Results go to
standard output, and the runs' own messages to standard error.
"""

import argparse
import itertools
import shutil
import statistics
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.comparison import Pair, format_ratios, measure_in_pairs
from benchmarks.conversations import MedianWords, count_tokens, generate_rows, write_chat_model, write_rows
from benchmarks.runs import (
    MIB,
    TIMEOUT_SECONDS,
    Table,
    Tables,
    make_parser,
    read_metrics,
    resolve_job,
    run_xb_in_process,
    start_fork_server,
    write_job,
)
from benchmarks.trl_settings import CANDIDATES, TRL_PACKAGES, TRL_WORKER, Batching
from benchmarks.untyped import StockObject
from benchmarks.workloads import with_changes
from xbackend.job.engine_spec import engine_spec
from xbackend.job.file import open_job
from xbackend.launch.workers import run_workers
from xbackend.spec.registry import family_spec

#: TRL's default limit.
_SEQ_LEN = 1024
#: TRL's batching without `--search`. It has no padding. On a GPU, the benchmark always searches.
_BATCHING_WITHOUT_SEARCH = {"chat": "micro-batch 1", "dpo": "micro-batch 1"}


@dataclass(frozen=True)
class _Comparison:
    task: str
    #: Whether TRL has its fastest batching, in place of its default one.
    is_tuned: bool


_COMPARISONS = {
    "sft-default": _Comparison("chat", is_tuned=False),
    "sft-fastest": _Comparison("chat", is_tuned=True),
    "dpo-default": _Comparison("dpo", is_tuned=False),
    "dpo-fastest": _Comparison("dpo", is_tuned=True),
}


@dataclass(frozen=True, kw_only=True)
class _Workload:
    #: The arguments of `write_chat_model`.
    model: Table
    lengths: MedianWords
    global_batch_size: int
    updates_by_task: dict[str, int]
    precision: str
    #: Our micro-batch beside TRL's fastest batching. Beside its default batching, we take the same micro-batch as TRL.
    tuned_micro_batch_size: int


@dataclass(frozen=True)
class _Measurement:
    seconds: float
    peak_bytes: int


def _choose_workload(platform: str, *, tiny: bool) -> _Workload:
    """Return a model and rows that suit the platform.

    The head has under a quarter of the weights that a token passes through, as in published small models. A larger
    share would favour xbackend, since on a CPU TRL computes the head for tokens without a label too.
    """
    precision = "fp32" if platform == "cpu" else "bf16"
    if tiny:
        return _Workload(
            model={"layers": 2, "width": 32, "mlp_width": 64, "heads": 4, "vocabulary": 512},
            lengths=MedianWords(question=3, answer=6),
            global_batch_size=8,
            updates_by_task={"chat": 1, "dpo": 1},
            precision=precision,
            tuned_micro_batch_size=2,
        )

    lengths = MedianWords(question=25, answer=80)
    if platform == "cpu":
        return _Workload(
            model={"layers": 4, "width": 384, "mlp_width": 1024, "heads": 6, "vocabulary": 6000},
            lengths=lengths,
            global_batch_size=8,
            updates_by_task={"chat": 6, "dpo": 3},
            precision=precision,
            tuned_micro_batch_size=2,
        )
    return _Workload(
        model={"layers": 18, "width": 2048, "mlp_width": 5632, "heads": 16, "vocabulary": 32000},
        lengths=lengths,
        global_batch_size=16,
        updates_by_task={"chat": 48, "dpo": 24},
        precision=precision,
        tuned_micro_batch_size=16,
    )


def _write_rows(folder: Path, task: str, workload: _Workload, tokenizer: StockObject) -> None:
    """Write the task's rows, and print how long they are."""
    count = workload.updates_by_task[task] * workload.global_batch_size
    rows = list(itertools.islice(generate_rows(task, workload.lengths, tokenizer, max_tokens=_SEQ_LEN), count))
    write_rows(folder / f"{task}.jsonl", rows)

    lengths = [count_tokens(row, tokenizer) for row in rows]
    print(
        f"{task}: {count} rows of {min(lengths)} to {max(lengths)} tokens, with a median of "
        f"{statistics.median(lengths):.0f} and a mean of {statistics.mean(lengths):.0f}",
        flush=True,
    )


def _make_job_tables(folder: Path, task: str, workload: _Workload, *, recompute: bool) -> Tables:
    return {
        "model": {"source": str(folder / "model")},
        "data": {"path": str(folder / f"{task}.jsonl"), "seq_len": _SEQ_LEN, "cache": "run/cache"},
        "train": {
            "objective": task,
            "epochs": 1,
            "global_batch_size": workload.global_batch_size,
            "precision": workload.precision,
        },
        "optimizer": {"lr": 1e-5, "betas": [0.9, 0.999], "eps": 1e-8, "weight_decay": 0.0},
        "memory": {"recompute": "full" if recompute else "none"},
        "cluster": {"devices_per_node": 1},
    }


def _train_with_trl(job_path: Path, platform: str, batching: Batching) -> _Measurement:
    job = resolve_job(open_job(str(job_path))).job
    (run,) = run_workers(1, TRL_WORKER, job, platform, batching, timeout=TIMEOUT_SECONDS)
    return _Measurement(run.seconds, run.peak_bytes)


def _train_with_xbackend(job_path: Path, platform: str) -> _Measurement:
    """Train, and delete the run's folder. That holds the cache too, so every run computes DPO's reference anew."""
    run = job_path.with_name("run")
    run_xb_in_process("train", job_path, "--platform", platform, "--output", run)
    updates = read_metrics(run)
    shutil.rmtree(run)

    seconds = sum(update["step_seconds"] for update in updates)
    seconds += updates[0].get("reference_seconds", 0)
    return _Measurement(seconds, peak_bytes=max(update["peak_memory_bytes"] for update in updates))


def _search_fastest_batching(job_path: Path, task: str, platform: str) -> str:
    """Train once with each of TRL's candidate settings, print what each takes, and return the fastest one's name."""
    seconds_by_name = {}
    for name, batching in CANDIDATES[task].items():
        trial = _train_with_trl(job_path, platform, batching)
        print(f"  TRL, {name}: {trial.seconds:.3g} s, {trial.peak_bytes / MIB:,.0f} MiB", flush=True)
        seconds_by_name[name] = trial.seconds
    return min(seconds_by_name, key=seconds_by_name.__getitem__)


def _compare(folder: Path, comparison: _Comparison, workload: _Workload, options: argparse.Namespace) -> str:
    """Train in turns with TRL and with `xb train`, and return the results as text."""
    task = comparison.task
    platform = options.platform

    batching_name = "default batching"
    batching = Batching()
    micro_batch_size = workload.tuned_micro_batch_size if comparison.is_tuned else batching.micro_batch_size
    tables = _make_job_tables(folder, task, workload, recompute=options.recompute)
    job_path = write_job(folder, with_changes(tables, train={"micro_batch_size": micro_batch_size}))

    if comparison.is_tuned:
        batching_name = _BATCHING_WITHOUT_SEARCH[task]
        if options.search or platform != "cpu":
            batching_name = _search_fastest_batching(job_path, task, platform)
        batching = CANDIDATES[task][batching_name]

    pairs = measure_in_pairs(
        options.pairs,
        baseline=lambda: _train_with_trl(job_path, platform, batching),
        ours=lambda: _train_with_xbackend(job_path, platform),
    )
    return f"{_format_results(pairs)} for TRL ({batching_name})"


def _format_results(pairs: list[Pair[_Measurement]]) -> str:
    speed = format_ratios(pair.baseline.seconds / pair.ours.seconds for pair in pairs)
    memory = format_ratios(pair.ours.peak_bytes / pair.baseline.peak_bytes for pair in pairs)
    ours = _format_medians([pair.ours for pair in pairs])
    baseline = _format_medians([pair.baseline for pair in pairs])
    return f"speed {speed}, peak memory {memory}; {ours}, beside {baseline}"


def _format_medians(measurements: list[_Measurement]) -> str:
    seconds = statistics.median(measurement.seconds for measurement in measurements)
    peak_bytes = statistics.median(measurement.peak_bytes for measurement in measurements)
    return f"{seconds:.3g} s and {peak_bytes / MIB:,.0f} MiB"


def _parse_options() -> argparse.Namespace:
    parser = make_parser(__doc__)
    parser.add_argument("only", nargs="*", help=f"of {', '.join(_COMPARISONS)}")
    parser.add_argument("--platform", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--pairs", type=int, default=3, help="pairs that count, after a discarded one")
    parser.add_argument("--recompute", action="store_true", help="recompute every block, on both sides")
    parser.add_argument("--search", action="store_true", help="try TRL's settings first, to find its fastest here")
    options = parser.parse_args()

    for name in options.only:
        if name not in _COMPARISONS:
            parser.error(f"{name} is none of {', '.join(_COMPARISONS)}")
    if options.pairs < 1:
        parser.error("--pairs must be at least 1")
    return options


def main() -> None:
    options = _parse_options()
    if not TRL_PACKAGES.exists():
        sys.exit("TRL is not installed. Run `make .venv-trl/.installed`.")
    comparisons = {name: _COMPARISONS[name] for name in options.only or _COMPARISONS}
    workload = _choose_workload(options.platform, tiny=options.tiny)

    start_fork_server(
        [TRL_WORKER, "xbackend.training.run", engine_spec("megatron").runtime, family_spec("llama").runtime]
    )
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        tokenizer = write_chat_model(folder / "model", **workload.model)
        for task in sorted({comparison.task for comparison in comparisons.values()}):
            _write_rows(folder, task, workload, tokenizer)

        for name, comparison in comparisons.items():
            print(f"{name}: {_compare(folder, comparison, workload, options)}", flush=True)


if __name__ == "__main__":
    main()
