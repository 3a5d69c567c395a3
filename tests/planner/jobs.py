"""Jobs at real size, which are only planned."""

from pathlib import Path

import tomlkit

GIB = 2**30
FIXED = (
    *("parallel.engine=megatron", "parallel.tp=1", "parallel.pp=1", "parallel.cp=1", "parallel.zero=1"),
    *("parallel.sequence_parallel=false", "train.micro_batch_size=1", "memory.recompute=none"),
)


def llama_7b(**tables):
    job = {
        "model": {"source": "llama-7b"},
        "data": {"path": "absent", "seq_len": 2048},
        "train": {"steps": 1000, "global_batch_size": 16, "precision": "bf16"},
        "cluster": {"devices_per_node": 8, "hardware": "a100-80gb"},
    }
    Path("7b.toml").write_text(tomlkit.dumps({name: job.get(name, {}) | tables.get(name, {}) for name in job | tables}))
    return "7b.toml"


def example(name):
    return Path(__file__).parents[2] / "examples" / f"{name}.toml"
