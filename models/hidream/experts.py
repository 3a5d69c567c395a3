"""Runs HiDream's mixtures of experts on the path that the language models' experts take.

Each expert is a module of its own here, and stays one, so checkpoints and adapters keep their names. Where their
layers are plain ones, the experts run as grouped products, for which the host does not wait. Where an engine has split
the layers, or fetches a weight as its layer is called, each expert is called on its rows, after one wait.
"""

import functools
from collections.abc import Sequence

import peft
import torch
from torch import Tensor, nn

from xbackend.family import StockModel
from xbackend.kernels.experts import ExpertRows, Routing, apply_experts
from xbackend.kernels.grouped import GroupedKernels, RowGroups, multiply_groups
from xbackend.kernels.weighted_swiglu import weighted_swiglu
from xbackend.libraries.torch_compat import has_forward_pre_hooks

#: The names of an expert's gate, up and down projections.
_LAYERS = ("w1", "w3", "w2")
_ADAPTER = "default"


def route_through_sorted_rows(mixture: StockModel, kernels: GroupedKernels | None) -> None:
    """Replace the `forward` of a stock mixture. The stock one selects each expert's tokens by a mask, which waits."""
    arithmetic = functools.partial(_run_experts, mixture.experts, kernels)

    def forward(x: Tensor) -> Tensor:
        choices, weights, _balancing_loss = mixture.gate(x)
        routed = apply_experts(x.flatten(0, 1), Routing(choices, weights), arithmetic, experts=len(mixture.experts))
        output: Tensor = routed.view(x.shape) + mixture.shared_experts(x)
        return output

    mixture.forward = forward


def _run_experts(experts: nn.ModuleList, kernels: GroupedKernels | None, rows: ExpertRows) -> Tensor:
    """The `ExpertArithmetic` of a list of experts."""
    groups = RowGroups(rows.counts)
    factors = rows.weights.unsqueeze(1)
    gates, ups, downs = ([getattr(expert, name) for expert in experts] for name in _LAYERS)

    if not all(_can_be_grouped(layers) for layers in (gates, ups, downs)):
        # An expert without rows is called too, since the ranks that gather its weights must agree.
        parts = rows.hidden.split(groups.host_counts)
        return torch.cat([expert(part) for expert, part in zip(experts, parts, strict=True)]) * factors

    gate = _project(gates, rows.hidden, groups, kernels)
    up = _project(ups, rows.hidden, groups, kernels)
    activations = weighted_swiglu(torch.cat([gate, up], dim=1), factors)
    return _project(downs, activations, groups, kernels)


def _can_be_grouped(layers: Sequence[StockModel]) -> bool:
    """Return whether the experts' layers are all alike, and can be computed from their weights without a call."""
    if all(type(layer) is peft.tuners.lora.Linear for layer in layers):
        linears = []
        for layer in layers:
            linears += [layer.base_layer, layer.lora_A[_ADAPTER], layer.lora_B[_ADAPTER]]
    else:
        linears = list(layers)
    return all(type(linear) is nn.Linear and not has_forward_pre_hooks(linear) for linear in linears)


def _project(layers: Sequence[StockModel], rows: Tensor, groups: RowGroups, kernels: GroupedKernels | None) -> Tensor:
    """Apply each expert's layer to its rows, with its adapter if it has one."""

    def multiply(inputs: Tensor, linears: Sequence[StockModel]) -> Tensor:
        weights = [linear.weight for linear in linears]
        return multiply_groups(inputs.to(weights[0].dtype), weights, groups, kernels)

    first = layers[0]
    if type(first) is nn.Linear:
        return multiply(rows, layers)

    # The layers of one adapter have the same dropout and scale.
    output = multiply(rows, [layer.base_layer for layer in layers])
    narrow = multiply(first.lora_dropout[_ADAPTER](rows), [layer.lora_A[_ADAPTER] for layer in layers])
    change = multiply(narrow * first.scaling[_ADAPTER], [layer.lora_B[_ADAPTER] for layer in layers])
    return output + change.to(output.dtype)
