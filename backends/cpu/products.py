"""Large fp32 matrix products by oneDNN, which torch carries but uses only for 16-bit ones.

torch gives fp32 to MKL, which uses no AVX-512 on AMD's processors. The kernels are replaced in torch's dispatcher,
since every engine's layers, and their backward passes, end there.
"""

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

#: In multiplications. Below it, the call and the packing of an operand cost more than they save.
_LEAST_WORK, _LEAST_SIDE = 1 << 22, 16
#: A product is added to a tensor in pieces of this many elements, so that there is no second one of its size.
_PIECE = 1 << 20
_thread = threading.local()


@functools.cache
def is_faster() -> bool:
    """By the processor, and never by timing: a resumed run must round as the first one did."""
    if torch.backends.cpu.get_cpu_capability() != "AVX512" or not hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        return False
    with contextlib.suppress(OSError):
        return "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
    return False


@contextlib.contextmanager
def through_onednn() -> Iterator[None]:
    """For this thread, on which a CPU's backward pass runs too."""
    _replace_kernels()
    was_on, _thread.is_on = getattr(_thread, "is_on", False), True
    try:
        yield
    finally:
        _thread.is_on = was_on


def _suits(left: Tensor, right: Tensor) -> bool:
    return (
        left.ndim == right.ndim == 2
        and left.numel() * right.shape[1] >= _LEAST_WORK
        and min(*left.shape, right.shape[1]) >= _LEAST_SIDE
        and left.shape[1] == len(right)
        and left.dtype == right.dtype == torch.float32
    )


def _product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    # For any other strides, oneDNN has only its reference kernel.
    weight = right.t() if right.is_contiguous() else right.t().contiguous()
    result: Tensor = torch.ops.mkldnn._linear_pointwise(left, weight, bias, "none", [], "")
    return result


def _mm(left: Tensor, right: Tensor) -> Tensor | None:
    return _product(left, right) if _suits(left, right) else None


def _addmm(bias: Tensor, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1) -> Tensor | None:
    if beta == alpha == 1 and _suits(left, right) and (bias.shape, bias.dtype) == (right.shape[1:], right.dtype):
        return _product(left, right, bias.contiguous())
    return None


def _addmm_(total: Tensor, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1) -> Tensor | None:
    if beta != 1 or not _suits(left, right) or (*total.shape, total.dtype) != (len(left), right.shape[1], right.dtype):
        return None
    rows = max(_PIECE // total.shape[1], _LEAST_SIDE)
    for piece, part in zip(total.split(rows), left.split(rows), strict=True):
        piece.add_(_product(part, right), alpha=alpha)
    return total


def _or_stock(ours: Callable[..., Tensor | None], stock: Any, keys: Any, /, *args: Any, **options: Any) -> Any:
    result = ours(*args, **options) if getattr(_thread, "is_on", False) else None
    return stock.call_boxed(keys, *args, **options) if result is None else result


@functools.cache
def _replace_kernels() -> object:
    """They stay for as long as what this returns."""
    library: Any = torch.library.Library("aten", "IMPL")
    kernels: dict[str, Callable[..., Tensor | None]] = {"mm": _mm, "addmm": _addmm, "addmm_": _addmm_}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name, ours in kernels.items():
            stock = torch.library.get_kernel(f"aten::{name}", "CPU")
            library.impl(name, functools.partial(_or_stock, ours, stock), "CPU", with_keyset=True)
    return library
