"""Counts the weights of each unit of a model, as one rank holds them."""

from collections.abc import Iterable

from torch import nn

from xbackend.engines.stage import UnitModule
from xbackend.engines.stored import count_stored_bytes
from xbackend.family import Family
from xbackend.job.footprint import ExpertWeights
from xbackend.job.schema import Job
from xbackend.planner.unit_costs import WeightCounts


def count_weights(job: Job, family: Family, model: nn.Module, units: list[UnitModule]) -> list[WeightCounts]:
    """Count the weights of each of the model's units."""
    names = {id(weight): name for name, weight in model.named_parameters()}
    input_unit = units[0]
    input_weight_ids = {id(weight) for weight in input_unit.parameters()}

    def count_frozen_bytes(unit: UnitModule, weights: Iterable[nn.Parameter]) -> int:
        frozen = [weight for weight in weights if not weight.requires_grad]
        if unit.is_block:
            return sum(count_stored_bytes(job, family, names[id(weight)], weight) for weight in frozen)
        return sum(weight.nbytes for weight in frozen)

    counts = []
    for unit in units:
        weights = list(unit.parameters())
        trained_sizes = [weight.numel() for weight in weights if weight.requires_grad]

        tied_numel = 0
        if unit is not input_unit:
            tied_numel = sum(weight.numel() for weight in weights if id(weight) in input_weight_ids)

        expert_weights = list(nn.ModuleList(unit.experts).parameters())
        largest_expert_weight = max(expert_weights, key=lambda weight: weight.numel(), default=None)
        experts = ExpertWeights(
            trainable_numel=sum(weight.numel() for weight in expert_weights if weight.requires_grad),
            frozen_numel=sum(weight.numel() for weight in expert_weights if not weight.requires_grad),
            frozen_bytes=count_frozen_bytes(unit, expert_weights),
            largest_shape=() if largest_expert_weight is None else tuple(largest_expert_weight.shape),
        )

        counts.append(
            WeightCounts(
                trainable_numel=sum(trained_sizes),
                frozen_numel=sum(weight.numel() for weight in weights if not weight.requires_grad),
                frozen_bytes=count_frozen_bytes(unit, weights),
                buffer_bytes=sum(buffer.nbytes for buffer in unit.buffers()),
                tied_numel=tied_numel,
                largest_trainable_numel=max(trained_sizes, default=0),
                experts=experts,
            )
        )
    return counts
