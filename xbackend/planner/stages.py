"""Assigns a traced model's units to pipeline ranks, with the same partitioning that the engines use.

A *unit* is the model's input layers (index 0), one transformer block, or its output layers (the last index). Units of
equal cost have the same *kind*, which is the index of the first of them. A `ModelTrace` gives each unit's kind and
weights, and the memory and work of each kind's forward and backward *passes*. A *stream* is a tensor that one unit
passes to the next. A *swapped* block keeps its frozen weights in host memory between uses.
"""

import itertools
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from xbackend.engines.partition import partition_units, recomputed_blocks, swapped_blocks
from xbackend.job.footprint import RankWeights
from xbackend.job.schema import Job
from xbackend.planner.trace import ModelTrace, UnitProfiles
from xbackend.planner.unit_costs import UnitProfile, WeightCounts


class StageSettings(NamedTuple):
    """The keys of a job that its stages depend on, besides tensor parallelism. Many layouts share these values."""

    micro_batch_size: int
    cp: int
    pp: int
    virtual_stages: int
    partitions_by_parameters: bool
    #: How many blocks of each stage are recomputed. None stands for all.
    recomputed_blocks: int | None
    #: How many blocks of the model keep their frozen weights on the host.
    swapped_blocks: int

    @classmethod
    def from_job(cls, job: Job) -> "StageSettings":
        return cls(
            micro_batch_size=job.train.micro_batch_size,
            cp=job.parallel.cp,
            pp=job.parallel.pp,
            virtual_stages=job.parallel.virtual_stages,
            partitions_by_parameters=job.parallel.partition == "parameters",
            recomputed_blocks=0 if job.memory.recompute == "none" else job.memory.recompute_layers,
            swapped_blocks=job.memory.swap_blocks,
        )


@dataclass(frozen=True, kw_only=True)
class UnitGroup:
    """`count` consecutive units that cost the same. `passes` and `weights` describe one of them."""

    count: int
    passes: UnitProfile
    weights: WeightCounts
    is_block: bool
    is_recomputed: bool
    is_swapped: bool


class MicroBatchSeconds(NamedTuple):
    """The time that a stage takes for one micro-batch, without the collectives of other axes than TP and CP."""

    compute: float
    recompute: float
    tensor_parallel: float
    context_parallel: float


@dataclass(frozen=True, eq=False, kw_only=True)
class PlannedStage:
    """All the units that one pipeline rank runs. Ranks with identical units share one object, and so one estimate."""

    groups: list[UnitGroup]
    #: The totals of the weights, from which an engine works out its footprint.
    rank_weights: RankWeights
    #: The bytes of the streams that one micro-batch carries from one stage to the next.
    boundary_bytes: float
    #: The time per micro-batch by the settings that it depends on, cached for the many layouts that share the stage.
    cached_seconds: dict[Hashable, MicroBatchSeconds] = field(default_factory=dict)


class _UnitKey(NamedTuple):
    """The properties that determine a unit's cost. Units with equal roles can share one estimate."""

    #: The index of the model's first unit with the same modules and shapes.
    kind: int
    is_recomputed: bool
    is_swapped: bool


def plan_stages(trace: ModelTrace, settings: StageSettings) -> list[PlannedStage]:
    """Return the stage of each pipeline rank. A rank's virtual stages are joined into one."""
    profiles = trace.passes(settings.micro_batch_size, settings.cp)
    unit_parameters = [weights.total_numel for weights in trace.weights]
    stage_count = settings.pp * settings.virtual_stages
    unit_ranges = partition_units(unit_parameters, stage_count, by_parameters=settings.partitions_by_parameters)

    stages_by_roles: dict[tuple[_UnitKey, ...], PlannedStage] = {}
    stages = []
    for rank in range(settings.pp):
        roles = _unit_roles(trace, settings, unit_ranges[rank :: settings.pp])
        if roles not in stages_by_roles:
            stages_by_roles[roles] = _build_stage(trace, profiles, roles, is_only_stage=settings.pp == 1)
        stages.append(stages_by_roles[roles])
    return stages


def _unit_roles(trace: ModelTrace, settings: StageSettings, unit_ranges: list[range]) -> tuple[_UnitKey, ...]:
    """Return the role of each unit of one rank, whose virtual stages run `unit_ranges`."""
    unit_count = len(trace.representatives)
    swapped = swapped_blocks(unit_count, settings.swapped_blocks)

    roles = []
    for unit_range in unit_ranges:
        recomputed = recomputed_blocks(unit_range, unit_count, settings.recomputed_blocks)
        for index in unit_range:
            roles.append(_UnitKey(trace.representatives[index], index in recomputed, index in swapped))
    return tuple(roles)


def _build_stage(
    trace: ModelTrace, profiles: UnitProfiles, roles: tuple[_UnitKey, ...], *, is_only_stage: bool
) -> PlannedStage:
    """Group consecutive units of the same role, and total their weights."""
    output_index = len(trace.representatives) - 1

    groups = []
    for role, identical_units in itertools.groupby(roles):
        weights = trace.weights[role.kind]
        if role.kind == output_index and is_only_stage:
            weights = weights.without_tied()
        group = UnitGroup(
            count=len(list(identical_units)),
            passes=profiles[role.kind],
            weights=weights,
            is_block=0 < role.kind < output_index,
            is_recomputed=role.is_recomputed,
            is_swapped=role.is_swapped,
        )
        groups.append(group)

    first_block = profiles[trace.representatives[1]]
    boundary_bytes = first_block.input_bytes + first_block.pass_through_bytes
    return PlannedStage(groups=groups, rank_weights=_total_weights(groups), boundary_bytes=boundary_bytes)


def _total_weights(groups: list[UnitGroup]) -> RankWeights:
    """Total a stage's weights."""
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
    )
