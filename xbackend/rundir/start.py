"""Prepare an output folder for a run, without losing anything that an earlier run left there.

Files that are in the way are archived in a new subfolder `earlier/N`. They are of three kinds: checkpoints, records
(the resolved job, metrics, events and trackers' logs), and results (exports, samples and profiles). A result stays in
place if this job or another run reads it, for example as its `model.source`.
"""

import contextlib
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from xbackend.errors import InputError
from xbackend.job.schema import Job
from xbackend.messages import note
from xbackend.rundir.checkpoints import CHECKPOINTS, delete_unfinished, list_saved_checkpoints, read_checkpoints
from xbackend.rundir.folder import JobTables, RunFolder
from xbackend.rundir.inputs import InputPaths
from xbackend.rundir.manifest import ASSETS
from xbackend.rundir.metrics import truncate_metrics
from xbackend.rundir.readers import list_readers, register_reader
from xbackend.rundir.results import list_results, read_left_in_place, write_left_in_place


def begin_run(
    folder: RunFolder,
    job: Job,
    *,
    rehearsal: bool,
    resumed_step: int | None = None,
    damaged: Iterable[Path] = (),
    has_updates: bool = True,
) -> None:
    """Archive what is in the run's way, and record the job. One process calls this, before the first update.

    Args:
        rehearsal: Whether the run is a trial of the job at toy size.
        resumed_step: The update of this folder's own checkpoint that the run resumes from, or None for a fresh start.
        damaged: The newer checkpoints that a resumed run has skipped.
        has_updates: False for a start that only writes a missing export or samples. Such a start keeps the record of
            the job that was trained.
    """
    try:
        delete_unfinished(folder.checkpoints)  # This comes first, since a save that filled the disk has left it full.
        if resumed_step is None:
            _clear_for_fresh_start(folder, job)
        else:
            _clear_for_resume(folder, job, resumed_step=resumed_step, damaged=list(damaged))

        if has_updates or not folder.job.exists():
            folder.write_job(job, rehearsal=rehearsal)
    except OSError as error:
        raise InputError(
            f"cannot write to {folder.path}: {error.strerror}. Make room, or use another --output."
        ) from None

    if not rehearsal:
        register_reader(folder.path, runs=_find_source_runs(job, folder))


def _clear_for_fresh_start(folder: RunFolder, job: Job) -> None:
    """Archive an earlier run's checkpoints, records and results."""
    # Checkpoints move one by one, since their folder may be a mount point or hold the user's own files.
    checkpoints = list_saved_checkpoints(folder.checkpoints)

    records = [folder.job, folder.metrics, folder.tensorboard, folder.wandb, folder.visualdl]
    if checkpoints:  # A run that failed before its first save keeps its history of events.
        records.append(folder.events)
    records = [path for path in records if path.exists()]

    _archive(folder, job, checkpoints=checkpoints, records=records, results=list_results(folder))


def _clear_for_resume(folder: RunFolder, job: Job, *, resumed_step: int, damaged: list[Path]) -> None:
    """Archive damaged checkpoints, and the results of the updates that will be made again. Drop their metrics."""
    later_results = list_results(folder, after_step=resumed_step)
    _archive(folder, job, checkpoints=damaged, records=[], results=later_results)

    if folder.metrics.exists():
        truncate_metrics(folder.metrics, last_step=resumed_step)


def _archive(folder: RunFolder, job: Job, *, checkpoints: list[Path], records: list[Path], results: list[Path]) -> None:
    """Move the given paths to a new `earlier/N`, except for those that are still read.

    A result stays if it is an input of `job`, of the job of any checkpoint in this folder, or of another run that has
    registered in `readers/`. Results that stay are listed in `earlier/left-in-place.json`, so that the new run does not
    overwrite them.
    """
    if not (checkpoints or records or results):
        return

    own_jobs = [job.model_dump(mode="json"), *_read_checkpoint_jobs(folder)]
    own_inputs = InputPaths.from_stored_jobs(own_jobs, folder.path)
    inputs_of_other_runs = InputPaths.from_stored_jobs(_read_dependent_jobs(folder), folder.path)
    staying = [path for path in results if own_inputs.overlaps(path) or inputs_of_other_runs.overlaps(path)]
    listed_before = read_left_in_place(folder)

    moving = []
    for checkpoint in checkpoints:
        moving += _list_movable_paths(checkpoint, own_inputs)
    moving += records
    moving += [path for path in results if path not in staying]
    _move_to_earlier(folder, moving)

    for path in staying:
        if path not in listed_before:
            note(f"{path} stays where it is, since this job or another run reads it")

    # The list is read again, because the move may have taken away results that nothing reads any more.
    listed_now = read_left_in_place(folder).union(staying)
    if listed_now or listed_before:
        write_left_in_place(folder, listed_now)


def _list_movable_paths(checkpoint: Path, inputs: InputPaths) -> list[Path]:
    """Return the paths to move in order to archive a checkpoint.

    That is normally the whole folder. If the user has put an input inside it, such as an export, it is every entry
    except that one.
    """
    entries = sorted(checkpoint.iterdir())
    movable = [entry for entry in entries if entry.name == ASSETS or not inputs.has_input_under(entry)]
    if movable == entries or checkpoint.is_symlink():
        return [checkpoint]
    return movable


def _move_to_earlier(folder: RunFolder, paths: list[Path]) -> None:
    """Move `paths` into the first unused `earlier/N`, where each keeps its path relative to the run's folder."""
    if not paths:
        return

    number = 1
    while (folder.earlier / str(number)).exists():
        number += 1
    destination = folder.earlier / str(number)

    for path in paths:
        target = destination / path.relative_to(folder.path)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(path, target)
    note(f"moved an earlier run's files to {destination}")


def _read_checkpoint_jobs(folder: RunFolder) -> list[JobTables]:
    """Return the job of each checkpoint in the folder, including the archived ones."""
    roots = [folder.checkpoints, *folder.earlier.glob(f"*/{CHECKPOINTS}")]
    jobs = []
    for root in roots:
        jobs += [checkpoint.manifest.job for checkpoint in read_checkpoints(root)]
    return jobs


def _read_dependent_jobs(folder: RunFolder) -> list[JobTables]:
    """Return the jobs of the runs in other folders that have read this run's exports, whether or not they saved."""
    jobs = []
    for path in list_readers(folder.path):
        reader = RunFolder(path)
        with contextlib.suppress(OSError, ValueError, InputError):  # The reader's folder may be gone or damaged.
            jobs += _read_checkpoint_jobs(reader)
            jobs.append(reader.read_job())
    return jobs


def _find_source_runs(job: Job, folder: RunFolder) -> set[Path]:
    """Return the folders of the runs, other than the one in `folder`, whose exports `job` reads."""
    ancestors: set[Path] = set()
    for path in InputPaths.from_job(job, folder.path).paths:
        ancestors.update(path.parents)

    runs = set()
    for ancestor in ancestors:
        if ancestor.name != folder.exports.name:
            continue
        run = RunFolder(ancestor.parent.resolve())
        if os.path.isfile(run.job):
            runs.add(run.path)
    return runs - {folder.path.resolve()}
