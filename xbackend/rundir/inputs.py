"""The files that a job reads. Where they lie in its own folder, a run must neither move nor delete them."""

import contextlib
import glob
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

#: The tables and keys that name a model's files. Such a folder is often put together from links to others.
_MODEL_KEYS = ("model.source", "model.components", "lora.adapter", "data.tokenizer")
_OTHER_KEYS = ("data", "eval", "sample.images", "checkpoint.start_from")
#: A pipeline's folder has a folder for each component, which has its files.
_LINK_DEPTH = 2


@dataclass(frozen=True)
class Inputs:
    #: Each path as the job names it, and also with its links followed.
    paths: frozenset[Path]

    @classmethod
    def of(cls, jobs: Iterable[Mapping[str, object]], run: Path) -> Self:
        """`jobs` are resolved ones, as plain data. `run` is the run's folder."""
        models: set[str] = set()
        others: set[str] = set()
        for job in jobs:
            models.update(_paths_at(job, _MODEL_KEYS))
            others.update(_paths_at(job, _OTHER_KEYS))
        named = models | others
        for folder in models:
            named.update(_links_in(folder, _LINK_DEPTH))
        for pattern in others:
            named.update(_matches_inside(pattern, run))
        # A folder of data or a model may have the run's folder in it, and does not thereby read the run's files.
        around_the_run = {folder for spelling in _spellings(run) for folder in (spelling, *spelling.parents)}
        return cls(frozenset(spelling for name in named for spelling in _spellings(name)) - around_the_run)

    def has(self, path: Path) -> bool:
        return not self.paths.isdisjoint(_spellings(path))

    def lie_in(self, path: Path) -> bool:
        """Whether `path` is an input, or has one inside it."""
        return any(own.is_relative_to(spelling) for spelling in _spellings(path) for own in self.paths)

    def overlap(self, path: Path) -> bool:
        """Whether `path` is an input, has one inside it, or is a part of one."""
        is_a_part = any(not self.paths.isdisjoint(spelling.parents) for spelling in _spellings(path))
        return is_a_part or self.lie_in(path)


def _spellings(path: str | Path) -> set[Path]:
    """As it is written, with the links above it followed, and with all links followed."""
    written = Path(os.path.abspath(path))
    return {written, Path(os.path.realpath(written.parent), written.name), Path(os.path.realpath(path))}


def _paths_at(job: Mapping[str, object], keys: Iterable[str]) -> Iterator[str]:
    for key in keys:
        value: object = job
        for name in key.split("."):
            value = value.get(name) if isinstance(value, Mapping) else None
        yield from _absolute_paths(value)


def _absolute_paths(value: object) -> Iterator[str]:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _absolute_paths(item)
    elif isinstance(value, str) and os.path.isabs(value) and "\0" not in value:
        yield value


def _links_in(folder: str, depth: int) -> Iterator[str]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_symlink():
                yield entry.path
            if depth > 1 and entry.is_dir():
                yield from _links_in(entry.path, depth - 1)


def _matches_inside(pattern: str, run: Path) -> list[str]:
    """The files of a glob that starts inside the run's folder."""
    if os.path.exists(pattern):
        return []
    if not any(spelling.is_relative_to(folder) for spelling in _spellings(pattern) for folder in _spellings(run)):
        return []
    return glob.glob(pattern, recursive=True)
