"""The part of `Backend` that chooses a kernel for each call of attention.

A platform overrides the `_own_*` methods to offer its operators. Each of them may return None, which leaves the call to
a kernel that runs everywhere.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from xbackend.errors import InputError
from xbackend.kernels.attention_options import AttentionOptions
from xbackend.kernels.blockwise_attention import attend_in_blocks
from xbackend.kernels.documents import attend_to_each_document
from xbackend.kernels.sliding_window import attend_in_window


class AttentionDispatch(ABC):
    """A base class of `Backend`."""

    @abstractmethod
    def _generator(self) -> torch.Generator:
        """Return the generator that dropout on this device draws from."""

    def attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *,
        causal: bool = False,
        window: int | None = None,
        scale: float | None = None,
        dropout: float = 0.0,
        softcap: float | None = None,
        sinks: Tensor | None = None,
        document_lengths: Sequence[int] = (),
    ) -> Tensor:
        """Compute attention over (batch, heads, sequence, head size), in memory that is linear in the sequence.

        Keys and values may have fewer heads than queries, and values may have another head size. If there are fewer
        queries than keys, the queries are the last positions, as they are with a key/value cache.

        Args:
            window: A position sees itself and the `window - 1` positions before it.
            scale: The factor of the scores. None stands for 1 / sqrt(the query's head size).
            softcap: The scaled scores become `softcap * tanh(scores / softcap)`.
            sinks: One logit for each query head, which takes part in every softmax and has no value.
            document_lengths: The batch is one row of documents with these lengths. Attention is then causal, and stays
                within each document.
        """
        options = AttentionOptions(
            causal=causal or window is not None or bool(document_lengths),
            window=window,
            scale=query.shape[-1] ** -0.5 if scale is None else scale,
            dropout=dropout,
        )
        if options.causal and query.shape[2] > key.shape[2]:
            raise InputError(f"causal attention has {query.shape[2]} queries, but only {key.shape[2]} keys.")
        if sinks is not None and sinks.shape != (query.shape[1],):
            raise InputError(f"attention has {query.shape[1]} query heads, but sinks of shape {tuple(sinks.shape)}.")
        if softcap is not None and softcap <= 0:
            raise InputError(f"attention's soft cap must be positive, not {softcap}.")

        # Fused kernels take one head size. Features of zero change no score, and give output features of zero.
        value_size = value.shape[-1]
        head_size = max(query.shape[-1], value_size)
        query, key, value = (_widen_heads(states, head_size) for states in (query, key, value))

        if softcap is None and sinks is None:
            output = self._plain_attention(query, key, value, options, document_lengths)
        else:
            output = self._modified_attention(query, key, value, options, document_lengths, softcap, sinks)
        return output if value_size == head_size else output[..., :value_size]

    def _plain_attention(
        self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions, document_lengths: Sequence[int] = ()
    ) -> Tensor:
        """Compute attention that has neither a soft cap nor sinks."""
        if document_lengths:
            output = self._own_document_attention(query, key, value, options, document_lengths)
            if output is not None:
                return output
            attend = functools.partial(self._plain_attention, options=options)
            return attend_to_each_document(attend, query, key, value, lengths=document_lengths)

        output = self._own_attention(query, key, value, options)
        if output is not None:
            return output
        return self._torch_attention(query, key, value, options)

    def _modified_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        options: AttentionOptions,
        document_lengths: Sequence[int],
        softcap: float | None,
        sinks: Tensor | None,
    ) -> Tensor:
        """Compute attention that has a soft cap, sinks, or both."""
        if softcap is None and sinks is not None:
            output = self._own_sink_attention(query, key, value, options, document_lengths, sinks)
            if output is not None:
                return output

        generator = self._generator() if options.dropout else None
        attend = functools.partial(attend_in_blocks, options=options, softcap=softcap, sinks=sinks, generator=generator)
        if document_lengths:
            return attend_to_each_document(attend, query, key, value, lengths=document_lengths)
        return attend(query, key, value)

    def _own_attention(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor | None:
        """Compute attention with an operator of the platform's own, or return None to leave it to torch."""
        return None

    def _own_document_attention(
        self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions, document_lengths: Sequence[int]
    ) -> Tensor | None:
        """Attend within all the documents in one variable-length call, or return None to make one call for each."""
        return None

    def _own_sink_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        options: AttentionOptions,
        document_lengths: Sequence[int],
        sinks: Tensor,
    ) -> Tensor | None:
        """Compute attention with sinks, within documents if there are any, or return None to compute it in blocks."""
        return None

    def _torch_attention(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        """Compute attention with torch's `scaled_dot_product_attention`."""
        query_count = query.shape[2]
        key_count = key.shape[2]
        window = min(options.window or key_count, key_count)
        # torch's own causal mask has no window, and takes the queries for the first positions.
        needs_mask = options.causal and (window < key_count or query_count != key_count)

        queries_per_key = query.shape[1] // key.shape[1]
        if queries_per_key > 1 and not self._fuses_grouped_heads(query.dtype, masked=needs_mask):
            key = key.repeat_interleave(queries_per_key, dim=1)
            value = value.repeat_interleave(queries_per_key, dim=1)

        attend = functools.partial(
            functional.scaled_dot_product_attention,
            dropout_p=options.dropout,
            scale=options.scale,
            enable_gqa=key.shape[1] != query.shape[1],
        )
        if not needs_mask:
            return attend(query, key, value, is_causal=options.causal)
        return attend_in_window(attend, query, key, value, window=window, mask_dtype=self._mask_dtype(query.dtype))

    def _mask_dtype(self, query_dtype: torch.dtype) -> torch.dtype:
        """Return the type of attention masks.

        The default is an additive mask, because torch converts a boolean one in every call, and keeps each copy.
        """
        return query_dtype

    def _fuses_grouped_heads(self, dtype: torch.dtype, masked: bool) -> bool:
        """Return whether torch's attention stays on a fused kernel when keys have fewer heads than queries."""
        return True


def _widen_heads(states: Tensor, head_size: int) -> Tensor:
    """Append features of zero to heads that have fewer than `head_size`."""
    if states.shape[-1] == head_size:
        return states
    return functional.pad(states, (0, head_size - states.shape[-1]))
