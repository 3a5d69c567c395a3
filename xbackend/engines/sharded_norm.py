"""An RMS norm over features that tensor parallelism has sharded.

Sharding substitutes it for a norm that spans all of a column-parallel layer's output, such as a query norm over all
attention heads together.
"""

import torch
import torch.distributed as dist
from torch import Tensor, nn

from xbackend.libraries.torch_compat import AutogradContext


class ShardedRmsNorm(nn.Module):
    """Normalises this rank's features by the root mean square of all `features`, over the ranks of `group`."""

    def __init__(self, features: int, eps: float, group: dist.ProcessGroup) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(features // group.size()))
        self._features = features
        self._eps = eps
        self._group = group

    def forward(self, hidden: Tensor) -> Tensor:
        """Normalise `hidden`, of shape (..., features / ranks). The arithmetic is in fp32."""
        hidden_fp32 = hidden.float()
        local_square_sum = hidden_fp32.square().sum(-1, keepdim=True)
        mean_square = _sum_over_ranks(local_square_sum, self._group) / self._features

        normalised = hidden_fp32 * torch.rsqrt(mean_square + self._eps)
        return (normalised * self.weight).to(hidden.dtype)


def _sum_over_ranks(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    total: Tensor = _AllReduce.apply(tensor, group)  # type: ignore[no-untyped-call]
    return total


class _AllReduce(torch.autograd.Function):
    """A sum over the ranks. Each rank uses the sum for different features, so the gradient is summed too."""

    @staticmethod
    def forward(ctx: AutogradContext, tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: AutogradContext, gradient: Tensor) -> tuple[Tensor, None]:
        return _sum_over_ranks(gradient, ctx.group), None
