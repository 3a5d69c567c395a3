"""The learning rate of each update."""

import math
from collections.abc import Callable

from xbackend.job.schema import Schedule

#: What is left of the way from the peak down to `min_lr`, by how far the decay has come.
_DECAYS: dict[str, Callable[[float], float]] = {
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
}


def learning_rate(schedule: Schedule, peak: float, step: int, steps: int) -> float:
    """For update `step` (from 1) of `steps`. As in Megatron and transformers, a warm-up starts from 0."""
    done = step - 1
    warmup = schedule.warmup_steps or math.ceil((schedule.warmup_ratio or 0) * steps)
    if done < warmup:
        return peak * done / warmup
    if schedule.kind == "constant":
        return peak
    progress = min(1.0, (done - warmup) / max(1, (schedule.decay_steps or steps) - warmup))
    return schedule.min_lr + (peak - schedule.min_lr) * _DECAYS[schedule.kind](progress)
