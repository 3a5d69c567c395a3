"""Check a run's output folder before training starts. Nothing here writes to the folder."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from xbackend.errors import InputError
from xbackend.job.schema import Job
from xbackend.messages import note
from xbackend.rundir.checkpoints import list_saved_checkpoints, step_folder
from xbackend.rundir.folder import RunFolder
from xbackend.rundir.inputs import InputPaths
from xbackend.rundir.manifest import ASSETS, MANIFEST, read_checkpoint
from xbackend.rundir.results import list_results


def require_usable_folder(folder: RunFolder, *, rehearsal: bool) -> None:
    """Raise InputError if this run would overwrite another one.

    That happens if a rehearsal (a trial of the job at toy size) is given a real run's folder, or if the `checkpoints`
    subfolder is a link to that of another run.
    """
    has_run = folder.job.exists() or list_saved_checkpoints(folder.checkpoints) or list_results(folder)
    if rehearsal and has_run and not folder.is_rehearsal:
        raise InputError(f"{folder.path} holds a real run, which a rehearsal must not replace. Use another --output.")

    other_run = _find_run_sharing_checkpoints(folder)
    if other_run:
        raise InputError(
            f"{folder.checkpoints} is the same folder as {other_run.checkpoints}, and holds that run's checkpoints. "
            "Link each run's checkpoints to a folder of its own. "
            "To continue from the other run, use checkpoint.start_from."
        )


def _find_run_sharing_checkpoints(folder: RunFolder) -> RunFolder | None:
    """Return the other run whose `checkpoints` folder is the same directory as this run's, or None.

    The other run is found through the `output.dir` in the newest checkpoint. A run that was merely moved or copied also
    has a different `output.dir` there, but that path does not lead to the same directory.
    """
    saved = list_saved_checkpoints(folder.checkpoints)
    if not saved:
        return None

    with contextlib.suppress(InputError, OSError, KeyError, TypeError):
        saved_job = read_checkpoint(saved[-1]).manifest.job
        writer = RunFolder(Path(saved_job["output"]["dir"]))
        if writer.checkpoints.samefile(folder.checkpoints) and not writer.path.samefile(folder.path):
            return writer
    return None


def warn_of_renamed_checkpoints(folder: RunFolder, *, after_step: int) -> None:
    """Warn about each checkpoint that is newer than update `after_step`, but is skipped because of its name.

    A run resumes only from folders named `step-N`, since a renamed one may belong to an earlier run.
    """
    resumable = {path.resolve() for path in list_saved_checkpoints(folder.checkpoints)}
    for manifest_path in sorted(folder.checkpoints.glob(f"*/{MANIFEST}")):
        checkpoint = manifest_path.parent
        if checkpoint.resolve() in resumable:
            continue

        with contextlib.suppress(InputError):
            step = read_checkpoint(checkpoint).manifest.step
            if step > after_step:
                note(
                    f"warning: {checkpoint} has update {step}, but is passed over for its name. "
                    f"To go on from it, link or rename it to {step_folder(folder.checkpoints, step)}"
                )


def require_movable_checkpoints(
    folder: RunFolder, job: Job, *, resumed_step: int | None, damaged: Sequence[Path]
) -> None:
    """Refuse a job that reads a checkpoint which must be moved to `earlier/` to make room for the run's own.

    A run that starts afresh (`resumed_step` is None) moves every checkpoint. A resumed run moves the `damaged` ones.
    """
    inputs = InputPaths.from_job(job, folder.path)

    to_move = damaged
    if resumed_step is None:
        to_move = list_saved_checkpoints(folder.checkpoints)

    for checkpoint in to_move:
        if inputs.includes(checkpoint) or inputs.has_input_under(checkpoint / ASSETS):
            raise InputError(
                f"the job reads {checkpoint}, which this run would have to set aside for its own checkpoints. "
                "Use another --output, or copy what the job reads to another place."
            )
