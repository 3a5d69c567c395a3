"""Reading what a run has left in its folder, whether it has ended or not."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xbackend.errors import InputError
from xbackend.files.documents import parse_toml, read_document
from xbackend.job.overrides import dotted
from xbackend.report.history import Event, read_events
from xbackend.rundir.folder import RunFolder
from xbackend.rundir.redaction import known_secrets, redacted_job
from xbackend.verify.curves import Curves, read_curves


@dataclass(frozen=True)
class Run:
    #: Its place among the page's runs, which gives it its colour.
    index: int
    name: str
    #: None for a log on its own.
    folder: RunFolder | None
    curves: Curves
    #: By dotted key, without secrets.
    job: dict[str, Any]
    events: list[Event]
    #: What is missing or damaged.
    notes: list[str]


def read_runs(paths: Sequence[Path]) -> list[Run]:
    """A run that is named twice is read once."""
    by_place: dict[str, Path] = {}
    for path in map(_located, paths):
        by_place.setdefault(os.path.realpath(path), path)
    names = _names([Path(os.path.abspath(path)).parts for path in by_place.values()])
    return [_read_run(index, names[index], path) for index, path in enumerate(by_place.values())]


def _located(path: Path) -> Path:
    """A run's folder, or else a log on its own."""
    try:
        if path.is_file():
            return path.parent if path == RunFolder(path.parent).metrics else path
        if _is_run(path):
            return path
        inner = next(filter(_is_run, sorted(path.iterdir())), None)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Name a run's folder.") from None
    fix = f"Did you mean {inner}?" if inner else "Name the folder that `xb train` wrote to."
    raise InputError(f"{path} is no run's folder: it has no {RunFolder(path).metrics.name}. {fix}")


def _is_run(path: Path) -> bool:
    folder = RunFolder(path)
    return any(map(os.path.isfile, (folder.metrics, folder.job, folder.events)))


def _names(paths: list[tuple[str, ...]]) -> list[str]:
    """The shortest ending of each path that no other has."""

    def name(own: tuple[str, ...]) -> str:
        endings = (own[-count:] for count in range(1, len(own)))
        unique = (end for end in endings if sum(path[-len(end) :] == end for path in paths) == 1)
        return os.fsencode(Path(*next(unique, own))).decode(errors="backslashreplace")

    return [name(path) for path in paths]


def _read_run(index: int, name: str, path: Path) -> Run:
    folder = RunFolder(path) if path.is_dir() else None
    is_begun = folder is None or folder.metrics.exists()
    curves = read_curves(path, forgiving=True) if is_begun else Curves(name, {}, [], None, [])
    notes, tables = [], {}
    events: list[Event] = []
    if curves.damaged:
        count = len(curves.damaged)
        notes.append(f"{count:,} of the metrics' lines could not be read, from line {curves.damaged[0]:,} on.")
    if folder:
        try:
            tables = parse_toml(read_document(folder.job), folder.job)
        except InputError as error:
            notes.append(str(error))
        except (OSError, ValueError) as error:
            notes.append(f"{folder.job.name} could not be read: {getattr(error, 'strerror', error)}.")
    secrets = known_secrets(tables["env"] if isinstance(tables.get("env"), dict) else {})
    if folder:
        try:
            events, unread = read_events(folder.events, secrets)
            notes += [f"{unread:,} of the lines of {folder.events.name} could not be read."] * bool(unread)
        except OSError as error:
            notes.append(f"Its restarts are not known. {folder.events.name} could not be read: {error.strerror}.")
    return Run(index, name, folder, curves, dotted(redacted_job(tables, secrets)), events, notes)


def as_written(value: object) -> str:
    """A job's value, much as TOML has it."""
    return json.dumps(value, ensure_ascii=False, default=str)
