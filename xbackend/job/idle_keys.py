"""Helpers that build warnings about keys that a job sets but that have no effect on it."""

from collections.abc import Iterable, Iterator, Sequence

from xbackend.job.schema import Job


def changed_keys(job: Job, table: str, keys: Iterable[str]) -> list[str]:
    """Return the dotted names of those `keys` of `table` that do not have their default values."""
    actual = getattr(job, table)
    defaults = getattr(Job(), table)
    return [f"{table}.{key}" for key in keys if getattr(actual, key) != getattr(defaults, key)]


def warn_no_effect(keys: Sequence[str], reason: str) -> Iterator[str]:
    """Yield one warning that names all the `keys`, or nothing if there are none."""
    if len(keys) == 1:
        yield f"{keys[0]} has no effect: {reason}"
    elif keys:
        yield f"{', '.join(keys)} have no effect: {reason}"
