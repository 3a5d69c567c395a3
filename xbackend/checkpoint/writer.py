"""Writes one checkpoint from all ranks, in an order that never lets a partial checkpoint look complete.

1. Rank 0 makes the folder, and marks it as unfinished.
2. Every rank writes its own files.
3. Rank 0 writes the index of all tensors, checks that every file has arrived, and marks the folder as complete.

`Saver` decides when to call this.
"""

import functools
import secrets
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from pathlib import Path

import torch
from torch import Tensor

from xbackend.backend import Backend
from xbackend.checkpoint.barrier import StoreBarrier
from xbackend.checkpoint.state import optimizer_file, optimizer_files, select_pieces_to_save
from xbackend.checkpoint.tensors import (
    METADATA,
    WrittenPieces,
    rank_file,
    split_into_parts,
    write_metadata,
    write_pieces,
)
from xbackend.engines.base import Engine
from xbackend.engines.optimizers.unsharded import UnshardedOptimizer
from xbackend.errors import RunError
from xbackend.faults.long_work import LongWork
from xbackend.job.optimizer import state_kind
from xbackend.pieces import Piece
from xbackend.rundir import checkpoints
from xbackend.rundir.checksums import compute_file_checksum
from xbackend.rundir.durable import open_durably, write_durably
from xbackend.rundir.manifest import LossScaleRecord, Manifest, Position, SaveReason
from xbackend.runplan import RunPlan
from xbackend.task import load_task

#: An unsharded optimizer's state is estimated as this many times the weights, which is exact for AdamW.
_OPTIMIZER_STATE_PER_WEIGHT = 2
#: A barrier's name has a random number below this, so that no save sees the store's keys of an earlier one.
_BARRIER_NUMBERS = 2**31


@dataclass(frozen=True)
class _RankReport:
    """What a rank tells rank 0 about the files that it has written."""

    pieces: WrittenPieces
    #: The checksum of each file, by its name in the checkpoint.
    checksums: dict[str, int]


