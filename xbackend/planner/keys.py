"""Reading, setting and printing the job keys that make up a layout, by dotted names such as `parallel.tp`."""

from collections.abc import Collection, Mapping
from typing import Any

from xbackend.job.schema import PLANNABLE_KEYS, Job

#: A layout key's value is a number, a name or a boolean, depending on the key.
KeyValue = Any


def value_of(job: Job, key: str) -> KeyValue:
    table, name = key.split(".")
    return getattr(getattr(job, table), name)


def with_keys(job: Job, values: Mapping[str, KeyValue]) -> Job:
    """Return a copy of the job with a new value for each dotted key."""
    tables: dict[str, dict[str, KeyValue]] = {}
    for key, value in values.items():
        table, name = key.split(".")
        tables.setdefault(table, {})[name] = value
    return job.with_values(**tables)


def omitted_keys(job: Job) -> list[str]:
    """Return the layout keys that the job leaves out or calls "auto"."""
    return [key for key in PLANNABLE_KEYS if not job.states(key)]


def set_flags(job: Job, keys: Collection[str]) -> str:
    """Return the `--set` flags that give another job this job's global batch, and its values of the layout `keys`."""
    ordered_keys = [key for key in PLANNABLE_KEYS if key in keys]
    flags = []
    for key in [*ordered_keys, "train.global_batch_size"]:
        # TOML writes booleans in lower case.
        value = str(value_of(job, key)).lower()
        flags.append(f"--set {key}={value}")
    return " ".join(flags)
