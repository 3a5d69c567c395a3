"""Cuts a stock language model into the units that the engines run: the input, each block, and the output.

Each block is called with the arguments that the stock `forward` gives it. The input and the output are the stock
`forward` itself, stopped at the first block or started after the last, unless they are known to be plain.
"""

import copy
import functools
from collections.abc import Callable, MutableMapping
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from xbackend.family import Attention, Batch, Kernels, StockModel, Streams, Unit

from . import loose_weights
from .arguments import BlockCall, bind_mask, restore_call
from .constants import ConstantMover
from .structure import StopForward, Substitute, run_forward, substitute

if TYPE_CHECKING:
    from .family import CausalFamily


class _LogitsLoss(nn.Module):
    """Takes the place of a fused head for a model whose logits must come from its own modules."""

    def forward(self, logits: Tensor, labels: Tensor, expected_gradient: Tensor | None) -> Tensor:
        """Return the summed loss, or without `expected_gradient` each token's loss."""
        is_counted = labels >= 0
        losses = nn.functional.cross_entropy(
            logits.flatten(0, 1).float(), (labels * is_counted).flatten(), reduction="none"
        )
        losses = losses.view(labels.shape) * is_counted
        return losses if expected_gradient is None else losses.sum()


def _stop_with(value: Any) -> None:
    raise StopForward(value)


class _Units:
    """What the units of every model share."""

    def __init__(self, family: "CausalFamily", model: StockModel, kernels: Kernels) -> None:
        self._family = family
        self._model = model
        self._kernels = kernels
        self._structure = family.traits.structure
        self._blocks = model.get_submodule(self._structure.blocks)
        self._constants = ConstantMover(model, family.constants)

    def _make_unit(
        self, modules: tuple[str, ...], run: Callable[[Streams, Batch], Streams], *, is_nested: bool = False
    ) -> Unit:
        def forward(streams: Streams, batch: Batch) -> Streams:
            self._constants.move_to(batch["tokens"].device)
            return run(streams, batch)

        return Unit(modules, forward, is_nested=is_nested)

    def _make_block_units(self, run: Callable[[int, Streams, Batch], Streams], *, is_nested: bool) -> list[Unit]:
        units = []
        for index in range(len(self._blocks)):
            modules = (f"{self._structure.blocks}.{index}",)
            units.append(self._make_unit(modules, functools.partial(run, index), is_nested=is_nested))
        return units

    def _bind_attention(self, batch: Batch) -> Attention:
        if self._family.traits.joins_documents:
            return self._family.bind_attention(self._kernels, batch)
        return self._kernels.attention

    def _is_training(self, outer_modules: tuple[str, ...]) -> bool:
        """The engines switch only the units' modules between training and evaluation, and not those around them."""
        return bool(self._model.get_submodule(outer_modules[0]).training)

    def _run_stock_forward(self, batch: Batch, replacements: dict[str, nn.Module]) -> Any:
        """Run the real model's `forward` on the batch."""
        model = substitute(self._model, replacements, training=self._is_training(self._structure.input_modules))
        loose_weights.hand_out_weights(model, self._structure.blocks)
        tokens = batch["tokens"].view(batch["row_count"], -1)
        # Rows without documents share one row of positions.
        positions = batch["positions"].view(-1, tokens.shape[1])
        return run_forward(model, tokens, positions if self._family.traits.takes_positions else None)

    def _stop_at_fused_head(self) -> dict[str, nn.Module]:
        """Return the replacement that makes a `forward` end with the head's input, if the head is fused."""
        plan = self._family.plan
        if not plan.shards_vocabulary or plan.head is None:
            return {}
        return {plan.head: Substitute(self._model.get_submodule(plan.head), _stop_with)}

    def _compute_loss(self, result: Tensor, batch: Batch) -> Streams:
        """Return the loss, given the input of a fused head or else the logits."""
        plan = self._family.plan
        head: nn.Module = _LogitsLoss()
        if plan.shards_vocabulary:
            head = self._model.get_submodule(plan.head)
            # Some models keep their hidden states in fp32 up to the head.
            result = result.to(self._family.dtype)
        result = result.reshape(*batch["labels"].shape, -1)
        return {"loss": self._family.compute_loss(self._kernels, head, result, batch)}


