"""Decides whether a periodic action, such as an evaluation or a checkpoint, is due after an update."""

from typing import Protocol

from xbackend.rundir.manifest import Position


class Interval(Protocol):
    """A job's table that says how often something happens, such as `[eval]`. None or 0 turns a trigger off."""

    @property
    def every_steps(self) -> int | None: ...

    @property
    def every_epochs(self) -> float | None: ...


def is_due(interval: Interval, position: Position, global_batch_size: int, samples_per_epoch: int) -> bool:
    """Return whether either of the interval's triggers fired during the update that ended at `position`.

    `position` has the number of updates (`step`) and of samples so far. `every_steps` fires when it divides `step`.
    `every_epochs` fires when the update's samples reach or cross a multiple of that many epochs: with 10 samples per
    epoch, batches of 4 and `every_epochs = 1`, that is in updates 3, 5, 8 and 10.
    """
    if interval.every_steps and position.step % interval.every_steps == 0:
        return True
    if not interval.every_epochs:
        return False

    period = interval.every_epochs * samples_per_epoch
    return _count_periods(position.samples - global_batch_size, period) < _count_periods(position.samples, period)


def _count_periods(samples: int, period: float) -> int:
    """Return the number of complete periods in `samples`.

    The quotient is rounded first, so that floating-point error cannot turn an exact multiple into one period fewer.
    """
    return int(round(samples / period, 9))
