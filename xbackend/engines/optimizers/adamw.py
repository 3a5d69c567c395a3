"""torch's AdamW, as every engine uses it."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from xbackend.job.optimizer import adamw_arguments
from xbackend.job.schema import Optimizer


class AdamW(torch.optim.AdamW):
    """Takes clipping and skipping from the engine, also where a library calls `step` on its own."""

    #: What the next step multiplies the gradients by. None skips it.
    gradient_factor: float | None = 1.0

    def __init__(self, masters: Iterable[tuple[Tensor, int]], settings: Optimizer) -> None:
        """Each master comes with the number of dimensions that its parameter has upstream."""
        by_decay: dict[float, list[Tensor]] = {}
        for master, dimensions in masters:
            by_decay.setdefault(settings.weight_decay * is_decayed(dimensions, settings), []).append(master)
        groups = [{"params": params, "weight_decay": decay} for decay, params in by_decay.items()]
        super().__init__(groups, settings.lr, *adamw_arguments(settings), fused=True)

    def step(self, closure: Any = None) -> Any:
        if self.gradient_factor is not None:
            scale_gradients((p for group in self.param_groups for p in group["params"]), self.gradient_factor)
            super().step()


def is_decayed(dimensions: int, settings: Optimizer) -> bool:
    return dimensions >= 2 or settings.decay_1d


def scale_gradients(masters: Iterable[Tensor], factor: float) -> None:
    gradients = [master.grad for master in masters if master.grad is not None]
    if gradients and factor != 1:
        torch._foreach_mul_(gradients, factor)


def create_state(optimizer: torch.optim.Optimizer, masters: Iterable[Tensor]) -> None:
    """Make the moments now, so that a checkpoint can fill them and they do not land between activations."""
    for master in masters:
        optimizer.state[master] = {
            "step": torch.zeros((), dtype=torch.float32, device=master.device),
            "exp_avg": torch.zeros_like(master),
            "exp_avg_sq": torch.zeros_like(master),
        }
