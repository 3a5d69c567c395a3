"""When something that recurs by updates or by epochs is due."""

from typing import Protocol

from xbackend.rundir.manifest import Position


class Interval(Protocol):
    """A job's table that says how often something happens, such as `[eval]` or `[checkpoint]`."""

    @property
    def every_steps(self) -> int | None: ...

    @property
    def every_epochs(self) -> float | None: ...


def is_due(interval: Interval, position: Position, global_batch_size: int, samples_per_epoch: int) -> bool:
    """Return whether the interval came round during the update that ended at `position`."""
    if interval.every_steps and position.step % interval.every_steps == 0:
        return True
    if not interval.every_epochs:
        return False

    period = interval.every_epochs * samples_per_epoch
    return _whole_periods(position.samples - global_batch_size, period) < _whole_periods(position.samples, period)


def _whole_periods(samples: int, period: float) -> int:
    """Without the rounding, 3 samples would fall a shade short of 0.1 epochs of 30."""
    return int(round(samples / period, 9))
