"""What an NPU refuses to compute, or computes worse without a word."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

REFUSED_DTYPES = {
    torch.float64: "which an NPU turns into float32, or leaves to its slow AI CPU",
    **dict.fromkeys((torch.complex32, torch.complex64, torch.complex128), "which few operators of an NPU take"),
}
REFUSED_OPERATORS = {
    "_fused_adam_": "falls back to the host. Only AdamW has a fused kernel",
    "_scaled_mm": "needs float8 arithmetic, which only the Ascend 950 has",
}


class Refused(RuntimeError):
    """Its traceback shows the call."""


def require(holds: bool, rule: str) -> None:
    if not holds:
        raise Refused(f"on Ascend: {rule}")


@contextlib.contextmanager
def rules_of_a_step() -> Iterator[None]:
    """Every tensor that this thread makes meanwhile counts as the device's."""
    with _Types(), _Attention():  # type: ignore[no-untyped-call]
        yield


class _Types(TorchDispatchMode):
    """Below autograd, so that it sees the backward pass too."""

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # DTensor goes first, and comes back with plain tensors.
        if reason := REFUSED_OPERATORS.get(operator._opname):
            require(False, f"{operator} {reason}")
        result = operator(*args, **kwargs or {})
        for x in (*args, *(result if isinstance(result, tuple | list) else [result])):
            if isinstance(x, Tensor) and x.dtype in REFUSED_DTYPES:
                require(False, f"{operator} has a tensor of {x.dtype}, {REFUSED_DTYPES[x.dtype]}")
        return result


class _Attention(TorchFunctionMode):
    """Above the dispatcher, where a mask still has the type that it was given."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.nn.functional.scaled_dot_product_attention:
            require_fused_attention(*args, **kwargs or {})
        return function(*args, **kwargs or {})


def require_fused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **_: object,
) -> None:
    def fused(holds: bool, case: str) -> None:
        require(holds, f"with {case}, scaled_dot_product_attention leaves the fused path, and takes quadratic memory")

    require(attn_mask is None or not is_causal, "scaled_dot_product_attention takes a mask or is_causal, not both")
    fused(attn_mask is None or attn_mask.dtype == torch.bool, "a float mask")
    fused(query.ndim == key.ndim == value.ndim == 4, "tensors that are not 4-D")
    fused(query.shape[-1] <= 512, "heads of more than 512 features")
    fused(query.dtype != torch.float32 or query.shape[-1] % 4 == 0, "fp32 heads of a size that 4 does not divide")
