"""Applies expert parallelism to a model that is still on the meta device."""

from dataclasses import replace

from torch import nn

from xbackend.engines.experts.exchange import ExpertParallel
from xbackend.engines.sharding import ModelSharding
from xbackend.errors import InputError
from xbackend.family import ShardingPlan
from xbackend.pieces import Span


def list_expert_parameters(model: nn.Module, plan: ShardingPlan) -> set[str]:
    """Return the names of the routed experts' parameters."""
    names: set[str] = set()
    for layer in plan.experts:
        names.update(name for name, _ in model.get_submodule(layer.module).named_parameters(layer.module))
    return names


def _require_stacked_experts(model: nn.Module, plan: ShardingPlan) -> None:
    for layer in plan.experts:
        for name, parameter in model.get_submodule(layer.module).named_parameters(layer.module):
            if parameter.shape[:1] != (layer.experts,):
                raise LookupError(f"{name} does not have the sharding plan's {layer.experts} experts in dimension 0")


def shard_experts(
    model: nn.Module, plan: ShardingPlan, sharding: ModelSharding, expert_parallel: ExpertParallel | None
) -> ModelSharding:
    """Cut each of the experts' parameters down to this rank's experts, in place, and return the new sharding.

    Raises LookupError, in any layout, for a parameter that is not stacked by expert.
    """
    _require_stacked_experts(model, plan)
    if expert_parallel is None or expert_parallel.group.size() == 1:
        return sharding

    ranks = expert_parallel.group.size()
    specs = dict(sharding.specs)
    for name in list_expert_parameters(model, plan):
        parameter = model.get_parameter(name)
        experts_per_rank, spare_experts = divmod(len(parameter), ranks)
        if spare_experts:
            raise InputError(f"parallel.ep = {ranks} does not divide the {len(parameter)} experts of {name}.")

        module_name, _, attribute = name.rpartition(".")
        own_experts = parameter.new_empty(experts_per_rank, *parameter.shape[1:])
        setattr(model.get_submodule(module_name), attribute, nn.Parameter(own_experts, parameter.requires_grad))

        first_expert = expert_parallel.group.rank() * experts_per_rank
        span = Span(local_start=0, full_start=first_expert, length=experts_per_rank)
        specs[name] = replace(specs[name], spans=(span,))
    return replace(sharding, specs=specs)
