"""Points megatron-core 0.16's assumptions about CUDA at the active backend.

Nothing in torch is patched. Only the megatron modules listed here see another `torch`, and every platform goes
through it, so a run on CPU exercises the code that an NPU needs.
"""

import contextlib
import functools
import importlib
import logging
import warnings
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from xbackend.backend import Backend
from xbackend.libraries.extensions import loaded_extensions_hidden

with warnings.catch_warnings(), loaded_extensions_hidden():
    # On import it warns of each NVIDIA extension that is missing. None is needed.
    warnings.simplefilter("ignore")
    _MODULES = [
        importlib.import_module(f"megatron.core.{name}")
        for name in (
            "distributed.param_and_grad_buffer",
            "optimizer.optimizer",
            "pipeline_parallel.p2p_communication",
            "pipeline_parallel.schedules",
            "tensor_parallel.layers",
            "tensor_parallel.mappings",
        )
    ]
    # The schedules import this during the first forward pass, where it would be timed and would warn.
    importlib.import_module("megatron.core.transformer.multi_token_prediction")

_FACTORIES = ("empty", "ones", "tensor", "zeros")
_COLLECTIVES = ("dist_all_gather_func", "dist_reduce_scatter_func")
_TYPE_NAMES = {torch.float32: "FloatTensor", torch.float16: "HalfTensor", torch.bfloat16: "BFloat16Tensor"}
_HARMLESS_WARNINGS = (
    # Stock blocks register their norms after the layers that follow them. That costs no correctness.
    "The next bucket's parameter all-gather",
    ".*(all_gather_into_tensor|reduce_scatter_tensor).* is deprecated",
)


class _TorchOnBackend(ModuleType):
    def __init__(self, backend: Backend) -> None:
        super().__init__("torch")
        self.cuda = SimpleNamespace(current_device=lambda: backend.device, synchronize=backend.synchronize)
        for name in _FACTORIES:
            setattr(self, name, functools.partial(_make, getattr(torch, name), backend.device))

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)


def _make(factory: Callable[..., Tensor], device: torch.device, /, *args: Any, **kwargs: Any) -> Tensor:
    if kwargs.get("device") == "cuda":
        kwargs["device"] = device
    return factory(*args, **kwargs)


def point_at(backend: Backend) -> None:
    for module in _MODULES:
        vars(module)["torch"] = _TorchOnBackend(backend)
        if backend.own_collectives and hasattr(module, _COLLECTIVES[0]):
            vars(module).update(zip(_COLLECTIVES, backend.own_collectives, strict=True))
    for message in _HARMLESS_WARNINGS:
        warnings.filterwarnings("ignore", message)
    logging.getLogger("megatron").setLevel(logging.ERROR)


@contextlib.contextmanager
def cuda_type_names(parameters: Iterable[Tensor]) -> Iterator[None]:
    """While an optimizer is built, it sorts parameters by comparing `type()` with CUDA's names."""
    shadowed = list(parameters)
    for parameter in shadowed:
        vars(parameter)["type"] = functools.partial(str, f"torch.cuda.{_TYPE_NAMES[parameter.dtype]}")
    try:
        yield
    finally:
        for parameter in shadowed:
            vars(parameter).pop("type", None)
