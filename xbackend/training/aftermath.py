"""What may be due after an update: a checkpoint, an export, and samples."""

import shutil
from typing import Self

from xbackend.backend import Backend
from xbackend.checkpoint.export import ExportOptions, export
from xbackend.checkpoint.folders import folder_for
from xbackend.checkpoint.manifest import Position, read_checkpoint
from xbackend.checkpoint.saving import Saver
from xbackend.engines.base import Engine
from xbackend.family import Family
from xbackend.job.schema import Export
from xbackend.launch.plan import RunPlan
from xbackend.messages import note
from xbackend.training.cadence import Recurring, is_due
from xbackend.training.samples import render_samples


class Aftermath:
    """Every rank has one, and calls it at the same points."""

    def __init__(self, plan: RunPlan, family: Family, engine: Engine, backend: Backend) -> None:
        self._plan, self._job, self._family, self._engine, self._backend = plan, plan.setup.job, family, engine, backend
        self._saver = Saver(plan, engine, backend)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type:
            self._saver.salvage()
        else:
            self._saver.wait()

    def before_training(self) -> None:
        settings, start, batch = self._job.checkpoint, self._plan.start, self._job.global_batch_size
        midway = (Position(start.step + n, start.samples + n * batch) for n in range(1, self._plan.steps - start.step))
        recurs = (settings.every_steps or settings.every_epochs) and any(self._is_due(settings, at) for at in midway)
        if settings.background and (settings.every_minutes or recurs):
            self._saver.reserve()
        if self._job.sample.at_start and self._plan.start.step == 0:
            self._render(0)

    def after_update(self, position: Position) -> None:
        # The checkpoint comes first, so that a failure of the others costs no training.
        saves = self._is_due(self._job.checkpoint, position) or self._saver.is_time()
        exports = self._job.export if self._job.export and self._is_due(self._job.export, position) else None
        self._saver.wait(only_if_done=True)
        if saves:
            self._saver.save(position, blocking=bool(exports) or position.step == self._plan.steps)
        if exports:
            self._export(exports, position, saves)
        if self._is_due(self._job.sample, position):
            self._render(position.step)

    def _is_due(self, every: Recurring, position: Position) -> bool:
        batch, epoch = self._job.global_batch_size, self._plan.setup.samples_per_epoch
        return position.step == self._plan.steps or is_due(every, position, batch, epoch)

    def _render(self, step: int) -> None:
        render_samples(
            self._plan.setup, self._family, self._engine, self._backend, folder_for(self._plan.folder.samples, step)
        )

    def _export(self, settings: Export, position: Position, has_checkpoint: bool) -> None:
        """Through a checkpoint's files, so that no rank gathers the model. One that is only for this is deleted."""
        folder = self._plan.folder
        root = folder.checkpoints if has_checkpoint else folder.exports / ".weights"
        if not has_checkpoint:
            self._saver.on_first_rank(lambda: shutil.rmtree(root, ignore_errors=True))
            self._saver.save_weights(root, position)

        def write() -> None:
            target, options = (
                folder_for(folder.exports, position.step),
                ExportOptions(settings.dtype, settings.format, settings.ema),
            )
            note(f"exported {export(read_checkpoint(folder_for(root, position.step)), target, options)} to {target}")
            shutil.rmtree(folder.exports / ".weights", ignore_errors=True)

        self._saver.on_first_rank(write)
