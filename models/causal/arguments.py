"""The arguments that a stock `forward` passes to its blocks, such as rotary tables and masks, as entries of a batch.

They are recorded once per micro-batch, on the host. Each tensor among them becomes an entry of the batch, which the
engine splits for context parallelism and moves to the device. So no mask or position crosses a pipeline stage.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from xbackend.family import Attention, Batch

from ..engine_attention import CausalMask

#: The keyword under which a `forward` may pass a block its hidden states, if it does not pass them first.
_HIDDEN_KEYWORD = "hidden_states"


@dataclass(frozen=True)
class BatchEntry:
    """Stands for the batch's tensor of this name."""

    name: str


@dataclass(frozen=True)
class BlockCall:
    """The arguments of one call of a block."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def hidden(self) -> Tensor:
        hidden: Tensor = self.args[0] if self.args else self.kwargs[_HIDDEN_KEYWORD]
        return hidden

    def with_hidden(self, hidden: Tensor | None) -> "BlockCall":
        if self.args:
            return replace(self, args=(hidden, *self.args[1:]))
        return replace(self, kwargs=self.kwargs | {_HIDDEN_KEYWORD: hidden})

    def map(self, change: Callable[[Any], Any]) -> "BlockCall":
        """Return the call with `change` applied to each argument."""
        args = tuple(change(argument) for argument in self.args)
        return BlockCall(args, {keyword: change(argument) for keyword, argument in self.kwargs.items()})


def _map_leaves(value: Any, change: Callable[[Any], Any]) -> Any:
    """Apply `change` to a value, or to everything inside it if it is a tuple, a list or a dict."""
    if type(value) in (tuple, list):
        return type(value)(_map_leaves(member, change) for member in value)
    if type(value) is dict:
        return {key: _map_leaves(member, change) for key, member in value.items()}
    return change(value)


def make_batch_entries(calls: list[BlockCall]) -> dict[str, Any]:
    """Return each tensor of the calls as `argument_N`, and as `block_calls` the calls with names in their place."""
    entries: dict[str, Any] = {}
    names: dict[int, str] = {}

    def name_tensor(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        name = names.setdefault(id(leaf), f"argument_{len(names)}")
        entries[name] = leaf
        return BatchEntry(name)

    named_calls = [call.with_hidden(None).map(lambda value: _map_leaves(value, name_tensor)) for call in calls]
    return entries | {"block_calls": tuple(named_calls)}


def restore_call(batch: Batch, index: int, hidden: Tensor, attention: Attention) -> BlockCall:
    """Return the call of block `index`, with the batch's tensors and with masks that carry `attention`."""

    def restore(leaf: Any) -> Any:
        if isinstance(leaf, BatchEntry):
            return batch[leaf.name]
        return bind_mask(leaf, attention)

    call: BlockCall = batch["block_calls"][index]
    return call.map(lambda value: _map_leaves(value, restore)).with_hidden(hidden)


def bind_mask(argument: Any, attention: Attention) -> Any:
    """Return a block's argument as it is, or with `attention` in it if it is a mask."""
    if isinstance(argument, CausalMask):
        return replace(argument, attention=attention)
    return argument
