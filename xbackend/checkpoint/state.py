"""What a checkpoint holds of an engine's state, and restoring it."""

import itertools
from collections.abc import Iterator
from typing import Any

from xbackend.checkpoint.tensors import StoredTensors
from xbackend.engines.base import Engine
from xbackend.engines.loss_scale import LossScale
from xbackend.engines.optimizers.unsharded import UnshardedOptimizer, load_state
from xbackend.job.schema import Job
from xbackend.pieces import MOMENTS, Piece
from xbackend.rundir.manifest import Checkpoint, Damaged


def stored_pieces(engine: Engine, job: Job, moments: bool, average: bool) -> Iterator[Piece]:
    """What LoRA has frozen is the source's, and is not stored again."""
    weights = (piece for piece in engine.pieces("weight") if not (job.lora and piece.is_frozen))
    averages = engine.pieces("ema") if average and job.ema else ()
    return itertools.chain(weights, averages, *map(engine.pieces, MOMENTS if moments else ()))


def optimizer_files(stages: int) -> list[str]:
    return [f"optimizer-stage-{stage}.pt" for stage in range(stages)]


def optimizer_states(checkpoint: Checkpoint) -> list[dict[str, Any]]:
    """What a `UnshardedOptimizer` exported, for each pipeline stage. The tensors stay on disk until they are used."""
    try:
        return [load_state(checkpoint.folder / name, mmap=True) for name in optimizer_files(checkpoint.stages)]
    except Exception as error:  # Unpickling raises whatever the bytes lead it to.
        raise Damaged(checkpoint.folder, f"the optimizer's state cannot be read ({type(error).__name__})") from None


def restore(checkpoint: Checkpoint, engine: Engine, job: Job) -> None:
    """All but what LoRA has frozen."""
    manifest, optimizer, stored = checkpoint.manifest, engine.optimizer, StoredTensors(checkpoint.folder)
    stored.fill(stored_pieces(engine, job, moments=not isinstance(optimizer, UnshardedOptimizer), average=False))
    engine.start_average()
    if job.ema and checkpoint.has_average:
        stored.fill(engine.pieces("ema"))
    engine.set_optimizer_steps(manifest.optimizer_steps)
    if isinstance(optimizer, UnshardedOptimizer):
        stages = optimizer_states(checkpoint)
        own_stage = stages.pop(min(engine.layout.place.pp, len(stages) - 1))
        stages.insert(0, own_stage)
        optimizer.import_state(stages)
    # A loss scale that the job has changed since is applied, as any other setting is.
    if engine.loss_scale and manifest.loss_scale and manifest.job["train"]["loss_scale"] == job.train.loss_scale:
        engine.loss_scale = LossScale(manifest.loss_scale.value, manifest.loss_scale.quiet_steps)
