"""What may be due after an update: a checkpoint, an export, samples, or a stop."""

import shutil
from pathlib import Path
from typing import Self

from xbackend.backend import Backend
from xbackend.checkpoint.export import ExportOptions, export
from xbackend.checkpoint.saving import Saver
from xbackend.engines.base import Engine
from xbackend.family import Family
from xbackend.faults.long_work import LongWork
from xbackend.faults.stopping import REASONS, StopRequest
from xbackend.faults.watchdog import Watchdog
from xbackend.job.schema import Export
from xbackend.messages import note
from xbackend.rundir.checkpoints import folder_for
from xbackend.rundir.folder import result_folder
from xbackend.rundir.manifest import Occasion, Position, read_checkpoint
from xbackend.runplan import RunPlan
from xbackend.task import load_task
from xbackend.training.intervals import Recurring, is_due


class PostStepActions:
    """Every rank has one, and calls it at the same points."""

    def __init__(self, plan: RunPlan, family: Family, engine: Engine, backend: Backend, watchdog: Watchdog) -> None:
        self._plan, self._job, self._family, self._engine, self._backend = plan, plan.setup.job, family, engine, backend
        self._saver = Saver(plan, engine, backend, watchdog)
        self._long_work = LongWork(backend, watchdog)
        self.stopped_by: str | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type:
            self._saver.salvage()
        else:
            self._saver.wait()

    def before_training(self, stop: StopRequest) -> None:
        plan, settings, start, batch = self._plan, self._job.checkpoint, self._plan.start, self._job.global_batch_size
        self._stop = stop
        midway = (Position(start.step + n, start.samples + n * batch) for n in range(1, plan.steps - start.step))
        recurs = (settings.every_steps or settings.every_epochs) and any(_is_due(plan, settings, at) for at in midway)
        # For the default timer alone, the memory is taken at its first checkpoint, which a short job never comes to.
        if settings.background and (settings.every_minutes or recurs):
            self._saver.reserve()
        # The first rank decides, once it has tidied the folder.
        exports, renders = self._backend.max_over_ranks(*(_owed(plan) if self._backend.rank == 0 else (False, False)))
        if exports and self._job.export:
            self._export(self._job.export, start, has_checkpoint=True)
        if renders or (self._job.sample.at_start and start.step == 0):
            self._render(start.step)

    def after_update(self, position: Position) -> bool:
        """Whether to go on."""
        plan, is_last = self._plan, position.step == self._plan.steps
        reason, is_time = self._backend.max_over_ranks(REASONS.index(self._stop.reason), self._saver.is_time())
        if reason and not is_last:
            # Time may be short. The next start makes up for an export or samples.
            self.stopped_by = REASONS[reason]
            is_asked_for = self._is_asked_for(position, is_time=bool(is_time))
            self._saver.save(position, occasion="interval" if is_asked_for else "stop")
            return False
        # The checkpoint comes first, so that a failure of the others costs no training.
        occasion = self._occasion(position, is_time=bool(is_time))
        exports = self._job.export if self._job.export and _is_due(plan, self._job.export, position) else None
        self._saver.wait(only_if_done=True)
        if occasion:
            blocking = bool(exports) or is_last or not self._job.checkpoint.background
            if not blocking:
                self._saver.reserve()
            self._saver.save(position, blocking, occasion)
        if exports:
            self._export(exports, position, has_checkpoint=occasion is not None)
        if _is_due(plan, self._job.sample, position):
            self._render(position.step)
        return True

    def _occasion(self, position: Position, *, is_time: bool) -> Occasion | None:
        """Why a checkpoint is due, if one is."""
        if position.step == self._plan.steps:
            return "end"
        if self._is_asked_for(position, is_time=is_time):
            return "interval"
        if is_time and not self._saver.passes_over_timer():
            return "timer"
        return None

    def _is_asked_for(self, position: Position, *, is_time: bool) -> bool:
        """Whether one of the job's own intervals has come round."""
        settings = self._job.checkpoint
        return _is_due(self._plan, settings, position) or bool(is_time and settings.every_minutes)

    def _result_folder(self, root: Path, step: int) -> Path:
        """As the first rank sees it, since the others' file system may not yet show how it has tidied the folder."""
        own_number = self._plan.folder.result_number(root, step) if self._backend.rank == 0 else 0
        (number,) = self._backend.max_over_ranks(own_number)
        return result_folder(root, step, number)

    def _render(self, step: int) -> None:
        if not self._job.sample.prompts:
            return
        folder = self._result_folder(self._plan.folder.samples, step)
        with self._engine.evaluation_weights():
            load_task(self._plan.setup.model).render_samples(
                self._plan.setup, family=self._family, engine=self._engine, long_work=self._long_work, folder=folder
            )

    def _export(self, settings: Export, position: Position, has_checkpoint: bool) -> None:
        """Through a checkpoint's files, so that no rank gathers the model. One that is only for this is deleted."""
        folder = self._plan.folder
        root = folder.checkpoints if has_checkpoint else folder.exports / ".weights"
        if not has_checkpoint:
            self._saver.on_first_rank(lambda: shutil.rmtree(root, ignore_errors=True))
            self._saver.save_weights(root, position)

        target = self._result_folder(folder.exports, position.step)

        def write() -> None:
            options = ExportOptions(precision=settings.dtype, form=settings.format, ema=settings.ema)
            note(f"exported {export(read_checkpoint(folder_for(root, position.step)), target, options)} to {target}")
            shutil.rmtree(folder.exports / ".weights", ignore_errors=True)

        self._saver.on_first_rank(write)


def is_owed(plan: RunPlan) -> bool:
    """Whether the run was stopped between its checkpoint and the export or samples of the same update."""
    return any(_owed(plan))


def _owed(plan: RunPlan) -> tuple[bool, bool]:
    job, start = plan.setup.job, plan.start
    if not plan.in_place:
        return False, False
    folder = plan.folder
    exported = result_folder(folder.exports, start.step, folder.result_number(folder.exports, start.step))
    rendered = result_folder(folder.samples, start.step, folder.result_number(folder.samples, start.step))
    return (
        bool(job.export and _is_due(plan, job.export, start) and not exported.exists()),
        _is_due(plan, job.sample, start) and len(list(rendered.glob("[0-9]*"))) < len(job.sample.prompts),
    )


def _is_due(plan: RunPlan, every: Recurring, position: Position) -> bool:
    batch, epoch = plan.setup.job.global_batch_size, plan.setup.samples_per_epoch
    return position.step == plan.steps or is_due(every, position, batch, epoch)
