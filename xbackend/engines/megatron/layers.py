"""megatron-core's parallel layers, with the call signatures of the stock layers that they replace."""

from typing import Any

import torch
from megatron.core import tensor_parallel
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from xbackend.engines.cross_entropy import VocabularySlice, chunked_cross_entropy


class ColumnLinear(tensor_parallel.ColumnParallelLinear):
    """Does not reduce its input's gradient: the region around it does, once for all of its columns."""

    def __init__(self, inputs: int, outputs: int, bias: bool, config: Any) -> None:
        super().__init__(inputs, outputs, config=config, init_method=None, bias=bias, disable_grad_reduce=True)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = super().forward(x.flatten(0, -2))[0]
        return output.view(*x.shape[:-1], -1)


class RowLinear(tensor_parallel.RowParallelLinear):
    def __init__(self, inputs: int, outputs: int, bias: bool, config: Any) -> None:
        super().__init__(
            inputs, outputs, config=config, init_method=None, bias=bias, input_is_parallel=True, skip_bias_add=False
        )

    def forward(self, x: Tensor) -> Tensor:
        # Sequence parallelism scatters dimension 0, and stock models are batch-first.
        if self.sequence_parallel:
            scattered: Tensor = super().forward(x.transpose(0, 1).contiguous())[0]
            return scattered.transpose(0, 1)
        output: Tensor = super().forward(x.flatten(0, -2))[0]
        return output.view(*x.shape[:-1], -1)


class Embedding(tensor_parallel.VocabParallelEmbedding):
    def __init__(self, rows: int, width: int, padding_idx: int | None, config: Any) -> None:
        super().__init__(rows, width, config=config, init_method=None)
        self.padding_idx = padding_idx

    def forward(self, tokens: Tensor) -> Tensor:
        output: Tensor = super().forward(tokens)
        if self.padding_idx is None:
            return output
        # megatron-core 0.16 has no padding_idx, and would train that row.
        return torch.where((tokens == self.padding_idx).unsqueeze(-1), output.detach(), output)


class Head(nn.Module):
    """The output projection and its loss. A module, so that calling it waits for its weight to be gathered."""

    def __init__(self, rows: int, width: int, dtype: torch.dtype, vocabulary: VocabularySlice) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(rows, width, dtype=dtype))
        self.vocabulary = vocabulary

    def forward(self, hidden: Tensor, labels: Tensor, expected_gradient: Tensor) -> Tensor:
        return chunked_cross_entropy(hidden, self.weight, labels, self.vocabulary, expected_gradient)


def sum_gradient(x: Tensor, group: ProcessGroup) -> Tensor:
    """The identity, whose gradient is summed over `group`."""
    # Flat, because megatron-core 0.16 reduces a copy of a gradient that is not contiguous, and returns the original.
    flat: Tensor = tensor_parallel.copy_to_tensor_model_parallel_region(x.reshape(-1), group)
    return flat.view(x.shape)


def share_gradient(x: Tensor, group: ProcessGroup) -> Tensor:
    """The identity, whose gradient is dealt out over `group`, for `sum_gradient` to add up again."""
    if not x.requires_grad:
        return x
    shared = x.view_as(x)
    shared.register_hook(lambda gradient: gradient / group.size())
    return shared


def split_sequence(x: Tensor, group: ProcessGroup) -> Tensor:
    part: Tensor = tensor_parallel.scatter_to_sequence_parallel_region(x.transpose(0, 1), group)
    return part.transpose(0, 1)


def join_sequence(x: Tensor, group: ProcessGroup, partial_gradients: bool) -> Tensor:
    """`partial_gradients`: each rank will get only its share of the result's gradient."""
    whole: Tensor = tensor_parallel.gather_from_sequence_parallel_region(x.transpose(0, 1), partial_gradients, group)
    return whole.transpose(0, 1).contiguous()
