"""Jobs at real size, which the tests only plan."""

from pathlib import Path

import tomlkit

GIB = 2**30
#: These settings fix every key that the planner would search, so that a plan has one layout.
FIXED = (
    "parallel.engine=megatron",
    "parallel.tp=1",
    "parallel.pp=1",
    "parallel.cp=1",
    "parallel.zero=1",
    "parallel.sequence_parallel=false",
    "train.micro_batch_size=1",
    "memory.recompute=none",
)


def llama_7b(**changes):
    """Write a job for Llama 7B on eight A100s, with the keys in `changes` by table, and return the file's name."""
    job = {
        "model": {"source": "llama-7b"},
        "data": {"path": "absent", "seq_len": 2048},
        "train": {"steps": 1000, "global_batch_size": 16, "precision": "bf16"},
        "cluster": {"devices_per_node": 8, "hardware": "a100-80gb"},
    }
    for table, values in changes.items():
        job.setdefault(table, {}).update(values)
    Path("7b.toml").write_text(tomlkit.dumps(job))
    return "7b.toml"


def job_for(model, **changes):
    """Write the job of `llama_7b` with another `[model]` table, and return the file's name."""
    name = llama_7b(**changes)
    job = tomlkit.parse(Path(name).read_text())
    job["model"] = model
    Path(name).write_text(tomlkit.dumps(job))
    return name


def example(name):
    return Path(__file__).parents[2] / "examples" / f"{name}.toml"


def as_set_flags(*arguments):
    """Return command-line words in which `--set` stands before each argument of the form `key=value`."""
    words = []
    for argument in map(str, arguments):
        if "=" in argument:
            words.append("--set")
        words.append(argument)
    return words
