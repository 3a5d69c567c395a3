"""Counting the model's arithmetic as it runs, for MFU. No family has a formula, and recompute is not counted."""

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from xbackend.kernels.attention import attention_flops
from xbackend.pieces import Shard


class FlopCounter:
    """Of this rank's products, forward and backward. Those that all TP ranks repeat count once among them."""

    def __init__(self, model: nn.Module, shards: Mapping[str, Shard], tp: int) -> None:
        self.total, self._is_on = 0.0, False
        for name, weight in model.named_parameters(remove_duplicate=False):
            owner, _, attribute = name.rpartition(".")
            if attribute == "weight" and weight.ndim > 1:
                size = (weight.to_local() if isinstance(weight, DTensor) else weight).numel()
                hook = functools.partial(self._product, size / (1 if shards[name].spans else tp), weight.ndim > 2)
                model.get_submodule(owner).register_forward_hook(functools.partial(hook, weight.requires_grad))

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        self._is_on = torch.is_grad_enabled()
        try:
            yield
        finally:
            self._is_on = False

    def attention(self, query: Tensor, key: Tensor, causal: bool, window: int | None) -> None:
        if self._is_on:
            self.total += attention_flops(query, key, causal, window) * (3 if query.requires_grad else 1)

    def _product(
        self, size: float, convolves: bool, trained: bool, _: nn.Module, args: tuple[object, ...], output: Tensor
    ) -> None:
        # An embedding's input is whole numbers.
        if self._is_on and args and isinstance(x := args[0], Tensor) and x.is_floating_point():
            rows = output.numel() // output.shape[1] if convolves else math.prod(x.shape[:-1])
            self.total += 2 * rows * size * (1 + trained + x.requires_grad)
