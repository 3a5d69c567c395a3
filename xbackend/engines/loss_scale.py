"""fp16's dynamic loss scale. Each library has a rule of its own, so one is kept here for all of them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LossScale:
    value: float
    #: Updates since the scale last changed.
    quiet_steps: int = 0

    def after(self, overflowed: bool, window: int) -> "LossScale":
        if overflowed:
            return LossScale(max(self.value / 2, 1.0))
        if self.quiet_steps + 1 >= window:
            return LossScale(self.value * 2)
        return LossScale(self.value, self.quiet_steps + 1)
