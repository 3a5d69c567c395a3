"""A layout's pipeline stages, as the units that each one runs."""

import functools
from dataclasses import dataclass, replace

from xbackend.engines.partition import balance_units, split_units
from xbackend.job.schema import Job
from xbackend.planner.trace import ModelTrace, Passes, Weights
from xbackend.spec.footprint import Holding


@dataclass(frozen=True)
class Stretch:
    """Neighbouring units that are alike."""

    count: int
    passes: Passes
    weights: Weights
    is_block: bool
    is_recomputed: bool
    is_swapped: bool


@dataclass(frozen=True)
class PlannedStage:
    stretches: list[Stretch]
    holding: Holding
    #: The bytes of the streams between two stages.
    crossing: float


@functools.lru_cache(maxsize=4096)
def planned_stages(trace: ModelTrace, key: "Key") -> list[PlannedStage]:
    passes, last, stages = trace.passes(key.samples), len(trace.kinds) - 1, []
    runs = _runs(trace, key.pp * key.virtual_stages, key.by_parameters)
    for rank in range(key.pp):
        stretches: list[Stretch] = []
        for run in runs[rank :: key.pp]:
            recomputed = [index for index in run if 0 < index < last][: key.recomputed]
            for index in run:
                weights, is_block = trace.weights[index], 0 < index < last
                if index == last and key.pp == 1:
                    weights = _without_tied(weights)
                is_swapped = is_block and index >= last - key.swapped
                unit = (passes[trace.kinds[index]], weights, is_block, index in recomputed, is_swapped)
                if stretches and _is_like(stretches[-1], *unit):
                    stretches[-1] = replace(stretches[-1], count=stretches[-1].count + 1)
                else:
                    stretches.append(Stretch(1, *unit))
        between = passes[trace.kinds[1]]
        stages.append(PlannedStage(stretches, _holding(stretches), between.inputs + between.handed_on))
    return stages


@dataclass(frozen=True)
class Key:
    """All of a job that its stages depend on. Many candidates share one."""

    samples: float
    pp: int
    virtual_stages: int
    by_parameters: bool
    #: Blocks per stage. None is all.
    recomputed: int | None
    swapped: int

    @classmethod
    def of(cls, job: Job) -> "Key":
        parallel, memory = job.parallel, job.memory
        return cls(
            job.train.micro_batch_size / parallel.cp,
            parallel.pp,
            parallel.virtual_stages,
            parallel.partition == "parameters",
            0 if memory.recompute == "none" else memory.recompute_layers,
            memory.swap_blocks,
        )


def _is_like(stretch: Stretch, passes: Passes, *others: object) -> bool:
    own = (stretch.weights, stretch.is_block, stretch.is_recomputed, stretch.is_swapped)
    return stretch.passes is passes and own == others


@functools.lru_cache(maxsize=256)
def _runs(trace: ModelTrace, stages: int, by_parameters: bool) -> list[range]:
    if by_parameters:
        return balance_units([unit.trained + unit.frozen for unit in trace.weights], stages)
    return split_units(len(trace.weights) - 2, stages)


def _without_tied(weights: Weights) -> Weights:
    if weights.trained >= weights.tied:
        return replace(weights, trained=weights.trained - weights.tied)
    rest = weights.frozen - weights.tied
    return replace(weights, frozen=rest, frozen_bytes=weights.frozen_bytes * rest // weights.frozen)


def _holding(stretches: list[Stretch]) -> Holding:
    blocks, ends = ([s.weights for s in stretches if s.is_block == wanted] for wanted in (True, False))
    return Holding(
        trained=sum(s.count * s.weights.trained for s in stretches),
        frozen_bytes=sum(s.count * s.weights.frozen_bytes for s in stretches if not s.is_swapped),
        block=max(weights.trained + weights.frozen for weights in blocks),
        ends=sum(weights.trained + weights.frozen for weights in ends),
        ends_trained=sum(weights.trained for weights in ends),
        largest=max(s.weights.largest for s in stretches),
    )
