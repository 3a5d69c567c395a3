"""Upper limits for the numbers in a job or in a model's config. docs/job-file.md lists them.

The limits are far above any real use. They turn a typo into an error message, where it would otherwise cause an
overflow, exhaust the memory or run forever. They are not part of the schema, because the job that is stored in an
existing run must always load.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from xbackend.errors import InputError

#: The limit of an integer whose key has no limit of its own.
MAX_WHOLE_NUMBER = 2**64 - 1
#: The limit of a float whose key has no limit of its own.
MAX_NUMBER = 1e30
MAX_BATCH = 2**20
MAX_RANKS = 2**20
#: The smallest positive value of a key that ends in "epochs". Such values are used as divisors.
MIN_EPOCHS = 1e-9

#: The limits by the job's dotted key. A list's limit holds for each of its entries.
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
    "parallel.ep": 2**12,
    "parallel.virtual_stages": 2**12,
    "parallel.bucket_elements": 10**11,
    "backend.threads": 2**12,
    "backend.visible_devices": 2**16,
}

#: The limits by a pattern for a key's name, at any depth of a model's config. The first pattern that matches applies.
#: A config may also have keys that no model reads, such as a count of parameters, so only sizes are listed.
MODEL_LIMITS: Mapping[str, int] = {
    # Depths and expert counts, such as num_hidden_layers.
    r"num_\w*(?:layers|blocks|experts)|n_layer|layers_per_block|\w+_layers_per_block": 2**11,
    # Head counts, such as num_key_value_heads.
    r"\w*_heads|n_head": 2**12,
    # Lengths of tables and sequences, such as max_text_seq_length.
    r"vocab_size|n_positions|\w*seq_len(?:gth)?|num_train_timesteps": 2**24,
    # Widths, such as hidden_size, head_dim and in_channels.
    r"(?:hidden|intermediate|patch)_size\w*|n_embd|n_inner|d_(?:model|ff|kv)|\w*_dim|\w*_channels": 2**20,
    # Resolutions and position grids of diffusion models, such as sample_width.
    r"sample_(?:size|width|height|frames)|max_resolution|axes_dims_rope|dim_mult|\w*_num_buckets": 2**16,
    r"max_position_embeddings": 2**31,
}


@dataclass(frozen=True)
class LimitViolation:
    """A number that violates its limit. `str()` gives the error message. Only `MIN_EPOCHS` is a lower limit."""

    key: str
    value: float
    limit: float

    def __str__(self) -> str:
        value = _format_number(self.value)
        limit = _format_number(self.limit)
        if abs(self.value) < self.limit:
            return f"{self.key} is {value}, below its limit of {limit}. Use a larger value."
        return f"{self.key} is {value}, beyond its limit of {limit}. Use a smaller value."


def find_limit_violations(tables: Mapping[str, object]) -> Iterator[LimitViolation]:
    """Yield the numbers in a job's tables that are beyond their limits, `model.config` included."""
    for key, value in _iter_numbers(tables):
        limit = _job_limit(key, value)
        if abs(value) > limit:
            yield LimitViolation(key, value, limit)
        elif key.endswith("epochs") and 0 < value < MIN_EPOCHS:
            yield LimitViolation(key, value, MIN_EPOCHS)


def require_model_limits(config: Mapping[str, object], source: object) -> None:
    """Raise InputError if a size in a model's `config` is beyond its limit. `source` names the config."""
    for key, value in _iter_numbers(config):
        limit = _model_size_limit(key)
        if limit is not None and abs(value) > limit:
            raise InputError(f"{source}: {LimitViolation(key, value, limit)}")


def _job_limit(key: str, value: float) -> float:
    """Return the limit of a job's dotted key, or the general one for such a number if the key has none."""
    own_limit = _model_size_limit(key) if key.startswith("model.config.") else JOB_LIMITS.get(key)
    if own_limit is not None:
        return own_limit
    if isinstance(value, int):
        return MAX_WHOLE_NUMBER
    return MAX_NUMBER


def _model_size_limit(key: str) -> int | None:
    """Return the limit of a dotted key of a model's config, or None if the key is not a size."""
    name = key.rpartition(".")[2]
    for pattern, limit in MODEL_LIMITS.items():
        if re.fullmatch(pattern, name):
            return limit
    return None


def _iter_numbers(content: object, key: str = "") -> Iterator[tuple[str, float]]:
    """Yield each number in nested tables with its dotted key. The entries of a list share the list's key."""
    if isinstance(content, Mapping):
        prefix = f"{key}." if key else ""
        for name, value in content.items():
            yield from _iter_numbers(value, f"{prefix}{name}")
    elif isinstance(content, list | tuple):
        for value in content:
            yield from _iter_numbers(value, key)
    elif isinstance(content, int | float):
        yield key, content


def _format_number(number: float) -> str:
    if isinstance(number, int):
        return f"{number:,}"
    return f"{number:g}"
