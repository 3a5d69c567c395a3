"""Fused linear cross-entropy: a language model's output projection and its loss in one operation.

The logits are computed for a chunk of tokens at a time, so the (tokens, vocabulary) matrix never exists. The
vocabulary may be sharded over tensor-parallel ranks.
"""

import math
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from xbackend.libraries.torch_compat import AutogradContext
from xbackend.sharding_plan import LogitTransform

#: The tokens are cut into this many chunks, as long as a chunk's size stays within the two bounds.
_PREFERRED_CHUNKS = 8
_MIN_CHUNK_TOKENS = 256
_MAX_CHUNK_TOKENS = 1024


@dataclass(frozen=True)
class VocabularyShard:
    """The rows of the output projection that one rank has."""

    #: The token id of the rank's first row.
    start: int
    #: The number of the rank's rows that stand for tokens. Any further rows are padding.
    size: int
    #: The ranks over which the vocabulary is sharded, or None if this rank has all of it.
    group: dist.ProcessGroup | None = None
    #: How the products with these rows become logits.
    transform: LogitTransform = field(default_factory=LogitTransform)


class LinearCrossEntropy(nn.Module):
    """The output projection with its loss. As a module, it has its weight gathered by ZeRO 3 or FSDP when called."""

    def __init__(self, rows: int, width: int, *, dtype: torch.dtype, vocabulary: VocabularyShard) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(rows, width, dtype=dtype))
        self.vocabulary = vocabulary

    def forward(self, hidden: Tensor, labels: Tensor, expected_gradient: Tensor | None) -> Tensor:
        """Return the summed loss as `linear_cross_entropy` does, or without `expected_gradient` each token's loss."""
        weight = self.weight.to_local() if isinstance(self.weight, DTensor) else self.weight
        if expected_gradient is None:
            return token_cross_entropy(hidden, weight, labels, vocabulary=self.vocabulary)
        return linear_cross_entropy(
            hidden, weight, labels, vocabulary=self.vocabulary, expected_gradient=expected_gradient
        )


def linear_cross_entropy(
    hidden: Tensor, weight: Tensor, labels: Tensor, *, vocabulary: VocabularyShard, expected_gradient: Tensor
) -> Tensor:
    """Return the cross-entropy of the logits `hidden @ weight.T`, summed over the tokens, in fp32.

    Args:
        hidden: (..., width)
        weight: (local vocabulary, width)
        labels: (...). Tokens with a negative label do not count.
        expected_gradient: The gradient that will probably reach the loss. The inputs' gradients are computed along
            with the loss, while each chunk's logits are at hand. They are corrected for whatever gradient arrives,
            but in fp16 they keep their range only if it is near this one.
    """
    hidden = hidden.flatten(0, -2)
    labels = labels.flatten()

    # This is decided here, because gradients are always off inside a Function's forward.
    needs_gradients = torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad)
    gradient_scale = expected_gradient if needs_gradients else None
    loss: Tensor = _LinearCrossEntropyFunction.apply(hidden, weight, labels, vocabulary, gradient_scale)  # type: ignore[no-untyped-call]
    return loss


