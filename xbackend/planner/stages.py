"""Assigns a traced model's units to pipeline ranks, with the same partitioning that the engines use.

The units are the model's input layers (index 0), each transformer block, and its output layers (the last index).
"""

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

from xbackend.engines.partition import (
    partition_units,
    require_trained_stages,
    select_recomputed_blocks,
    select_swapped_blocks,
)
from xbackend.job.footprint import ExpertWeights, RankWeights
from xbackend.job.schema import Job
from xbackend.planner.trace import ModelTrace, UnitProfiles
from xbackend.planner.unit_costs import UnitProfile, WeightCounts


class StageSettings(NamedTuple):
    """The keys of a job that its stages depend on, besides those of its trace. Many layouts share these values."""

    micro_batch_size: int
    cp: int
    pp: int
    virtual_stages: int
    partitions_by_parameters: bool
    #: The most blocks that are recomputed in each stage, or None for no limit.
    max_recomputed_blocks: int | None
    #: How many blocks of the model keep their frozen weights on the host.
    swapped_block_count: int

    @classmethod
    def from_job(cls, job: Job) -> "StageSettings":
        return cls(
            micro_batch_size=job.train.micro_batch_size,
            cp=job.parallel.cp,
            pp=job.parallel.pp,
            virtual_stages=job.parallel.virtual_stages,
            partitions_by_parameters=job.parallel.partition == "parameters",
            max_recomputed_blocks=0 if job.memory.recompute == "none" else job.memory.recompute_layers,
            swapped_block_count=job.memory.swap_blocks,
        )


@dataclass(frozen=True, kw_only=True)
class UnitGroup:
    """`count` consecutive units that cost the same. `profile` and `weights` describe one of them."""

    count: int
    profile: UnitProfile
    weights: WeightCounts
    is_block: bool
    is_recomputed: bool
    #: Whether the frozen weights are kept in host memory between uses.
    is_swapped: bool


@dataclass(frozen=True, eq=False, kw_only=True)
class PlannedStage:
    """All the units that one pipeline rank runs. Ranks with identical units share one object, and so one estimate."""

    unit_groups: list[UnitGroup]
    #: The totals of the weights, from which an engine works out its footprint.
    rank_weights: RankWeights
    #: The bytes of the activations that one micro-batch carries from one stage to the next.
    boundary_bytes: float


class _UnitKey(NamedTuple):
    """The properties that determine a unit's cost. Units with equal keys can share one estimate."""

    #: The index of the model's first unit with the same modules and shapes.
    representative: int
    is_recomputed: bool
    is_swapped: bool


def plan_stages(trace: ModelTrace, settings: StageSettings) -> list[PlannedStage]:
    """Return the stage of each pipeline rank. A rank's virtual stages are joined into one."""
    profiles = trace.get_profiles(settings.micro_batch_size, settings.cp)
    stage_count = settings.pp * settings.virtual_stages
    unit_ranges = partition_units(trace.unsharded_numels, stage_count, by_parameters=settings.partitions_by_parameters)
    require_trained_stages(unit_ranges, [weights.trainable_numel > 0 for weights in trace.weight_counts])

    stages_by_keys: dict[tuple[_UnitKey, ...], PlannedStage] = {}
    stages = []
    for rank in range(settings.pp):
        keys = _make_unit_keys(trace, settings, unit_ranges[rank :: settings.pp])
        if keys not in stages_by_keys:
            stages_by_keys[keys] = _build_stage(trace, profiles, keys, is_only_stage=settings.pp == 1)
        stages.append(stages_by_keys[keys])
    return stages


def _make_unit_keys(trace: ModelTrace, settings: StageSettings, unit_ranges: list[range]) -> tuple[_UnitKey, ...]:
    """Return the key of each unit of one rank, whose virtual stages run `unit_ranges`."""
    unit_count = len(trace.representatives)
    swapped = select_swapped_blocks(unit_count, settings.swapped_block_count)

    keys = []
    for unit_range in unit_ranges:
        recomputed = select_recomputed_blocks(unit_range, unit_count, settings.max_recomputed_blocks)
        for index in unit_range:
            keys.append(
                _UnitKey(trace.representatives[index], is_recomputed=index in recomputed, is_swapped=index in swapped)
            )
    return tuple(keys)


def _build_stage(
    trace: ModelTrace, profiles: UnitProfiles, keys: tuple[_UnitKey, ...], *, is_only_stage: bool
) -> PlannedStage:
    """Merge consecutive units with the same key into groups, and add up their weights."""
    output_index = len(trace.representatives) - 1

    groups = []
    for key, identical_units in itertools.groupby(keys):
        weights = trace.weight_counts[key.representative]
        if key.representative == output_index and is_only_stage:
            weights = weights.without_tied()
        group = UnitGroup(
            count=len(list(identical_units)),
            profile=profiles[key.representative],
            weights=weights,
            is_block=0 < key.representative < output_index,
            is_recomputed=key.is_recomputed,
            is_swapped=key.is_swapped,
        )
        groups.append(group)

    first_block = profiles[trace.representatives[1]]
    boundary_bytes = first_block.input_bytes + first_block.pass_through_bytes
    return PlannedStage(unit_groups=groups, rank_weights=_sum_weights(groups), boundary_bytes=boundary_bytes)


def _sum_weights(groups: list[UnitGroup]) -> RankWeights:
    """Add up a stage's weights. The frozen weights of swapped blocks are on the host, so their bytes do not count."""
    blocks = [group.weights for group in groups if group.is_block]
    input_and_output = [group.weights for group in groups if not group.is_block]
    on_device = [group for group in groups if not group.is_swapped]
    return RankWeights(
        trainable_numel=sum(group.count * group.weights.trainable_numel for group in groups),
        frozen_bytes=sum(group.count * group.weights.frozen_bytes for group in on_device),
        largest_block_numel=max(weights.total_numel for weights in blocks),
        input_output_numel=sum(weights.total_numel for weights in input_and_output),
        input_output_trainable_numel=sum(weights.trainable_numel for weights in input_and_output),
        largest_trainable_tensor_numel=max(group.weights.largest_trainable_numel for group in groups),
        largest_dense_block_numel=max(weights.total_numel - weights.experts.total_numel for weights in blocks),
        experts=ExpertWeights(
            trainable_numel=sum(group.count * group.weights.experts.trainable_numel for group in groups),
            frozen_numel=sum(group.count * group.weights.experts.frozen_numel for group in groups),
            frozen_bytes=sum(group.count * group.weights.experts.frozen_bytes for group in on_device),
            largest_shape=max((weights.experts.largest_shape for weights in blocks), key=math.prod),
        ),
    )
