"""What tensor parallelism needs from an engine's library: its layers and its collectives."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from xbackend.engines.cross_entropy import Head, VocabularySlice


class TensorSplit(ABC):
    """Layers are made on the meta device, and asked for by their sizes before the split.

    Between layers, activations are plain local tensors: (batch, sequence, ...).
    """

    def __init__(self, group: ProcessGroup, sequence_parallel: bool, dtype: torch.dtype) -> None:
        self.group, self.sequence_parallel, self.dtype = group, sequence_parallel, dtype

    @abstractmethod
    def column(self, inputs: int, outputs: int, bias: bool) -> nn.Module:
        """Leaves its input's gradient partial: the region around it sums that, once for all of its columns."""

    @abstractmethod
    def row(self, inputs: int, outputs: int, bias: bool) -> nn.Module:
        """Sums its output over the ranks, and under sequence parallelism keeps this rank's part of it."""

    @abstractmethod
    def embedding(self, rows: int, width: int, padding_idx: int | None) -> nn.Module: ...

    def head(self, rows: int, width: int, vocabulary: VocabularySlice) -> nn.Module:
        return Head(rows // self.group.size(), width, self.dtype, vocabulary)

    @abstractmethod
    def sum_gradient(self, x: Tensor) -> Tensor:
        """The identity, whose gradient is summed over the ranks."""

    def share_gradient(self, x: Tensor) -> Tensor:
        """The identity, whose gradient is dealt out over the ranks, for `sum_gradient` to add up again."""
        if not x.requires_grad:
            return x
        shared = x.view_as(x)
        shared.register_hook(lambda gradient: gradient / self.group.size())
        return shared

    @abstractmethod
    def split_sequence(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def join_sequence(self, x: Tensor, partial_gradients: bool) -> Tensor:
        """`partial_gradients`: each rank will get only its share of the result's gradient."""
