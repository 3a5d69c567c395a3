"""Wrappers that call torch's fused CUDA operators for the CUDA backend.

Each function returns None for inputs that its operator does not cover. The caller then falls back to plain torch.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from xbackend.kernels.attention_options import AttentionOptions
from xbackend.libraries.torch_compat import AutogradContext, disable_dispatch_modes
from xbackend.libraries.torch_flash_compat import FlashCall, FlashResults

_FLASH_DTYPES = (torch.float16, torch.bfloat16)
_FLASH_HEAD_MULTIPLE = 8
#: Larger heads have no backward kernel on some GPUs.
_MAX_FLASH_HEAD_SIZE = 192
#: FlashAttention gives each document a row of its launch grid, and CUDA allows no more rows than this.
_MAX_FLASH_DOCUMENTS = 65535
#: This is more micro-batches than a pipeline has in flight, so recompute finds the offsets of its forward pass.
_CACHED_OFFSETS = 256


def rms_norm(hidden: Tensor, weight: Tensor, eps: float) -> Tensor | None:
    """Normalize the last dimension. torch does that in one kernel only if both tensors have the same type."""
    if weight.dtype != hidden.dtype:
        return None
    return torch.nn.functional.rms_norm(hidden, weight.shape, weight, eps)


def flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    options: AttentionOptions,
    document_lengths: Sequence[int] = (),
    sinks: Tensor | None = None,
) -> Tensor | None:
    """Compute causal attention in one FlashAttention call, with any window, joined documents and sinks.

    The tensors are (batch, heads, sequence, head size). The caller must check that the GPU is Ampere or later.
    """
    if options.dropout or not options.causal or len(document_lengths) > _MAX_FLASH_DOCUMENTS:
        return None
    if not _fits_flash_attention(query, key, value):
        return None

    call = FlashCall(window=options.window, scale=options.scale)
    if document_lengths:
        offsets = _copy_offsets_to_device(tuple(document_lengths), query.device)
        call = dataclasses.replace(call, offsets=offsets, longest_document=max(document_lengths))

    if sinks is None:
        return call.forward(query, key, value).output
    output: Tensor = _FlashAttentionWithSinks.apply(call, query, key, value, sinks)  # type: ignore[no-untyped-call]
    return output


class _FlashAttentionWithSinks(torch.autograd.Function):
    """A sink only adds a term to the softmax's denominator, so the kernels need not know of it.

    The forward pass corrects the output and the log-sum-exp. The backward kernel derives the probabilities from those
    two, and so gives the gradients of attention with sinks.
    """

    @staticmethod
    def forward(
        ctx: AutogradContext, call: FlashCall, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor
    ) -> Tensor:
        plain = call.forward(query, key, value)
        log_sum_exp = torch.logaddexp(plain.log_sum_exp, sinks.float().unsqueeze(1))
        share_of_keys = torch.exp(plain.log_sum_exp - log_sum_exp)
        # Selective recompute keeps the kernel's results, so they must not be changed in place.
        output = (plain.output * share_of_keys.unsqueeze(-1)).to(query.dtype)

        ctx.call = call
        ctx.save_for_backward(query, key, value, sinks, *plain._replace(output=output, log_sum_exp=log_sum_exp))
        return output

    @staticmethod
    def backward(ctx: AutogradContext, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, *saved_results = ctx.saved_tensors
        results = FlashResults(*saved_results)
        state_gradients = ctx.call.backward(gradient, query, key, value, results)

        share_of_sink = torch.exp(sinks.float().unsqueeze(1) - results.log_sum_exp)
        along_output = (gradient.float() * results.output).sum(dim=-1)
        sinks_gradient = -(share_of_sink * along_output).sum(dim=(0, 2))
        return None, *state_gradients, sinks_gradient.to(sinks.dtype)


def _fits_flash_attention(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Return whether FlashAttention takes tensors of these types, head sizes and strides."""
    head_size = query.shape[-1]
    if head_size % _FLASH_HEAD_MULTIPLE or head_size > _MAX_FLASH_HEAD_SIZE:
        return False
    if query.dtype not in _FLASH_DTYPES or value.shape != key.shape:
        return False
    return all(tensor.is_cuda and tensor.stride(-1) == 1 and tensor.numel() > 0 for tensor in (query, key, value))


@functools.lru_cache(maxsize=_CACHED_OFFSETS)
def _copy_offsets_to_device(document_lengths: tuple[int, ...], device: torch.device) -> Tensor:
    """Return where each document starts, and where the last one ends: the lengths (3, 2) give [0, 3, 5].

    All layers of a micro-batch share one copy, for which the host does not wait.
    """
    offsets = list(itertools.accumulate(document_lengths, initial=0))
    # The tensor is cached, so it must not be created under the caller's dispatch mode or inference mode.
    with disable_dispatch_modes(), torch.inference_mode(False):
        on_host = torch.tensor(offsets, dtype=torch.int32, device="cpu").pin_memory()
        return on_host.to(device, non_blocking=True)
