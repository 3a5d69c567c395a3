"""torch's private FlashAttention operators, which are the same in torch 2.9 and 2.13.

`scaled_dot_product_attention` calls them too, but takes neither a window nor joined documents, and does not return the
log-sum-exp. `torch.nn.attention.varlen.varlen_attn` wraps them, but torch 2.9 does not have it.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor


class FlashResults(NamedTuple):
    """What the forward operator returns, and the backward operator needs."""

    #: (batch, heads, queries, head size).
    output: Tensor
    #: The logarithm of each softmax's denominator, (batch, heads, queries), in fp32.
    log_sum_exp: Tensor
    random_state: Tensor
    unused: Tensor


@dataclass(frozen=True, kw_only=True)
class FlashCall:
    """The settings of causal FlashAttention without dropout. Its tensors are (batch, heads, sequence, head size)."""

    window: int | None
    scale: float
    #: For one row of joined documents, FlashAttention's `cu_seqlens`: int32 on the device, with each document's first
    #: token and then the number of tokens.
    offsets: Tensor | None = None
    longest_document: int | None = None

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> FlashResults:
        """Run the forward operator. Autograd can differentiate the result's `output`."""
        output, log_sum_exp, random_state, unused, _debug_mask = torch.ops.aten._flash_attention_forward(
            *map(self._to_operator_layout, (query, key, value)), return_debug_mask=False, **self._settings(query, key)
        )
        if self.offsets is not None:
            log_sum_exp = log_sum_exp.unsqueeze(0)
        return FlashResults(self._from_operator_layout(output), log_sum_exp, random_state, unused)

    def backward(
        self, gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, results: FlashResults
    ) -> list[Tensor]:
        """Return the gradients of the query, the key and the value, given that of `results.output`."""
        log_sum_exp = results.log_sum_exp if self.offsets is None else results.log_sum_exp.squeeze(0)
        gradients = torch.ops.aten._flash_attention_backward(
            *map(self._to_operator_layout, (gradient, query, key, value, results.output)),
            log_sum_exp.contiguous(),
            rng_state=results.random_state,
            unused=results.unused,
            **self._settings(query, key),
        )
        return [self._from_operator_layout(input_gradient) for input_gradient in gradients]

    def _settings(self, query: Tensor, key: Tensor) -> dict[str, Any]:
        """Return the keywords that both operators take."""
        return {
            "cum_seq_q": self.offsets,
            "cum_seq_k": self.offsets,
            "max_q": self.longest_document or query.shape[2],
            "max_k": self.longest_document or key.shape[2],
            "dropout_p": 0.0,
            "is_causal": True,
            "scale": self.scale,
            "window_size_left": None if self.window is None else self.window - 1,
            "window_size_right": None if self.window is None else 0,
        }

    def _to_operator_layout(self, states: Tensor) -> Tensor:
        """Return (batch, sequence, heads, head size), or for joined documents (tokens, heads, head size)."""
        token_major = states.transpose(1, 2)
        return token_major if self.offsets is None else token_major.squeeze(0)

    def _from_operator_layout(self, states: Tensor) -> Tensor:
        token_major = states if self.offsets is None else states.unsqueeze(0)
        return token_major.transpose(1, 2)
