"""Finds the routed experts and their routers in a stock model of transformers.

transformers marks its standard modules of experts with `use_experts_implementation`, and lists the class of the routers
for recording their logits. Other experts run in their own code, and other routers are not balanced.
"""

import functools
import inspect
import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from xbackend.family import StockModel
from xbackend.libraries.transformers_routing_compat import find_router_recorders, is_standard_experts
from xbackend.sharding_plan import ExpertLayer, Router
from xbackend.spec.family import ExpertSizes

from .coefficient import find_coefficient, read_config_number
from .router_biases import BIAS_NAMES

#: The config keys of the number of experts.
_COUNT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
#: These routers return probabilities where the others return logits.
_ROUTERS_OF_PROBABILITIES = ("Gemma4TextRouter",)

_SCORE_FUNCTIONS: Mapping[str, Callable[[Tensor], Tensor]] = {
    "softmax": functools.partial(torch.softmax, dim=-1),
    "sigmoid": torch.sigmoid,
}


def find_expert_layers(model: StockModel, within: str) -> tuple[ExpertLayer, ...]:
    """Return the standard layers of experts below the module `within`, in the model's order."""
    recorders = find_router_recorders(model)

    layers = []
    for name, module in model.get_submodule(within).named_modules(prefix=within):
        if not is_standard_experts(module):
            continue
        experts = len(module.down_proj)
        # A weight that all the experts share could not be sharded with them.
        if all(parameter.ndim > 1 and len(parameter) == experts for parameter in module.parameters()):
            router = _find_router(model, name.rpartition(".")[0], experts=experts, recorders=recorders)
            layers.append(ExpertLayer(name, experts, router))
    return tuple(layers)


def describe_experts(model: StockModel, layers: tuple[ExpertLayer, ...]) -> ExpertSizes | None:
    """Return what a job may ask of the model's experts, or None if it has none. `layers` are the standard ones."""
    coefficient = find_coefficient(model)
    if layers:
        routers = [layer.router for layer in layers]
        return ExpertSizes(
            count=math.gcd(*(layer.experts for layer in layers)),
            balance_weight=coefficient.weight,
            balance_origin=coefficient.origin,
            has_routers=all(routers),
            has_bias=all(router and router.bias for router in routers),
        )

    recorders = find_router_recorders(model)
    if not any(type(module) in recorders for module in model.modules()):
        return None
    count = int(read_config_number(model, _COUNT_KEYS)) or 1
    return ExpertSizes(
        count=count,
        balance_weight=coefficient.weight,
        balance_origin=coefficient.origin,
        is_dispatched=False,
        has_routers=False,
    )


def find_balance_weight(model: StockModel) -> float:
    """Return the config's coefficient of the balancing loss, or 0 if it has none."""
    return find_coefficient(model).weight


def _find_router(model: nn.Module, block_name: str, *, experts: int, recorders: Mapping[type, int]) -> Router | None:
    """Return the router among the children of the module that has the experts, or None if there is no known one."""
    block = model.get_submodule(block_name)
    candidates = [(name, child) for name, child in block.named_children() if type(child) in recorders]
    if len(candidates) != 1:
        return None
    ((name, router),) = candidates

    # LongCat and Zaya can also choose to skip the experts, so their routers have more outputs than there are experts.
    if any(buffer.ndim == 1 and len(buffer) != experts for buffer in router.buffers()):
        return None
    score = _find_score_function(router)
    if score is None:
        return None

    biases = [buffer for buffer, _ in block.named_buffers(block_name) if buffer.rpartition(".")[2] in BIAS_NAMES]
    bias = biases[0] if len(biases) == 1 else None
    return Router(f"{block_name}.{name}", score=score, logits_index=recorders[type(router)], bias=bias)


def _find_score_function(router: StockModel) -> Callable[[Tensor], Tensor] | None:
    """Return the function with which a router turns its logits into scores, or None if its code leaves that open."""
    if type(router).__name__ in _ROUTERS_OF_PROBABILITIES:
        return torch.clone
    if callable(getattr(router, "score_fn", None)):
        own_function: Callable[[Tensor], Tensor] = router.score_fn
        return own_function
    if hasattr(router, "expert_selection_fn"):
        return _SCORE_FUNCTIONS.get(router.expert_selection_fn)

    names_in_code = inspect.unwrap(type(router).forward).__code__.co_names
    # PhiMoE's `sparsemixer` takes softmaxes.
    used = {"softmax" if name == "sparsemixer" else name for name in names_in_code} & _SCORE_FUNCTIONS.keys()
    return _SCORE_FUNCTIONS[used.pop()] if len(used) == 1 else None
