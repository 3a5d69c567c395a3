"""An RMS norm over features that tensor parallelism has split."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn


class SplitRmsNorm(nn.Module):
    def __init__(self, features: int, eps: float, group: dist.ProcessGroup) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(features // group.size()))
        self._features, self._eps, self._group = features, eps, group

    def forward(self, x: Tensor) -> Tensor:
        exact = x.float()
        mean_square = _sum(exact.square().sum(-1, keepdim=True), self._group) / self._features
        return (exact * torch.rsqrt(mean_square + self._eps) * self.weight).to(x.dtype)


class _Sum(torch.autograd.Function):
    """Every rank uses the sum for other features, so its gradient is summed too."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group, total = group, x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _sum(gradient, ctx.group), None


_sum: Callable[..., Tensor] = _Sum.apply
