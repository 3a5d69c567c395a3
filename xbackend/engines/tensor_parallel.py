"""The interface through which tensor parallelism gets parallel layers and collectives from an engine's library."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from xbackend.engines.cross_entropy import LinearCrossEntropy, VocabularyShard


class TensorParallel(ABC):
    """Makes tensor-parallel layers, and runs the differentiable collectives between them.

    Layers are made on the meta device, and the sizes that the methods take are the unsharded ones. Between layers,
    activations are plain local tensors of shape (batch, sequence, ...).
    """

    def __init__(self, group: ProcessGroup, *, sequence_parallel: bool, dtype: torch.dtype) -> None:
        self.group = group
        self.sequence_parallel = sequence_parallel
        self.dtype = dtype

    @abstractmethod
    def make_column_linear(self, in_features: int, out_features: int, *, bias: bool) -> nn.Module:
        """Return a linear layer that shards its output features.

        The layer leaves its input's gradient partial. The region around it (an attention or an MLP) sums that
        gradient once for all of its column-parallel layers.
        """

    @abstractmethod
    def make_row_linear(self, in_features: int, out_features: int, *, bias: bool) -> nn.Module:
        """Return a linear layer that shards its input features, and sums its output over the ranks.

        Under sequence parallelism, the layer returns only this rank's part of the sequence.
        """

    @abstractmethod
    def make_embedding(self, rows: int, width: int, padding_idx: int | None) -> nn.Module:
        """Return an embedding that shards its rows, and gives every rank the complete result."""

    def make_head(self, rows: int, width: int, vocabulary: VocabularyShard) -> nn.Module:
        """Return a fused linear cross-entropy over this rank's shard of the vocabulary."""
        local_rows = rows // self.group.size()
        return LinearCrossEntropy(local_rows, width, dtype=self.dtype, vocabulary=vocabulary)

    @abstractmethod
    def sum_gradient(self, x: Tensor) -> Tensor:
        """Return `x` unchanged, and sum its gradient over the ranks in the backward pass."""

    def divide_gradient(self, x: Tensor) -> Tensor:
        """Return `x` unchanged, and divide its gradient by the number of ranks, for `sum_gradient` to add up again."""
        if not x.requires_grad:
            return x
        alias = x.view_as(x)
        alias.register_hook(lambda gradient: gradient / self.group.size())
        return alias

    @abstractmethod
    def split_sequence(self, x: Tensor) -> Tensor:
        """Return this rank's part of the sequence of a replicated `x`. The backward pass gathers the gradient."""

    @abstractmethod
    def join_sequence(self, x: Tensor, *, partial_gradients: bool) -> Tensor:
        """Gather the sequence from all the ranks.

        With `partial_gradients`, each rank computes only a part of the result's gradient, so the backward pass is a
        reduce-scatter. Otherwise each rank has the complete gradient, and keeps that of its own tokens.
        """
