"""Keeps a model's constants: the buffers that files do not store, such as rotary frequencies and embedding scales.

They become plain attributes of their modules. As buffers they would get into checkpoints, and DeepSpeed would round
them to the training precision.
"""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from xbackend.family import StockModel

from .initial import compute_stock_values

#: The kinds of rope scaling whose frequencies depend on the length of the sequence.
_LENGTH_DEPENDENT_ROPE_TYPES = {"dynamic", "longrope"}


def compute_constants(meta_model: StockModel) -> dict[str, Tensor]:
    """Return the constants of a stock model on the meta device, by name and on the host."""
    stored = meta_model.state_dict().keys()
    names = [name for name, _ in meta_model.named_buffers(remove_duplicate=False) if name not in stored]
    with torch.random.fork_rng(devices=[]):
        return {name: compute_stock_values(meta_model, name) for name in names}


def depends_on_length(module: nn.Module) -> bool:
    """Return whether the module is a rotary embedding whose frequencies change with the sequence's length."""
    rope_type = getattr(module, "rope_type", None)
    # A model with several kinds of layer has a type for each.
    rope_types = rope_type.values() if isinstance(rope_type, Mapping) else [rope_type]
    return not _LENGTH_DEPENDENT_ROPE_TYPES.isdisjoint(rope_types)


def install_constants(model: nn.Module, constants: Mapping[str, Tensor]) -> None:
    """Replace the model's buffers of these names with plain attributes."""
    for name, values in constants.items():
        owner_name, _, attribute = name.rpartition(".")
        owner = model.get_submodule(owner_name)
        delattr(owner, attribute)
        setattr(owner, attribute, values)

    for module in model.modules():
        if depends_on_length(module):
            module.forward = functools.partial(_run_new_rotary, type(module), module.config)


def _run_new_rotary(rotary_class: type[Any], config: object, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Run a new rotary module. An old one remembers the longest sequence that it has seen, which differs by rank."""
    return rotary_class(config).to(hidden.device)(hidden, *args, **kwargs)


class ConstantMover:
    """Moves a model's constants to the device on which its units turn out to run."""

    def __init__(self, model: nn.Module, names: Iterable[str]) -> None:
        self._model = model
        self._names = list(names)
        self._device = torch.device("cpu")

    def move_to(self, device: torch.device) -> None:
        if device == self._device:
            return
        self._device = device
        for name in self._names:
            owner_name, _, attribute = name.rpartition(".")
            owner = self._model.get_submodule(owner_name)
            # A sharded embedding has replaced the module that had the embedding's scale.
            if hasattr(owner, attribute):
                setattr(owner, attribute, getattr(owner, attribute).to(device))
