"""Routes large fp32 matrix products to oneDNN on processors where it is faster than MKL.

torch ships oneDNN, but uses it only for 16-bit products. fp32 goes to MKL, which does not use AVX-512 on AMD
processors. The CPU backend runs each update inside `use_onednn_matmul` if `is_onednn_faster()`. The kernels are
replaced in torch's dispatcher, so that the change covers every engine's layers and their backward passes.
"""

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from xbackend.libraries.torch_compat import DispatchKeySet, has_onednn_linear, onednn_linear

#: Below these sizes, the call and the packing of an operand cost more than oneDNN saves.
_MIN_MULTIPLICATIONS = 1 << 22
_MIN_SIDE = 16
#: Below this many elements in each group's weight, a loop in Python costs more than oneDNN saves.
_MIN_GROUP_WEIGHT_ELEMENTS = 1 << 14
#: A product is added to a tensor in chunks of this many elements, so that no second tensor of its size is made.
_CHUNK_ELEMENTS = 1 << 20

#: A replacement for one of torch's kernels. It returns None for a call that it leaves to torch.
_Replacement = Callable[..., Tensor | None]


class _ThreadState(threading.local):
    uses_onednn = False


_thread = _ThreadState()


@functools.cache
def is_onednn_faster() -> bool:
    """Return whether this is an AMD processor with AVX-512, and torch has oneDNN's linear operator.

    The choice is not made by a benchmark, because a resumed run must choose the same kernels to get the same rounding.
    """
    if torch.backends.cpu.get_cpu_capability() != "AVX512" or not has_onednn_linear():
        return False
    try:
        return "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
    except OSError:
        return False


@contextlib.contextmanager
def use_onednn_matmul() -> Iterator[None]:
    """Send this thread's large fp32 products to oneDNN. On a CPU, the backward pass runs on the same thread."""
    _register_kernels()
    previous = _thread.uses_onednn
    _thread.uses_onednn = True
    try:
        yield
    finally:
        _thread.uses_onednn = previous


def takes_grouped_products(dtype: torch.dtype, weight_elements: int) -> bool:
    """Return whether oneDNN should compute this thread's grouped products, with weights of that size for each group."""
    return _thread.uses_onednn and dtype == torch.float32 and weight_elements >= _MIN_GROUP_WEIGHT_ELEMENTS


def _is_large_fp32_matmul(left: Tensor, right: Tensor) -> bool:
    """Return whether `left @ right` is a valid product of two fp32 matrices that is large enough to gain."""
    if left.ndim != 2 or right.ndim != 2:
        return False
    if left.dtype != torch.float32 or right.dtype != torch.float32:
        return False
    rows, inner = left.shape
    right_rows, columns = right.shape
    is_large = rows * inner * columns >= _MIN_MULTIPLICATIONS and min(rows, inner, columns) >= _MIN_SIDE
    return is_large and inner == right_rows


def multiply(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `left @ right + bias` with oneDNN."""
    weight = right.t()
    # oneDNN is fast for a contiguous weight and for the transpose of one. Other strides get its reference kernel.
    if not right.is_contiguous():
        weight = weight.contiguous()
    return onednn_linear(left, weight, bias)


def _mm(left: Tensor, right: Tensor) -> Tensor | None:
    """Replace `aten::mm`."""
    if not _is_large_fp32_matmul(left, right):
        return None
    return multiply(left, right)


def _addmm(bias: Tensor, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1) -> Tensor | None:
    """Replace `aten::addmm`, where it is a linear layer with a bias."""
    if beta != 1 or alpha != 1 or not _is_large_fp32_matmul(left, right):
        return None
    if bias.shape != right.shape[1:] or bias.dtype != right.dtype:
        return None
    return multiply(left, right, bias.contiguous())


def _addmm_(total: Tensor, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1) -> Tensor | None:
    """Replace `aten::addmm_`, where it adds a product to a matrix such as an accumulated gradient."""
    if beta != 1 or not _is_large_fp32_matmul(left, right):
        return None
    if total.shape != (left.shape[0], right.shape[1]) or total.dtype != right.dtype:
        return None

    rows_per_chunk = max(_CHUNK_ELEMENTS // total.shape[1], _MIN_SIDE)
    for total_rows, left_rows in zip(total.split(rows_per_chunk), left.split(rows_per_chunk), strict=True):
        total_rows.add_(multiply(left_rows, right), alpha=alpha)
    return total


def _make_kernel_with_fallback(name: str, replacement: _Replacement) -> Callable[..., object]:
    """Return a kernel for `aten::name` that tries the replacement inside `use_onednn_matmul`, and else runs torch's."""
    stock = torch.library.get_kernel(f"aten::{name}", "CPU")

    def kernel(keys: DispatchKeySet, /, *args: object, **kwargs: object) -> object:
        if _thread.uses_onednn:
            output = replacement(*args, **kwargs)
            if output is not None:
                return output
        return stock.call_boxed(keys, *args, **kwargs)

    return kernel


@functools.cache
def _register_kernels() -> torch.library.Library:
    """Register the replacement kernels, once. They last as long as the returned library, which the cache keeps."""
    library = torch.library.Library("aten", "IMPL")
    replacements: dict[str, _Replacement] = {"mm": _mm, "addmm": _addmm, "addmm_": _addmm_}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name, replacement in replacements.items():
            library.impl(name, _make_kernel_with_fallback(name, replacement), "CPU", with_keyset=True)
    return library
