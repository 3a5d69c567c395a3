"""Torch modes that raise for computations that an NPU cannot do, or would silently do worse.

The Ascend emulator runs each training update inside `enforce_device_rules`, so that a CPU run finds code that would
fail, lose precision or fall back to a slow path on the real device.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from xbackend.libraries.torch_compat import Operator, TorchDispatchMode, is_tensor_wrapper, operator_name

_COMPLEX_REASON = "which few operators of an NPU take"
#: Each type that is refused, with the reason.
REFUSED_DTYPES = {
    torch.float64: "which an NPU turns into float32, or leaves to its slow AI CPU",
    torch.complex32: _COMPLEX_REASON,
    torch.complex64: _COMPLEX_REASON,
    torch.complex128: _COMPLEX_REASON,
}
#: Each of torch's operators that is refused, with the reason.
REFUSED_OPERATORS = {
    "_fused_adam_": "falls back to the host. Only AdamW has a fused kernel",
    "_scaled_mm": "needs float8 arithmetic, which only the Ascend 950 has",
}
_MAX_FUSED_HEAD_SIZE = 512


class AscendRuleError(RuntimeError):
    """A call broke one of Ascend's rules. The traceback shows the call."""


def require(condition: bool, rule: str) -> None:
    """Raise `AscendRuleError` with the message `rule` if `condition` is false."""
    if not condition:
        raise _make_error(rule)


def _make_error(rule: str) -> AscendRuleError:
    return AscendRuleError(f"on Ascend: {rule}")


@contextlib.contextmanager
def enforce_device_rules() -> Iterator[None]:
    """Treat every tensor that this thread computes with as an NPU's, and refuse what an NPU would."""
    with _OperatorRules(), _AttentionRules():  # type: ignore[no-untyped-call]
        yield


class _OperatorRules(TorchDispatchMode):
    """Refuses operators and types. This mode sits below autograd, so it sees the backward pass too."""

    def __torch_dispatch__(
        self,
        operator: Operator,
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if any(is_tensor_wrapper(tensor_type) for tensor_type in types):
            return NotImplemented  # Let DTensor unwrap itself. This mode is then called again with plain tensors.
        reason = REFUSED_OPERATORS.get(operator_name(operator))
        if reason:
            raise _make_error(f"{operator} {reason}")

        result = operator(*args, **kwargs or {})

        outputs = result if isinstance(result, tuple | list) else [result]
        for value in (*args, *outputs):
            if isinstance(value, Tensor) and value.dtype in REFUSED_DTYPES:
                raise _make_error(f"{operator} has a tensor of {value.dtype}, {REFUSED_DTYPES[value.dtype]}")
        return result


class _AttentionRules(TorchFunctionMode):
    """Refuses unfused attention. This mode sits above the dispatcher, where a mask still has its original type."""

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if function is torch.nn.functional.scaled_dot_product_attention:
            require_fused_attention(*args, **kwargs)
        return function(*args, **kwargs)


def require_fused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **_: object,
) -> None:
    """Raise unless an NPU has a fused kernel for a call to `scaled_dot_product_attention` with these arguments."""
    require(attn_mask is None or not is_causal, "scaled_dot_product_attention takes a mask or is_causal, not both")

    head_size = query.shape[-1]
    if attn_mask is not None and attn_mask.dtype != torch.bool:
        cause = "a float mask"
    elif not query.ndim == key.ndim == value.ndim == 4:
        cause = "tensors that are not 4-D"
    elif head_size > _MAX_FUSED_HEAD_SIZE:
        cause = f"heads of more than {_MAX_FUSED_HEAD_SIZE} features"
    elif query.dtype == torch.float32 and head_size % 4:
        cause = "fp32 heads of a size that 4 does not divide"
    else:
        return
    raise _make_error(f"with {cause}, scaled_dot_product_attention leaves the fused path, and takes quadratic memory")
