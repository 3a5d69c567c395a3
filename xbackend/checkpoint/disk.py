"""Checks for free disk space before the default timer's checkpoints, and deletes old checkpoints after each save."""

import shutil

from xbackend.messages import note
from xbackend.rundir import checkpoints
from xbackend.rundir.inputs import InputPaths
from xbackend.rundir.retention import MAX_RESUME_ONLY_CHECKPOINTS, find_surplus_checkpoints, is_only_for_resuming
from xbackend.runplan import RunPlan

_GIB = 2**30


class CheckpointDisk:
    """Decides whether a checkpoint fits, and deletes surplus ones. Only rank 0 calls it, and it uses no collective."""

    def __init__(self, plan: RunPlan) -> None:
        self._job = plan.setup.job
        self._data_fingerprint = plan.setup.data_fingerprint
        self._run_folder = plan.folder.path
        self._root = plan.folder.checkpoints
        self._has_warned = False

    def has_room_for_timer_save(self, checkpoint_bytes: float) -> bool:
        """Return whether a checkpoint would fit and leave room for one more. Warns the first time that it would not.

        That takes twice `checkpoint_bytes` of free space, or once if this save lets the newest checkpoint be deleted.
        """
        needed_bytes = 2 * checkpoint_bytes
        if self._newest_is_replaceable():
            needed_bytes = checkpoint_bytes
        if self._has_room(needed_bytes):
            return True

        if not self._has_warned:
            self._has_warned = True
            note(
                f"warning: periodic checkpoints are left out while the disk of {self._run_folder} has no room for "
                f"two of {checkpoint_bytes / _GIB:.1f} GiB, so a crash would lose the updates since the last. "
                "Make room."
            )
        return False

    def delete_surplus(self, checkpoint_bytes: float) -> None:
        """Delete the checkpoints beyond the job's limits. A failure to do so is reported, and does not end the run."""
        try:
            self._delete_surplus(checkpoint_bytes)
        except OSError as error:
            note(f"could not delete an older checkpoint: {error}")

    def _delete_surplus(self, checkpoint_bytes: float) -> None:
        """Apply `checkpoint.keep`, where None keeps all checkpoints that the job asked for.

        A checkpoint that exists only for resuming, such as the default timer's, stays only while it is among the newest
        MAX_RESUME_ONLY_CHECKPOINTS. That number is lowered to `checkpoint.keep`, and to 1 if the disk has no room for
        two more checkpoints.
        """
        keep = self._job.checkpoint.keep
        keep_resume_only = min(keep or MAX_RESUME_ONLY_CHECKPOINTS, MAX_RESUME_ONLY_CHECKPOINTS)
        if not self._has_room(2 * checkpoint_bytes):
            keep_resume_only = 1

        surplus = find_surplus_checkpoints(self._root, keep=keep, keep_resume_only=keep_resume_only)
        if not surplus:
            return

        # A checkpoint stays if the job reads anything from inside it.
        inputs = InputPaths.from_job(self._job, self._run_folder)
        deletable = [folder for folder in surplus if not inputs.has_input_under(folder)]
        checkpoints.delete_checkpoints(self._root, deletable)

    def _newest_is_replaceable(self) -> bool:
        """Return whether the next checkpoint will make the newest one surplus, and so free its room."""
        saved = checkpoints.read_checkpoints(self._root)
        if not saved:
            return False
        newest = saved[-1].manifest
        if not is_only_for_resuming(newest, keep=self._job.checkpoint.keep):
            return False
        return newest.data_fingerprint == self._data_fingerprint

    def _has_room(self, needed_bytes: float) -> bool:
        """Return whether `needed_bytes` are free. A disk of unknown size, such as an object store, counts as free."""
        try:
            usage = shutil.disk_usage(self._root if self._root.exists() else self._root.parent)
        except OSError:
            return True
        return usage.total == 0 or usage.free >= needed_bytes
