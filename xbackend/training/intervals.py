"""When something that recurs by updates or by epochs is due."""

from typing import Protocol

from xbackend.rundir.manifest import Position


class Recurring(Protocol):
    @property
    def every_steps(self) -> int | None: ...

    @property
    def every_epochs(self) -> float | None: ...


def is_due(every: Recurring, position: Position, batch: int, samples_per_epoch: int) -> bool:
    """After the update that ended at `position`."""
    if every.every_steps and position.step % every.every_steps == 0:
        return True
    if not every.every_epochs:
        return False
    period = every.every_epochs * samples_per_epoch
    return int(round((position.samples - batch) / period, 9)) < int(round(position.samples / period, 9))
