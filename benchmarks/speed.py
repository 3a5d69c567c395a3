"""Compare throughput and peak memory with the libraries used directly, on the same model, batch and precision.

Results go to standard output, and the runs' own messages to standard error.
"""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.runs import Tables, make_parser, start_fork_server
from benchmarks.throughput import WARMUP_STEPS, compare_training, format_results
from benchmarks.workloads import make_cogvideox_job, make_llama_job, with_changes, write_job_and_data
from xbackend.job.engine_spec import engine_spec
from xbackend.spec.registry import family_spec


@dataclass(frozen=True)
class _Comparison:
    #: The module in `benchmarks.bare` that trains the same job without xbackend.
    baseline: str
    tables: Tables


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
            job = write_job_and_data(Path(folder), comparison.tables, steps=WARMUP_STEPS + options.steps)
            pairs = compare_training(job, comparison.baseline, platform=options.platform, pairs=options.pairs)
            print(f"{name}: {format_results(pairs)}", flush=True)


if __name__ == "__main__":
    main()
