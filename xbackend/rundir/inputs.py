"""Collect the paths that a job reads, so that a run never moves or deletes them when it clears its output folder.

For example, a job may have `model.source = "RUN/exports/step-00000100"` and write to `RUN` again. `start.py` then
leaves that export in place. The jobs here are resolved: their defaults are filled in and their paths are absolute.
"""

import contextlib
import glob
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from xbackend.job.schema import Job

#: The tables and keys that name a model's files. Such a folder is often put together from links to other folders.
_MODEL_KEYS = ("model.source", "model.components", "lora.adapter", "data.tokenizer")
#: The other tables and keys that name files. Their paths may be glob patterns.
_OTHER_KEYS = ("data", "eval", "sample.images", "checkpoint.start_from")
#: Symbolic links are searched for two levels down, since a pipeline's folder has a folder for each component.
_LINK_DEPTH = 2


@dataclass(frozen=True)
class InputPaths:
    """The files and folders that one or more jobs read."""

    #: Each input as the job names it, and also with its links followed.
    paths: frozenset[Path]

    @classmethod
    def from_job(cls, job: Job, run: Path) -> Self:
        """Collect the inputs of a resolved job whose output folder is `run`."""
        return cls.from_stored_jobs([job.model_dump(mode="json")], run)

    @classmethod
    def from_stored_jobs(cls, jobs: Iterable[Mapping[str, object]], run: Path) -> Self:
        """Collect the inputs of resolved jobs that are given as plain data. `run` is the output folder."""
        model_paths: set[str] = set()
        other_paths: set[str] = set()
        for job in jobs:
            model_paths.update(_find_paths_under_keys(job, _MODEL_KEYS))
            other_paths.update(_find_paths_under_keys(job, _OTHER_KEYS))

        named = model_paths | other_paths
        for folder in model_paths:
            named.update(_find_symlinks(folder, _LINK_DEPTH))
        for pattern in other_paths:
            named.update(_glob_inside_run(pattern, run))

        paths: set[Path] = set()
        for name in named:
            paths.update(_path_variants(name))

        # An input that contains the run's folder, as `data.path = "."` may, does not make the run's files inputs.
        for variant in _path_variants(run):
            paths -= {variant, *variant.parents}
        return cls(frozenset(paths))

    def includes(self, path: Path) -> bool:
        """Return whether `path` is itself an input."""
        return not self.paths.isdisjoint(_path_variants(path))

    def has_input_under(self, path: Path) -> bool:
        """Return whether `path` is an input, or has an input inside it."""
        for variant in _path_variants(path):
            if any(input_path.is_relative_to(variant) for input_path in self.paths):
                return True
        return False

    def overlaps(self, path: Path) -> bool:
        """Return whether `path` is an input, has an input inside it, or lies inside an input."""
        for variant in _path_variants(path):
            if not self.paths.isdisjoint(variant.parents):
                return True
        return self.has_input_under(path)


def _path_variants(path: str | Path) -> set[Path]:
    """Return up to three absolute forms of a path: as written, with its parent resolved, and fully resolved.

    Comparing all of them finds a match whether a job names a symbolic link or the link's target.
    """
    as_written = Path(os.path.abspath(path))
    in_real_parent = Path(os.path.realpath(as_written.parent), as_written.name)
    real = Path(os.path.realpath(path))
    return {as_written, in_real_parent, real}


def _find_paths_under_keys(job: Mapping[str, object], dotted_keys: Iterable[str]) -> Iterator[str]:
    """Yield the absolute paths that the job has at or below these keys."""
    for dotted_key in dotted_keys:
        yield from _find_absolute_paths(_look_up(job, dotted_key))


def _look_up(job: Mapping[str, object], dotted_key: str) -> object:
    """Return the job's value for a key such as `model.source`, or None if it has none."""
    value: object = job
    for name in dotted_key.split("."):
        if not isinstance(value, Mapping):
            return None
        value = value.get(name)
    return value


def _find_absolute_paths(value: object) -> Iterator[str]:
    """Yield every string in nested tables and lists that is an absolute path."""
    if isinstance(value, Mapping):
        value = list(value.values())

    if isinstance(value, list):
        for item in value:
            yield from _find_absolute_paths(item)
    elif isinstance(value, str) and os.path.isabs(value) and "\0" not in value:
        yield value


def _find_symlinks(folder: str, depth: int) -> Iterator[str]:
    """Yield the symbolic links in the top `depth` levels of `folder`. A folder that cannot be listed has none."""
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_symlink():
                yield entry.path
            if depth > 1 and entry.is_dir():
                yield from _find_symlinks(entry.path, depth - 1)


def _glob_inside_run(pattern: str, run: Path) -> list[str]:
    """Return the matches of a glob pattern that starts inside the run's folder. No other pattern is expanded."""
    if os.path.exists(pattern):
        return []

    run_variants = _path_variants(run)
    for variant in _path_variants(pattern):
        if any(variant.is_relative_to(folder) for folder in run_variants):
            return glob.glob(pattern, recursive=True)
    return []
