"""Measure what saving, loading and exporting add to peak memory, and what ZeRO-3 leaves on each rank.

This benchmark runs on the CPU under Linux, and measures resident memory. The baseline is the memory of a rank that
has imported the libraries and holds no model.
"""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.runs import (
    MIB,
    TIMEOUT_SECONDS,
    Table,
    Tables,
    make_parser,
    plan_cpu_run,
    restored_environment,
    write_job,
)
from xbackend.backend import Backend
from xbackend.checkpoint.export import ExportOptions, export
from xbackend.checkpoint.saving import Saver
from xbackend.checkpoint.state import restore
from xbackend.job.engine_spec import engine_names, engine_spec
from xbackend.launch.processes import preload
from xbackend.launch.workers import run_workers
from xbackend.modeling.loading import fill_initial_weights, load_family
from xbackend.ranks import RankInfo
from xbackend.rundir.checkpoints import find_checkpoint
from xbackend.rundir.manifest import Position
from xbackend.runplan import RunPlan
from xbackend.spec.intents import Intents
from xbackend.spec.registry import backend_spec, family_spec
from xbackend.training.batches import build_micro_batches
from xbackend.training.setup import load_data, load_engine

_MODULE = "benchmarks.checkpoint_memory"
_SHARD_BYTES = 300 * 10**6
#: This Llama has 310 million parameters.
_CONFIG = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 19, "num_attention_heads": 16}
_TINY_CONFIG = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "vocab_size": 256,
}


@dataclass(frozen=True)
class _Layout:
    name: str
    ranks: int
    parallel: Table


_LAYOUTS = (
    _Layout("deepspeed ZeRO-3, 1 rank", ranks=1, parallel={"engine": "deepspeed", "zero": 3}),
    _Layout("deepspeed ZeRO-3, 4 ranks", ranks=4, parallel={"engine": "deepspeed", "zero": 3}),
    _Layout("mesh stage 3, 4 ranks", ranks=4, parallel={"engine": "mesh", "zero": 3}),
    _Layout("megatron tp 2 x dp 2", ranks=4, parallel={"engine": "megatron", "tp": 2}),
)


def _reset_peak(backend: Backend) -> int:
    """Make Linux forget this process's peak memory so far, and return the bytes that it holds now."""
    backend.release_memory()
    Path("/proc/self/clear_refs").write_text("5")
    return backend.memory().current_bytes


def measure_rank(rank_info: RankInfo, plan: RunPlan) -> dict[str, int]:
    """Make one update, save it and load it again. Return this rank's figures in bytes, by their printed labels."""
    setup = plan.setup
    job = setup.job
    family = load_family(setup.model, job.train.precision)
    figures = {}
    with backend_spec("cpu").load(job.backend) as backend:
        backend.start(rank_info)
        baseline = _reset_peak(backend)
        engine = load_engine(setup, family, backend)
        fill_initial_weights(engine.pieces("weight"), setup, family)
        engine.weights_changed()
        saver = Saver(plan, engine, backend)

        _reset_peak(backend)
        engine.backward(build_micro_batches(job, family, load_data(setup, family, backend).train, engine.dp_rank, 1))
        engine.step(job.optimizer.lr)
        figures["training peak"] = backend.memory().peak_bytes

        before_save = _reset_peak(backend)
        saver.save(Position(1, job.global_batch_size))
        figures["held above the baseline"] = before_save - baseline
        figures["a save adds"] = backend.memory().peak_bytes - before_save

        before_load = _reset_peak(backend)
        restore(find_checkpoint(plan.folder.path), engine, job)
        engine.weights_changed()
        figures["a load adds"] = backend.memory().peak_bytes - before_load
    return figures


def measure_export(rank_info: RankInfo, run: Path) -> int:
    """Return the bytes that exporting the run's checkpoint adds to this process's memory."""
    backend = backend_spec("cpu").load(Intents())
    checkpoint = find_checkpoint(run)
    before_export = _reset_peak(backend)
    export(checkpoint, run / "exported", ExportOptions(shard_bytes=_SHARD_BYTES))
    return backend.memory().peak_bytes - before_export


def _job_tables(config: Table, layout: _Layout) -> Tables:
    return {
        "model": {"family": "llama", "config": config},
        "data": {"path": "builtin:rehearsal", "tokenizer": "bytes", "seq_len": 64},
        "train": {"steps": 1},
        "parallel": layout.parallel,
        "cluster": {"devices_per_node": layout.ranks},
    }


def _report_layout(layout: _Layout, plan: RunPlan) -> None:
    """Measure every rank, and print the largest value of each figure."""
    figures_by_rank = run_workers(layout.ranks, f"{_MODULE}:measure_rank", plan, timeout=TIMEOUT_SECONDS)
    parts = []
    for label in figures_by_rank[0]:
        largest = max(figures[label] for figures in figures_by_rank)
        parts.append(f"{label} {largest / MIB:,.0f} MiB")
    print(f"{layout.name}: {', '.join(parts)}", flush=True)


def main() -> None:
    options = make_parser(__doc__).parse_args()
    config = _TINY_CONFIG if options.tiny else _CONFIG
    engines = [engine_spec(name).runtime for name in engine_names()]
    preload(["xbackend.training.run", "xbackend.checkpoint.export", family_spec("llama").runtime, *engines])

    for layout in _LAYOUTS:
        with tempfile.TemporaryDirectory() as folder, restored_environment():
            plan = plan_cpu_run(write_job(Path(folder), _job_tables(config, layout)))
            _report_layout(layout, plan)
            if layout is _LAYOUTS[-1]:
                (added,) = run_workers(1, f"{_MODULE}:measure_export", plan.folder.path, timeout=TIMEOUT_SECONDS)
                print(f"an export in shards of {_SHARD_BYTES / MIB:,.0f} MiB adds {added / MIB:,.0f} MiB")


if __name__ == "__main__":
    main()
