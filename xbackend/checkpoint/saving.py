"""Saving a run: at once, or from a copy on the host while training goes on."""

import contextlib
import functools
import secrets
import shutil
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path

import torch
from torch import Tensor

from xbackend.backend import Backend
from xbackend.checkpoint.barrier import StoreBarrier
from xbackend.checkpoint.state import optimizer_files, stored_pieces
from xbackend.checkpoint.tensors import METADATA, Written, rank_file, stored_parts, write_metadata, write_pieces
from xbackend.engines.base import Engine
from xbackend.engines.optimizers.unsharded import UnshardedOptimizer
from xbackend.engines.pinned import host_bytes, host_tensors
from xbackend.errors import RunError
from xbackend.faults.long_work import LongWork
from xbackend.faults.watchdog import Watchdog
from xbackend.hardware.host_memory import host_memory
from xbackend.job.optimizer import state_kind
from xbackend.messages import note
from xbackend.pieces import Piece
from xbackend.rundir import checkpoints as folders
from xbackend.rundir.checksums import file_checksum
from xbackend.rundir.inputs import Inputs
from xbackend.rundir.manifest import LossScaleRecord, Manifest, Occasion, Position
from xbackend.rundir.retention import TIMED_CHECKPOINTS, is_only_for_resuming, surplus_checkpoints
from xbackend.runplan import RunPlan
from xbackend.task import load_task

#: From one checkpoint to the next, where the job does not state `checkpoint.every_minutes`.
DEFAULT_MINUTES = 30.0


