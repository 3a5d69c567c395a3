"""The actions between two updates: saving a checkpoint, exporting the model, generating samples, and stopping.

The training loop calls `PostStepActions.after_update` on every rank. An export is a folder that transformers or
diffusers can load, and samples are generated from `sample.prompts`.
"""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from xbackend.backend import Backend
from xbackend.checkpoint.export import ExportOptions, export
from xbackend.checkpoint.saving import Saver
from xbackend.engines.base import Engine
from xbackend.family import Family
from xbackend.faults.long_work import LongWork
from xbackend.faults.stop_reasons import STOP_REASONS
from xbackend.faults.stopping import StopRequest
from xbackend.faults.watchdog import Watchdog
from xbackend.job.schema import Export
from xbackend.messages import note
from xbackend.rundir.checkpoints import step_folder
from xbackend.rundir.folder import result_folder
from xbackend.rundir.manifest import Position, SaveReason, read_checkpoint
from xbackend.rundir.results import find_free_result_number
from xbackend.runplan import RunPlan
from xbackend.task import load_task
from xbackend.training.intervals import Interval, is_due

#: Under the run's exports, the folder of a checkpoint that exists only to be exported.
_WEIGHTS_TO_EXPORT = ".weights"


@dataclass(frozen=True)
class MissingResults:
    """Which results were due at the resumed checkpoint but are missing, because the run ended right after saving it."""

    export: bool = False
    samples: bool = False


@dataclass(frozen=True)
class _Vote:
    """The stop request and the timer state that all ranks act on. Each counts if any one rank has it."""

    #: The time limit or a signal's name, or None if no rank was asked to stop.
    stop_reason: str | None
    timer_expired: bool


