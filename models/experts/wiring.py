"""Hands the tokens of a stock model's experts to the engine."""

import functools

from torch import Tensor

from xbackend.family import Kernels, StockModel
from xbackend.fused import FusedKernels
from xbackend.kernels.experts import ExpertArithmetic, Routing
from xbackend.sharding_plan import ExpertLayer

from .arithmetic import make_arithmetic


def dispatch_through_engine(
    model: StockModel, layers: tuple[ExpertLayer, ...], kernels: Kernels, fused: FusedKernels
) -> None:
    """Replace the `forward` of each module of experts. The module's hooks, which gather its weights, still run."""
    for layer in layers:
        module = model.get_submodule(layer.module)
        module.forward = functools.partial(_run_experts, layer, kernels, make_arithmetic(module, fused))


def _run_experts(
    layer: ExpertLayer,
    kernels: Kernels,
    arithmetic: ExpertArithmetic,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
) -> Tensor:
    """The last three arguments are those of the stock `forward`."""
    return kernels.run_experts(layer, hidden_states, Routing(top_k_index.long(), top_k_weights), arithmetic)
