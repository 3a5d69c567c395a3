"""What saving, loading and exporting add to peak memory, and what ZeRO-3 leaves on each rank. On Linux, on the CPU.

Memory is resident memory. The baseline is that of a rank which has imported the libraries and holds no model.
"""

import os
import tempfile
from pathlib import Path

from benchmarks.runs import command_line, plan_of, write_job
from xbackend.backend import Backend
from xbackend.checkpoint.export import ExportOptions, export
from xbackend.checkpoint.saving import Saver
from xbackend.checkpoint.state import restore
from xbackend.job.engine_spec import engine_names, engine_spec
from xbackend.launch.processes import preload
from xbackend.launch.workers import run_workers
from xbackend.modeling.loading import fill_start, load_family
from xbackend.ranks import RankInfo
from xbackend.rundir.checkpoints import find_checkpoint
from xbackend.rundir.manifest import Position
from xbackend.runplan import RunPlan
from xbackend.spec.intents import Intents
from xbackend.spec.registry import backend_spec
from xbackend.training.batches import micro_batches
from xbackend.training.setup import load_data, load_engine

_MODULE = "benchmarks.checkpoint_memory"
#: 310 million parameters.
_CONFIG = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 19, "num_attention_heads": 16}
_TINY = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
#: Ranks, and the `[parallel]` table.
_CASES: dict[str, tuple[int, dict[str, object]]] = {
    "deepspeed ZeRO-3, 1 rank": (1, {"engine": "deepspeed", "zero": 3}),
    "deepspeed ZeRO-3, 4 ranks": (4, {"engine": "deepspeed", "zero": 3}),
    "mesh stage 3, 4 ranks": (4, {"engine": "mesh", "zero": 3}),
    "megatron tp 2 x dp 2": (4, {"engine": "megatron", "tp": 2}),
}
_SHARD_BYTES = 300 * 10**6


def _restart_peak(backend: Backend) -> int:
    """Forget the peak so far, and return what is held now."""
    backend.release_memory()
    Path("/proc/self/clear_refs").write_text("5")
    return backend.memory().current_bytes


def measure_rank(rank_info: RankInfo, plan: RunPlan) -> dict[str, int]:
    setup, job = plan.setup, plan.setup.job
    family = load_family(setup.model, job.train.precision)
    with backend_spec("cpu").load(job.backend) as backend:
        backend.start(rank_info)
        baseline = _restart_peak(backend)
        engine = load_engine(setup, family, backend)
        fill_start(engine.pieces("weight"), setup, family)
        engine.weights_changed()
        saver = Saver(plan, engine, backend)
        _restart_peak(backend)
        engine.backward(micro_batches(job, family, load_data(setup, family, backend).train, engine.dp_rank, 1))
        engine.step(job.optimizer.lr)
        figures = {"training peak": backend.memory().peak_bytes}
        held = _restart_peak(backend)
        saver.save(Position(1, job.global_batch_size))
        figures |= {"held above the baseline": held - baseline, "a save adds": backend.memory().peak_bytes - held}
        held = _restart_peak(backend)
        restore(find_checkpoint(plan.folder.path), engine, job)
        engine.weights_changed()
        return figures | {"a load adds": backend.memory().peak_bytes - held}


def measure_export(rank_info: RankInfo, run: Path) -> int:
    backend, checkpoint = backend_spec("cpu").load(Intents()), find_checkpoint(run)
    held = _restart_peak(backend)
    export(checkpoint, run / "exported", ExportOptions(shard_bytes=_SHARD_BYTES))
    return backend.memory().peak_bytes - held


def _plan(folder: Path, config: dict[str, int], ranks: int, parallel: dict[str, object]) -> RunPlan:
    tables = {
        "model": {"family": "llama", "config": config},
        "data": {"path": "builtin:rehearsal", "tokenizer": "bytes", "seq_len": 64},
        "train": {"steps": 1},
        "parallel": parallel,
        "cluster": {"devices_per_node": ranks},
    }
    return plan_of(write_job(folder, tables))


def main() -> None:
    config = _TINY | {"vocab_size": 256} if command_line(__doc__).parse_args().tiny else _CONFIG
    preload(
        [
            "xbackend.training.run",
            "xbackend.checkpoint.export",
            "xbackend.models.llama.family",
            *(engine_spec(name).runtime for name in engine_names()),
        ]
    )
    shell = dict(os.environ)
    for number, (name, (ranks, parallel)) in enumerate(_CASES.items(), 1):
        with tempfile.TemporaryDirectory() as folder:
            os.environ.clear()
            os.environ.update(shell)
            plan = _plan(Path(folder), config, ranks, parallel)
            results = run_workers(ranks, f"{_MODULE}:measure_rank", plan, timeout=900)
            largest = (f"{key} {max(rank[key] for rank in results) / 2**20:,.0f} MiB" for key in results[0])
            print(f"{name}: {', '.join(largest)}", flush=True)
            if number == len(_CASES):
                (added,) = run_workers(1, f"{_MODULE}:measure_export", plan.folder.path, timeout=900)
                print(f"an export in shards of {_SHARD_BYTES / 2**20:,.0f} MiB adds {added / 2**20:,.0f} MiB")


if __name__ == "__main__":
    main()
