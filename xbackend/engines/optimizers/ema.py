"""The moving average of the trained weights. A rank averages the masters that it owns."""

from collections.abc import Mapping

import torch
from torch import Tensor

from xbackend.job.schema import Ema


def decay_at(settings: Ema, updates: int) -> float:
    """diffusers' rule: the average is a copy up to the update after `start_step`, and then slows down."""
    since = updates - settings.start_step - 1
    if since <= 0:
        return 0.0
    return min(settings.decay, (1 + since) / (10 + since)) if settings.warmup else settings.decay


@torch.no_grad()
def move_averages(averages: Mapping[str, Tensor], masters: Mapping[str, Tensor], decay: float) -> None:
    for name, average in averages.items():
        average.lerp_(masters[name].float(), 1 - decay)
