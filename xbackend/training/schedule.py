"""The learning rate of each update."""

import math
from collections.abc import Callable

from xbackend.job.schema import Schedule

#: What is left of the way from the peak down to `min_lr`, by how far the decay has come.
_DECAYS: dict[str, Callable[[float], float]] = {
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
}


def with_decay_in_steps(schedule: Schedule, steps_per_epoch: float, steps: int) -> Schedule:
    """`decay_epochs` as the update at which the decay ends. It starts when the warm-up is over."""
    if schedule.decay_epochs is None:
        return schedule
    end = round(_warmup_steps(schedule, steps) + schedule.decay_epochs * steps_per_epoch)
    return schedule.model_copy(update={"decay_steps": max(end, 1), "decay_epochs": None})


def _warmup_steps(schedule: Schedule, steps: int) -> float:
    share = (schedule.warmup_ratio or 0) * steps
    return schedule.warmup_steps or (math.ceil(share) if schedule.round_warmup else share)


def learning_rate(schedule: Schedule, peak: float, step: int, steps: int) -> float:
    """For update `step` (from 1) of `steps`. By default a warm-up starts from 0, as in Megatron and transformers."""
    done = step - 1 + schedule.offset
    warmup = _warmup_steps(schedule, steps)
    if done < 0:
        return peak * schedule.warmup_start
    if done < warmup:
        part, whole = (
            (math.log(done + 1), math.log(max(warmup, 2))) if schedule.warmup_kind == "log" else (done, warmup)
        )
        return peak * schedule.warmup_start + peak * (1 - schedule.warmup_start) * part / whole
    if schedule.kind == "constant":
        return peak
    progress = min(1.0, (done - warmup) / max(1, (schedule.decay_steps or steps) - warmup))
    return schedule.min_lr + (peak - schedule.min_lr) * _DECAYS[schedule.kind](progress)