class Saver:
    """Every rank has one, and calls it at the same points."""

    def __init__(self, plan: RunPlan, engine: Engine, backend: Backend, watchdog: Watchdog | None = None) -> None:
        self._plan, self._job, self._engine, self._backend = plan, plan.setup.job, engine, backend
        # Read now, so that a tokenizer which cannot be found stops the run before it has cost anything.
        self._assets = load_task(plan.setup.model).checkpoint_assets(plan.setup) if backend.rank == 0 else {}
        self._last_time = time.monotonic()
        self._whole = engine.optimizer if isinstance(engine.optimizer, UnshardedOptimizer) else None
        self._copies: list[Tensor] | None = None
        self._pending: Future[None] | None = None
        self._meeting: StoreBarrier | None = None
        self._watchdog = watchdog
        self._long_work = LongWork(backend, watchdog)
        self._has_tried_to_reserve = False
        self._has_warned_of_room = False

    def reserve(self) -> None:
        """Take the host's memory for saving in the background, if it can spare that. Otherwise every save blocks."""
        # A whole optimizer's state has no size before the first update, and may change it later.
        if self._whole or self._has_tried_to_reserve:
            return
        self._has_tried_to_reserve = True
        views = [part.view for part in self._parts(weights_only=False)]
        ranks_on_node = self._job.world_size // self._job.cluster.nodes
        on_node = self._highest(host_bytes(views)) * ranks_on_node
        if not self._highest(2 * on_node > host_memory().available_bytes):
            self._copies = host_tensors(self._backend, views)
        elif self._backend.rank == 0:
            note(f"saving will block: a copy of {on_node / 2**30:.1f} GiB would take over half of a node's free memory")

    def is_time(self) -> bool:
        """By `checkpoint.every_minutes`, or else the default timer. Clocks differ, so the ranks have yet to agree."""
        minutes = self._job.checkpoint.every_minutes
        if minutes is None:
            minutes = DEFAULT_MINUTES
        return minutes > 0 and time.monotonic() - self._last_time >= 60 * minutes

    def passes_over_timer(self) -> bool:
        """Whether the default timer's checkpoint is left out, so that the disk has room for those asked for."""
        self._await_pending()
        size = self._checkpoint_bytes()
        lacks_room = False
        if self._backend.rank == 0:
            saved = folders.readable_checkpoints(self._plan.folder.checkpoints)
            replaces_one = any(
                is_only_for_resuming(newest.manifest, keep=self._job.checkpoint.keep)
                and newest.manifest.data_fingerprint == self._plan.setup.data_fingerprint
                for newest in saved[-1:]
            )
            lacks_room = not self._has_room(size if replaces_one else 2 * size)
            if lacks_room and not self._has_warned_of_room:
                self._has_warned_of_room = True
                note(
                    f"warning: periodic checkpoints are left out while the disk of {self._plan.folder.path} has no "
                    f"room for two of {size / 2**30:.1f} GiB, so a crash would lose the updates since the last. "
                    "Make room."
                )
        if not self._highest(lacks_room):
            return False
        self._last_time = time.monotonic()
        return True

    def _checkpoint_bytes(self) -> float:
        """Over all ranks. A whole optimizer's state is taken to be twice the weights, as AdamW's is."""
        own = sum(part.view.nbytes for part in self._parts(weights_only=False))
        if self._whole:
            own *= 3
        return float(self._backend.all_reduce(self._backend.to_device(torch.tensor([own], dtype=torch.float32))))

    def _has_room(self, size: float) -> bool:
        root = self._plan.folder.checkpoints
        # A mounted object store may tell no size at all.
        try:
            disk = shutil.disk_usage(root if root.exists() else root.parent)
        except OSError:
            return True
        return disk.total == 0 or disk.free >= size

    def _highest(self, number: int) -> int:
        return self._backend.max_over_ranks(number)[0]

    def _await_pending(self) -> None:
        """Between collectives, which notice a dead rank."""
        pending = [self._pending] if self._pending else []
        self._long_work.run(functools.partial(wait, pending))
        self.wait()

    def save(self, position: Position, blocking: bool = True, occasion: Occasion = "interval") -> None:
        self._await_pending()
        root = self._plan.folder.checkpoints
        started = time.monotonic()
        size = self._checkpoint_bytes()
        copies = None if blocking else self._copies
        finish = self._begin(root, position, occasion, weights_only=False, copies=copies)
        paused = "" if copies is None else f", of which training waited {time.monotonic() - started:.2f} s"

        def announce_and_prune() -> None:
            note(f"saved {folders.folder_for(root, position.step)} in {time.monotonic() - started:.1f} s{paused}")
            try:
                self._prune(size)
            except OSError as error:
                note(f"could not delete an older checkpoint: {error}")

        def finish_in_background() -> None:
            finish()
            if self._backend.rank == 0:
                announce_and_prune()

        if copies is None:
            finish()
            # All wait, also since the first rank may host the store, from which the others have yet to hear.
            self.on_first_rank(announce_and_prune)
        else:
            writer = ThreadPoolExecutor(1, "checkpoint")
            self._pending = writer.submit(finish_in_background)
            writer.shutdown(wait=False)
        self._last_time = time.monotonic()

    def _prune(self, checkpoint_bytes: float) -> None:
        folder = self._plan.folder
        keep = self._job.checkpoint.keep
        keep_timed = min(keep or TIMED_CHECKPOINTS, TIMED_CHECKPOINTS)
        if not self._has_room(2 * checkpoint_bytes):
            keep_timed = 1
        surplus = surplus_checkpoints(folder.checkpoints, keep=keep, keep_timed=keep_timed)
        if surplus:
            inputs = Inputs.of([self._job.model_dump(mode="json")], folder.path)
            folders.delete(folder.checkpoints, [path for path in surplus if not inputs.lie_in(path)])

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
        watched = self._watchdog.long_work() if self._watchdog else contextlib.nullcontext()
        with watched, contextlib.suppress(RunError, RuntimeError):  # The store may have died with its rank.
            self.wait()

    def save_weights(self, root: Path, position: Position) -> None:
        """For an export. With no optimizer's state beside them, the weights must be those that are evaluated."""
        with self._engine.evaluation_weights():
            finish = self._begin(root, position, "interval", weights_only=True, copies=None)
            finish()

    def _parts(self, weights_only: bool) -> list[Piece]:
        return stored_parts(stored_pieces(self._engine, self._job, not (self._whole or weights_only), average=True))

    def _begin(
        self, root: Path, position: Position, occasion: Occasion, *, weights_only: bool, copies: list[Tensor] | None
    ) -> Callable[[], None]:
        """Returns the rest of the work. With `copies`, that no longer depends on the engine."""
        backend, place, whole = self._backend, self._engine.layout.place, None if weights_only else self._whole
        names = optimizer_files(self._job.parallel.pp if whole else 0)
        folder, manifest = folders.folder_for(root, position.step), self._manifest(position, occasion, names)
        if backend.rank == 0:
            try:
                folders.delete_unfinished(root)
                folders.begin(folder, manifest)
            except OSError as error:
                raise _failure(folder, error) from None
        name = f"xb/checkpoint/{self._highest(secrets.randbelow(2**31) if backend.rank == 0 else 0)}"
        meeting = StoreBarrier(name, backend, self._long_work.run) if copies is None else StoreBarrier(name, backend)
        self._meeting = meeting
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
        self._long_work.on_first_rank(action)

    def _manifest(self, position: Position, occasion: Occasion, others: list[str]) -> Manifest:
        scale = self._engine.loss_scale
        return Manifest(
            written_by=f"xbackend {version('xbackend')}",
            step=position.step,
            samples=position.samples,
            occasion=occasion,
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
