"""Throughput and peak memory beside the libraries used directly, on the same model, batch and precision.

Results go to standard output, and the runs' own messages to standard error.
"""

import shutil
import statistics
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.runs import alternate, command_line, read_metrics, spread, start_fork_server, xb_here
from benchmarks.workloads import Tables, changed, cogvideox, lay_out, llama
from xbackend.job.checks import settle_layout
from xbackend.job.engine_spec import engine_spec
from xbackend.job.file import open_job
from xbackend.launch.workers import run_workers
from xbackend.messages import collected_notes
from xbackend.spec.registry import family_spec

_WARMUP_STEPS = 1


class Figures(NamedTuple):
    seconds: float
    peak_bytes: int
    mfu: float


def races(platform: str, tiny: bool = False) -> dict[str, tuple[str, Tables]]:
    """Each one's rival in `benchmarks.bare`, and its job."""
    text, video, lora = llama(platform, tiny), cogvideox(platform, tiny), {"rank": 32}
    if platform != "cpu":
        return {
            "llama": ("trainer", text),
            "video-lora": ("video", changed(video, lora=lora, memory={"recompute": "selective"})),
        }
    return {
        "llama": ("trainer", text),
        "llama-plain": ("trainer", changed(text, backend={"fused_kernels": False})),
        "tp2": ("gpt_model", changed(text, parallel={"tp": 2})),
        "pp2": ("gpt_model", changed(text, parallel={"pp": 2})),
        "zero2": ("zero", changed(text, parallel={"engine": "deepspeed", "zero": 2})),
        "zero3": ("zero", changed(text, parallel={"engine": "deepspeed", "zero": 3})),
        "video-full": ("video", video),
        "video-lora": ("video", changed(video, lora=lora)),
        "video-selective": ("video", changed(video, memory={"recompute": "selective"})),
    }


def _figures(output: Path) -> Figures:
    lines: list[dict[str, Any]] = read_metrics(output)[_WARMUP_STEPS:]
    shutil.rmtree(output)
    seconds, mfu = (statistics.mean(line.get(key, 0) for line in lines) for key in ("step_seconds", "mfu"))
    return Figures(seconds, lines[-1]["peak_memory_bytes"], mfu)


def _race(path: Path, rival: str, platform: str, pairs: int) -> str:
    with collected_notes():
        job, output = settle_layout(open_job(str(path)).job, None), path.with_name("run")

    def theirs() -> Figures:
        run_workers(job.world_size, f"benchmarks.bare.{rival}:run", job, platform, output, timeout=900)
        return _figures(output)

    def ours() -> Figures:
        xb_here("train", path, "--platform", platform, "--output", output)
        return _figures(output)

    results = alternate(pairs, theirs, ours)
    middle = [Figures(*map(statistics.median, zip(*side, strict=True))) for side in zip(*results, strict=True)]
    return (
        f"speed {spread(a.seconds / b.seconds for a, b in results)}, "
        f"peak memory {spread(b.peak_bytes / a.peak_bytes for a, b in results)}; "
        f"{middle[1].seconds:.3g} s per update at {middle[1].mfu:.0%} MFU, beside {middle[0].seconds:.3g} s"
    )


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("only", nargs="*", help=f"of {', '.join(races('cpu'))}")
    parser.add_argument("--platform", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--pairs", type=int, default=3, help="pairs that count, after a discarded one")
    parser.add_argument("--steps", type=int, default=2, help="timed updates per run")
    options = parser.parse_args()
    known = races(options.platform, options.tiny)
    chosen = {name: known[name] for name in options.only or known}
    modules = ["xbackend.training.run", engine_spec("megatron").runtime]
    for rival, tables in chosen.values():
        modules += [f"benchmarks.bare.{rival}", family_spec(tables["model"]["family"]).runtime]
        modules += [engine_spec(tables.get("parallel", {}).get("engine")).runtime] if rival == "zero" else []
    start_fork_server(modules)
    with tempfile.TemporaryDirectory() as folder:
        for name, (rival, tables) in chosen.items():
            path = lay_out(Path(folder), tables, _WARMUP_STEPS + options.steps)
            print(f"{name}: {_race(path, rival, options.platform, options.pairs)}", flush=True)


if __name__ == "__main__":
    main()
