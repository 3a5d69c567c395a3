"""The reference's balancing of experts: plain formulas on one sequence at a time, which share no code with a job's."""

import contextlib
import functools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from xbackend.family import Batch, Family
from xbackend.job.schema import Moe
from xbackend.sharding_plan import ExpertLayer


class PlainBalancing:
    """Watches the routers of a stock model that gets one sequence in each call."""

    def __init__(self, family: Family, settings: Moe) -> None:
        self._family = family
        self._layers = family.plan.experts
        self._weight = family.plan.balance_weight if settings.balance_weight is None else settings.balance_weight
        self._bias_update_rate = settings.bias_update_rate
        #: Each layer's tokens per expert, since the last update.
        self._loads: dict[ExpertLayer, Tensor] = {}

    @contextlib.contextmanager
    def collecting_losses(self, model: nn.Module, batch: Batch) -> Iterator[list[Tensor]]:
        """Yield a list that gains terms while the model runs `batch`. They are to be added to its summed loss."""
        self._losses: list[Tensor] = []
        with contextlib.ExitStack() as hooks:
            if self._layers:
                self._sequences = iter(self._family.list_sequences(batch))
                hooks.enter_context(model.register_forward_pre_hook(self._start_sequence))
            for layer in self._layers:
                if layer.router is None:
                    continue
                router = model.get_submodule(layer.router.module)
                hooks.enter_context(router.register_forward_hook(self._keep_router_output))
                experts = model.get_submodule(layer.module)
                hooks.enter_context(experts.register_forward_pre_hook(functools.partial(self._add_layer, layer)))
            yield self._losses

    def update_biases(self, model: nn.Module) -> None:
        """Move each router's bias one step towards an even load, and start counting anew."""
        for layer, loads in self._loads.items():
            if self._bias_update_rate and layer.router and layer.router.bias:
                bias = model.get_buffer(layer.router.bias)
                bias += self._bias_update_rate * torch.sign(loads.mean() - loads).view_as(bias)
        self._loads = {}

    def _start_sequence(self, model: nn.Module, args: object) -> None:
        self._sequence = next(self._sequences)

    def _keep_router_output(self, router: nn.Module, args: object, output: Tensor | Sequence[Tensor]) -> None:
        self._router_output = output

    def _add_layer(self, layer: ExpertLayer, experts: nn.Module, args: Sequence[Tensor]) -> None:
        """Add one layer's load and loss for the running sequence. The experts' second argument is the choices."""
        assert layer.router is not None
        length = len(self._sequence.prefix) + len(self._sequence.tokens)
        if length == 0:
            return
        counts = torch.bincount(args[1][:length].flatten(), minlength=layer.experts).double()
        self._loads[layer] = self._loads.get(layer, 0) + counts

        output = self._router_output
        logits = output if isinstance(output, Tensor) else output[layer.router.logits_index]
        scores = layer.router.score(logits.flatten(0, -2)[:length].double())
        probabilities = scores / scores.sum(dim=1, keepdim=True)
        loss = layer.experts * (counts / length) @ probabilities.mean(dim=0)
        if self._weight:
            self._losses.append(self._weight * self._sequence.weight * loss / len(self._layers))
