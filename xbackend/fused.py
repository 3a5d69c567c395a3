"""A platform's fused kernels, and putting them into the modules of one stock model. No class or library is patched."""

import inspect
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn


@dataclass(frozen=True)
class FusedKernels:
    """None where the platform has none. A kernel returns None for inputs that its contract does not cover."""

    #: (x, weight, eps), over the last dimension.
    rms_norm: Callable[[Tensor, Tensor, float], Tensor | None] | None = None
    #: (gate, up) -> silu(gate) * up.
    swiglu: Callable[[Tensor, Tensor], Tensor | None] | None = None
    #: (x, cos, sin): (batch, heads, sequence, head size), and tables of (1, 1, sequence, head size). It pairs each
    #: feature with the one half a head away.
    rotary: Callable[[Tensor, Tensor, Tensor], Tensor | None] | None = None


def fuse_rms_norm(norm: Any, eps: float, kernels: FusedKernels) -> None:
    if (kernel := kernels.rms_norm) is None:
        return
    stock: Callable[[Tensor], Tensor] = norm.forward

    def forward(x: Tensor) -> Tensor:
        return stock(x) if (result := kernel(x, norm.weight, eps)) is None else result

    norm.forward = forward


def fuse_swiglu(mlp: Any, gate: str, up: str, down: str, kernels: FusedKernels) -> None:
    """For a module that computes `down(silu(gate(x)) * up(x))` with its layers of these names."""
    if (kernel := kernels.swiglu) is None:
        return

    def forward(x: Tensor) -> Any:
        gates, ups = getattr(mlp, gate)(x), getattr(mlp, up)(x)
        result = kernel(gates, ups)
        return getattr(mlp, down)(nn.functional.silu(gates) * ups if result is None else result)

    mlp.forward = forward


def fuse_rotary(attention: Any, kernels: FusedKernels) -> None:
    """For transformers' attention. Its own `forward` runs, but finds another `apply_rotary_pos_emb`."""
    if (kernel := kernels.rotary) is None:
        return
    forward = inspect.unwrap(type(attention).forward)
    stock = forward.__globals__["apply_rotary_pos_emb"]

    def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> Any:
        turned = [kernel(x, cos.unsqueeze(1), sin.unsqueeze(1)) for x in (query, key)]
        return stock(query, key, cos, sin) if any(x is None for x in turned) else turned

    names = forward.__globals__ | {"apply_rotary_pos_emb": rotate}
    copy = types.FunctionType(forward.__code__, names, forward.__name__, forward.__defaults__, forward.__closure__)
    copy.__kwdefaults__ = forward.__kwdefaults__
    attention.forward = types.MethodType(copy, attention)
