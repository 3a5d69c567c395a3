"""RMSNorm, SwiGLU and rotary embeddings for the CPU.

They make fewer passes over memory than the stock modules do under autograd, and keep less for the backward pass.

The CPU backend offers them as `KERNELS`. A kernel that returns None makes the caller fall back to the stock module.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import silu

from xbackend.fused import FusedKernels
from xbackend.libraries.torch_compat import AutogradContext

from .grouped import GROUPED_KERNELS


class _RmsNorm(torch.autograd.Function):
    """Computes `hidden * inverse_rms * weight` over the last dimension, with the statistic in fp32."""

    @staticmethod
    def forward(ctx: AutogradContext, hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
        norm: Tensor = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True, dtype=torch.float32)
        mean_square = norm.square_().div_(hidden.shape[-1])
        inverse_rms = mean_square.add_(eps).rsqrt_()
        ctx.save_for_backward(hidden, weight, inverse_rms)

        normalized = (hidden * inverse_rms).to(hidden.dtype)
        return normalized.mul_(weight)

    @staticmethod
    def backward(ctx: AutogradContext, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        hidden, weight, inverse_rms = ctx.saved_tensors
        width = len(weight)
        # Both gradients are sums over these products, which are (tokens, width).
        products = (gradient.float() * hidden).reshape(-1, width)
        weight_fp32 = weight.float()

        weight_gradient = None
        if ctx.needs_input_grad[1]:
            weight_gradient = (inverse_rms.reshape(-1) @ products).to(weight.dtype)

        # Scaling a token does not change its norm, so the gradient loses its component along the token.
        dot_products = (products @ weight_fp32).view(inverse_rms.shape)
        along_token = dot_products * inverse_rms.square() / width
        hidden_gradient = gradient * weight_fp32
        hidden_gradient.addcmul_(hidden, along_token, value=-1)
        hidden_gradient.mul_(inverse_rms)
        return hidden_gradient.to(hidden.dtype), weight_gradient, None


class _SwiGlu(torch.autograd.Function):
    """Computes `silu(gate) * up`. The backward pass computes the activation again in place of keeping it."""

    @staticmethod
    def forward(ctx: AutogradContext, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: AutogradContext, gradient: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        gate_gradient = gradient * up
        torch.ops.aten.silu_backward(gate_gradient, gate, grad_input=gate_gradient)
        up_gradient = silu(gate).mul_(gradient)
        return gate_gradient, up_gradient


class _Rotary(torch.autograd.Function):
    """Rotates (batch, heads, sequence, head size). The backward pass is the opposite rotation."""

    @staticmethod
    def forward(ctx: AutogradContext, states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        first_sin, second_sin = sin.chunk(2, dim=-1)
        return _mix_halves(states, cos, into_first=-first_sin, into_second=second_sin)

    @staticmethod
    def backward(ctx: AutogradContext, gradient: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        first_sin, second_sin = sin.chunk(2, dim=-1)
        return _mix_halves(gradient, cos, into_first=second_sin, into_second=-first_sin), None, None


def _mix_halves(states: Tensor, cos: Tensor, *, into_first: Tensor, into_second: Tensor) -> Tensor:
    """Return `states * cos + cat(second * into_first, first * into_second)`.

    `first` and `second` are the two halves of the last dimension of `states`.
    """
    output = states * cos
    first_output, second_output = output.chunk(2, dim=-1)
    first, second = states.chunk(2, dim=-1)
    first_output.addcmul_(second, into_first)
    second_output.addcmul_(first, into_second)
    return output


def _restrict_to_plain_tensors(function: Callable[..., Tensor]) -> Callable[..., Tensor | None]:
    """Wrap a kernel so that it returns None for tensor subclasses, such as DTensor, and for mixed types."""

    def kernel(first: Tensor, *others: object) -> Tensor | None:
        for argument in (first, *others):
            if not isinstance(argument, Tensor):
                continue
            if type(argument) not in (Tensor, torch.nn.Parameter) or argument.dtype != first.dtype:
                return None
        return function(first, *others)

    return kernel


KERNELS = FusedKernels(
    rms_norm=_restrict_to_plain_tensors(_RmsNorm.apply),
    swiglu=_restrict_to_plain_tensors(_SwiGlu.apply),
    rotary=_restrict_to_plain_tensors(_Rotary.apply),
    grouped=GROUPED_KERNELS,
)