class PostStepActions:
    """Saves, exports, renders and stops a run between its updates. Every rank has one, and calls it at the same points.

    Leaving its `with` block waits for a checkpoint that is being written in the background.
    """

    def __init__(self, plan: RunPlan, *, family: Family, engine: Engine, backend: Backend, watchdog: Watchdog) -> None:
        self._plan = plan
        self._job = plan.setup.job
        self._family = family
        self._engine = engine
        self._backend = backend
        self._saver = Saver(plan, engine, backend, watchdog)
        self._long_work = LongWork(backend, watchdog)
        #: Why the run was stopped before its last update, if it was.
        self.stopped_by: str | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type:
            self._saver.finish_after_failure()
        else:
            self._saver.wait()

    def before_training(self) -> None:
        """Reserve the memory for background saves, and write the results that are due before the first update."""
        start = self._plan.start

        # If only the default timer can trigger a save, the memory is reserved at that save. A short job never needs it.
        settings = self._job.checkpoint
        if settings.background and (settings.every_minutes or self._will_save_before_end()):
            self._saver.reserve_host_buffers()

        # Rank 0 decides, because it has just changed the folder, and other nodes may still see the old contents.
        missing = find_missing_results(self._plan) if self._backend.rank == 0 else MissingResults()
        is_export_missing, are_samples_missing = self._backend.max_over_ranks(missing.export, missing.samples)
        if is_export_missing and self._job.export:
            self._export(self._job.export, start, has_checkpoint=True)
        if are_samples_missing or (self._job.sample.at_start and start.step == 0):
            self._render_samples(start.step)

    def after_update(self, position: Position, *, stop: StopRequest) -> bool:
        """Do what is due after the update that ended at `position`. Return whether the run goes on.

        On a stop request before the last update, this only writes a blocking checkpoint. Otherwise it writes whichever
        are due of the checkpoint, the export and the samples, in that order. The checkpoint may be written in the
        background, unless an export needs it or the update is the last.
        """
        is_last = position.step == self._plan.steps
        vote = self._vote(stop)

        if vote.stop_reason and not is_last:
            # Time may be short, so only the checkpoint is written. The next start writes any export or samples.
            self.stopped_by = vote.stop_reason
            interval_has_elapsed = self._has_save_interval_elapsed(position, vote)
            self._saver.save(position, save_reason="interval" if interval_has_elapsed else "stop")
            return False

        save_reason = self._choose_save_reason(position, vote)
        due_export = None
        if self._job.export and _is_due(self._plan, self._job.export, position):
            due_export = self._job.export

        # The checkpoint comes first, so that no training is lost if the export or the sampling fails.
        self._saver.check_background_save()
        if save_reason:
            in_background = self._job.checkpoint.background and not due_export and not is_last
            if in_background:
                self._saver.reserve_host_buffers()
            self._saver.save(position, blocking=not in_background, save_reason=save_reason)

        if due_export:
            self._export(due_export, position, has_checkpoint=save_reason is not None)
        if _is_due(self._plan, self._job.sample, position):
            self._render_samples(position.step)
        return True

    def _vote(self, stop: StopRequest) -> _Vote:
        """Combine all ranks' stop requests and timers, which fire at different moments on different ranks.

        A reason is sent as its index in STOP_REASONS, where 0 stands for no reason, and the highest index wins.
        """
        own_reason = STOP_REASONS.index(stop.reason)
        reason, timer_expired = self._backend.max_over_ranks(own_reason, self._saver.has_timer_expired())
        return _Vote(stop_reason=STOP_REASONS[reason], timer_expired=bool(timer_expired))

    def _will_save_before_end(self) -> bool:
        """Return whether `checkpoint.every_steps` or `every_epochs` triggers a save before the run's last update."""
        settings = self._job.checkpoint
        if not settings.every_steps and not settings.every_epochs:
            return False

        start = self._plan.start
        for updates in range(1, self._plan.steps - start.step):
            samples = start.samples + updates * self._job.global_batch_size
            if _is_due(self._plan, settings, Position(step=start.step + updates, samples=samples)):
                return True
        return False

    def _choose_save_reason(self, position: Position, vote: _Vote) -> SaveReason | None:
        """Return why a checkpoint is due, or None if none is. The reason decides how long the checkpoint is kept.

        "timer" is the default timer, which runs if the job does not set `checkpoint.every_minutes`.
        """
        if position.step == self._plan.steps:
            return "end"
        if self._has_save_interval_elapsed(position, vote):
            return "interval"
        if vote.timer_expired and not self._saver.postpone_timer_if_disk_is_full():
            return "timer"
        return None

    def _has_save_interval_elapsed(self, position: Position, vote: _Vote) -> bool:
        """Return whether an interval that the job sets itself has elapsed. The default timer does not count."""
        settings = self._job.checkpoint
        if vote.timer_expired and settings.every_minutes:
            return True
        return _is_due(self._plan, settings, position)

    def _agree_on_result_folder(self, root: Path, step: int) -> Path:
        """Return the folder under `root` for an update's export or samples.

        The name has a number that avoids the results of earlier runs. Rank 0 chooses it, and broadcasts it.
        """
        own_number = 0
        if self._backend.rank == 0:
            own_number = find_free_result_number(self._plan.folder, root, step)
        (number,) = self._backend.max_over_ranks(own_number)
        return result_folder(root, step, number)

    def _render_samples(self, step: int) -> None:
        if not self._job.sample.prompts:
            return
        setup = self._plan.setup
        folder = self._agree_on_result_folder(self._plan.folder.samples, step)
        with self._engine.evaluation_weights():
            load_task(setup.model).render_samples(
                setup, family=self._family, engine=self._engine, long_work=self._long_work, folder=folder
            )

    def _export(self, settings: Export, position: Position, *, has_checkpoint: bool) -> None:
        """Export through a checkpoint's files, so that no rank gathers the model.

        Where the update has no checkpoint, the weights are saved for the purpose, and deleted afterwards.
        """
        folder = self._plan.folder
        temporary_root = folder.exports / _WEIGHTS_TO_EXPORT
        if has_checkpoint:
            root = folder.checkpoints
        else:
            root = temporary_root
            self._saver.on_first_rank(lambda: shutil.rmtree(temporary_root, ignore_errors=True))
            self._saver.save_weights(root, position)

        target = self._agree_on_result_folder(folder.exports, position.step)

        def write() -> None:
            checkpoint = read_checkpoint(step_folder(root, position.step))
            options = ExportOptions(precision=settings.dtype, form=settings.format, ema=settings.ema)
            written = export(checkpoint, target, options)
            note(f"exported {written} to {target}")
            shutil.rmtree(temporary_root, ignore_errors=True)

        self._saver.on_first_rank(write)


def find_missing_results(plan: RunPlan) -> MissingResults:
    """Look in the run folder for the export and the samples that were due at the resumed checkpoint.

    Nothing counts as missing unless the checkpoint is this folder's own, as opposed to another run's.
    """
    if not plan.resumes_in_place:
        return MissingResults()

    job = plan.setup.job
    folder = plan.folder
    step = plan.start.step

    is_export_missing = False
    if job.export and _is_due(plan, job.export, plan.start):
        export_folder = result_folder(folder.exports, step, find_free_result_number(folder, folder.exports, step))
        is_export_missing = not export_folder.exists()

    are_samples_missing = False
    if _is_due(plan, job.sample, plan.start):
        samples_folder = result_folder(folder.samples, step, find_free_result_number(folder, folder.samples, step))
        # A sample's file is named by the number of its prompt.
        are_samples_missing = len(list(samples_folder.glob("[0-9]*"))) < len(job.sample.prompts)

    return MissingResults(export=is_export_missing, samples=are_samples_missing)


def _is_due(plan: RunPlan, interval: Interval, position: Position) -> bool:
    """Return whether a periodic action is due at `position`. Every such action is also due after the last update."""
    if position.step == plan.steps:
        return True
    return is_due(interval, position, plan.setup.job.global_batch_size, plan.setup.samples_per_epoch)
