"""Reads, sets and prints the job keys that the planner may search, by dotted names such as `parallel.tp`."""

from collections.abc import Collection, Mapping
from typing import Any

from xbackend.job.schema import PLANNABLE_KEYS, Job
from xbackend.spec.family import ModelSizes

#: A key's value is a number, a name or a boolean, depending on the key.
KeyValue = Any


def get_job_value(job: Job, key: str) -> KeyValue:
    """Return the job's value for a dotted key. For example, "parallel.tp" gives `job.parallel.tp`."""
    table, name = key.split(".")
    return getattr(getattr(job, table), name)


def with_job_values(job: Job, values: Mapping[str, KeyValue]) -> Job:
    """Return a copy of the job with a new value for each dotted key."""
    tables: dict[str, dict[str, KeyValue]] = {}
    for key, value in values.items():
        table, name = key.split(".")
        tables.setdefault(table, {})[name] = value
    return job.with_values(**tables)


def list_layout_keys(sizes: ModelSizes) -> list[str]:
    """Return those of `PLANNABLE_KEYS` that apply to a model. `parallel.ep` needs experts that can be spread out."""
    takes_ep = sizes.experts is not None and sizes.experts.is_dispatched
    return [key for key in PLANNABLE_KEYS if key != "parallel.ep" or takes_ep]


def find_omitted_keys(job: Job, sizes: ModelSizes) -> list[str]:
    """Return the keys of the model's layout that the job omits or sets to "auto"."""
    return [key for key in list_layout_keys(sizes) if not job.is_set(key)]


def format_set_flags(job: Job, keys: Collection[str]) -> str:
    """Return the `--set` flags that reproduce the job's values of `keys`, and its global batch size.

    For example, `["parallel.tp"]` may give "--set parallel.tp=2 --set train.global_batch_size=64".
    """
    ordered_keys = [key for key in PLANNABLE_KEYS if key in keys]
    flags = []
    for key in [*ordered_keys, "train.global_batch_size"]:
        # TOML writes booleans in lower case.
        value = str(get_job_value(job, key)).lower()
        flags.append(f"--set {key}={value}")
    return " ".join(flags)
