"""Tensor-parallel layers on DTensor. Each collective follows from a change of a tensor's placement."""

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from xbackend.engines.cross_entropy import LinearCrossEntropy, VocabularyShard
from xbackend.engines.tensor_parallel import TensorParallel
from xbackend.libraries.torch_compat import AutogradContext, wait_for_collective

#: The placement of (batch, sequence, ...) activations under sequence parallelism.
_SHARDED_BY_SEQUENCE = Shard(1)


class MeshTensorParallel(TensorParallel):
    """Tensor parallelism on a 1-D mesh. Weights are DTensors, and activations between layers are plain tensors.

    `src_data_rank=None` keeps torch from broadcasting the weights, which have no values yet.
    """

    def __init__(self, mesh: DeviceMesh, *, sequence_parallel: bool, dtype: torch.dtype) -> None:
        super().__init__(mesh.get_group(), sequence_parallel=sequence_parallel, dtype=dtype)
        self._mesh = mesh

    def make_column_linear(self, in_features: int, out_features: int, *, bias: bool) -> nn.Module:
        layer = nn.Linear(in_features, out_features, bias=bias)
        layer.register_forward_pre_hook(lambda module, args: _AsReplicated.apply(args[0], self._mesh))  # type: ignore[no-untyped-call]
        return parallelize_module(layer, self._mesh, ColwiseParallel(), src_data_rank=None)

    def make_row_linear(self, in_features: int, out_features: int, *, bias: bool) -> nn.Module:
        output_placement = _SHARDED_BY_SEQUENCE if self.sequence_parallel else Replicate()
        style = RowwiseParallel(output_layouts=output_placement)
        layer = parallelize_module(
            nn.Linear(in_features, out_features, bias=bias), self._mesh, style, src_data_rank=None
        )
        layer.register_forward_hook(lambda module, args, output: wait_for_collective(output))
        return layer

    def make_embedding(self, rows: int, width: int, padding_idx: int | None) -> nn.Module:
        layer = _VocabularyParallelEmbedding(rows, width, padding_idx)
        layer.weight = self._shard_rows(layer.weight)
        return layer

    def make_head(self, rows: int, width: int, vocabulary: VocabularyShard) -> nn.Module:
        layer = LinearCrossEntropy(rows, width, dtype=self.dtype, vocabulary=vocabulary)
        layer.weight = self._shard_rows(layer.weight)
        return layer

    def sum_gradient(self, x: Tensor) -> Tensor:
        return _redistribute(x, self._mesh, source=Replicate(), target=Replicate(), partial_gradients=True)

    def split_sequence(self, x: Tensor) -> Tensor:
        return _redistribute(x, self._mesh, source=Replicate(), target=_SHARDED_BY_SEQUENCE)

    def join_sequence(self, x: Tensor, *, partial_gradients: bool) -> Tensor:
        return _redistribute(
            x, self._mesh, source=_SHARDED_BY_SEQUENCE, target=Replicate(), partial_gradients=partial_gradients
        )

    def _shard_rows(self, weight: Tensor) -> nn.Parameter:
        return nn.Parameter(distribute_tensor(weight, self._mesh, [Shard(0)], src_data_rank=None))


def _redistribute(
    local: Tensor, mesh: DeviceMesh, *, source: Placement, target: Placement, partial_gradients: bool = False
) -> Tensor:
    """Take `local` as this rank's part of a tensor placed as `source`, and return its part when placed as `target`.

    With `partial_gradients`, the ranks' gradients of the result are summed in the backward pass.
    """
    distributed = DTensor.from_local(local, mesh, [source], run_check=False)
    redistributed = distributed.redistribute(placements=[target])
    gradient_placement = Partial() if partial_gradients else target
    return wait_for_collective(redistributed.to_local(grad_placements=[gradient_placement]))


class _AsReplicated(torch.autograd.Function):
    """Wraps a plain tensor as a replicated DTensor. Unlike `DTensor.from_local`, this leaves the gradient partial."""

    @staticmethod
    def forward(ctx: AutogradContext, local: Tensor, mesh: DeviceMesh) -> DTensor:
        return DTensor.from_local(local, mesh, [Replicate()], run_check=False)

    @staticmethod
    def backward(ctx: AutogradContext, gradient: DTensor) -> tuple[Tensor, None]:
        assert gradient.placements[0].is_partial()
        return gradient.to_local(), None


class _VocabularyParallelEmbedding(nn.Embedding):
    """An embedding whose weight is a DTensor that is sharded by rows.

    Each rank looks up the tokens of its own rows, and the results are summed. DTensor's own lookup would build the
    gradient of the entire vocabulary on every rank.
    """

    def forward(self, tokens: Tensor) -> Tensor:
        assert isinstance(self.weight, DTensor)
        mesh = self.weight.device_mesh
        local_rows = self.weight.to_local()
        first_token = mesh.get_local_rank() * len(local_rows)
        own_tokens = range(first_token, first_token + len(local_rows))

        local_padding_idx = None
        if self.padding_idx is not None and self.padding_idx in own_tokens:
            local_padding_idx = self.padding_idx - first_token

        # The tokens of other ranks look up row 0, and their results are then zeroed.
        is_own = (tokens >= own_tokens.start) & (tokens < own_tokens.stop)
        row_indices = (tokens - first_token) * is_own
        embedded = nn.functional.embedding(row_indices, local_rows, local_padding_idx)
        return _redistribute(embedded * is_own.unsqueeze(-1), mesh, source=Partial(), target=Replicate())
