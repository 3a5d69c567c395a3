"""The output projection and cross-entropy in one, a few rows at a time, so that the logits never exist whole."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

_CHUNKS, _FEWEST_ROWS, _MOST_ROWS = 8, 256, 1024


@dataclass(frozen=True)
class VocabularySlice:
    """The rows of the output projection that a rank has. Local rows from `size` on are padding."""

    start: int
    size: int
    #: The ranks that share the vocabulary, or None if this one has it all.
    group: dist.ProcessGroup | None = None


class Head(nn.Module):
    """The output projection and its loss. A module, so that calling it waits for its weight to be gathered."""

    def __init__(self, rows: int, width: int, dtype: torch.dtype, vocabulary: VocabularySlice) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(rows, width, dtype=dtype))
        self.vocabulary = vocabulary

    def forward(self, hidden: Tensor, labels: Tensor, expected_gradient: Tensor) -> Tensor:
        weight = self.weight.to_local() if isinstance(self.weight, DTensor) else self.weight
        return chunked_cross_entropy(hidden, weight, labels, self.vocabulary, expected_gradient)


def chunked_cross_entropy(
    hidden: Tensor, weight: Tensor, labels: Tensor, vocabulary: VocabularySlice, expected_gradient: Tensor
) -> Tensor:
    """The summed loss of `hidden @ weight.T`, in fp32. Negative labels do not count.

    The gradients are made along with the loss, while each chunk's logits are at hand. They are right for any
    gradient that reaches the loss, but in fp16 they keep their range only if it is near `expected_gradient`.
    """
    hidden, labels = hidden.flatten(0, -2), labels.flatten()
    # Inside a Function's forward, gradients are always off.
    needed = torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad)
    apply: Callable[..., Tensor] = _ChunkedCrossEntropy.apply
    return apply(hidden, weight, labels, vocabulary, expected_gradient if needed else None)


class _ChunkedCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, vocabulary: VocabularySlice, scale: Tensor | None
    ) -> Tensor:
        loss = hidden.new_zeros((), dtype=torch.float32)
        hidden_grad = None if scale is None else hidden.new_empty(hidden.shape)
        weight_grad: Tensor | None = None
        step = min(max(-(-len(labels) // _CHUNKS), _FEWEST_ROWS), _MOST_ROWS)
        for start in range(0, len(labels), step):
            rows = slice(start, start + step)
            chunk_loss, logit_grad = _chunk((hidden[rows] @ weight.t()).float(), labels[rows], vocabulary, scale)
            loss += chunk_loss
            if logit_grad is not None and hidden_grad is not None:
                logit_grad = logit_grad.to(hidden.dtype)
                hidden_grad[rows] = logit_grad @ weight
                if ctx.needs_input_grad[1]:
                    weight_grad = _add_product(weight_grad, logit_grad.t(), hidden[rows])
            del logit_grad
        if hidden_grad is not None and vocabulary.group is not None:
            dist.all_reduce(hidden_grad, group=vocabulary.group)
        ctx.results, ctx.scale, ctx.dtype = (hidden_grad, weight_grad), scale, weight.dtype
        return loss

    @staticmethod
    def backward(ctx: Any, loss_grad: Tensor) -> tuple[Tensor | None, ...]:
        correction = loss_grad / ctx.scale
        results, ctx.results = ctx.results, None
        return *(None if grad is None else grad.mul_(correction).to(ctx.dtype) for grad in results), None, None, None


def _add_product(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """Sums in fp32, whatever the factors are in."""
    if total is None:
        return (left @ right).float()
    return total.addmm_(left, right) if left.dtype == total.dtype else total.add_(left @ right)


def _chunk(
    logits: Tensor, labels: Tensor, vocabulary: VocabularySlice, scale: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """The chunk's loss, and with `scale` its gradient, which overwrites `logits`: (rows, local vocabulary)."""
    logits[:, vocabulary.size :] = -torch.inf
    column = (labels - vocabulary.start).unsqueeze(1)
    is_here = (column >= 0) & (column < vocabulary.size)
    column = column * is_here
    counts = (labels >= 0).unsqueeze(1)

    top = logits.amax(dim=1, keepdim=True)
    if vocabulary.group is not None:
        dist.all_reduce(top, dist.ReduceOp.MAX, vocabulary.group)
    target = torch.where(is_here, logits.gather(1, column) - top, 0.0)
    exponentials = logits.sub_(top).exp_()
    sums = torch.stack([exponentials.sum(dim=1, keepdim=True), target])
    if vocabulary.group is not None:
        dist.all_reduce(sums, group=vocabulary.group)
    total, target = sums
    loss = torch.where(counts, total.log() - target, 0.0).sum()
    if scale is None:
        return loss, None
    row_scale = counts * scale
    return loss, exponentials.mul_(row_scale / total).scatter_add_(1, column, -row_scale * is_here)
