"""The exponential moving average (EMA) of the trained weights, which a job's `[ema]` table turns on.

The engine calls these functions after every update that it applies. Each rank averages only its own shards of the
master weights, which are the copies that the optimizer updates.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from xbackend.job.schema import Ema


def compute_ema_decay(settings: Ema, updates: int) -> float:
    """Return the share of the old average to keep after update number `updates`.

    Updates count from 1, and skipped ones do not count. With `n = updates - settings.start_step - 1`, the decay is:

    - 0 while `n <= 0`. The average is thus a copy of the weights up to and including update `start_step + 1`, and
      update `start_step + 2` is the first to be blended in.
    - Then `min(settings.decay, (1 + n) / (10 + n))` if `settings.warmup` is true. With `start_step = 0`, updates 1, 2
      and 3 get 0, 2/11 and 3/12.
    - Then `settings.decay` if `settings.warmup` is false.

    `warmup = true` matches diffusers' `EMAModel` with its default, `use_ema_warmup=False`, which ramps the decay up in
    spite of that name. The power law of diffusers' `use_ema_warmup=True` is not implemented here.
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
    """Set each average to `decay * average + (1 - decay) * master`, in place. Tensors are paired by name.

    The averages must be fp32: each master is converted to fp32, and `lerp_` needs both in one dtype. In half precision,
    a step of `1 - decay` would also be mostly lost to rounding. The masters may have any floating-point dtype.
    """
    for name, average in averages.items():
        average.lerp_(masters[name].float(), 1 - decay)
