"""A layout's pipeline stages, as the units that each one runs."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from xbackend.engines.partition import partition_units
from xbackend.job.footprint import Holding
from xbackend.job.schema import Job
from xbackend.planner.trace import ModelTrace, Passes, Weights


@dataclass(frozen=True)
class Stretch:
    """Neighbouring units that are alike."""

    count: int
    passes: Passes
    weights: Weights
    is_block: bool
    is_recomputed: bool
    is_swapped: bool


@dataclass(frozen=True, eq=False)
class PlannedStage:
    """Those of a pipeline that run the same are one object."""

    stretches: list[Stretch]
    holding: Holding
    #: The bytes of the streams between two stages.
    crossing: float
    #: Kept for the many candidates that share the stage.
    seconds: dict[object, tuple[float, ...]] = field(default_factory=dict)


def planned_stages(trace: ModelTrace, key: "Key") -> list[PlannedStage]:
    passes, last = trace.passes(key.samples, key.cp), len(trace.kinds) - 1
    runs, between = _runs(trace, key.pp * key.virtual_stages, key.by_parameters), passes[trace.kinds[1]]

    def units(run: range) -> Iterator[tuple[int, bool, bool]]:
        recomputed = range(max(run.start, 1), min(run.stop, last))[: key.recomputed]
        return ((trace.kinds[index], index in recomputed, max(last - key.swapped, 1) <= index < last) for index in run)

    @functools.cache
    def stage(alike: tuple[tuple[tuple[int, bool, bool], int], ...]) -> PlannedStage:
        stretches = []
        for (kind, is_recomputed, is_swapped), count in alike:
            weights = _without_tied(trace.weights[kind]) if kind == last and key.pp == 1 else trace.weights[kind]
            stretches.append(Stretch(count, passes[kind], weights, 0 < kind < last, is_recomputed, is_swapped))
        return PlannedStage(stretches, _holding(stretches), between.inputs + between.handed_on)

    by_rank = (itertools.chain(*map(units, runs[rank :: key.pp])) for rank in range(key.pp))
    return [stage(tuple((unit, len(list(same))) for unit, same in itertools.groupby(own))) for own in by_rank]


@dataclass(frozen=True)
class Key:
    """All of a job that its stages depend on. Many candidates share one."""

    samples: int
    cp: int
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
            job.train.micro_batch_size,
            parallel.cp,
            parallel.pp,
            parallel.virtual_stages,
            parallel.partition == "parameters",
            0 if memory.recompute == "none" else memory.recompute_layers,
            memory.swap_blocks,
        )


def _runs(trace: ModelTrace, stages: int, by_parameters: bool) -> list[range]:
    return partition_units([unit.trained + unit.frozen for unit in trace.weights], stages, by_parameters=by_parameters)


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
