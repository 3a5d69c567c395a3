"""What xbackend relies on inside transformers 5, beyond its public interface.

An attention module calls `apply_rotary_pos_emb`, a global of its modeling file. transformers has no hook to replace
that function for one model, and patching the global would also change the reference model of `xb verify`.
"""

import inspect
import types
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

_ROTARY_FUNCTION = "apply_rotary_pos_emb"

#: A function from `(query, key, cos, sin, unsqueeze_dim=1)` to the rotated query and key.
RotaryFunction = Callable[..., tuple[Tensor, Tensor]]


def get_rotary_function(attention: nn.Module) -> RotaryFunction:
    """Return the function with which the attention module's class rotates queries and keys."""
    forward = inspect.unwrap(type(attention).forward)
    function: RotaryFunction = forward.__globals__[_ROTARY_FUNCTION]
    return function


def find_rotary_function(module: nn.Module) -> RotaryFunction | None:
    """Like `get_rotary_function`, but return None for a module whose `forward` does not call such a function."""
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    if code is None or _ROTARY_FUNCTION not in code.co_names:
        return None
    return get_rotary_function(module)


def replace_rotary_function(attention: nn.Module, rotate: RotaryFunction) -> None:
    """Give one attention module a copy of its original `forward` that calls `rotate` to rotate queries and keys."""
    original_forward = inspect.unwrap(type(attention).forward)
    forward = types.FunctionType(
        original_forward.__code__,
        globals=original_forward.__globals__ | {_ROTARY_FUNCTION: rotate},
        name=original_forward.__name__,
        argdefs=original_forward.__defaults__,
        closure=original_forward.__closure__,
    )
    forward.__kwdefaults__ = original_forward.__kwdefaults__
    attention.forward = types.MethodType(forward, attention)


def get_ignored_tensor_patterns(model: object) -> list[str]:
    """Return the regular expressions of stored tensors that a transformers or diffusers model knowingly ignores."""
    return list(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ())


def initialize_module(model: Any, module: nn.Module) -> None:
    """Give one module the initial values that `model`, the nearest transformers model around it, defines for it."""
    model._init_weights(module)
