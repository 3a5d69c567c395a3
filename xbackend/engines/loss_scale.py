"""The dynamic loss scale of fp16 training. The libraries' own rules differ, so every engine follows this one."""

from dataclasses import dataclass

_SMALLEST_SCALE = 1.0


@dataclass(frozen=True)
class LossScale:
    """The factor by which the loss is multiplied, so that small gradients do not underflow."""

    value: float
    #: The number of consecutive updates without an overflow since the scale last changed.
    quiet_steps: int = 0

    def after_update(self, *, overflowed: bool, window: int) -> "LossScale":
        """Return the next scale: halved after an overflow, but not below 1, and doubled after `window` good updates."""
        if overflowed:
            return LossScale(max(self.value / 2, _SMALLEST_SCALE))

        quiet_steps = self.quiet_steps + 1
        if quiet_steps >= window:
            return LossScale(self.value * 2)
        return LossScale(self.value, quiet_steps)
