"""The patches to megatron-core 0.16, and every private name of it that the engine uses.

megatron-core assumes CUDA. `patch_megatron` replaces the name `torch` in a few of its modules with a proxy that points
at the active backend. torch itself is not patched. Every platform goes through the proxy, so a run on the CPU
exercises the code that an NPU needs.

Import this module before anything else from megatron-core, because it keeps that import quiet.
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

# megatron-core ships no types, so these names say which of its objects is meant.
#: A ModelParallelConfig, or its subclass TransformerConfig.
MegatronConfig = Any
#: A model chunk inside megatron-core's DistributedDataParallel.
DataParallelChunk = Any
#: A DistributedOptimizer, a Float16OptimizerWithFloat16Params or an FP32Optimizer.
MegatronOptimizer = Any

#: The modules under `megatron.core` that name CUDA on the paths that the engine takes.
_PATCHED_MODULE_NAMES = (
    "distributed.param_and_grad_buffer",
    "optimizer.optimizer",
    "pipeline_parallel.p2p_communication",
    "pipeline_parallel.schedules",
    "tensor_parallel.layers",
    "tensor_parallel.mappings",
)
#: The functions of torch that those modules call with `device="cuda"`.
_TENSOR_FACTORIES = ("empty", "ones", "tensor", "zeros")
_CUDA_TYPE_NAMES = {
    torch.float32: "torch.cuda.FloatTensor",
    torch.float16: "torch.cuda.HalfTensor",
    torch.bfloat16: "torch.cuda.BFloat16Tensor",
}
_HARMLESS_WARNINGS = (
    # Stock blocks register their norms after the layers that follow them, which does not affect correctness.
    "The next bucket's parameter all-gather",
    ".*(all_gather_into_tensor|reduce_scatter_tensor).* is deprecated",
)

with warnings.catch_warnings(), loaded_extensions_hidden():
    # On import, megatron-core warns of each NVIDIA extension that is missing. The engine needs none of them.
    warnings.simplefilter("ignore")
    _PATCHED_MODULES = [importlib.import_module(f"megatron.core.{name}") for name in _PATCHED_MODULE_NAMES]
    # The schedules would import this during the first forward pass, where it would be timed and would warn.
    importlib.import_module("megatron.core.transformer.multi_token_prediction")


def patch_megatron(backend: Backend) -> None:
    """Patch megatron-core's modules to use the backend's device and collectives, and silence its logging."""
    for module in _PATCHED_MODULES:
        module_globals = vars(module)
        module_globals["torch"] = _TorchProxy(backend)

        if backend.own_collectives and "dist_all_gather_func" in module_globals:
            all_gather, reduce_scatter = backend.own_collectives
            module_globals["dist_all_gather_func"] = all_gather
            module_globals["dist_reduce_scatter_func"] = reduce_scatter

    for message in _HARMLESS_WARNINGS:
        warnings.filterwarnings("ignore", message)
    logging.getLogger("megatron").setLevel(logging.ERROR)


class _TorchProxy(ModuleType):
    """The torch module, except that `torch.cuda` and `device="cuda"` mean the backend's device."""

    def __init__(self, backend: Backend) -> None:
        super().__init__("torch")
        self.cuda = SimpleNamespace(current_device=lambda: backend.device, synchronize=backend.synchronize)
        for name in _TENSOR_FACTORIES:
            redirected = functools.partial(_make_on_device, getattr(torch, name), backend.device)
            setattr(self, name, redirected)

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)


def _make_on_device(factory: Callable[..., Tensor], device: torch.device, /, *args: Any, **kwargs: Any) -> Tensor:
    """Call a tensor factory such as `torch.zeros`, with `device` in the place of "cuda"."""
    if kwargs.get("device") == "cuda":
        kwargs["device"] = device
    return factory(*args, **kwargs)


@contextlib.contextmanager
def cuda_type_names(parameters: Iterable[Tensor]) -> Iterator[None]:
    """Inside this context, patch each parameter's `type()` to answer as a CUDA tensor's would.

    megatron-core's optimizers sort the parameters by those answers as they are built, and refuse any other.
    """
    patched = list(parameters)
    for parameter in patched:
        vars(parameter)["type"] = functools.partial(str, _CUDA_TYPE_NAMES[parameter.dtype])
    try:
        yield
    finally:
        for parameter in patched:
            vars(parameter).pop("type", None)


# megatron-core's public way to its optimizer's state is its own checkpoint format. The engine needs views of the live
# tensors, to fill them from a checkpoint of any layout.


def owned_range(optimizer: MegatronOptimizer, parameter: Tensor) -> slice | None:
    """Return the elements of a flattened parameter that the distributed optimizer updates on this rank, if any."""
    if parameter not in optimizer.model_param_gbuf_map:
        return None
    owned = optimizer._get_model_param_range_map(parameter)["param"]
    return slice(owned.start, owned.end)


def master_shard(optimizer: MegatronOptimizer, parameter: Tensor) -> Tensor:
    """Return the distributed optimizer's fp32 master of the parameter's elements in `owned_range`."""
    master: Tensor = optimizer._get_main_param_and_optimizer_states(parameter)["param"]
    return master


def copy_masters_to_model(optimizer: MegatronOptimizer) -> None:
    """Round this rank's master weights into the model's weights, as the optimizer does at the end of a step."""
    optimizer._copy_main_params_to_model_params()


def mark_as_expert(parameter: Tensor) -> None:
    """Make megatron-core reduce and shard a parameter over the ranks that have the same experts."""
    vars(parameter)["allreduce"] = False


def is_marked_as_expert(parameter: Tensor) -> bool:
    return not vars(parameter).get("allreduce", True)


def main_gradient(parameter: Tensor) -> Tensor:
    """Return the buffer in which DistributedDataParallel accumulates and reduces a parameter's gradient."""
    gradient: Tensor = vars(parameter)["main_grad"]
    return gradient
