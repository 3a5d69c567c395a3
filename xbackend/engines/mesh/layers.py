"""A ShardingPlan's layers as DTensor placements. Each collective follows from a change of placement."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from xbackend.engines.cross_entropy import Head, VocabularySlice
from xbackend.engines.tensor_split import TensorSplit

_SEQUENCE = Shard(1)


class MeshSplit(TensorSplit):
    def __init__(self, mesh: DeviceMesh, sequence_parallel: bool, dtype: torch.dtype) -> None:
        super().__init__(mesh.get_group(), sequence_parallel, dtype)
        self._mesh = mesh

    def column(self, inputs: int, outputs: int, bias: bool) -> nn.Module:
        layer = nn.Linear(inputs, outputs, bias)
        layer.register_forward_pre_hook(lambda _, args: _replicated(args[0], self._mesh))
        return parallelize_module(layer, self._mesh, ColwiseParallel(), src_data_rank=None)

    def row(self, inputs: int, outputs: int, bias: bool) -> nn.Module:
        style = RowwiseParallel(output_layouts=_SEQUENCE if self.sequence_parallel else Replicate())
        layer = parallelize_module(nn.Linear(inputs, outputs, bias), self._mesh, style, src_data_rank=None)
        layer.register_forward_hook(lambda _, args, output: _arrived(output))
        return layer

    def embedding(self, rows: int, width: int, padding_idx: int | None) -> nn.Module:
        return self._by_rows(_Embedding(rows, width, padding_idx))

    def head(self, rows: int, width: int, vocabulary: VocabularySlice) -> nn.Module:
        return self._by_rows(Head(rows, width, self.dtype, vocabulary))

    def _by_rows(self, layer: Any) -> nn.Module:
        layer.weight = nn.Parameter(distribute_tensor(layer.weight, self._mesh, [Shard(0)], src_data_rank=None))
        module: nn.Module = layer
        return module

    def sum_gradient(self, x: Tensor) -> Tensor:
        return _move(x, self._mesh, Replicate(), Replicate(), partial_gradients=True)

    def split_sequence(self, x: Tensor) -> Tensor:
        return _move(x, self._mesh, Replicate(), _SEQUENCE)

    def join_sequence(self, x: Tensor, partial_gradients: bool) -> Tensor:
        return _move(x, self._mesh, _SEQUENCE, Replicate(), partial_gradients)


def _move(x: Tensor, mesh: DeviceMesh, start: Placement, end: Placement, partial_gradients: bool = False) -> Tensor:
    moved = DTensor.from_local(x, mesh, [start], run_check=False).redistribute(placements=[end])
    return _arrived(moved.to_local(grad_placements=[Partial() if partial_gradients else end]))


def _arrived(x: Tensor) -> Tensor:
    """A collective's result as a plain tensor, which is all that stock models and pipeline sends expect."""
    return _wait(x) if isinstance(x, AsyncCollectiveTensor) else x


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: AsyncCollectiveTensor) -> Tensor:
        return x.wait()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


class _Replicated(torch.autograd.Function):
    """A local tensor as a replicated one. Unlike `from_local`, it leaves the gradient partial."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, mesh: DeviceMesh) -> DTensor:
        return DTensor.from_local(x, mesh, [Replicate()], run_check=False)

    @staticmethod
    def backward(ctx: Any, gradient: DTensor) -> tuple[Tensor, None]:
        assert gradient.placements[0].is_partial()
        return gradient.to_local(), None


_wait: Callable[..., Tensor] = _Wait.apply
_replicated: Callable[..., Tensor] = _Replicated.apply


class _Embedding(nn.Embedding):
    """Looks up its own rows. DTensor's lookup would make the whole vocabulary's gradient on every rank."""

    def forward(self, tokens: Tensor) -> Tensor:
        assert isinstance(self.weight, DTensor)
        rows, mesh = self.weight.to_local(), self.weight.device_mesh
        start = mesh.get_local_rank() * len(rows)
        is_here = (tokens >= start) & (tokens < start + len(rows))
        padding = None if self.padding_idx is None else self.padding_idx - start
        found = nn.functional.embedding(
            (tokens - start) * is_here, rows, padding if padding in range(len(rows)) else None
        )
        return _move(found * is_here.unsqueeze(-1), mesh, Partial(), Replicate())