class CheckpointWriter:
    """Writes an engine's state as checkpoints. Every rank has a writer, and calls it at the same points."""

    def __init__(self, plan: RunPlan, *, engine: Engine, backend: Backend, long_work: LongWork) -> None:
        self._plan = plan
        self._job = plan.setup.job
        self._engine = engine
        self._backend = backend
        self._long_work = long_work
        self._latest_barrier: StoreBarrier | None = None

        #: The files that go into every checkpoint, such as the tokenizer's, by their names there.
        self._assets: dict[str, bytes] = {}
        if backend.rank == 0:
            # They are read now, so that a tokenizer which cannot be found stops the run before training starts.
            self._assets = load_task(plan.setup.model).checkpoint_assets(plan.setup)

        #: The optimizer, if its state is stored as one file per pipeline stage and not as pieces.
        self._unsharded_optimizer: UnshardedOptimizer | None = None
        if isinstance(engine.optimizer, UnshardedOptimizer):
            self._unsharded_optimizer = engine.optimizer

    @property
    def has_unsharded_optimizer(self) -> bool:
        return self._unsharded_optimizer is not None

    def list_parts(self, *, weights_only: bool) -> list[Piece]:
        """Return this rank's shards, cut into parts of limited size, as views of the engine's memory."""
        with_moments = not weights_only and not self.has_unsharded_optimizer
        pieces = select_pieces_to_save(self._engine, self._job, with_moments=with_moments, with_ema=True)
        return split_into_parts(pieces)

    def estimate_bytes(self) -> float:
        """Return the size of a full checkpoint, summed over the ranks with a collective."""
        own_bytes = sum(part.view.nbytes for part in self.list_parts(weights_only=False))
        if self.has_unsharded_optimizer:
            own_bytes += _OPTIMIZER_STATE_PER_WEIGHT * own_bytes
        on_device = self._backend.to_device(torch.tensor([own_bytes], dtype=torch.float32))
        return float(self._backend.all_reduce(on_device))

    def begin(
        self,
        root: Path,
        position: Position,
        *,
        save_reason: SaveReason,
        weights_only: bool = False,
        host_buffers: list[Tensor] | None = None,
    ) -> Callable[[], None]:
        """Start a checkpoint under `root`, and return the function that writes and completes it.

        `host_buffers` has a tensor for each of `list_parts`, and the state is copied into them before this returns. The
        returned function then touches neither the engine nor a collective, so another thread may run it. Without
        buffers, it must be called before training goes on.
        """
        optimizer = None if weights_only else self._unsharded_optimizer
        folder = checkpoints.step_folder(root, position.step)
        manifest = self._build_manifest(position, save_reason, has_optimizer_files=optimizer is not None)
        if self._backend.rank == 0:
            try:
                checkpoints.delete_unfinished(root)
                checkpoints.begin_checkpoint(folder, manifest)
            except OSError as error:
                raise _write_error(folder, error) from None

        # This takes a collective, so no rank goes on before the folder is there.
        barrier = self._new_barrier(is_blocking=host_buffers is None)
        self._latest_barrier = barrier

        parts = self.list_parts(weights_only=weights_only)
        optimizer_state = None
        if optimizer is not None and self._engine.layout.coordinates.dp == 0:
            optimizer_state = optimizer.export_state()
        if host_buffers is not None:
            parts = self._copy_to_host(parts, host_buffers)

        def finish() -> None:
            write_own_files = functools.partial(self._write_own_files, folder, parts, optimizer_state)
            complete = functools.partial(_complete, folder, manifest)
            failure = barrier.run(write_own_files, complete)
            if failure:
                raise _write_error(folder, failure)

        return finish

    def enable_timeout(self) -> None:
        """Limit how long the checkpoint that is being written waits for other ranks, since the run has failed."""
        if self._latest_barrier:
            self._latest_barrier.enable_timeout()

    def _new_barrier(self, *, is_blocking: bool) -> StoreBarrier:
        """Return a barrier with a random name, which rank 0 draws and broadcasts. Every rank must call this."""
        own_number = secrets.randbelow(_BARRIER_NUMBERS) if self._backend.rank == 0 else 0
        (number,) = self._backend.max_over_ranks(own_number)
        long_work = self._long_work if is_blocking else None
        return StoreBarrier(f"xb/checkpoint/{number}", self._backend, long_work)

    def _copy_to_host(self, parts: list[Piece], host_buffers: list[Tensor]) -> list[Piece]:
        """Copy each part into its buffer, and return the parts as views of the buffers."""
        copies = []
        for part, buffer in zip(parts, host_buffers, strict=True):
            buffer.copy_(part.view, non_blocking=True)
            copies.append(replace(part, view=buffer))
        self._backend.synchronize()
        return copies

    def _write_own_files(
        self, folder: Path, parts: list[Piece], optimizer_state: Mapping[str, object] | None
    ) -> _RankReport:
        """Write this rank's tensors, and the assets and the unsharded optimizer's state if this rank has them."""
        file_names = [rank_file(self._backend.rank), *self._assets]
        for name, content in self._assets.items():
            write_durably(folder / name, content)

        if optimizer_state:
            name = optimizer_file(self._engine.layout.coordinates.pp)
            file_names.append(name)
            with open_durably(folder / name) as file:
                torch.save(optimizer_state, file)

        pieces = write_pieces(parts, folder, self._backend.rank)
        checksums = {name: compute_file_checksum(folder / name) for name in file_names}
        return _RankReport(pieces=pieces, checksums=checksums)

    def _build_manifest(self, position: Position, save_reason: SaveReason, *, has_optimizer_files: bool) -> Manifest:
        """Return the checkpoint's manifest, which lacks only the checksums. Only rank 0's lists the assets."""
        file_names = [METADATA]
        file_names += [rank_file(rank) for rank in range(self._backend.world_size)]
        if has_optimizer_files:
            file_names += optimizer_files(self._job.parallel.pp)
        file_names += self._assets

        loss_scale = None
        if self._engine.loss_scale:
            loss_scale = LossScaleRecord(**asdict(self._engine.loss_scale))

        setup = self._plan.setup
        return Manifest(
            written_by=f"xbackend {version('xbackend')}",
            step=position.step,
            samples=position.samples,
            save_reason=save_reason,
            data_digest=setup.data_digest,
            data_fingerprint=setup.data_fingerprint,
            inherited_settings=setup.inherited_settings,
            optimizer_steps=self._engine.optimizer_steps,
            optimizer=state_kind(self._job),
            loss_scale=loss_scale,
            model=self._plan.record,
            job=self._job.model_dump(mode="json"),
            files=file_names,
        )


def _complete(folder: Path, manifest: Manifest, reports: list[_RankReport]) -> None:
    """On rank 0, index what the ranks have written, and mark the checkpoint as complete if all its files are there."""
    write_metadata([report.pieces for report in reports], folder)
    for name in manifest.files:
        if not (folder / name).exists():
            raise OSError(f"{name} is missing on rank 0, so the folder is not on storage that all nodes share")

    checksums: dict[str, int] = {}
    for report in reports:
        checksums.update(report.checksums)
    checksums[METADATA] = compute_file_checksum(folder / METADATA)
    checkpoints.complete_checkpoint(folder, manifest.model_copy(update={"checksums": checksums}))


def _write_error(folder: Path, cause: OSError | str) -> RunError:
    return RunError(f"cannot write the checkpoint {folder}: {cause}. The earlier checkpoints are intact.")
