"""Counts a model's floating-point operations (FLOPs) with forward hooks, for the model FLOPs utilization (MFU).

The count comes from the shapes of the layers that actually run, so no model needs a formula of its own.
"""

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from xbackend.kernels.attention_flops import count_attention_flops
from xbackend.kernels.grouped import reporting_flops
from xbackend.pieces import ShardSpec

_FLOPS_PER_MULTIPLY_ADD = 2
#: Attention's backward pass costs twice its forward pass.
_ATTENTION_PASSES_IN_TRAINING = 3


@dataclass(frozen=True)
class _CountedWeight:
    """The weight of a linear or convolutional layer."""

    #: The elements that count on this rank. A weight that the tensor-parallel ranks replicate counts once among them.
    elements: float
    is_convolution: bool
    is_trained: bool


class FlopCounter:
    """Adds up the FLOPs of this rank's matrix products, convolutions and attention in `total`.

    Each forward call also adds the cost of its backward pass. Recomputation is not counted.
    """

    def __init__(self, model: nn.Module, specs: Mapping[str, ShardSpec], tp_degree: int) -> None:
        """Register a forward hook on each module of `model` whose `weight` has two or more dimensions.

        `specs` says, by parameter name, whether the `tp_degree` tensor-parallel ranks shard or replicate the weight.
        """
        self.total = 0.0
        self._is_counting = False

        for name, weight in model.named_parameters(remove_duplicate=False):
            module_name, _, attribute = name.rpartition(".")
            if attribute != "weight" or weight.ndim < 2:
                continue

            local_weight = weight.to_local() if isinstance(weight, DTensor) else weight
            copies = tp_degree if specs[name].is_replicated else 1
            counted = _CountedWeight(
                elements=local_weight.numel() / copies,
                is_convolution=weight.ndim > 2,
                is_trained=weight.requires_grad,
            )
            hook = functools.partial(self._count_layer, counted)
            model.get_submodule(module_name).register_forward_hook(hook)

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        """Count the forward passes inside this context, unless gradients are off, as they are in an evaluation."""
        self._is_counting = torch.is_grad_enabled()
        try:
            # Routed experts do not run as modules, and only their products know how many rows this rank has got.
            with reporting_flops(self._count_grouped_product):
                yield
        finally:
            self._is_counting = False

    def _count_grouped_product(self, flops: float) -> None:
        if self._is_counting:
            self.total += flops

    def count_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *,
        causal: bool,
        window: int | None,
        document_lengths: Sequence[int] = (),
    ) -> None:
        """Count one attention call. The tensors are (batch, heads, sequence, head size)."""
        if not self._is_counting:
            return
        passes = _ATTENTION_PASSES_IN_TRAINING if query.requires_grad else 1
        count_flops = functools.partial(count_attention_flops, window=window, value_size=value.shape[-1])
        if not document_lengths:
            self.total += count_flops(query, key, causal=causal) * passes
            return
        for document in query.detach().split(list(document_lengths), dim=2):
            self.total += count_flops(document, document, causal=True) * passes

    def _count_layer(self, weight: _CountedWeight, module: nn.Module, args: tuple[object, ...], output: Tensor) -> None:
        """The forward hook that counts one call of the layer that has `weight`."""
        if not self._is_counting or not args:
            return
        layer_input = args[0]
        # An embedding gets integers, and multiplies nothing.
        if not isinstance(layer_input, Tensor) or not layer_input.is_floating_point():
            return

        if weight.is_convolution:
            output_channels = output.shape[1]
            positions = output.numel() // output_channels
        else:
            positions = math.prod(layer_input.shape[:-1])

        # The weight's gradient and the input's gradient each cost as much as the forward product.
        products = 1
        if weight.is_trained:
            products += 1
        if layer_input.requires_grad:
            products += 1
        self.total += _FLOPS_PER_MULTIPLY_ADD * positions * weight.elements * products
