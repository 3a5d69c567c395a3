"""Compare throughput and peak memory with the libraries used directly, on the same model, batch and precision.

Results go to standard output, and the runs' own messages to standard error.
"""

import shutil
import statistics
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.comparison import Pair, format_ratios, measure_in_pairs
from benchmarks.runs import TIMEOUT_SECONDS, Tables, make_parser, read_metrics, run_xb_in_process, start_fork_server
from benchmarks.workloads import make_cogvideox_job, make_llama_job, with_changes, write_job_and_data
from xbackend.job.checks import resolve_layout
from xbackend.job.engine_spec import engine_spec
from xbackend.job.file import open_job
from xbackend.launch.workers import run_workers
from xbackend.messages import collected_notes
from xbackend.spec.registry import family_spec

_WARMUP_STEPS = 1


@dataclass(frozen=True)
class _Comparison:
    #: The module in `benchmarks.bare` that trains the same job without xbackend.
    baseline: str
    tables: Tables


@dataclass(frozen=True)
class _Measurement:
    update_seconds: float
    peak_bytes: int
    #: A baseline reports no MFU, and has 0.
    mfu: float


def _make_comparisons(platform: str, *, tiny: bool) -> dict[str, _Comparison]:
    """Return the comparisons that run on the platform, by the names that the command line takes."""
    text = make_llama_job(platform, tiny=tiny)
    video = make_cogvideox_job(platform, tiny=tiny)
    video_lora = with_changes(video, lora={"rank": 32})
    if platform != "cpu":
        return {
            "llama": _Comparison("trainer", text),
            "video-lora": _Comparison("video", with_changes(video_lora, memory={"recompute": "selective"})),
        }
    return {
        "llama": _Comparison("trainer", text),
        "llama-plain": _Comparison("trainer", with_changes(text, backend={"fused_kernels": False})),
        "tp2": _Comparison("gpt_model", with_changes(text, parallel={"tp": 2})),
        "pp2": _Comparison("gpt_model", with_changes(text, parallel={"pp": 2})),
        "zero2": _Comparison("zero", with_changes(text, parallel={"engine": "deepspeed", "zero": 2})),
        "zero3": _Comparison("zero", with_changes(text, parallel={"engine": "deepspeed", "zero": 3})),
        "video-full": _Comparison("video", video),
        "video-lora": _Comparison("video", video_lora),
        "video-selective": _Comparison("video", with_changes(video, memory={"recompute": "selective"})),
    }


def _read_and_remove_run(run: Path) -> _Measurement:
    """Return a run's figures after the warm-up, and delete its folder so that the next run starts anew."""
    updates = read_metrics(run)[_WARMUP_STEPS:]
    shutil.rmtree(run)
    return _Measurement(
        update_seconds=statistics.mean(update["step_seconds"] for update in updates),
        peak_bytes=updates[-1]["peak_memory_bytes"],
        mfu=statistics.mean(update.get("mfu", 0) for update in updates),
    )


def _compare(job_path: Path, *, baseline: str, platform: str, pairs: int) -> list[Pair[_Measurement]]:
    """Train the job in turns with the baseline's loop and with `xb train`."""
    with collected_notes():
        job = resolve_layout(open_job(str(job_path)).job, None)
    run = job_path.with_name("run")

    def train_baseline() -> _Measurement:
        run_workers(job.world_size, f"benchmarks.bare.{baseline}:run", job, platform, run, timeout=TIMEOUT_SECONDS)
        return _read_and_remove_run(run)

    def train_ours() -> _Measurement:
        run_xb_in_process("train", job_path, "--platform", platform, "--output", run)
        return _read_and_remove_run(run)

    return measure_in_pairs(pairs, baseline=train_baseline, ours=train_ours)


def _format_results(pairs: list[Pair[_Measurement]]) -> str:
    speed = format_ratios(pair.baseline.update_seconds / pair.ours.update_seconds for pair in pairs)
    memory = format_ratios(pair.ours.peak_bytes / pair.baseline.peak_bytes for pair in pairs)
    our_seconds = statistics.median(pair.ours.update_seconds for pair in pairs)
    our_mfu = statistics.median(pair.ours.mfu for pair in pairs)
    baseline_seconds = statistics.median(pair.baseline.update_seconds for pair in pairs)
    return (
        f"speed {speed}, peak memory {memory}; "
        f"{our_seconds:.3g} s per update at {our_mfu:.0%} MFU, beside {baseline_seconds:.3g} s"
    )


def _modules_to_preload(comparisons: list[_Comparison]) -> list[str]:
    modules = ["xbackend.training.run", engine_spec("megatron").runtime]
    for comparison in comparisons:
        modules.append(f"benchmarks.bare.{comparison.baseline}")
        modules.append(family_spec(comparison.tables["model"]["family"]).runtime)
        if comparison.baseline == "zero":
            modules.append(engine_spec("deepspeed").runtime)
    return modules


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("only", nargs="*", help=f"of {', '.join(_make_comparisons('cpu', tiny=False))}")
    parser.add_argument("--platform", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--pairs", type=int, default=3, help="pairs that count, after a discarded one")
    parser.add_argument("--steps", type=int, default=2, help="timed updates per run")
    options = parser.parse_args()

    comparisons = _make_comparisons(options.platform, tiny=options.tiny)
    if options.only:
        comparisons = {name: comparisons[name] for name in options.only}
    start_fork_server(_modules_to_preload(list(comparisons.values())))

    with tempfile.TemporaryDirectory() as folder:
        for name, comparison in comparisons.items():
            job = write_job_and_data(Path(folder), comparison.tables, steps=_WARMUP_STEPS + options.steps)
            pairs = _compare(job, baseline=comparison.baseline, platform=options.platform, pairs=options.pairs)
            print(f"{name}: {_format_results(pairs)}", flush=True)


if __name__ == "__main__":
    main()
