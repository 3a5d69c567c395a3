"""Loads the weights of a checkpoint that a running job may delete at any moment, once it has saved a newer one."""

import functools
from dataclasses import dataclass
from pathlib import Path

from xbackend.backend import Backend
from xbackend.checkpoint.average import needs_averaging
from xbackend.checkpoint.state import restore, select_pieces_to_save
from xbackend.checkpoint.tensors import StoredTensors
from xbackend.engines.base import Engine
from xbackend.errors import InputError, RunError
from xbackend.faults.long_work import LongWork
from xbackend.job.schema import Job
from xbackend.messages import note
from xbackend.rundir.checkpoints import read_checkpoints, step_folder
from xbackend.rundir.checksums import find_checksum_mismatch
from xbackend.rundir.manifest import (
    MANIFEST,
    Checkpoint,
    DamagedCheckpointError,
    checksum_mismatch_error,
    read_checkpoint,
)
from xbackend.rundir.model_changes import describe_model_changes

#: Loading gives up once the run has deleted this many checkpoints while they were being read.
_MAX_ATTEMPTS = 5


@dataclass(frozen=True, kw_only=True)
class CheckpointLoader:
    """One rank's part in loading a checkpoint's model into an engine. Every rank calls `load`."""

    job: Job
    engine: Engine
    backend: Backend

    def load(self, planned: Checkpoint, *, wants_newest: bool) -> None:
        """Load `planned`. With `wants_newest`, a checkpoint that has been deleted gives way to the newest beside it."""
        folder = planned.folder
        # Under a launcher each rank has looked for itself, and the run may have saved between their looks.
        (step,) = self.backend.max_over_ranks(planned.manifest.step)
        if step != planned.manifest.step:
            folder = step_folder(planned.folder.parent, step)

        for _ in range(_MAX_ATTEMPTS):
            if self._try_loading(folder, planned):
                self.engine.weights_changed()
                note(f"evaluating {folder}")
                return
            if not wants_newest:
                raise InputError(f"{folder} was deleted before it could be read. Name another checkpoint.")
            folder = self._agree_on_newest(planned.folder.parent)

        raise RunError(
            f"the checkpoints in {planned.folder.parent} are deleted faster than they can be read. "
            "Train with a higher checkpoint.keep, or wait for the run to end."
        )

    def _agree_on_newest(self, root: Path) -> Path:
        steps = [checkpoint.manifest.step for checkpoint in read_checkpoints(root)]
        (step,) = self.backend.max_over_ranks(max(steps, default=0))
        if step == 0:
            raise InputError(f"the checkpoints in {root} are gone. Has the run been started again?")
        return step_folder(root, step)

    def _try_loading(self, folder: Path, planned: Checkpoint) -> bool:
        """Load the checkpoint in `folder`, and return False on every rank if any rank finds it deleted."""
        # Reading every byte can take longer than the collective timeout, which `LongWork` waits out safely.
        checkpoint = LongWork(self.backend).run(functools.partial(self._read_and_verify, folder))
        (is_missing_anywhere,) = self.backend.max_over_ranks(checkpoint is None)
        if is_missing_anywhere:
            return False

        assert checkpoint is not None
        if any(describe_model_changes(planned.manifest.model, checkpoint.manifest.model)):
            raise InputError(f"{folder} now holds another model. Has the run been started again?")
        (has_failed_anywhere,) = self.backend.max_over_ranks(not self._fill_engine(checkpoint))
        return not has_failed_anywhere

    def _read_and_verify(self, folder: Path) -> Checkpoint | None:
        """Return the checkpoint, having verified this rank's share of its files, or None if it has been deleted."""
        try:
            checkpoint = read_checkpoint(folder)
            checksums = checkpoint.manifest.checksums
            own_names = sorted(checksums)[self.backend.rank :: self.backend.world_size]
            damaged_file = find_checksum_mismatch(folder, checksums, own_names)
            if damaged_file:
                raise checksum_mismatch_error(folder, damaged_file)
        except DamagedCheckpointError:
            if _is_deleted(folder):
                return None
            raise
        return checkpoint

    def _fill_engine(self, checkpoint: Checkpoint) -> bool:
        """Load this rank's pieces, and return False if the checkpoint has been deleted meanwhile."""
        try:
            if needs_averaging(checkpoint):
                # A schedule-free optimizer derives the model from the weights and from its own state.
                restore(checkpoint, self.engine, self.job)
            else:
                weights = select_pieces_to_save(self.engine, self.job, with_moments=False, with_ema=False)
                StoredTensors(checkpoint.folder).fill(weights)
        except DamagedCheckpointError:
            if _is_deleted(checkpoint.folder):
                return False
            raise
        return True


def _is_deleted(folder: Path) -> bool:
    """Return whether a checkpoint is being deleted, or is gone. A deletion begins by renaming the manifest."""
    return not (folder / MANIFEST).exists()
