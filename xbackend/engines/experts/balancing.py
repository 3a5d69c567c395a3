"""Measures the experts' load, and evens it out with a loss on the routers or with their biases.

The balancing loss of one sequence in one layer is `experts * sum(f * p)`. For each expert, `f` is the share of the
sequence's tokens that chose it, and `p` is its mean routing probability over those tokens. An update's loss is the
mean over the layers, and the mean over the sequences with their weights in the task's loss. No sequence's term depends
on another's, so the result is the same however the batch is cut. docs/experts.md has the details.

Only `p` has a gradient, and the loss is linear in it. So each rank can add the term of its own tokens to the backward
pass right where the router runs, and nothing crosses between pipeline stages.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from xbackend.backend import Backend
from xbackend.errors import InputError
from xbackend.family import Batch, RoutedSequence, ShardingPlan
from xbackend.job.schema import Moe
from xbackend.kernels.experts import Routing
from xbackend.libraries.torch_compat import AutogradContext
from xbackend.sharding_plan import ExpertLayer, Router

#: The entries that `describe_sequences` adds to a training batch.
_BOUNDS = "routed_bounds"
_WEIGHTS = "routed_weights"
_TOKEN_INDICES = "routed_token_indices"
#: Keeps scores that have all underflowed from dividing by zero.
_SMALLEST_SCORE_SUM = 1e-20


def describe_sequences(sequences: Sequence[RoutedSequence], token_indices: Tensor) -> dict[str, Tensor]:
    """Return the batch entries that tell the balancer which sequences this rank's tokens belong to.

    `token_indices` has the index in the flattened micro-batch of each token that this rank's routers see.
    """
    bounds = []
    weights = []
    for sequence in sequences:
        bounds.append([sequence.tokens.start, sequence.tokens.stop, sequence.prefix.start, sequence.prefix.stop])
        # Both `f` and `p` are means over the sequence's tokens.
        length = max(len(sequence.tokens) + len(sequence.prefix), 1)
        weights.append(sequence.weight / length**2)
    return {_BOUNDS: torch.tensor(bounds), _WEIGHTS: torch.tensor(weights), _TOKEN_INDICES: token_indices}


class BalancedBatch(NamedTuple):
    """The micro-batch that is running."""

    batch: Batch
    #: What the engine multiplies a summed loss by.
    loss_factor: Tensor
    #: Whether this pass adds to the update's statistics. A recomputation does not, nor does a repeat on another rank.
    is_counted: bool


class Balancer:
    """One rank's part in balancing the layers `plan.experts`.

    Args:
        sum_over_token_ranks: Sums a tensor over the ranks that share a sequence's tokens.
    """

    def __init__(
        self,
        model: nn.Module,
        plan: ShardingPlan,
        settings: Moe,
        backend: Backend,
        *,
        sum_over_token_ranks: Callable[[Tensor], Tensor],
    ) -> None:
        self._model = model
        self._layers = plan.experts
        self._backend = backend
        self._sum_over_token_ranks = sum_over_token_ranks
        self._bias_update_rate = settings.bias_update_rate

        routers = [layer.router for layer in plan.experts if layer.router]
        self._has_routers = len(routers) == len(plan.experts) > 0
        self._weight = plan.balance_weight if settings.balance_weight is None else settings.balance_weight
        #: The logits of each router that has run, until its experts do.
        self._logits: dict[str, Tensor] = {}
        if self._has_routers:
            for router in routers:
                model.get_submodule(router.module).register_forward_hook(functools.partial(self._keep_logits, router))
        if self._bias_update_rate:
            self._widen_biases()

        #: The names of `metrics`. The loads are numbered by their order among the layers of experts.
        self.metric_names = tuple(f"expert_load/{index}" for index in range(len(plan.experts)))
        if self._has_routers:
            self.metric_names = ("balance_loss", *self.metric_names)
        self.metrics = torch.zeros(len(self.metric_names), device=backend.device)

        #: Over the update: each layer's number of tokens for each expert, and the sum of the losses.
        most_experts = max((layer.experts for layer in plan.experts), default=0)
        self._loads = torch.zeros(len(plan.experts), most_experts, dtype=torch.int64, device=backend.device)
        self._summed_loss = torch.zeros(1, device=backend.device)
        self._expert_counts = backend.to_device(torch.tensor([layer.experts for layer in plan.experts]))

    def start_update(self) -> None:
        """Forget the statistics of the previous update."""
        self._loads.zero_()
        self._summed_loss.zero_()

    def observe(self, layer: ExpertLayer, routing: Routing, running: BalancedBatch) -> Routing:
        """Count a layer's load, and return its routing with the balancing loss attached. An evaluation does neither."""
        logits = self._logits.pop(layer.router.module, None) if layer.router else None
        if _BOUNDS not in running.batch:
            return routing

        membership = _find_membership(running.batch)
        tokens = membership.shape[1]
        if len(routing.choices) != tokens:
            raise InputError(f"{layer.module} routes {len(routing.choices)} tokens, but the batch has {tokens}.")
        is_chosen = membership.new_zeros(tokens, layer.experts)
        is_chosen.scatter_add_(1, routing.choices, membership.new_ones(routing.choices.shape))
        # (sequences, experts). A product is exact for counts, and adds in a fixed order.
        local_counts = membership @ is_chosen
        if running.is_counted:
            self._loads[self._layers.index(layer), : layer.experts] += local_counts.long().sum(dim=0)
        if not self._has_routers:
            return routing

        counts = self._sum_over_token_ranks(local_counts)
        coefficients = membership.T @ (counts * running.batch[_WEIGHTS].unsqueeze(1))
        probabilities = self._compute_probabilities(layer, logits, expected_shape=is_chosen.shape)
        loss = (coefficients * probabilities).sum() * (layer.experts / len(self._layers))
        if running.is_counted:
            self._summed_loss += loss.detach()
        if not loss.requires_grad:
            return routing

        factor = running.loss_factor * self._weight
        return routing._replace(weights=_AttachLoss.apply(routing.weights, loss, factor))  # type: ignore[no-untyped-call]

    def finish_update(self, total_weight: Tensor) -> None:
        """Add up all the ranks' statistics, and set `metrics`. A layer's load is its busiest expert's over the mean."""
        if not self._layers:
            return
        loads = self._backend.all_reduce(self._loads).float()
        self.metrics = loads.amax(dim=1) * self._expert_counts / loads.sum(dim=1).clamp(min=1)
        if self._has_routers:
            loss = self._backend.all_reduce(self._summed_loss) / total_weight
            self.metrics = torch.cat([loss, self.metrics])

    def update_biases(self) -> None:
        """Raise the bias of each expert that had less than the mean load in the update, and lower that of the others.

        This is DeepSeek-V3's rule. The comparison is in integers, so that no rounding depends on the layout.
        """
        if not self._bias_update_rate:
            return
        for layer, padded_loads in zip(self._layers, self._loads, strict=True):
            bias = self._model.get_buffer(_get_bias_name(layer))
            is_on_another_stage = bias.is_meta
            if is_on_another_stage:
                continue
            loads = padded_loads[: layer.experts]
            direction = torch.sign(loads.sum() - loads * layer.experts)
            bias.add_(direction.view_as(bias).float(), alpha=self._bias_update_rate)

    def _widen_biases(self) -> None:
        """Keep the biases in fp32, since half precision would round their steps away."""
        for layer in self._layers:
            name = _get_bias_name(layer)
            module_name, _, attribute = name.rpartition(".")
            setattr(self._model.get_submodule(module_name), attribute, self._model.get_buffer(name).float())

    def _keep_logits(self, router: Router, module: nn.Module, args: object, output: Tensor | Sequence[Tensor]) -> None:
        """The forward hook of a router."""
        self._logits[router.module] = output if isinstance(output, Tensor) else output[router.logits_index]

    def _compute_probabilities(self, layer: ExpertLayer, logits: Tensor | None, expected_shape: torch.Size) -> Tensor:
        """Return the router's scores, scaled to add up to 1 for each token, as (tokens, experts) in fp32."""
        assert layer.router is not None
        if logits is None or logits.flatten(0, -2).shape != expected_shape:
            raise InputError(f"{layer.router.module} does not give a logit for each token and each of its experts.")
        if not self._weight:
            logits = logits.detach()
        scores = layer.router.score(logits.flatten(0, -2).float())
        return scores / scores.sum(dim=1, keepdim=True).clamp(min=_SMALLEST_SCORE_SUM)


def _get_bias_name(layer: ExpertLayer) -> str:
    if layer.router is None or layer.router.bias is None:
        raise InputError(f"moe.bias_update_rate is set, but the router of {layer.module} has no bias. Leave it out.")
    return layer.router.bias


def _find_membership(batch: Batch) -> Tensor:
    """Return (sequences, local tokens), with 1 where the token belongs to the sequence and otherwise 0."""
    indices = batch[_TOKEN_INDICES]
    start, stop, prefix_start, prefix_stop = batch[_BOUNDS].unsqueeze(2).unbind(dim=1)
    is_own = (indices >= start) & (indices < stop)
    is_in_prefix = (indices >= prefix_start) & (indices < prefix_stop)
    membership: Tensor = (is_own | is_in_prefix).float()
    return membership


class _AttachLoss(torch.autograd.Function):
    """Returns `carrier` unchanged. When the backward pass reaches it, `loss` gets the gradient `factor`."""

    @staticmethod
    def forward(ctx: AutogradContext, carrier: Tensor, loss: Tensor, factor: Tensor) -> Tensor:
        ctx.factor = factor
        return carrier.view_as(carrier)

    @staticmethod
    def backward(ctx: AutogradContext, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        return gradient, ctx.factor, None
