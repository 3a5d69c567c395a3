"""megatron-core's tensor-parallel layers and collectives, adapted to stock models.

Stock models are batch-first, and their layers return one tensor. megatron-core shards the sequence along dimension 0,
and its linear layers return a pair of an output and a bias.
"""

import torch
from megatron.core import ModelParallelConfig, tensor_parallel
from torch import Tensor, nn

from xbackend.engines.megatron.compat import MegatronConfig
from xbackend.engines.tensor_parallel import TensorParallel


class MegatronTensorParallel(TensorParallel):
    """Tensor parallelism on megatron-core. Activations are (batch, sequence, ...)."""

    def make_column_linear(self, in_features: int, out_features: int, *, bias: bool) -> nn.Module:
        return ColumnLinear(in_features, out_features, bias=bias, config=self._layer_config())

    def make_row_linear(self, in_features: int, out_features: int, *, bias: bool) -> nn.Module:
        config = self._layer_config(sequence_parallel=self.sequence_parallel)
        return RowLinear(in_features, out_features, bias=bias, config=config)

    def make_embedding(self, rows: int, width: int, padding_idx: int | None) -> nn.Module:
        return Embedding(rows, width, padding_idx=padding_idx, config=self._layer_config())

    def sum_gradient(self, x: Tensor) -> Tensor:
        # megatron-core 0.16 reduces a copy of a gradient that is not contiguous, and then returns the original. The
        # gradient of a flattened tensor is always contiguous.
        flat: Tensor = tensor_parallel.copy_to_tensor_model_parallel_region(x.reshape(-1), self.group)
        return flat.view(x.shape)

    def split_sequence(self, x: Tensor) -> Tensor:
        sequence_first = x.transpose(0, 1)
        own_tokens: Tensor = tensor_parallel.scatter_to_sequence_parallel_region(sequence_first, self.group)
        return own_tokens.transpose(0, 1).contiguous()

    def join_sequence(self, x: Tensor, *, partial_gradients: bool) -> Tensor:
        sequence_first = x.transpose(0, 1)
        gathered: Tensor = tensor_parallel.gather_from_sequence_parallel_region(
            sequence_first, tensor_parallel_output_grad=partial_gradients, group=self.group
        )
        return gathered.transpose(0, 1).contiguous()

    def _layer_config(self, *, sequence_parallel: bool = False) -> MegatronConfig:
        return ModelParallelConfig(
            tensor_model_parallel_size=self.group.size(),
            sequence_parallel=sequence_parallel,
            params_dtype=self.dtype,
            # With this option megatron-core names no device, so the weights are made on the meta device.
            use_cpu_initialization=True,
            perform_initialization=False,
        )


class ColumnLinear(tensor_parallel.ColumnParallelLinear):
    """A linear layer with sharded output features. It leaves summing its input's gradient to the module around it."""

    def __init__(self, in_features: int, out_features: int, *, bias: bool, config: MegatronConfig) -> None:
        super().__init__(
            in_features, out_features, config=config, init_method=None, bias=bias, disable_grad_reduce=True
        )

    def forward(self, x: Tensor) -> Tensor:
        output, _unused_bias = super().forward(x.flatten(0, -2))
        return torch.unflatten(output, 0, x.shape[:-1])


class RowLinear(tensor_parallel.RowParallelLinear):
    """A linear layer with sharded input features, whose output is summed over the ranks."""

    def __init__(self, in_features: int, out_features: int, *, bias: bool, config: MegatronConfig) -> None:
        super().__init__(
            in_features,
            out_features,
            config=config,
            init_method=None,
            bias=bias,
            input_is_parallel=True,
            skip_bias_add=False,
        )

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor
        if self.sequence_parallel:
            sequence_first = x.transpose(0, 1).contiguous()
            output, _unused_bias = super().forward(sequence_first)
            batch_first: Tensor = output.transpose(0, 1).contiguous()
            return batch_first

        output, _unused_bias = super().forward(x.flatten(0, -2))
        return torch.unflatten(output, 0, x.shape[:-1])


class Embedding(tensor_parallel.VocabParallelEmbedding):
    """An embedding with a sharded vocabulary. As in torch's own, the row `padding_idx` gets no gradient."""

    def __init__(self, rows: int, width: int, *, padding_idx: int | None, config: MegatronConfig) -> None:
        super().__init__(rows, width, config=config, init_method=None)
        self.padding_idx = padding_idx

    def forward(self, tokens: Tensor) -> Tensor:
        output: Tensor = super().forward(tokens)
        if self.padding_idx is None:
            return output

        # megatron-core 0.16 has no padding_idx, and would train that row.
        is_padding = (tokens == self.padding_idx).unsqueeze(-1)
        return torch.where(is_padding, output.detach(), output)
