"""Installs a platform's fused kernels wherever a model has the very code of Llama's norm, MLP or rotary embedding.

transformers copies that code from model to model, so the functions are compared, and not the names of their classes.
"""

import inspect
from collections.abc import Callable
from types import CodeType
from typing import Any

from torch import nn
from transformers.activations import ACT2FN
from transformers.models.llama import modeling_llama

from xbackend.fused import FusedKernels, fuse_rms_norm, fuse_rotary, fuse_swiglu
from xbackend.libraries.transformers_compat import find_rotary_function


def fuse_like_llama(blocks: nn.Module, outer_modules: list[nn.Module], kernels: FusedKernels) -> None:
    """Switch the modules in `blocks` and in `outer_modules` to the kernels, in place."""
    module: Any
    for module in nn.ModuleList([blocks, *outer_modules]).modules():
        forward = type(module).forward
        if _is_same_code(forward, modeling_llama.LlamaRMSNorm.forward):
            fuse_rms_norm(module, module.variance_epsilon, kernels)
        elif _is_same_code(forward, modeling_llama.LlamaMLP.forward):
            if type(module.act_fn) is type(ACT2FN["silu"]):
                fuse_swiglu(module, kernels, gate="gate_proj", up="up_proj", down="down_proj")
        elif _rotates_like_llama(module):
            fuse_rotary(module, kernels)


def _rotates_like_llama(module: nn.Module) -> bool:
    rotate = find_rotary_function(module)
    if rotate is None or not _is_same_code(rotate, modeling_llama.apply_rotary_pos_emb):
        return False
    # Some models pair neighbouring channels, with another function under the same name.
    rotate_half = inspect.getmodule(type(module)).rotate_half  # type: ignore[union-attr]
    return _is_same_code(rotate_half, modeling_llama.rotate_half)


def _find_code(function: Callable[..., Any]) -> CodeType | None:
    """Return the code inside any decorators. With the package `kernels`, transformers wraps a function in a module."""
    if isinstance(function, nn.Module):
        wrapped = inspect.getclosurevars(type(function).forward).nonlocals.values()
        return next((_find_code(value) for value in wrapped if callable(value)), None)
    return getattr(inspect.unwrap(function), "__code__", None)


def _is_same_code(function: Callable[..., Any], llama_function: Callable[..., Any]) -> bool:
    code = _find_code(function)
    llama_code = _find_code(llama_function)
    if code is None or llama_code is None or code.co_code != llama_code.co_code:
        return False
    same_names = code.co_names == llama_code.co_names and code.co_varnames == llama_code.co_varnames
    return same_names and _list_constants(code) == _list_constants(llama_code)


def _list_constants(code: CodeType) -> list[object]:
    """Return the constants of a function's code, without texts such as its docstring."""
    return [constant for constant in code.co_consts if not isinstance(constant, str)]
