"""The activation of routed experts: SwiGLU, times each row's routing weight.

Autograd would keep two more tensors of the activations' size for the backward pass. Here they are computed again.
"""

import torch
from torch import Tensor
from torch.nn.functional import silu

from xbackend.libraries.torch_compat import AutogradContext


def weighted_swiglu(gate_and_up: Tensor, factors: Tensor) -> Tensor:
    """Return `silu(gate) * up * factors`, for the two halves of (rows, 2 * width) and factors of shape (rows, 1)."""
    output: Tensor = _WeightedSwiGlu.apply(gate_and_up, factors)  # type: ignore[no-untyped-call]
    return output


class _WeightedSwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: AutogradContext, gate_and_up: Tensor, factors: Tensor) -> Tensor:
        ctx.save_for_backward(gate_and_up, factors)
        gate, up = gate_and_up.chunk(2, dim=1)
        return silu(gate).mul_(up).mul_(factors)

    @staticmethod
    def backward(ctx: AutogradContext, gradient: Tensor) -> tuple[Tensor, Tensor]:
        gate_and_up, factors = ctx.saved_tensors
        gate, up = gate_and_up.chunk(2, dim=1)
        input_gradient = torch.empty_like(gate_and_up)
        gate_gradient, up_gradient = input_gradient.chunk(2, dim=1)

        scratch = silu(gate).mul_(gradient)
        torch.mul(scratch, factors, out=up_gradient)
        factors_gradient = scratch.mul_(up).sum(dim=1, keepdim=True, dtype=torch.float32)

        torch.mul(gradient, up, out=scratch).mul_(factors)
        torch.ops.aten.silu_backward(scratch, gate, grad_input=gate_gradient)
        return input_gradient, factors_gradient.to(factors.dtype)
