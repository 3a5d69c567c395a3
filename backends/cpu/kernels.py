"""RMSNorm, SwiGLU and rotary positions in fewer passes over memory than autograd's, and with less kept for backward."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from xbackend.fused import FusedKernels


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
        scale: Tensor = norm.square_().div_(x.shape[-1]).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).to(x.dtype).mul_(weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weight, scale = ctx.saved_tensors
        products, factors = (gradient.float() * x).reshape(-1, len(weight)), weight.float()
        of_weight = (scale.reshape(-1) @ products).to(weight.dtype) if ctx.needs_input_grad[1] else None
        along = (products @ factors).view(scale.shape) * scale.square() / len(weight)
        return (gradient * factors).addcmul_(x, along, value=-1).mul_(scale).to(x.dtype), of_weight, None


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return torch.nn.functional.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        of_gate = gradient * up
        torch.ops.aten.silu_backward(of_gate, gate, grad_input=of_gate)
        return of_gate, torch.nn.functional.silu(gate).mul_(gradient)


class _Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        first, second = sin.chunk(2, -1)
        return _turned(x, cos, -first, second)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        first, second = sin.chunk(2, -1)
        return _turned(gradient, cos, second, -first), None, None


def _turned(x: Tensor, cos: Tensor, *sines: Tensor) -> Tensor:
    result = x * cos
    for half, other, sin in zip(result.chunk(2, -1), x.chunk(2, -1)[::-1], sines, strict=True):
        half.addcmul_(other, sin)
    return result


def _for_plain_tensors(function: Callable[..., Tensor]) -> Callable[..., Tensor | None]:
    def kernel(x: Tensor, *others: Any) -> Tensor | None:
        tensors = (x, *(other for other in others if isinstance(other, Tensor)))
        is_plain = all(type(t) in (Tensor, torch.nn.Parameter) and t.dtype == x.dtype for t in tensors)
        return function(x, *others) if is_plain else None

    return kernel


KERNELS = FusedKernels(*map(_for_plain_tensors, (_RmsNorm.apply, _SwiGlu.apply, _Rotary.apply)))
