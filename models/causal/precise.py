"""Finds the matrices of a model's blocks that `memory.frozen_dtype` leaves in the job's precision."""

from torch import nn
from transformers.pytorch_utils import Conv1D

_ROUTER_NAMES = ("gate", "router")


def list_precise_names(model: nn.Module, blocks: str) -> tuple[str, ...]:
    """Return the ends of the names of the routers' weights, and of 2-D parameters outside linear layers.

    Rounding a router would send tokens to other experts. The others, such as the experts' biases and a state-space
    layer's decay rates, are no weights of a product.
    """
    names = set()
    for block in model.get_submodule(blocks).children():
        for module_name, module in block.named_modules():
            is_router = any(part in _ROUTER_NAMES for part in module_name.split("."))
            if isinstance(module, nn.Linear | Conv1D) and not is_router:
                continue
            for name, parameter in module.named_parameters(module_name, recurse=False):
                if parameter.ndim == 2:
                    names.add(f".{name}")
    return tuple(sorted(names))
