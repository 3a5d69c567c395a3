"""torch's fused AdamW as the engines use it, and the helpers that its parameter groups and state need.

A master weight is the copy of a weight that the optimizer updates. Under ZeRO it may be a flat shard.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from xbackend.job.optimizer import adamw_arguments
from xbackend.job.schema import Optimizer
from xbackend.libraries.torch_compat import foreach_multiply


class AdamW(torch.optim.AdamW):
    """An AdamW whose `step` clips or skips as the engine has decided, even when a library is the one to call it."""

    #: The next step multiplies the gradients by this. None skips the step.
    gradient_factor: float | None = 1.0

    def __init__(self, masters: Sequence[Tensor], dimensions: Sequence[int], settings: Optimizer) -> None:
        """Group the master weights by their weight decay.

        `dimensions` has each weight's original `ndim`. It is passed separately because ZeRO 3 flattens the weights.
        """
        masters_by_decay: dict[float, list[Tensor]] = {}
        for master, weight_dimensions in zip(masters, dimensions, strict=True):
            decay = settings.weight_decay if is_decayed(weight_dimensions, settings) else 0.0
            masters_by_decay.setdefault(decay, []).append(master)

        groups = [{"params": members, "weight_decay": decay} for decay, members in masters_by_decay.items()]
        betas, eps = adamw_arguments(settings)
        super().__init__(groups, lr=settings.lr, betas=betas, eps=eps, fused=True)

    def step(self, closure: Any = None) -> Any:
        if self.gradient_factor is None:
            return
        scale_gradients(list_parameters(self), self.gradient_factor)
        super().step()


def is_decayed(dimensions: int, settings: Optimizer) -> bool:
    """Return whether weight decay applies to a weight. Biases and the gains of norms are exempt by default."""
    return dimensions >= 2 or settings.decay_1d


def list_parameters(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    """Return the tensors of all of an optimizer's parameter groups."""
    parameters = []
    for group in optimizer.param_groups:
        parameters.extend(group["params"])
    return parameters


def scale_gradients(masters: Iterable[Tensor], factor: float) -> None:
    """Multiply the gradients of the master weights by `factor`, in place."""
    gradients = [master.grad for master in masters if master.grad is not None]
    if gradients and factor != 1:
        foreach_multiply(gradients, factor)


def allocate_adam_state(optimizer: torch.optim.Optimizer, masters: Iterable[Tensor]) -> None:
    """Allocate the moments now, and not in the first step.

    A checkpoint can then fill them, and they do not fragment memory by landing between activations.
    """
    for master in masters:
        optimizer.state[master] = {
            "step": torch.zeros((), dtype=torch.float32, device=master.device),
            "exp_avg": torch.zeros_like(master),
            "exp_avg_sq": torch.zeros_like(master),
        }
