"""Runs a family's layers of experts in the job's layout. This is what an engine supplies as `Kernels.run_experts`.

Tensor parallelism does not split the experts' matrices, which are small. It splits their tokens: every rank of a
pipeline stage routes tokens of its own, and the experts' gradients are summed over all the ranks that have them.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from xbackend.backend import Backend
from xbackend.engines.experts.balancing import BalancedBatch, Balancer, describe_sequences
from xbackend.engines.experts.exchange import ExpertParallel
from xbackend.engines.tensor_parallel import TensorParallel
from xbackend.family import Batch, Family
from xbackend.job.schema import Job
from xbackend.kernels.experts import ExpertArithmetic, Routing, apply_experts
from xbackend.sharding_plan import ExpertLayer

#: The entry of a training batch with the indices of the units that have run on it, which tells a recomputation apart.
_FINISHED_UNITS = "routed_units"


class ExpertRunner:
    """Balances, splits and dispatches the tokens of the layers that the family's plan names.

    Args:
        model: The sharded model, while it is still on the meta device.
        sum_over_sequence_ranks: Sums a tensor over the context-parallel ranks.
    """

    def __init__(
        self,
        job: Job,
        family: Family,
        backend: Backend,
        *,
        model: nn.Module,
        tensor_parallel: TensorParallel | None,
        expert_parallel: ExpertParallel | None,
        sum_over_sequence_ranks: Callable[[Tensor], Tensor],
    ) -> None:
        self._parallel = job.parallel
        self._family = family
        self._tensor_parallel = tensor_parallel
        self._tp_rank = tensor_parallel.group.rank() if tensor_parallel else 0
        self._apply_experts = expert_parallel.apply_experts if expert_parallel else apply_experts
        self._sum_over_sequence_ranks = sum_over_sequence_ranks
        self.balancer = Balancer(model, family.plan, job.moe, backend, sum_over_token_ranks=self._sum_over_token_ranks)

    def describe_training_batch(self, padded_batch: Batch, *, unpadded: Batch, cp_rank: int) -> Batch:
        """Return the entries to add to this rank's part of a micro-batch, so that its routers are balanced.

        `unpadded` is the batch as the family made it, and `padded_batch` is that after `pad_batch`.
        """
        if not self._family.plan.experts:
            return {}
        samples, tokens, *_ = next(iter(self._family.stream_shapes(padded_batch).values()))
        indices = torch.arange(samples * tokens).view(samples, tokens).tensor_split(self._parallel.cp, dim=1)[cp_rank]
        if self._parallel.sequence_parallel:
            indices = indices.tensor_split(self._parallel.tp, dim=1)[self._tp_rank]
        entries = describe_sequences(self._family.list_sequences(unpadded), indices.flatten())
        return {**entries, _FINISHED_UNITS: set()}

    def enter_unit(self, index: int, batch: Batch, loss_factor: Tensor) -> None:
        """Note the micro-batch for which a unit is about to run, or to be recomputed."""
        finished_units = batch.get(_FINISHED_UNITS, {index})
        is_first_pass = index not in finished_units
        finished_units.add(index)

        # Without sequence parallelism, the routers of all the tensor-parallel ranks see the same tokens.
        has_own_tokens = self._parallel.sequence_parallel or self._tp_rank == 0
        self._running = BalancedBatch(batch, loss_factor, is_counted=is_first_pass and has_own_tokens)

    def run(self, layer: ExpertLayer, hidden: Tensor, routing: Routing, arithmetic: ExpertArithmetic) -> Tensor:
        """Return the weighted sum of each token's experts, as (tokens, width)."""
        routing = self.balancer.observe(layer, routing, self._running)

        tensor_parallel = self._tensor_parallel
        if tensor_parallel is None or tensor_parallel.sequence_parallel:
            return self._apply_experts(hidden, routing, arithmetic, experts=layer.experts)

        own_routing = Routing(
            choices=_take_own_tokens(routing.choices, tensor_parallel),
            weights=_take_own_tokens(routing.weights, tensor_parallel),
        )
        own_hidden = _take_own_tokens(hidden, tensor_parallel)
        own_output = self._apply_experts(own_hidden, own_routing, arithmetic, experts=layer.experts)
        output = tensor_parallel.join_sequence(own_output.unsqueeze(0), partial_gradients=False)
        # FSDP gathers the weights for the backward pass in a hook on this result. A view would lose that hook if the
        # block added to it in place.
        return output[0, : len(hidden)].clone()

    def _sum_over_token_ranks(self, matrix: Tensor) -> Tensor:
        """Sum a matrix that has no gradient over the context-parallel and the sequence-parallel ranks."""
        if self._tensor_parallel and self._tensor_parallel.sequence_parallel:
            terms = self._tensor_parallel.join_sequence(matrix.unsqueeze(0), partial_gradients=False)
            matrix = terms.view(-1, *matrix.shape).sum(dim=0)
        return self._sum_over_sequence_ranks(matrix)


def _take_own_tokens(values: Tensor, tensor_parallel: TensorParallel) -> Tensor:
    """Return this rank's equal part of replicated (tokens, width). Rows of zeros fill up the last parts."""
    group = tensor_parallel.group
    missing_rows = -len(values) % group.size()
    if missing_rows:
        values = functional.pad(values, (0, 0, 0, missing_rows))
    if not values.is_floating_point():
        return values.chunk(group.size())[group.rank()]
    return tensor_parallel.split_sequence(values.unsqueeze(0)).squeeze(0)
