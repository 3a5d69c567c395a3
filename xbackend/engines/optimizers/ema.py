"""The exponential moving average (EMA) of the trained weights. Each rank averages its shards of the master weights."""

from collections.abc import Mapping

import torch
from torch import Tensor

from xbackend.job.schema import Ema


def ema_decay(settings: Ema, updates: int) -> float:
    """Return the decay to use after `updates` updates, by the rule of diffusers' EMAModel.

    The average is a copy of the weights until the update after `start_step`. With `warmup`, the decay then rises
    gradually to its setting.
    """
    averaged_updates = updates - settings.start_step - 1
    if averaged_updates <= 0:
        return 0.0
    if not settings.warmup:
        return settings.decay

    warmup_decay = (1 + averaged_updates) / (10 + averaged_updates)
    return min(settings.decay, warmup_decay)


@torch.no_grad()
def update_averages(averages: Mapping[str, Tensor], masters: Mapping[str, Tensor], decay: float) -> None:
    """Move each average towards the master weight of the same name, in place."""
    for name, average in averages.items():
        average.lerp_(masters[name].float(), 1 - decay)
