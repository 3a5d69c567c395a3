"""What may be due after an update: a checkpoint, an export, samples, or a stop."""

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
from xbackend.faults.stopping import STOP_REASONS, StopRequest
from xbackend.faults.watchdog import Watchdog
from xbackend.job.schema import Export
from xbackend.messages import note
from xbackend.rundir.checkpoints import folder_for
from xbackend.rundir.folder import result_folder
from xbackend.rundir.manifest import Occasion, Position, read_checkpoint
from xbackend.rundir.results import result_number
from xbackend.runplan import RunPlan
from xbackend.task import load_task
from xbackend.training.intervals import Interval, is_due

#: Under the run's exports, the folder of a checkpoint that exists only to be exported.
_WEIGHTS_TO_EXPORT = ".weights"


@dataclass(frozen=True)
class OwedResults:
    """What a run did not get to, because it was stopped right after the checkpoint that it now resumes."""

    export: bool = False
    samples: bool = False


@dataclass(frozen=True)
class _Vote:
    """What holds on at least one rank after an update."""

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
            self._saver.salvage()
        else:
            self._saver.wait()

    def before_training(self, stop: StopRequest) -> None:
        """Reserve the memory for background saves, and write the results that are due before the first update."""
        self._stop = stop
        start = self._plan.start

        # For the default timer alone, the memory is taken at its first checkpoint, which a short job never comes to.
        settings = self._job.checkpoint
        if settings.background and (settings.every_minutes or self._saves_midway()):
            self._saver.reserve()

        # The first rank decides, since the others may not yet see how it has tidied the folder.
        owed = owed_results(self._plan) if self._backend.rank == 0 else OwedResults()
        owes_export, owes_samples = self._backend.max_over_ranks(owed.export, owed.samples)
        if owes_export and self._job.export:
            self._export(self._job.export, start, has_checkpoint=True)
        if owes_samples or (self._job.sample.at_start and start.step == 0):
            self._render_samples(start.step)

    def after_update(self, position: Position) -> bool:
        """Do what is due after the update that ended at `position`. Return whether the run goes on."""
        is_last = position.step == self._plan.steps
        vote = self._vote()

        if vote.stop_reason and not is_last:
            # Time may be short, so only the checkpoint is written. The next start makes up for an export or samples.
            self.stopped_by = vote.stop_reason
            is_asked_for = self._is_checkpoint_asked_for(position, vote)
            self._saver.save(position, occasion="interval" if is_asked_for else "stop")
            return False

        occasion = self._checkpoint_occasion(position, vote)
        due_export = None
        if self._job.export and _is_due(self._plan, self._job.export, position):
            due_export = self._job.export

        # The checkpoint comes first, so that a failure of the others costs no training.
        self._saver.wait(only_if_done=True)
        if occasion:
            in_background = self._job.checkpoint.background and not due_export and not is_last
            if in_background:
                self._saver.reserve()
            self._saver.save(position, blocking=not in_background, occasion=occasion)

        if due_export:
            self._export(due_export, position, has_checkpoint=occasion is not None)
        if _is_due(self._plan, self._job.sample, position):
            self._render_samples(position.step)
        return True

    def _vote(self) -> _Vote:
        """Signals and timers reach the ranks at different moments, so the ranks vote. A reason travels as its index."""
        own_reason = STOP_REASONS.index(self._stop.reason)
        reason, timer_expired = self._backend.max_over_ranks(own_reason, self._saver.is_time())
        return _Vote(stop_reason=STOP_REASONS[reason], timer_expired=bool(timer_expired))

    def _saves_midway(self) -> bool:
        """Return whether the job's interval in steps or epochs comes round before its last update."""
        settings = self._job.checkpoint
        if not settings.every_steps and not settings.every_epochs:
            return False

        start = self._plan.start
        for updates in range(1, self._plan.steps - start.step):
            samples = start.samples + updates * self._job.global_batch_size
            if _is_due(self._plan, settings, Position(step=start.step + updates, samples=samples)):
                return True
        return False

    def _checkpoint_occasion(self, position: Position, vote: _Vote) -> Occasion | None:
        """Return why a checkpoint is due, or None if none is."""
        if position.step == self._plan.steps:
            return "end"
        if self._is_checkpoint_asked_for(position, vote):
            return "interval"
        if vote.timer_expired and not self._saver.passes_over_timer():
            return "timer"
        return None

    def _is_checkpoint_asked_for(self, position: Position, vote: _Vote) -> bool:
        """Return whether an interval that the job states has come round, as opposed to the default timer."""
        settings = self._job.checkpoint
        if vote.timer_expired and settings.every_minutes:
            return True
        return _is_due(self._plan, settings, position)

    def _result_folder(self, root: Path, step: int) -> Path:
        """Return the folder under `root` for an update's export or samples, as the first rank sees the files."""
        own_number = 0
        if self._backend.rank == 0:
            own_number = result_number(self._plan.folder, root, step)
        (number,) = self._backend.max_over_ranks(own_number)
        return result_folder(root, step, number)

    def _render_samples(self, step: int) -> None:
        if not self._job.sample.prompts:
            return
        setup = self._plan.setup
        folder = self._result_folder(self._plan.folder.samples, step)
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

        target = self._result_folder(folder.exports, position.step)

        def write() -> None:
            checkpoint = read_checkpoint(folder_for(root, position.step))
            options = ExportOptions(precision=settings.dtype, form=settings.format, ema=settings.ema)
            written = export(checkpoint, target, options)
            note(f"exported {written} to {target}")
            shutil.rmtree(temporary_root, ignore_errors=True)

        self._saver.on_first_rank(write)


def owed_results(plan: RunPlan) -> OwedResults:
    """Look in the run's folder for the export and the samples that were due at the checkpoint that it resumes."""
    if not plan.in_place:
        return OwedResults()

    job = plan.setup.job
    folder = plan.folder
    step = plan.start.step

    owes_export = False
    if job.export and _is_due(plan, job.export, plan.start):
        export_folder = result_folder(folder.exports, step, result_number(folder, folder.exports, step))
        owes_export = not export_folder.exists()

    owes_samples = False
    if _is_due(plan, job.sample, plan.start):
        samples_folder = result_folder(folder.samples, step, result_number(folder, folder.samples, step))
        # A sample's file is named by the number of its prompt.
        owes_samples = len(list(samples_folder.glob("[0-9]*"))) < len(job.sample.prompts)

    return OwedResults(export=owes_export, samples=owes_samples)


def _is_due(plan: RunPlan, interval: Interval, position: Position) -> bool:
    """Everything that recurs also happens after the run's last update."""
    if position.step == plan.steps:
        return True
    return is_due(interval, position, plan.setup.job.global_batch_size, plan.setup.samples_per_epoch)