class _LinearCrossEntropyFunction(torch.autograd.Function):
    """Computes the loss and, unless `gradient_scale` is None, the gradients, all in the forward pass.

    `hidden` is (tokens, width) and `labels` is (tokens,). The forward pass saves the gradients of `loss *
    gradient_scale`. The backward pass only multiplies them by `loss_grad / gradient_scale`, in place, so it can run
    only once.
    """

    @staticmethod
    def forward(
        ctx: AutogradContext,
        hidden: Tensor,
        weight: Tensor,
        labels: Tensor,
        vocabulary: VocabularyShard,
        gradient_scale: Tensor | None,
    ) -> Tensor:
        is_weight_trained = ctx.needs_input_grad[1]
        loss = hidden.new_zeros((), dtype=torch.float32)
        hidden_grad = None if gradient_scale is None else hidden.new_empty(hidden.shape)
        weight_grad: Tensor | None = None

        for chunk in _split_into_chunks(len(labels)):
            logits = (hidden[chunk] @ weight.t()).float()
            loss += _compute_token_losses(logits, labels[chunk], vocabulary, gradient_scale).sum()

            if hidden_grad is not None:
                # The logits now hold their own gradient. Reusing the name frees the fp32 copy.
                logits = logits.to(hidden.dtype)
                hidden_grad[chunk] = logits @ weight
                if is_weight_trained:
                    weight_grad = _add_product(weight_grad, logits.t(), hidden[chunk])

            # Otherwise this chunk's logits would live until the next chunk's had been computed.
            del logits

        if hidden_grad is not None and vocabulary.group is not None:
            dist.all_reduce(hidden_grad, group=vocabulary.group)

        ctx.gradients = (hidden_grad, weight_grad)
        ctx.gradient_scale = gradient_scale
        ctx.dtype = weight.dtype
        return loss

    @staticmethod
    def backward(ctx: AutogradContext, loss_grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden_grad, weight_grad = ctx.gradients
        ctx.gradients = None

        correction = loss_grad / ctx.gradient_scale
        if hidden_grad is not None:
            hidden_grad = hidden_grad.mul_(correction).to(ctx.dtype)
        if weight_grad is not None:
            weight_grad = weight_grad.mul_(correction).to(ctx.dtype)
        return hidden_grad, weight_grad, None, None, None


def token_cross_entropy(hidden: Tensor, weight: Tensor, labels: Tensor, *, vocabulary: VocabularyShard) -> Tensor:
    """Return each token's cross-entropy in fp32, in the shape of `labels`. A negative label has the loss 0.

    The arguments are those of `linear_cross_entropy`. Each token's loss may get a gradient of its own.
    """
    # With a frozen head, a token's gradient is needed only for its own hidden state, and can be scaled afterwards.
    precomputes_gradient = torch.is_grad_enabled() and hidden.requires_grad and not weight.requires_grad
    losses: Tensor = _TokenCrossEntropyFunction.apply(  # type: ignore[no-untyped-call]
        hidden.flatten(0, -2), weight, labels.flatten(), vocabulary, precomputes_gradient
    )
    return losses.view(labels.shape)


class _TokenCrossEntropyFunction(torch.autograd.Function):
    """Computes each token's loss. `hidden` is (tokens, width) and `labels` is (tokens,).

    With `precomputes_gradient`, the forward pass saves the gradient of each token's loss with respect to its hidden
    state. Otherwise the backward pass computes the logits again, since the weight's gradient needs each token's factor.
    """

    @staticmethod
    def forward(
        ctx: AutogradContext,
        hidden: Tensor,
        weight: Tensor,
        labels: Tensor,
        vocabulary: VocabularyShard,
        precomputes_gradient: bool,
    ) -> Tensor:
        losses = hidden.new_empty(len(labels), dtype=torch.float32)
        unit_scale = losses.new_ones(()) if precomputes_gradient else None
        unscaled_grad = hidden.new_empty(hidden.shape) if precomputes_gradient else None

        for chunk in _split_into_chunks(len(labels)):
            logits = (hidden[chunk] @ weight.t()).float()
            losses[chunk] = _compute_token_losses(logits, labels[chunk], vocabulary, unit_scale)
            if unscaled_grad is not None:
                unscaled_grad[chunk] = logits.to(hidden.dtype) @ weight
            del logits

        ctx.vocabulary = vocabulary
        ctx.unscaled_grad = unscaled_grad
        if unscaled_grad is None:
            ctx.save_for_backward(hidden, weight, labels)
        return losses

    @staticmethod
    def backward(ctx: AutogradContext, losses_grad: Tensor) -> tuple[Tensor | None, ...]:
        token_scales = losses_grad.unsqueeze(1)
        weight_grad: Tensor | None = None

        if ctx.unscaled_grad is not None:
            hidden_grad = ctx.unscaled_grad.mul_(token_scales)
            ctx.unscaled_grad = None
        else:
            hidden, weight, labels = ctx.saved_tensors
            hidden_grad = hidden.new_empty(hidden.shape)
            for chunk in _split_into_chunks(len(labels)):
                logits = (hidden[chunk] @ weight.t()).float()
                _compute_token_losses(logits, labels[chunk], ctx.vocabulary, token_scales[chunk])
                logits = logits.to(hidden.dtype)
                hidden_grad[chunk] = logits @ weight
                weight_grad = _add_product(weight_grad, logits.t(), hidden[chunk])
                del logits

        if ctx.vocabulary.group is not None:
            dist.all_reduce(hidden_grad, group=ctx.vocabulary.group)
        if weight_grad is not None:
            weight_grad = weight_grad.to(hidden_grad.dtype)
        return hidden_grad, weight_grad, None, None, None


def _split_into_chunks(tokens: int) -> list[slice]:
    """Return the ranges of tokens whose logits are computed at a time."""
    preferred = math.ceil(tokens / _PREFERRED_CHUNKS)
    size = min(max(preferred, _MIN_CHUNK_TOKENS), _MAX_CHUNK_TOKENS)
    return [slice(start, start + size) for start in range(0, tokens, size)]


def _add_product(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """Add `left @ right` to `total` in place, or start the total. The total is in fp32, whatever the factors are in."""
    if total is None:
        return (left @ right).float()
    if left.dtype == total.dtype:
        return total.addmm_(left, right)
    return total.add_(left @ right)


def _compute_token_losses(
    logits: Tensor, labels: Tensor, vocabulary: VocabularyShard, gradient_scale: Tensor | None
) -> Tensor:
    """Return the loss of each token of a chunk, and overwrite `logits`, which is (tokens, local vocabulary) in fp32.

    `logits` comes in as the head's output, before the model's scale and soft cap. With a `gradient_scale`, a scalar or
    (tokens, 1), it ends up as the gradient of the scaled losses with respect to that output.
    """
    transform = vocabulary.transform
    cap_slope = _transform_in_place(logits, transform, needs_slope=gradient_scale is not None)
    logits[:, vocabulary.size :] = -torch.inf

    # These are (tokens, 1). A label that another rank has is pointed at column 0, and masked wherever it is used.
    label_column = (labels - vocabulary.start).unsqueeze(1)
    is_label_local = (label_column >= 0) & (label_column < vocabulary.size)
    label_column = label_column * is_label_local
    is_counted = (labels >= 0).unsqueeze(1)

    # Subtracting each token's largest logit keeps the exponentials finite.
    max_logit = logits.amax(dim=1, keepdim=True)
    if vocabulary.group is not None:
        dist.all_reduce(max_logit, dist.ReduceOp.MAX, vocabulary.group)
    label_logit = torch.where(is_label_local, logits.gather(1, label_column) - max_logit, 0.0)
    exponentials = logits.sub_(max_logit).exp_()

    # The two sums over the ranks share one collective.
    sums = torch.stack([exponentials.sum(dim=1, keepdim=True), label_logit])
    if vocabulary.group is not None:
        dist.all_reduce(sums, group=vocabulary.group)
    exponential_sum, label_logit = sums
    losses = torch.where(is_counted, exponential_sum.log() - label_logit, 0.0)

    if gradient_scale is not None:
        # The gradient is the softmax minus the one-hot label.
        token_scale = is_counted * gradient_scale
        if transform.scale != 1:
            token_scale = token_scale * transform.scale
        exponentials.mul_(token_scale / exponential_sum)
        exponentials.scatter_add_(1, label_column, -token_scale * is_label_local)
        if cap_slope is not None:
            exponentials.mul_(cap_slope)
    return losses.squeeze(1)


def _transform_in_place(output: Tensor, transform: LogitTransform, *, needs_slope: bool) -> Tensor | None:
    """Turn the head's output into logits. Returns the soft cap's derivative, if there is a cap and it is needed."""
    if transform.softcap is None:
        if transform.scale != 1:
            output.mul_(transform.scale)
        return None

    output.mul_(transform.scale / transform.softcap).tanh_()
    slope = output.square().neg_().add_(1) if needs_slope else None
    output.mul_(transform.softcap)
    return slope
