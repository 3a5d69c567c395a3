"""Gives a module to the parameters that a model keeps beside its list of blocks, such as `model.input_scale`.

A unit owns modules, and ZeRO gathers a weight when its module is called. So such a loose weight moves into a holder,
as `model.loose_weights.input_scale`, and the stock `forward` gets its value from a call of that holder.
"""

from collections.abc import Iterator

from torch import Tensor, nn

from .structure import list_ancestors

_HOLDER = "loose_weights"


class _Holder(nn.Module):
    def forward(self) -> dict[str, Tensor]:
        """Return copies of the weights, since ZeRO 3 frees the weights themselves after this call."""
        return {name: weight.clone() for name, weight in self.named_parameters()}


def has_loose_weights(model: nn.Module, blocks: str) -> bool:
    return any(dict(owner.named_parameters(recurse=False)) for _, owner in _iterate_ancestors(model, blocks))


def move_into_holders(model: nn.Module, blocks: str) -> None:
    for _, owner in _iterate_ancestors(model, blocks):
        weights = dict(owner.named_parameters(recurse=False))
        if not weights:
            continue
        holder = _Holder()
        for name, weight in weights.items():
            delattr(owner, name)
            holder.register_parameter(name, weight)
        owner.add_module(_HOLDER, holder)


def list_holders(model: nn.Module, blocks: str) -> tuple[str, ...]:
    """Return the names of the holders in a model."""
    names = [f"{name}.{_HOLDER}" for name, owner in _iterate_ancestors(model, blocks) if hasattr(owner, _HOLDER)]
    return tuple(name.lstrip(".") for name in names)


def hand_out_weights(model_copy: nn.Module, blocks: str) -> None:
    """Give the values to the modules that had the weights, in a shallow copy of the model that runs one `forward`."""
    for _, owner in _iterate_ancestors(model_copy, blocks):
        if hasattr(owner, _HOLDER):
            vars(owner).update(owner.get_submodule(_HOLDER)())


def restore_name(name: str) -> str:
    """Return a tensor's name in the stock model."""
    return name.replace(f"{_HOLDER}.", "")


def _iterate_ancestors(model: nn.Module, blocks: str) -> Iterator[tuple[str, nn.Module]]:
    for name in list_ancestors(blocks):
        yield name, model.get_submodule(name)
