"""Computes each update's learning rate from the job's `[schedule]` table: a warm-up, then a constant or a decay."""

import math
from collections.abc import Callable

from xbackend.job.schema import Schedule

#: For each `schedule.kind`, maps the decay's progress (0 to 1) to the remaining fraction of `peak - min_lr` (1 to 0).
_DECAYS: dict[str, Callable[[float], float]] = {
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
}


def with_decay_in_steps(schedule: Schedule, steps_per_epoch: float, steps: int) -> Schedule:
    """Return the schedule with `decay_epochs` turned into `decay_steps`, for a run of `steps` updates.

    `decay_epochs` counts from the end of the warm-up, whereas `decay_steps` is the update at which the decay ends.
    """
    if schedule.decay_epochs is None:
        return schedule

    decay_end = round(_warmup_steps(schedule, steps) + schedule.decay_epochs * steps_per_epoch)
    return schedule.model_copy(update={"decay_steps": max(decay_end, 1), "decay_epochs": None})


def learning_rate(schedule: Schedule, peak: float, step: int, steps: int) -> float:
    """Return the learning rate for update `step`, counted from 1, in a run of `steps` updates.

    The rate rises to `peak` over the warm-up, and then decays to `schedule.min_lr`. By default the first update of a
    warm-up has a rate of 0, as in Megatron and transformers.

    For example, with a peak of 1, a linear warm-up of 2 updates and a linear decay to 0, a run of 6 updates gets the
    rates 0, 0.5, 1, 0.75, 0.5 and 0.25.
    """
    # The offset reproduces other trainers, whose schedules run ahead of their updates or behind them.
    steps_done = step - 1 + schedule.offset
    warmup_steps = _warmup_steps(schedule, steps)

    if steps_done < warmup_steps:
        return _warmup_rate(schedule, peak, steps_done=steps_done, warmup_steps=warmup_steps)
    if schedule.kind == "constant":
        return peak

    decay_end = schedule.decay_steps or steps
    decay_length = max(1, decay_end - warmup_steps)
    progress = min(1.0, (steps_done - warmup_steps) / decay_length)
    share_left = _DECAYS[schedule.kind](progress)
    return schedule.min_lr + (peak - schedule.min_lr) * share_left


def _warmup_steps(schedule: Schedule, steps: int) -> float:
    """Return the length of the warm-up in updates. A length that comes from `warmup_ratio` may be fractional."""
    if schedule.warmup_steps:
        return schedule.warmup_steps

    length = (schedule.warmup_ratio or 0) * steps
    if schedule.round_warmup:
        return math.ceil(length)
    return length


def _warmup_rate(schedule: Schedule, peak: float, *, steps_done: float, warmup_steps: float) -> float:
    """Return the rate within the warm-up, which rises from the share `schedule.warmup_start` of `peak` to `peak`."""
    start_rate = peak * schedule.warmup_start
    if steps_done < 0:
        return start_rate

    rise = peak * (1 - schedule.warmup_start)
    if schedule.warmup_kind == "log":
        return start_rate + rise * math.log(steps_done + 1) / math.log(max(warmup_steps, 2))
    return start_rate + rise * steps_done / warmup_steps
