"""A full-size stock model without weights, whose `forward` runs on the host while substitutes answer for its blocks.

It shows what the stock `forward` does around the blocks: which arguments it gives them, and what it does to the
embeddings and to the logits.
"""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from xbackend.family import StockModel

from .arguments import BlockCall
from .structure import StopForward, Structure, Substitute, find_module_name, list_ancestors, run_forward, substitute

#: Takes a block's number and its call, and returns its hidden states.
BlockAnswer = Callable[[int, BlockCall], Tensor]


class Skeleton:
    """Wraps a model that was built on the meta device, and whose constants have been installed."""

    def __init__(self, model: StockModel, structure: Structure, dtype: torch.dtype) -> None:
        self.model = model
        self.structure = structure
        self.dtype = dtype
        #: Whether the `forward` may write into the embeddings, so that they need memory of their own.
        self.may_change_embeddings = True
        self.block_count = len(model.get_submodule(structure.blocks))
        self.embedding = find_module_name(model, model.get_input_embeddings())
        self.head = find_module_name(model, model.get_output_embeddings())
        for name in (*structure.input_modules, *structure.output_modules):
            _give_zero_weights(model.get_submodule(name).modules())
        _give_zero_weights(map(model.get_submodule, list_ancestors(structure.blocks)))

    def run(
        self,
        shape: tuple[int, int],
        positions: Tensor | None,
        answer_block: BlockAnswer,
        replacements: Mapping[str, nn.Module] | None = None,
        *,
        training: bool = False,
    ) -> Any:
        """Run the stock `forward` on tokens of `shape`, (rows, length), with `replacements` for outer modules."""
        blocks = nn.ModuleList()
        for index, block in enumerate(self.model.get_submodule(self.structure.blocks)):
            blocks.append(Substitute(block, functools.partial(self._run_block, answer_block, index)))

        substitutes: dict[str, nn.Module] = {self.structure.blocks: blocks}
        if self.embedding in self.structure.input_modules:
            substitutes[self.embedding] = self.answer_for(self.embedding, self._skip_lookup)
        model = substitute(self.model, {**substitutes, **(replacements or {})}, training=training)
        return run_forward(model, torch.zeros(shape, dtype=torch.long, device="cpu"), positions)

    def answer_for(self, name: str, run: Callable[..., Any]) -> Substitute:
        """Return a substitute for the module `name`."""
        return Substitute(self.model.get_submodule(name), run)

    def record_calls(self, shape: tuple[int, int], positions: Tensor | None) -> list[BlockCall]:
        """Return the call that each block gets."""
        calls = []

        def record(index: int, call: BlockCall) -> Tensor:
            calls.append(call)
            if index == self.block_count - 1:
                raise StopForward
            return call.hidden

        with torch.no_grad():
            self.run(shape, positions, record)
        return calls

    def _run_block(self, answer_block: BlockAnswer, index: int, /, *args: Any, **kwargs: Any) -> Any:
        hidden = answer_block(index, BlockCall(args, kwargs))
        length = self.structure.block_result_length
        if not length:
            return hidden
        return (hidden, *[None] * (length - 1))

    def _skip_lookup(self, tokens: Tensor) -> Tensor:
        """Return NaNs for the embeddings, which show in any argument of a block that is computed from them."""
        width = self.model.get_input_embeddings().weight.shape[1]
        embeddings = torch.tensor(torch.nan, dtype=self.dtype, device="cpu").expand(*tokens.shape, width)
        return embeddings.clone() if self.may_change_embeddings else embeddings


def _give_zero_weights(modules: Iterable[nn.Module]) -> None:
    """Replace the modules' own meta tensors with zeros on the host, each of which has the memory of one element."""
    for module in modules:
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(_expand_zero(parameter), requires_grad=False))
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, _expand_zero(buffer))


def _expand_zero(meta: Tensor) -> Tensor:
    return torch.zeros((), dtype=meta.dtype, device="cpu").expand(meta.shape)
