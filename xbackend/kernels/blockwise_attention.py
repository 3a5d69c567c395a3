"""Attention with a soft cap or with sinks, which torch's fused kernels lack, in memory that is linear in the tokens.

Queries go in blocks, and only one block's scores exist at a time. The backward pass computes each block again, so only
the inputs are saved. The forward pass is one operator, whose result selective recompute keeps.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from xbackend.kernels.attention_options import AttentionOptions
from xbackend.libraries.torch_compat import AutogradContext

_BLOCK_QUERIES = 256


class _Block(NamedTuple):
    """Neighbouring queries, and the keys that any of them sees."""

    queries: slice
    keys: slice


@dataclass(frozen=True)
class _Formula:
    """All that defines the attention, apart from its tensors."""

    options: AttentionOptions
    softcap: float | None

    def cut_into_blocks(self, query_count: int, key_count: int) -> Iterator[_Block]:
        first_position = key_count - query_count
        for start in range(0, query_count, _BLOCK_QUERIES):
            stop = min(start + _BLOCK_QUERIES, query_count)
            key_start = 0
            if self.options.window is not None:
                key_start = max(first_position + start - self.options.window + 1, 0)
            key_stop = first_position + stop if self.options.causal else key_count
            yield _Block(queries=slice(start, stop), keys=slice(key_start, key_stop))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None = None) -> Tensor:
        """Compute one block, over (batch, heads, sequence, head size). The softmax is in fp32."""
        batch, heads, query_count, head_size = query.shape
        _batch, key_heads, key_count, _head_size = key.shape

        # The query heads that share a key head are more rows of one product, so no key is repeated.
        grouped_query = (query * self.options.scale).reshape(batch, key_heads, -1, head_size)
        scores = (grouped_query @ key.mT).view(batch, heads, query_count, key_count).float()
        if self.softcap is not None:
            scores = torch.tanh(scores / self.softcap) * self.softcap
        if self.options.causal:
            scores = scores.masked_fill(self._find_hidden_keys(scores), -torch.inf)

        if sinks is None:
            probabilities = scores.softmax(dim=-1)
        else:
            sink_column = sinks.float().view(1, heads, 1, 1).expand(batch, heads, query_count, 1)
            probabilities = torch.cat([scores, sink_column], dim=-1).softmax(dim=-1)[..., :-1]
        if self.options.dropout:
            probabilities = torch.dropout(probabilities, self.options.dropout, train=True)

        grouped_probabilities = probabilities.to(value.dtype).reshape(batch, key_heads, -1, key_count)
        return (grouped_probabilities @ value).view(batch, heads, query_count, -1)

    def _find_hidden_keys(self, scores: Tensor) -> Tensor:
        """Return the causal mask of a block, (queries, keys). The last query has the position of the last key."""
        query_count, key_count = scores.shape[-2:]
        earlier_keys = key_count - query_count
        is_visible = torch.ones(query_count, key_count, dtype=torch.bool, device=scores.device).tril(earlier_keys)
        if self.options.window is not None:
            is_visible = is_visible.triu(earlier_keys - self.options.window + 1)
        return ~is_visible


def _run_forward_pass(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    causal: bool,
    window: int | None,
    scale: float,
    dropout_p: float,
    softcap: float | None,
) -> Tensor:
    """Compute the operator `xbackend::blockwise_attention`."""
    formula = _Formula(AttentionOptions(causal=causal, window=window, scale=scale, dropout=dropout_p), softcap)
    batch, heads, query_count, _head_size = query.shape
    # The result is token-major in memory, as the projection after attention wants it.
    output = query.new_empty(batch, query_count, heads, value.shape[-1]).transpose(1, 2)
    for queries, keys in formula.cut_into_blocks(query_count, key.shape[2]):
        output[:, :, queries] = formula.attend(query[:, :, queries], key[:, :, keys], value[:, :, keys], sinks)
    return output


_library = torch.library.Library("xbackend", "FRAGMENT")
_library.define(
    "blockwise_attention(Tensor query, Tensor key, Tensor value, Tensor? sinks, bool causal, int? window, "
    "float scale, float dropout_p, float? softcap) -> Tensor"
)
_library.impl("blockwise_attention", _run_forward_pass, "CompositeExplicitAutograd")


@contextlib.contextmanager
def _drawing_again(generator: torch.Generator | None, state: Tensor | None) -> Iterator[None]:
    """Put `generator`, if there is one, back into an earlier state for the length of the context."""
    if generator is None or state is None:
        yield
        return
    present_state = generator.get_state()
    generator.set_state(state)
    try:
        yield
    finally:
        generator.set_state(present_state)


class _BlockwiseAttention(torch.autograd.Function):
    """Its tensor arguments are the query, the key, the value and, if there are any, the sinks."""

    @staticmethod
    def forward(ctx: AutogradContext, formula: _Formula, generator: torch.Generator | None, *inputs: Tensor) -> Tensor:
        ctx.formula = formula
        ctx.generator = generator
        ctx.generator_state = generator.get_state() if generator else None
        ctx.save_for_backward(*inputs)

        query, key, value, *sinks = inputs
        options = formula.options
        # The planner traces meta tensors, and must see the operators inside to know their cost.
        run = _run_forward_pass if query.is_meta else torch.ops.xbackend.blockwise_attention
        output: Tensor = run(
            query,
            key,
            value,
            sinks[0] if sinks else None,
            causal=options.causal,
            window=options.window,
            scale=options.scale,
            dropout_p=options.dropout,
            softcap=formula.softcap,
        )
        return output

    @staticmethod
    def backward(ctx: AutogradContext, output_gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        query, key, *_ = inputs
        # Many blocks add to the gradient of one key, so the sums are in fp32.
        totals = [torch.zeros_like(tensor, dtype=torch.float32) for tensor in inputs]

        with _drawing_again(ctx.generator, ctx.generator_state):
            for block in ctx.formula.cut_into_blocks(query.shape[2], key.shape[2]):
                leaves = [part.detach().requires_grad_() for part in _select_block(block, *inputs)]
                with torch.enable_grad():
                    output = ctx.formula.attend(*leaves)
                gradients = torch.autograd.grad(output, leaves, output_gradient[:, :, block.queries])
                for total, gradient in zip(_select_block(block, *totals), gradients, strict=True):
                    total.add_(gradient)

        input_gradients = [total.to(tensor.dtype) for total, tensor in zip(totals, inputs, strict=True)]
        return None, None, *input_gradients


def _select_block(block: _Block, query: Tensor, key: Tensor, value: Tensor, *sinks: Tensor) -> list[Tensor]:
    """Return views of the parts of the tensors that a block uses."""
    return [query[:, :, block.queries], key[:, :, block.keys], value[:, :, block.keys], *sinks]


def attend_in_blocks(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    options: AttentionOptions,
    *,
    softcap: float | None,
    sinks: Tensor | None,
    generator: torch.Generator | None,
) -> Tensor:
    """Compute `Backend.attention` for one document. With dropout, `generator` must be the one that it draws from."""
    inputs = [query, key, value]
    if sinks is not None:
        inputs.append(sinks)
    output: Tensor = _BlockwiseAttention.apply(  # type: ignore[no-untyped-call]
        _Formula(options, softcap), generator, *inputs
    )
    return output
