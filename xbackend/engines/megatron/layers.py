"""megatron-core's parallel layers, with the call signatures of the stock layers that they replace."""

from typing import Any

import torch
from megatron.core import ModelParallelConfig, tensor_parallel
from torch import Tensor, nn

from xbackend.engines.tensor_split import TensorSplit


class MegatronSplit(TensorSplit):
    def _config(self, sequence_parallel: bool = False) -> Any:
        # With CPU initialisation megatron names no device, so the weights land on the meta device.
        return ModelParallelConfig(
            tensor_model_parallel_size=self.group.size(),
            sequence_parallel=sequence_parallel,
            params_dtype=self.dtype,
            use_cpu_initialization=True,
            perform_initialization=False,
        )

    def column(self, inputs: int, outputs: int, bias: bool) -> nn.Module:
        return ColumnLinear(inputs, outputs, bias, self._config())

    def row(self, inputs: int, outputs: int, bias: bool) -> nn.Module:
        return RowLinear(inputs, outputs, bias, self._config(self.sequence_parallel))

    def embedding(self, rows: int, width: int, padding_idx: int | None) -> nn.Module:
        return Embedding(rows, width, padding_idx, self._config())

    def sum_gradient(self, x: Tensor) -> Tensor:
        # Flat, because megatron-core 0.16 reduces a copy of a gradient that is not contiguous and returns the original.
        flat: Tensor = tensor_parallel.copy_to_tensor_model_parallel_region(x.reshape(-1), self.group)
        return flat.view(x.shape)

    def split_sequence(self, x: Tensor) -> Tensor:
        part: Tensor = tensor_parallel.scatter_to_sequence_parallel_region(x.transpose(0, 1), self.group)
        return part.transpose(0, 1)

    def join_sequence(self, x: Tensor, partial_gradients: bool) -> Tensor:
        gather = tensor_parallel.gather_from_sequence_parallel_region
        whole: Tensor = gather(x.transpose(0, 1), partial_gradients, self.group)
        return whole.transpose(0, 1).contiguous()


class ColumnLinear(tensor_parallel.ColumnParallelLinear):
    def __init__(self, inputs: int, outputs: int, bias: bool, config: Any) -> None:
        super().__init__(inputs, outputs, config=config, init_method=None, bias=bias, disable_grad_reduce=True)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = super().forward(x.flatten(0, -2))[0]
        return torch.unflatten(output, 0, x.shape[:-1])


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
        return torch.unflatten(output, 0, x.shape[:-1])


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
