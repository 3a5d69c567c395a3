"""Trains one job with `xb train` and with a loop of `benchmarks.bare`, and compares their speed and peak memory."""

import shutil
import statistics
from dataclasses import dataclass
from pathlib import Path

from benchmarks.comparison import Pair, format_ratios, measure_in_pairs
from benchmarks.runs import TIMEOUT_SECONDS, read_metrics, run_xb_in_process
from xbackend.job.checks import resolve_layout
from xbackend.job.file import open_job
from xbackend.launch.workers import run_workers
from xbackend.messages import collected_notes

WARMUP_STEPS = 1


@dataclass(frozen=True)
class Measurement:
    update_seconds: float
    peak_bytes: int
    #: A baseline reports no MFU, and has 0.
    mfu: float


def _read_and_remove_run(run: Path) -> Measurement:
    """Return a run's figures after the warm-up, and delete its folder so that the next run starts anew."""
    updates = read_metrics(run)[WARMUP_STEPS:]
    shutil.rmtree(run)
    return Measurement(
        update_seconds=statistics.mean(update["step_seconds"] for update in updates),
        peak_bytes=updates[-1]["peak_memory_bytes"],
        mfu=statistics.mean(update.get("mfu", 0) for update in updates),
    )


def train_baseline(job_path: Path, baseline: str, *arguments: object, platform: str) -> Measurement:
    """Train the job with the module `baseline` of `benchmarks.bare`, whose `run` also gets `arguments`."""
    with collected_notes():
        job = resolve_layout(open_job(str(job_path)).job, None)
    run = job_path.with_name("run")
    entry = f"benchmarks.bare.{baseline}:run"
    run_workers(job.world_size, entry, job, platform, run, *arguments, timeout=TIMEOUT_SECONDS)
    return _read_and_remove_run(run)


def _train_ours(job_path: Path, platform: str) -> Measurement:
    run = job_path.with_name("run")
    run_xb_in_process("train", job_path, "--platform", platform, "--output", run)
    return _read_and_remove_run(run)


def compare_training(
    job_path: Path, baseline: str, *arguments: object, platform: str, pairs: int
) -> list[Pair[Measurement]]:
    """Train the job in turns with `train_baseline` and with `xb train`."""
    return measure_in_pairs(
        pairs,
        baseline=lambda: train_baseline(job_path, baseline, *arguments, platform=platform),
        ours=lambda: _train_ours(job_path, platform),
    )


def format_results(pairs: list[Pair[Measurement]]) -> str:
    speed = format_ratios(pair.baseline.update_seconds / pair.ours.update_seconds for pair in pairs)
    memory = format_ratios(pair.ours.peak_bytes / pair.baseline.peak_bytes for pair in pairs)
    our_seconds = statistics.median(pair.ours.update_seconds for pair in pairs)
    our_mfu = statistics.median(pair.ours.mfu for pair in pairs)
    baseline_seconds = statistics.median(pair.baseline.update_seconds for pair in pairs)
    return (
        f"speed {speed}, peak memory {memory}; "
        f"{our_seconds:.3g} s per update at {our_mfu:.0%} MFU, beside {baseline_seconds:.3g} s"
    )
