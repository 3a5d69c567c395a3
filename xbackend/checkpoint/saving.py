"""Saving a run: at once, or from a copy on the host while training goes on."""

import contextlib
import functools
import secrets
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path

import psutil
import torch
from torch import Tensor

from xbackend.backend import Backend
from xbackend.checkpoint import folders
from xbackend.checkpoint.assets import save_tokenizer
from xbackend.checkpoint.checksums import file_checksum
from xbackend.checkpoint.manifest import ASSETS, LossScaleRecord, Manifest, Position
from xbackend.checkpoint.meeting import Meeting
from xbackend.checkpoint.state import optimizer_files, stored_pieces
from xbackend.checkpoint.tensors import METADATA, Written, rank_file, stored_parts, write_metadata, write_pieces
from xbackend.data.tokenizer import BYTES
from xbackend.data.tokens import TokenData
from xbackend.engines.base import Engine
from xbackend.engines.optimizers.whole import WholeOptimizer
from xbackend.errors import InputError, RunError
from xbackend.job.optimizer import state_kind
from xbackend.launch.plan import RunPlan, Setup
from xbackend.messages import note
from xbackend.pieces import Piece
from xbackend.pinned import host_bytes, host_tensors
from xbackend.training.agreement import highest

_GENERATION_CONFIG = "generation_config.json"


