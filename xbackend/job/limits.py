"""The largest numbers that a job or a model's config may state. docs/job-file.md lists them.

The limits lie far above real use. They turn a slip of the keyboard into a refusal, where it would otherwise overflow,
fill the memory or run without end. They are no part of the schema, so that a stored job opens whatever it states.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from xbackend.errors import InputError

MAX_WHOLE_NUMBER = 2**64 - 1
MAX_NUMBER = 1e30
MAX_BATCH = 2**20
MAX_RANKS = 2**20
#: An interval or a length in epochs is divided by, so it has a lower limit too.
MIN_EPOCHS = 1e-9

#: By the job's key. A list's limit is that of each entry.
JOB_LIMITS: Mapping[str, int] = {
    "train.steps": 10**10,
    "train.epochs": 10**9,
    "train.max_epochs": 10**9,
    "schedule.decay_epochs": 10**9,
    "train.max_minutes": 10**9,
    "train.micro_batch_size": MAX_BATCH,
    "train.global_batch_size": MAX_BATCH,
    "train.accumulation_steps": MAX_BATCH,
    "prepare.batch_size": MAX_BATCH,
    "prepare.file_timeout_seconds": 10**6,
    "data.seq_len": 2**24,
    "data.caption_tokens": 2**16,
    "data.repeats": 10**6,
    "data.path.repeats": 10**6,
    "data.resolutions": 2**16,
    "data.frames": 2**16,
    "sample.frames": 2**16,
    "lora.rank": 2**14,
    "cluster.nodes": 2**16,
    "cluster.min_nodes": 2**16,
    "cluster.devices_per_node": 2**10,
    "parallel.tp": 2**12,
    "parallel.pp": 2**12,
    "parallel.cp": 2**12,
    "parallel.virtual_stages": 2**12,
    "parallel.bucket_elements": 10**11,
    "backend.threads": 2**12,
    "backend.visible_devices": 2**16,
}

#: By a pattern for the name of a key, at any depth of a model's config. The first that matches applies. A config may
#: also have keys that no model reads, such as a count of its parameters, so only the names of sizes are listed.
MODEL_LIMITS: Mapping[str, int] = {
    r"num_\w*(?:layers|blocks|experts)|n_layer|layers_per_block|\w+_layers_per_block": 2**11,
    r"\w*_heads|n_head": 2**12,
    r"vocab_size|n_positions|\w*seq_len(?:gth)?|num_train_timesteps": 2**24,
    r"(?:hidden|intermediate|patch)_size\w*|n_embd|n_inner|d_(?:model|ff|kv)|\w*_dim|\w*_channels": 2**20,
    r"sample_(?:size|width|height|frames)|max_resolution|axes_dims_rope|dim_mult|\w*_num_buckets": 2**16,
    r"max_position_embeddings": 2**31,
}


@dataclass(frozen=True)
class Excess:
    """A number that is beyond its limit."""

    key: str
    value: float
    limit: float

    def __str__(self) -> str:
        value = _written(self.value)
        if abs(self.value) < self.limit:
            return f"{self.key} is {value}, below its limit of {_written(self.limit)}. Use a larger value."
        return f"{self.key} is {value}, beyond its limit of {_written(self.limit)}. Use a smaller value."


def job_excesses(tables: Mapping[str, object]) -> Iterator[Excess]:
    """The numbers in a job's tables that are beyond their limits, `model.config` included."""
    for key, value in _numbers(tables):
        if key.startswith("model.config."):
            limit = _model_limit(key, value)
        else:
            limit = JOB_LIMITS.get(key, _general_limit(value))
        if abs(value) > limit:
            yield Excess(key, value, limit)
        elif key.endswith("epochs") and 0 < value < MIN_EPOCHS:
            yield Excess(key, value, MIN_EPOCHS)


def require_model_limits(config: Mapping[str, object], source: object) -> None:
    """Raises InputError if a size in a model's `config` is beyond its limit. `source` names the config."""
    for key, value in _numbers(config):
        limit = _size_limit(key)
        if limit is not None and abs(value) > limit:
            raise InputError(f"{source}: {Excess(key, value, limit)}")


def _size_limit(key: str) -> int | None:
    name = key.rpartition(".")[2]
    for pattern, limit in MODEL_LIMITS.items():
        if re.fullmatch(pattern, name):
            return limit
    return None


def _model_limit(key: str, value: float) -> float:
    return _size_limit(key) or _general_limit(value)


def _general_limit(value: float) -> float:
    return MAX_WHOLE_NUMBER if isinstance(value, int) else MAX_NUMBER


def _numbers(content: object, key: str = "") -> Iterator[tuple[str, float]]:
    """Each number with its dotted key. The entries of a list share the list's key."""
    if isinstance(content, Mapping):
        for name, value in content.items():
            yield from _numbers(value, f"{key}.{name}" if key else str(name))
    elif isinstance(content, list | tuple):
        for value in content:
            yield from _numbers(value, key)
    elif isinstance(content, int | float):
        yield key, content


def _written(number: float) -> str:
    return f"{number:,}" if isinstance(number, int) else f"{number:g}"
