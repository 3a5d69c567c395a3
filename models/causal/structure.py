"""Finds the parts of a stock language model, and runs its `forward` with some of them substituted.

A model has one list of blocks, such as `model.layers`. The modules that contain that list are its ancestors, and their
other children, such as `model.embed_tokens` and `lm_head`, are the outer modules.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from xbackend.errors import InputError
from xbackend.family import StockModel
from xbackend.libraries.torch_compat import copy_with_children


@dataclass(frozen=True, kw_only=True)
class Structure:
    """The names of a model's parts. An outer module that text never reaches, such as a vision tower, is in no part."""

    blocks: str
    #: The outer modules that run before the first block, and the others that run at all.
    input_modules: tuple[str, ...]
    output_modules: tuple[str, ...]
    #: The length of the tuple that a block returns, or 0 if it returns the hidden states alone.
    block_result_length: int = 0


class Substitute(nn.Module):
    """Takes a module's place in a stock `forward`. It has the module's attributes, but a call goes to `run`."""

    def __init__(self, original: nn.Module, run: Callable[..., Any]) -> None:
        super().__init__()
        # In a tuple, the original does not become a submodule.
        self._originals = (original,)
        self.forward = run

    def __getattr__(self, name: str) -> Any:
        return getattr(self._originals[0], name)


class StopForward(Exception):  # Like StopIteration, this is no error.
    """Ends a stock `forward` early, from inside a substitute."""

    def __init__(self, value: Any = None) -> None:
        self.value = value


def substitute(model: nn.Module, replacements: Mapping[str, nn.Module], *, training: bool) -> StockModel:
    """Return a shallow copy of `model` with other modules under the given dotted names. `model` stays as it is."""
    children: dict[str, nn.Module] = {}
    below: dict[str, dict[str, nn.Module]] = {}
    for name, replacement in replacements.items():
        child, _, rest = name.partition(".")
        if rest:
            below.setdefault(child, {})[rest] = replacement
        else:
            children[child] = replacement

    for child, child_replacements in below.items():
        children[child] = substitute(model.get_submodule(child), child_replacements, training=training)
    copied = copy_with_children(model, children)
    copied.training = training
    return copied


def run_forward(model: StockModel, tokens: Tensor, positions: Tensor | None) -> Any:
    """Run a stock model on `tokens`, (rows, length). Returns its logits, or the value with which it was stopped."""
    # Without a mask, transformers would take a position that starts again for a boundary of attention.
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "use_cache": False}
    if positions is not None:
        inputs["position_ids"] = positions
    try:
        return model(**inputs, return_dict=True).logits
    except StopForward as stop:
        return stop.value


def list_ancestors(blocks: str) -> list[str]:
    """Return the names of the modules that contain the list of blocks: "" and "model" for "model.layers"."""
    parts = blocks.split(".")
    return [".".join(parts[:length]) for length in range(len(parts))]


def list_outer_modules(model: nn.Module, blocks: str) -> list[str]:
    """Return the names of the model's outer modules, whether or not text reaches them."""
    ancestors = list_ancestors(blocks)
    names = []
    for ancestor in ancestors:
        for child, _ in model.get_submodule(ancestor).named_children():
            name = f"{ancestor}.{child}".lstrip(".")
            if name != blocks and name not in ancestors:
                names.append(name)
    return names


def to_pattern(name: str) -> str:
    """Return a dotted name with `*` for each number, such as "model.layers.*.mlp"."""
    return ".".join("*" if part.isdigit() else part for part in name.split("."))


def find_module_name(model: nn.Module, module: nn.Module | None) -> str | None:
    """Return the name of one of the model's modules."""
    for name, candidate in model.named_modules():
        if candidate is module:
            return str(name)
    return None


def trace_structure(toy: StockModel, tokens: Tensor) -> Structure:
    """Run a toy-sized model, and tell its parts by the order in which they are called."""
    called: list[str] = []
    results: dict[str, object] = {}
    hooks = []
    for name, module in toy.named_modules():
        hooks.append(module.register_forward_pre_hook(lambda *_, name=name: called.append(name)))
        hooks.append(module.register_forward_hook(lambda _, __, result, name=name: results.update({name: result})))
    try:
        toy.zero_grad()
        run_forward(toy, tokens, None).sum().backward()
    finally:
        for hook in hooks:
            hook.remove()

    blocks = _find_block_list(toy, called)
    first_block = next(name for name in called if name.startswith(f"{blocks}."))
    before_blocks = called[: called.index(first_block)]

    input_modules = []
    output_modules = []
    for name in list_outer_modules(toy, blocks):
        has_gradient = any(parameter.grad is not None for parameter in toy.get_submodule(name).parameters())
        if _contains_any(name, before_blocks):
            input_modules.append(name)
        elif _contains_any(name, called) or has_gradient:
            output_modules.append(name)

    result = results[first_block]
    return Structure(
        blocks=blocks,
        input_modules=tuple(input_modules),
        output_modules=tuple(output_modules),
        block_result_length=len(result) if isinstance(result, tuple | list) else 0,
    )


def _contains_any(outer_name: str, names: list[str]) -> bool:
    return any(f"{name}.".startswith(f"{outer_name}.") for name in names)


def _find_block_list(toy: nn.Module, called: list[str]) -> str:
    """Return the name of the largest list of modules whose first member was called."""
    sizes: dict[str, int] = {}
    for name, module in toy.named_modules():
        if isinstance(module, nn.ModuleList) and f"{name}.0" in called:
            sizes[name] = sum(parameter.numel() for parameter in module.parameters())
    if not sizes:
        raise InputError("it has no list of blocks")
    return max(sizes, key=sizes.__getitem__)
