"""Tensor parallelism on the meta device: layers have one rank's sizes, and collectives only record their bytes.

The planner builds the model with `MetaTensorParallel` in place of an engine's implementation. The bytes go to
`tracer.cost`, counted in *ring passes*: an all-gather or a reduce-scatter is one pass, and an all-reduce is two.
"""

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from xbackend.engines.tensor_parallel import TensorParallel
from xbackend.job.schema import Job
from xbackend.kernels.tracer import Tracer
from xbackend.libraries.torch_compat import AutogradContext

_Collective = Callable[[Tensor], Tensor]


class MetaTensorParallel(TensorParallel):
    """The layers and collectives of the first tensor-parallel rank. Activations are (batch, sequence, ...)."""

    def __init__(self, job: Job, dtype: torch.dtype, tracer: Tracer) -> None:
        self._ranks = job.parallel.tp
        self._meta_group = MetaProcessGroup(self._ranks, tracer)
        super().__init__(
            cast(ProcessGroup, self._meta_group), sequence_parallel=job.parallel.sequence_parallel, dtype=dtype
        )

    def make_column_linear(self, in_features: int, out_features: int, *, bias: bool) -> nn.Module:
        """Return one rank's shard of a column-parallel linear layer, which splits the output features."""
        return nn.Linear(in_features, out_features // self._ranks, bias=bias)

    def make_row_linear(self, in_features: int, out_features: int, *, bias: bool) -> nn.Module:
        """Return one rank's shard of a row-parallel linear layer, which splits the inputs and reduces its output."""
        layer = nn.Linear(in_features // self._ranks, out_features, bias=bias)
        if self.sequence_parallel:
            return _with_output_collective(layer, forward=self._reduce_scatter, backward=self._all_gather)
        return _with_output_collective(layer, forward=self._all_reduce, backward=_identity)

    def make_embedding(self, rows: int, width: int, padding_idx: int | None) -> nn.Module:
        """Return one rank's shard of an embedding that is split by vocabulary, and all-reduces its output."""
        layer = nn.Embedding(rows // self._ranks, width)
        return _with_output_collective(layer, forward=self._all_reduce, backward=_identity)

    def sum_gradient(self, hidden: Tensor) -> Tensor:
        """Return `hidden` unchanged, and all-reduce its gradient in the backward pass."""
        return communicate(hidden, forward=_identity, backward=self._all_reduce)

    def split_sequence(self, hidden: Tensor) -> Tensor:
        """Return this rank's part of the sequence, and all-gather its gradient in the backward pass."""
        return communicate(hidden, forward=self._local_part, backward=self._all_gather)

    def join_sequence(self, hidden: Tensor, *, partial_gradients: bool) -> Tensor:
        """All-gather the sequence. The gradient is reduce-scattered if `partial_gradients`, and otherwise sliced."""
        backward = self._reduce_scatter if partial_gradients else self._local_part
        return communicate(hidden, forward=self._all_gather, backward=backward)

    def _all_reduce(self, hidden: Tensor) -> Tensor:
        self._meta_group.allreduce([hidden])
        return _identity(hidden)

    def _all_gather(self, hidden: Tensor) -> Tensor:
        batch, local_length, *features = hidden.shape
        gathered = hidden.new_empty(batch, local_length * self._ranks, *features)
        self._meta_group.record_ring_passes(gathered, passes=1)
        return gathered

    def _reduce_scatter(self, hidden: Tensor) -> Tensor:
        self._meta_group.record_ring_passes(hidden, passes=1)
        return self._local_part(hidden)

    def _local_part(self, hidden: Tensor) -> Tensor:
        """Return this rank's part of the sequence, which takes no communication."""
        batch, length, *features = hidden.shape
        return hidden.new_empty(batch, length // self._ranks, *features)


class MetaProcessGroup:
    """The subset of torch's ProcessGroup that the sharded layers use. Its collectives add their bytes to the tracer."""

    def __init__(self, ranks: int, tracer: Tracer) -> None:
        self._ranks = ranks
        self._tracer = tracer

    def size(self) -> int:
        return self._ranks

    def rank(self) -> int:
        return 0

    def allreduce(self, tensors: list[Tensor], options: object = None) -> None:
        """Record an all-reduce, which is a reduce-scatter and an all-gather. `dist.all_reduce` calls this too."""
        self.record_ring_passes(tensors[0], passes=2)

    def record_ring_passes(self, unsharded: Tensor, *, passes: int) -> None:
        """Add `passes` ring passes over a tensor of the size of `unsharded` to the tracer's cost."""
        self._tracer.cost.tensor_parallel_bytes += passes * unsharded.nbytes
        self._tracer.cost.ring_passes += passes


class _CollectivePair(torch.autograd.Function):
    """An autograd function that runs one collective on its input, and another on its gradient."""

    @staticmethod
    def forward(ctx: AutogradContext, hidden: Tensor, forward: _Collective, backward: _Collective) -> Tensor:
        ctx.backward_collective = backward
        return forward(hidden)

    @staticmethod
    def backward(ctx: AutogradContext, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.backward_collective(gradient), None, None


def communicate(hidden: Tensor, *, forward: _Collective, backward: _Collective) -> Tensor:
    """Apply `forward` to `hidden` now, and `backward` to its gradient in the backward pass."""
    result: Tensor = _CollectivePair.apply(hidden, forward, backward)  # type: ignore[no-untyped-call]
    return result


def _with_output_collective(layer: nn.Module, *, forward: _Collective, backward: _Collective) -> nn.Module:
    """Make `layer` apply `forward` to its output and `backward` to that output's gradient, and return the layer."""

    def communicate_output(module: nn.Module, args: object, output: Tensor) -> Tensor:
        return communicate(output, forward=forward, backward=backward)

    layer.register_forward_hook(communicate_output)
    return layer


def _identity(hidden: Tensor) -> Tensor:
    """Return the same memory. Autograd would forbid changing a view in place, as some stock layers do."""
    return hidden.detach()
