"""Loads as much of a run's starting model as training or an evaluation needs."""

from collections.abc import Callable

from xbackend.engines.base import Engine
from xbackend.family import Family
from xbackend.runplan import Setup
from xbackend.training.score_cache import StartingScores
from xbackend.training.setup import load_starting_weights


def load_starting_model(
    engine: Engine,
    setup: Setup,
    *,
    family: Family,
    scores: StartingScores,
    has_checkpoint: bool,
    report_progress: Callable[[], None],
) -> None:
    """Give the engine the job's starting weights, and compute those of their `scores` that are not in the cache.

    With `has_checkpoint`, the caller goes on to load a checkpoint and to call `engine.weights_changed`. The weights
    that the checkpoint replaces are then loaded only if scores are missing.
    """
    if not has_checkpoint or not scores.is_complete:
        load_starting_weights(engine, setup, family)
        engine.weights_changed()
        scores.compute(engine, report_progress)
    elif setup.model.lora:
        # A LoRA run's checkpoint holds only what is trained.
        load_starting_weights(engine, setup, family, only_frozen=True)
