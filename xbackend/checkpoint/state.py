"""An engine's state to a checkpoint and back."""

import itertools
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

import torch

from xbackend.backend import Backend
from xbackend.checkpoint import folders
from xbackend.checkpoint.manifest import ASSETS, Checkpoint, LossScaleRecord, Manifest, Position, damaged
from xbackend.checkpoint.tensors import StoredTensors, file_names, save_pieces
from xbackend.data.tokenizer import BYTES, save_tokenizer
from xbackend.data.tokens import TokenData
from xbackend.engines.base import Engine
from xbackend.engines.loss_scale import LossScale
from xbackend.engines.optimizers.whole import WholeOptimizer, load_state
from xbackend.errors import InputError, RunError
from xbackend.job.optimizer import state_kind
from xbackend.job.schema import Job
from xbackend.launch.plan import RunPlan, Setup
from xbackend.messages import note
from xbackend.pieces import MOMENTS, Piece

_GENERATION_CONFIG = "generation_config.json"


def stored_pieces(engine: Engine, job: Job, moments: bool, average: bool) -> Iterator[Piece]:
    """What LoRA has frozen is the source's, and is not stored again."""
    weights = (piece for piece in engine.pieces("weight") if not (job.lora and piece.is_frozen))
    averages = engine.pieces("ema") if average and job.ema else ()
    return itertools.chain(weights, averages, *map(engine.pieces, MOMENTS if moments else ()))


def _optimizer_files(stages: int) -> list[str]:
    return [f"optimizer-stage-{stage}.pt" for stage in range(stages)]


def restore(checkpoint: Checkpoint, engine: Engine, job: Job) -> None:
    """All but what LoRA has frozen."""
    manifest, optimizer, stored = checkpoint.manifest, engine.optimizer, StoredTensors(checkpoint.folder)
    stored.fill(stored_pieces(engine, job, moments=not isinstance(optimizer, WholeOptimizer), average=False))
    engine.start_average()
    if job.ema and checkpoint.has_average:
        stored.fill(engine.pieces("ema"))
    engine.set_optimizer_steps(manifest.optimizer_steps)
    if isinstance(optimizer, WholeOptimizer):
        names = _optimizer_files(checkpoint.stages)
        names.insert(0, names.pop(min(engine.layout.place.pp, len(names) - 1)))
        try:
            stages = [load_state(checkpoint.folder / name, mmap=True) for name in names]
        except Exception as error:  # Unpickling raises whatever the bytes lead it to.
            raise damaged(checkpoint.folder, f"the optimizer's state cannot be read ({type(error).__name__})") from None
        optimizer.import_state(stages)
    # A loss scale that the job has changed since is applied, as any other setting is.
    if engine.loss_scale and manifest.loss_scale and manifest.job["train"]["loss_scale"] == job.train.loss_scale:
        engine.loss_scale = LossScale(manifest.loss_scale.value, manifest.loss_scale.quiet_steps)


class Saver:
    """Every rank has one, and calls it at the same points."""

    def __init__(self, plan: RunPlan, engine: Engine, backend: Backend) -> None:
        self._plan, self._job, self._engine, self._backend = plan, plan.setup.job, engine, backend
        # Read now, so that a tokenizer which cannot be found stops the run before it has cost anything.
        self._assets = _assets(plan.setup) if backend.rank == 0 else {}
        self._last_time = time.monotonic()

    def is_time(self) -> bool:
        """By `checkpoint.every_minutes`. Clocks differ, so the ranks must agree."""
        minutes = self._job.checkpoint.every_minutes
        return bool(minutes and self._on_any(time.monotonic() - self._last_time >= 60 * minutes))

    def _on_any(self, holds: bool) -> bool:
        return bool(self._backend.all_reduce(self._backend.to_device(torch.tensor([int(holds)])), "max"))

    def save(self, position: Position) -> None:
        root, started = self._plan.folder.checkpoints, time.monotonic()
        folder = self.write(root, position)
        self._last_time = time.monotonic()
        if self._backend.rank == 0:
            note(f"saved {folder} in {self._last_time - started:.1f} s")
            try:
                folders.prune(root, self._job.checkpoint.keep)
            except OSError as error:
                note(f"could not delete an older checkpoint: {error}")

    def write(self, root: Path, position: Position, weights_only: bool = False) -> Path:
        optimizer, place = self._engine.optimizer, self._engine.layout.place
        whole = optimizer if isinstance(optimizer, WholeOptimizer) and not weights_only else None
        optimizer_files = _optimizer_files(self._job.parallel.pp if whole else 0)
        folder, manifest = folders.folder_for(root, position.step), self._manifest(position, optimizer_files)

        def begin() -> None:
            folders.prune(root, keep=None)
            folders.begin(folder, manifest)
            for name, content in self._assets.items():
                folders.write_durably(folder / name, content)

        def complete() -> None:
            if missing := [name for name in manifest.files if not (folder / name).exists()]:
                raise OSError(f"{missing[0]} did not arrive, so the folder is not on storage that all nodes share")
            folders.complete(folder)

        try:
            self.on_first_rank(begin)
            if whole and place.dp == 0:
                with folders.durable(folder / optimizer_files[place.pp]) as file:
                    torch.save(whole.export_state(), file)
            save_pieces(stored_pieces(self._engine, self._job, not (whole or weights_only), average=True), folder)
            self.on_first_rank(complete)
        except OSError as error:
            raise RunError(f"cannot write the checkpoint {folder}: {error}. The earlier ones are whole.") from None
        return folder

    def on_first_rank(self, action: Callable[[], None]) -> None:
        """The others wait for it. If it fails, they are ended with it."""
        if self._backend.rank == 0:
            action()
        self._on_any(False)

    def _manifest(self, position: Position, optimizer_files: list[str]) -> Manifest:
        scale = self._engine.loss_scale
        return Manifest(
            written_by=f"xbackend {version('xbackend')}",
            step=position.step,
            samples=position.samples,
            data=self._plan.setup.data_digest,
            optimizer_steps=self._engine.optimizer_steps,
            optimizer=state_kind(self._job),
            loss_scale=LossScaleRecord(**asdict(scale)) if scale else None,
            model=self._plan.record,
            job=self._job.model_dump(mode="json"),
            files=[*file_names(self._backend.world_size), *optimizer_files, *self._assets],
        )


def _assets(setup: Setup) -> dict[str, bytes]:
    """The files that make a checkpoint usable without its source, by their names in it."""
    if not isinstance(setup.data, TokenData):
        return {}
    from_text = any(corpus.from_text for corpus in setup.data.corpora)
    tokenizer = setup.job.data.tokenizer or setup.model.location or (BYTES if from_text else None)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        try:
            if tokenizer:
                save_tokenizer(tokenizer, folder)
        except InputError:
            # Token files need no tokenizer, so the model's folder need not have one.
            if setup.job.data.tokenizer:
                raise
        files = {path.relative_to(folder): path for path in sorted(folder.rglob("*")) if path.is_file()}
        if setup.weights and (setup.weights / _GENERATION_CONFIG).is_file():
            files[Path(_GENERATION_CONFIG)] = setup.weights / _GENERATION_CONFIG
        return {f"{ASSETS}/{inside}": path.read_bytes() for inside, path in files.items()}