class Saver:
    """Every rank has one, and calls it at the same points."""

    def __init__(self, plan: RunPlan, engine: Engine, backend: Backend) -> None:
        self._plan, self._job, self._engine, self._backend = plan, plan.setup.job, engine, backend
        # Read now, so that a tokenizer which cannot be found stops the run before it has cost anything.
        self._assets = _assets(plan.setup) if backend.rank == 0 else {}
        self._last_time = time.monotonic()
        self._whole = engine.optimizer if isinstance(engine.optimizer, WholeOptimizer) else None
        self._copies: list[Tensor] | None = None
        self._pending: Future[None] | None = None
        self._meeting: Meeting | None = None

    def reserve(self) -> None:
        """Take the host's memory for saving in the background, if it can spare that. Otherwise every save blocks."""
        if self._whole:
            return  # Its state has no size before the first update, and may change it later.
        views = [part.view for part in self._parts(weights_only=False)]
        ranks_on_node = self._job.world_size // self._job.cluster.nodes
        on_node = self._highest(host_bytes(views)) * ranks_on_node
        if not self._highest(2 * on_node > psutil.virtual_memory().available):
            self._copies = host_tensors(self._backend, views)
        elif self._backend.rank == 0:
            note(f"saving will block: a copy of {on_node / 2**30:.1f} GiB would take over half of a node's free memory")

    def is_time(self) -> bool:
        """By `checkpoint.every_minutes`. Clocks differ, so the ranks have yet to agree."""
        minutes = self._job.checkpoint.every_minutes
        return bool(minutes and time.monotonic() - self._last_time >= 60 * minutes)

    def _highest(self, number: int) -> int:
        return highest(self._backend, number)[0]

    def save(self, position: Position, blocking: bool = True) -> None:
        # Between collectives, which notice a dead rank.
        while self._highest(bool(self._pending and not self._pending.done())):
            wait(filter(None, [self._pending]), timeout=1)
        self.wait()
        root, started = self._plan.folder.checkpoints, time.monotonic()
        copies = None if blocking else self._copies
        finish = self._begin(root, position, False, copies)
        paused = "" if copies is None else f", of which training waited {time.monotonic() - started:.2f} s"

        def finish_and_prune() -> None:
            finish()
            if self._backend.rank == 0:
                note(f"saved {folders.folder_for(root, position.step)} in {time.monotonic() - started:.1f} s{paused}")
                try:
                    folders.prune(root, self._job.checkpoint.keep)
                except OSError as error:
                    note(f"could not delete an older checkpoint: {error}")

        if copies is None:
            finish_and_prune()
            self._highest(0)  # The first rank may host the store, from which the others have yet to hear.
        else:
            writer = ThreadPoolExecutor(1, "checkpoint")
            self._pending = writer.submit(finish_and_prune)
            writer.shutdown(wait=False)
        self._last_time = time.monotonic()

    def wait(self, only_if_done: bool = False) -> None:
        """For the save in the background, whose failure is raised here. It takes no collective."""
        if (pending := self._pending) and (pending.done() or not only_if_done):
            self._pending = None
            pending.result()

    def salvage(self) -> None:
        """After a failure, which need not cost the checkpoint that is being written."""
        if self._meeting:
            self._meeting.hurry()
        if self._pending and not self._pending.done() and self._backend.rank == 0:
            note("the run has stopped, but is finishing a checkpoint")
        with contextlib.suppress(RunError, RuntimeError):  # The store may have died with its rank.
            self.wait()

    def save_weights(self, root: Path, position: Position) -> None:
        self._begin(root, position, True, None)()

    def _parts(self, weights_only: bool) -> list[Piece]:
        return stored_parts(stored_pieces(self._engine, self._job, not (self._whole or weights_only), average=True))

    def _begin(
        self, root: Path, position: Position, weights_only: bool, copies: list[Tensor] | None
    ) -> Callable[[], None]:
        """Returns the rest of the work. With `copies`, that no longer depends on the engine."""
        backend, place, whole = self._backend, self._engine.layout.place, None if weights_only else self._whole
        names = optimizer_files(self._job.parallel.pp if whole else 0)
        folder, manifest = folders.folder_for(root, position.step), self._manifest(position, names)
        if backend.rank == 0:
            try:
                folders.prune(root, keep=None)
                folders.begin(folder, manifest)
            except OSError as error:
                raise _failure(folder, error) from None
        name = f"xb/checkpoint/{self._highest(secrets.randbelow(2**31) if backend.rank == 0 else 0)}"
        meeting = self._meeting = Meeting(name, backend, (lambda: self._highest(0)) if copies is None else tuple)
        parts = self._parts(weights_only)
        state = whole.export_state() if whole and place.dp == 0 else None
        if copies is not None:
            pairs = zip(parts, copies, strict=True)
            parts = [replace(part, view=copy.copy_(part.view, non_blocking=True)) for part, copy in pairs]
            backend.synchronize()

        def write() -> tuple[Written, dict[str, int]]:
            own = [rank_file(backend.rank), *self._assets]
            for name, content in self._assets.items():
                folders.write_durably(folder / name, content)
            if state:
                own.append(names[place.pp])
                with folders.durable(folder / own[-1]) as file:
                    torch.save(state, file)
            return write_pieces(parts, folder, backend.rank), {name: file_checksum(folder / name) for name in own}

        def finish() -> None:
            if error := meeting.hold(write, functools.partial(_complete, folder, manifest)):
                raise _failure(folder, error)

        return finish

    def on_first_rank(self, action: Callable[[], None]) -> None:
        """The others wait for it. If it fails, they are ended with it."""
        if self._backend.rank == 0:
            action()
        self._highest(0)

    def _manifest(self, position: Position, others: list[str]) -> Manifest:
        scale = self._engine.loss_scale
        return Manifest(
            written_by=f"xbackend {version('xbackend')}",
            step=position.step,
            samples=position.samples,
            data=self._plan.setup.data_digest,
            data_fingerprint=self._plan.setup.data_fingerprint,
            carried=self._plan.setup.carried,
            optimizer_steps=self._engine.optimizer_steps,
            optimizer=state_kind(self._job),
            loss_scale=LossScaleRecord(**asdict(scale)) if scale else None,
            model=self._plan.record,
            job=self._job.model_dump(mode="json"),
            files=[METADATA, *map(rank_file, range(self._backend.world_size)), *others, *self._assets],
        )


def _complete(folder: Path, manifest: Manifest, results: list[tuple[Written, dict[str, int]]]) -> None:
    write_metadata([written for written, _ in results], folder)
    if missing := [name for name in manifest.files if not (folder / name).exists()]:
        raise OSError(f"{missing[0]} did not arrive, so the folder is not on storage that all nodes share")
    checksums = {name: value for _, own in results for name, value in own.items()}
    checksums[METADATA] = file_checksum(folder / METADATA)
    folders.complete(folder, manifest.model_copy(update={"checksums": checksums}))


def _failure(folder: Path, cause: object) -> RunError:
    return RunError(f"cannot write the checkpoint {folder}: {cause}. The earlier ones are whole.")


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
