"""Reads the metrics, the job and the events of each run that `xb report` is given, finished or not.

Secrets, such as tokens in the job's `env`, are masked here, before anything reaches the page.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from xbackend.errors import InputError
from xbackend.job.overrides import flatten_to_dotted_keys
from xbackend.report.history import Event, EventLog, read_events
from xbackend.rundir.folder import RunFolder
from xbackend.rundir.redaction import collect_secrets, redact_job
from xbackend.verify.curves import Curves, read_curves


@dataclass(frozen=True)
class ReportedRun:
    """All that the page shows of one run."""

    #: The run's position among the page's runs, which selects its colour.
    index: int
    name: str
    #: The run's folder, or None for a metrics file that was named on its own.
    folder: RunFolder | None
    curves: Curves
    #: The job's settings by dotted key, without secrets.
    job: dict[str, object]
    events: list[Event]
    #: A sentence for each of the run's files that is missing or damaged.
    notes: list[str]


def read_runs(paths: Sequence[Path]) -> list[ReportedRun]:
    """Read the run at each path, which is a run's folder or a metrics file. A run that is named twice is read once."""
    path_by_target: dict[str, Path] = {}
    for path in paths:
        run_path = _locate_run(path)
        path_by_target.setdefault(os.path.realpath(run_path), run_path)

    run_paths = list(path_by_target.values())
    absolute_paths = [Path(os.path.abspath(path)) for path in run_paths]
    runs = []
    for index, path in enumerate(run_paths):
        name = _find_unique_name(absolute_paths[index], absolute_paths)
        runs.append(_read_run(path, index=index, name=name))
    return runs


def _locate_run(path: Path) -> Path:
    """Return the run folder for `path`, which is that folder or its standard metrics file.

    Any other file is returned unchanged, to be read as a standalone metrics file. Any other folder raises InputError.
    """
    try:
        if path.is_file():
            is_standard_metrics_file = path == RunFolder(path.parent).metrics
            return path.parent if is_standard_metrics_file else path
        if _is_run_folder(path):
            return path
        runs_inside = [child for child in sorted(path.iterdir()) if _is_run_folder(child)]
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Name a run's folder.") from None

    advice = "Name the folder that `xb train` wrote to."
    if runs_inside:
        advice = f"Did you mean {runs_inside[0]}?"
    raise InputError(f"{path} is not a run's folder: it has no {RunFolder(path).metrics.name}. {advice}")


def _is_run_folder(path: Path) -> bool:
    folder = RunFolder(path)
    return any(os.path.isfile(file) for file in (folder.metrics, folder.job, folder.events))


def _find_unique_name(path: Path, all_paths: Sequence[Path]) -> str:
    """Return the shortest tail of `path` that is unique in `all_paths`: `a/run` for `/x/a/run` and `/x/b/run`."""
    name = path
    for length in range(1, len(path.parts)):
        tail = path.parts[-length:]
        paths_with_tail = [other for other in all_paths if other.parts[-length:] == tail]
        if len(paths_with_tail) == 1:
            name = Path(*tail)
            break
    return os.fsencode(name).decode(errors="backslashreplace")


def _read_run(path: Path, *, index: int, name: str) -> ReportedRun:
    """Read a run's metrics, job and events. What cannot be read gives a note, and the rest is still shown."""
    folder = RunFolder(path) if path.is_dir() else None
    notes = []

    if folder is None or folder.metrics.exists():
        curves = read_curves(path, forgiving=True)
    else:
        curves = Curves(name, series_by_metric={}, nonfinite_steps=[], number_format=None, damaged_lines=[])
    if curves.damaged_lines:
        damaged = curves.damaged_lines
        notes.append(f"{len(damaged):,} of the metrics' lines could not be read, from line {damaged[0]:,} on.")
    if folder is None:
        return ReportedRun(index=index, name=name, folder=None, curves=curves, job={}, events=[], notes=notes)

    try:
        job_tables = folder.read_job()
    except (InputError, OSError, ValueError) as error:
        job_tables = {}
        notes.append(_describe_job_error(error, folder))
    env = job_tables.get("env")
    secrets = collect_secrets(env if isinstance(env, dict) else {})
    job = flatten_to_dotted_keys(redact_job(job_tables, secrets))

    try:
        log = read_events(folder.events, secrets)
    except OSError as error:
        log = EventLog(events=[], unreadable_lines=0)
        notes.append(f"The run's restarts are not known. {folder.events.name} could not be read: {error.strerror}.")
    if log.unreadable_lines:
        notes.append(f"{log.unreadable_lines:,} of the lines of {folder.events.name} could not be read.")
    return ReportedRun(index=index, name=name, folder=folder, curves=curves, job=job, events=log.events, notes=notes)


def _describe_job_error(error: Exception, folder: RunFolder) -> str:
    """Return the page's note about a job file that could not be read."""
    if isinstance(error, InputError):
        return str(error)
    cause = error.strerror if isinstance(error, OSError) else error
    return f"{folder.job.name} could not be read: {cause}."