class ChainedUnits(_Units):
    """The units of a model whose blocks pass on only the hidden states, so that a pipeline can cut between them."""

    def make(self) -> list[Unit]:
        return [
            self._make_unit(self._structure.input_modules, self._run_input),
            *self._make_block_units(self._run_block, is_nested=False),
            self._make_unit(self._structure.output_modules, self._run_output),
        ]

    def _run_input(self, streams: Streams, batch: Batch) -> Streams:
        if self._family.outer_steps.has_plain_input:
            embedding = self._model.get_submodule(self._family.plan.embedding)
            return {"hidden": embedding(batch["tokens"].view(batch["row_count"], -1))}

        def stop_with_hidden(*args: Any, **kwargs: Any) -> None:
            raise StopForward(BlockCall(args, kwargs).hidden)

        blocks = nn.ModuleList(Substitute(block, stop_with_hidden) for block in self._blocks)
        return {"hidden": self._run_stock_forward(batch, {self._structure.blocks: blocks})}

    def _run_block(self, index: int, streams: Streams, batch: Batch) -> Streams:
        call = restore_call(batch, index, streams["hidden"], self._bind_attention(batch))
        result = self._blocks[index](*call.args, **call.kwargs)
        return {"hidden": result[0] if isinstance(result, tuple | list) else result}

    def _run_output(self, streams: Streams, batch: Batch) -> Streams:
        hidden = streams["hidden"]
        final_norm = self._family.outer_steps.final_norm
        if final_norm and self._family.plan.shards_vocabulary:
            return self._compute_loss(self._model.get_submodule(final_norm)(hidden), batch)

        # This stage may lack the input's weights. So the skeleton runs up to the last block, which answers with the
        # real hidden states, and the real modules take over from there.
        names = self._structure.output_modules
        replacements = {name: self._model.get_submodule(name) for name in names} | self._stop_at_fused_head()
        last_index = len(self._blocks) - 1
        result = self._family.skeleton.run(
            (hidden.shape[0], hidden.shape[1]),
            None,
            lambda index, call: hidden if index == last_index else call.hidden,
            replacements,
            training=self._is_training(names),
        )
        return self._compute_loss(result, batch)


class _NestedCall:
    """A block's call by the stock `forward`. Its tensors travel as streams, so that the engine sees them."""

    def __init__(self, call: BlockCall) -> None:
        self._call = call
        self._before = call.map(_copy_container)
        self._has_run = False
        self.inputs = _name_tensors([*call.args, *call.kwargs.values()])
        self._result: Any = None

    def run(self, block: nn.Module, inputs: Streams) -> Streams:
        """Run the block. A block may add to a list or a dict among its arguments, so recomputation gets the old one."""
        call = self._before.map(_copy_container) if self._has_run else self._call
        values = _insert_tensors([*call.args, *call.kwargs.values()], inputs)
        count = len(call.args)
        result = block(*values[:count], **dict(zip(call.kwargs, values[count:], strict=True)))
        if not self._has_run:
            self._result = result
        self._has_run = True
        return _name_tensors(list(result) if isinstance(result, tuple) else [result])

    def take_result(self, outputs: Streams) -> Any:
        """Return what the block returned, with the tensors as they came back from the engine."""
        result = self._result
        self._result = None
        if isinstance(result, tuple):
            return tuple(_insert_tensors(list(result), outputs))
        return _insert_tensors([result], outputs)[0]


def _copy_container(value: Any) -> Any:
    return copy.copy(value) if isinstance(value, list | MutableMapping) else value


def _name_tensors(values: list[Any]) -> Streams:
    return {str(index): value for index, value in enumerate(values) if isinstance(value, Tensor)}


def _insert_tensors(values: list[Any], streams: Streams) -> list[Any]:
    return [streams.get(str(index), value) for index, value in enumerate(values)]


class NestedUnits(_Units):
    """The units of any other model. The output unit runs the stock `forward`, which calls the blocks' units."""

    def make(self) -> list[Unit]:
        holders = loose_weights.list_holders(self._model, self._structure.blocks)
        outer_modules = (*self._structure.input_modules, *self._structure.output_modules, *holders)
        return [
            Unit((), lambda streams, batch: {}),
            *self._make_block_units(self._run_block, is_nested=True),
            self._make_unit(outer_modules, self._run_model),
        ]

    def _run_block(self, index: int, streams: Streams, batch: Batch) -> Streams:
        call: _NestedCall = batch["nested_call"]
        return call.run(self._blocks[index], streams)

    def _run_model(self, streams: Streams, batch: Batch) -> Streams:
        run_block = self._kernels.run_block
        assert run_block is not None
        attention = self._bind_attention(batch)

        def call_block_unit(index: int, /, *args: Any, **kwargs: Any) -> Any:
            call = _NestedCall(BlockCall(args, kwargs).map(lambda argument: bind_mask(argument, attention)))
            # The input unit has the index 0.
            outputs = run_block(index + 1, call.inputs, {**batch, "nested_call": call})
            return call.take_result(outputs)

        blocks = nn.ModuleList()
        for index, block in enumerate(self._blocks):
            blocks.append(Substitute(block, functools.partial(call_block_unit, index)))
        result = self._run_stock_forward(batch, {self._structure.blocks: blocks, **self._stop_at_fused_head()})
        return self._compute_loss(result, batch)
