"""Selects the engine state that goes into a checkpoint, and restores that state on a resume.

Weights, their moving average (EMA) and AdamW's moments are stored as pieces. A piece is a view of one rank's
rectangular part of a tensor, so it can be loaded in any parallel layout. An `UnshardedOptimizer`, which wraps any other
optimizer, stores its state in one file per pipeline stage instead.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from xbackend.checkpoint.tensors import StoredTensors
from xbackend.engines.base import Engine
from xbackend.engines.loss_scale import LossScale
from xbackend.engines.optimizers.unsharded import UnshardedOptimizer, load_exported_state
from xbackend.job.schema import Job
from xbackend.pieces import MOMENTS, Piece
from xbackend.rundir.manifest import Checkpoint, DamagedCheckpointError

#: What an unsharded optimizer exports for one pipeline stage. "weights" has the state of each parameter by its name,
#: and "shared" has the values of each parameter group. Their contents are up to the optimizer's library.
StageState = dict[str, Any]


def select_pieces_to_save(engine: Engine, job: Job, *, with_moments: bool, with_ema: bool) -> Iterator[Piece]:
    """Return this rank's pieces of the weights, and optionally of their moving average and of Adam's moments.

    The weights that LoRA has frozen are left out, since the run's source has them.
    """
    weights: Iterable[Piece] = engine.pieces("weight")
    if job.lora:
        weights = (piece for piece in weights if not piece.is_frozen)

    groups = [weights]
    if with_ema and job.ema:
        groups.append(engine.pieces("ema"))
    if with_moments:
        groups += [engine.pieces(moment) for moment in MOMENTS]
    return itertools.chain.from_iterable(groups)


def optimizer_file(stage: int) -> str:
    """Return the name of the file that holds an unsharded optimizer's state for one pipeline stage."""
    return f"optimizer-stage-{stage}.pt"


def optimizer_files(stages: int) -> list[str]:
    return [optimizer_file(stage) for stage in range(stages)]


def load_optimizer_states(checkpoint: Checkpoint) -> list[StageState]:
    """Return an unsharded optimizer's stored state for each pipeline stage. Tensors stay on disk until used."""
    try:
        return [load_exported_state(checkpoint.folder / name, mmap=True) for name in optimizer_files(checkpoint.stages)]
    except Exception as error:  # Unpickling damaged bytes can raise any exception.
        raise DamagedCheckpointError(
            checkpoint.folder, f"the optimizer's state cannot be read ({type(error).__name__})"
        ) from None


def restore(checkpoint: Checkpoint, engine: Engine, job: Job) -> None:
    """Load a checkpoint into an engine of any layout. The weights that LoRA has frozen are left as they are."""
    manifest = checkpoint.manifest
    optimizer = engine.optimizer
    stored = StoredTensors(checkpoint.folder)

    with_moments = not isinstance(optimizer, UnshardedOptimizer)
    stored.fill(select_pieces_to_save(engine, job, with_moments=with_moments, with_ema=False))

    # The moving average starts from the restored weights, in case the job has only now asked for one.
    engine.start_average()
    if job.ema and checkpoint.has_average:
        stored.fill(engine.pieces("ema"))

    engine.set_optimizer_steps(manifest.optimizer_steps)
    if isinstance(optimizer, UnshardedOptimizer):
        optimizer.import_state(_move_own_stage_first(load_optimizer_states(checkpoint), engine.layout.coordinates.pp))

    # If the job has changed train.loss_scale since, its new value applies, as that of any other setting does.
    stored_scale = manifest.loss_scale
    if engine.loss_scale and stored_scale and manifest.job["train"]["loss_scale"] == job.train.loss_scale:
        engine.loss_scale = LossScale(stored_scale.value, stored_scale.quiet_steps)


def _move_own_stage_first(states: list[StageState], own_stage: int) -> list[StageState]:
    """Move this rank's stage to the front, or the last stage if the checkpoint has too few.

    `import_state` prefers the first stage's values for the optimizer state that belongs to no single weight.
    """
    index = min(own_stage, len(states) - 1)
    return [states[index], *states[:index], *states[index + 1 :]]
