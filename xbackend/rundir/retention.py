"""Choose which of a run's complete checkpoints may be deleted. The final checkpoint of a run is never deleted.

`manifest.save_reason` is "timer" for the default periodic save, "interval" for an interval that the job states, "stop"
after a signal or a time limit, and "end" after the last update. It is None in checkpoint format 1. Checkpoints that
exist only so that the run can resume are limited separately from those that the user asked for.
"""

import itertools
from collections.abc import Sequence
from pathlib import Path

from xbackend.rundir.checkpoints import read_checkpoints
from xbackend.rundir.manifest import Checkpoint, Manifest

#: A resume-only checkpoint is kept while it is among this many of the newest, in case the very newest is damaged.
MAX_RESUME_ONLY_CHECKPOINTS = 2
#: The keys of `[train]` that say how long a run is.
_LENGTH_KEYS = ("steps", "epochs", "max_epochs")


def find_surplus_checkpoints(root: Path, *, keep: int | None, keep_resume_only: int) -> list[Path]:
    """Return the folders of the checkpoints in `root` that are no longer needed.

    Args:
        keep: How many of the checkpoints that the job asked for stay, or None for all. Checkpoints that serve only to
            resume are not counted, so they never displace one that was asked for.
        keep_resume_only: A checkpoint that serves only to resume stays while it is among this many of the newest.
    """
    checkpoints = read_checkpoints(root)
    surplus = []

    for checkpoint in checkpoints[:-keep_resume_only]:
        if is_only_for_resuming(checkpoint.manifest, keep=keep):
            surplus.append(checkpoint)

    if keep:
        requested = [saved for saved in checkpoints if not is_only_for_resuming(saved.manifest, keep=keep)]
        for checkpoint in requested[:-keep]:
            if not _may_have_finished_a_run(checkpoint.manifest, checkpoints):
                surplus.append(checkpoint)

    # If a run was stopped and then continued on other data, the last checkpoint on the old data is a final model too.
    last_before_new_data = _find_last_before_data_changes(checkpoints)
    return [checkpoint.folder for checkpoint in surplus if checkpoint not in last_before_new_data]


def is_only_for_resuming(manifest: Manifest, *, keep: int | None) -> bool:
    """Return whether a checkpoint exists only so that the run can resume, and so is superseded by later ones.

    That is true of the default timer's checkpoints. It is also true of those written on a stop, unless the job sets
    `checkpoint.keep` (passed as `keep`), which then limits their number instead.
    """
    if manifest.save_reason == "stop":
        return keep is None
    return manifest.save_reason == "timer"


def _find_last_before_data_changes(checkpoints: Sequence[Checkpoint]) -> list[Checkpoint]:
    """Return each of the checkpoints, which come oldest first, whose successor was trained on other data."""
    found = []
    for checkpoint, successor in itertools.pairwise(checkpoints):
        if not _have_same_data(checkpoint.manifest, successor.manifest):
            found.append(checkpoint)
    return found


def _have_same_data(first: Manifest, second: Manifest) -> bool:
    """Compare two checkpoints' training data by its fingerprint, or by its digest where format 1 recorded none."""
    if first.data_fingerprint and second.data_fingerprint:
        return first.data_fingerprint == second.data_fingerprint
    return first.data_digest == second.data_digest


def _may_have_finished_a_run(manifest: Manifest, checkpoints: Sequence[Checkpoint]) -> bool:
    """Return whether this may be the final checkpoint of a run. `checkpoints` are all those in its folder."""
    if manifest.save_reason is not None:
        return manifest.save_reason == "end"

    # Format 1 did not record the reason, so such a checkpoint is deleted only if its run is known to have been longer.
    length = _length_settings(manifest)
    steps = length["steps"]
    if isinstance(steps, int) and length["max_epochs"] is None:
        return manifest.step >= steps

    for checkpoint in checkpoints:
        other = checkpoint.manifest
        is_same_run = other.data_digest == manifest.data_digest and _length_settings(other) == length
        if is_same_run and other.step > manifest.step:
            return False
    return True


def _length_settings(manifest: Manifest) -> dict[str, object]:
    """Return the settings that gave the checkpoint's run its length, with None for those that were not set."""
    train = manifest.job.get("train", {})
    return {key: train.get(key) for key in _LENGTH_KEYS}
