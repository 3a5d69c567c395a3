"""Every layout that a job leaves open, estimated and ranked. The global batch never changes."""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from xbackend.errors import InputError
from xbackend.job.checks import settle_layout, with_global_batch
from xbackend.job.divisors import divisors
from xbackend.job.engine_spec import engine_names, engine_spec
from xbackend.job.model import ResolvedModel
from xbackend.job.optimizer import reason_for_unsharded_state
from xbackend.job.schema import CHOICES, Job
from xbackend.job.task_spec import task_of
from xbackend.messages import collected_notes
from xbackend.planner.estimate import Estimate, Estimator
from xbackend.spec.family import ModelSizes

_MOST_SAMPLES, _MOST_CP = 64, 16


@dataclass(frozen=True)
class Ranking:
    #: Those that fit, the fastest first. Then the others, the smallest first.
    estimates: list[Estimate]
    open_keys: Collection[str]

    @property
    def best(self) -> Estimate | None:
        return self.estimates[0] if self.estimates[0].fits else None

    @property
    def safest(self) -> Estimate | None:
        """The fastest with memory to spare, if there is one."""
        return next((estimate for estimate in self.estimates if estimate.fits and not estimate.is_tight), self.best)


def value_of(job: Job, key: str) -> Any:
    table, name = key.split(".")
    return getattr(getattr(job, table), name)


def with_keys(job: Job, values: Mapping[str, Any]) -> Job:
    tables: dict[str, dict[str, Any]] = {}
    for key, value in values.items():
        tables.setdefault(key.partition(".")[0], {})[key.partition(".")[2]] = value
    return job.with_values(**tables)


def omitted_keys(job: Job) -> list[str]:
    """Those that the job calls "auto" are among them."""
    return [key for key in CHOICES if not job.states(key)]


def rank_layouts(job: Job, model: ResolvedModel, estimator: Estimator, open_keys: Collection[str]) -> Ranking:
    """For a job that has its devices."""
    job = with_global_batch(job)
    with collected_notes():
        estimates = list(map(estimator, _layouts(job, model.sizes, open_keys, estimator.hardware.ranks_per_node(job))))
        if not estimates:
            settle_layout(job, model.sizes, warn=False)  # It says what is wrong with the keys that are fixed.
            raise InputError("no layout is valid with the keys that the job fixes. Leave some of them out.")
    # Of layouts that are as fast, the first that was made is the simplest.
    estimates.sort(key=lambda e: (0, e.time.total) if e.fits else (1, e.fullest.total))
    return Ranking(estimates, open_keys)


def _layouts(job: Job, sizes: ModelSizes, open_keys: Collection[str], per_node: int) -> Iterator[Job]:
    def options(key: str, values: Collection[Any]) -> Collection[Any]:
        return values if key in open_keys else [value_of(job, key)]

    parts, seen = divisors(job.world_size), set()
    heads, offloads = (
        math.gcd(*sizes.split_by_tp.values()),
        job.memory.offload_optimizer or job.memory.offload_parameters,
    )
    degrees = itertools.product(
        options("parallel.cp", [degree for degree in parts if degree <= _MOST_CP]),
        options("parallel.pp", [degree for degree in parts if degree <= sizes.layers]),
        options("parallel.tp", [d for d in parts if heads % d == 0 and d <= per_node]),
    )
    for cp, pp, tp in degrees:
        replicas, spare = divmod(job.world_size, cp * pp * tp)
        if spare or job.global_batch_size % replicas:
            continue
        batches = [size for size in divisors(job.global_batch_size // replicas) if size <= _MOST_SAMPLES]
        for engine, zero, splits in itertools.product(
            options("parallel.engine", engine_names()),
            options(
                "parallel.zero",
                [0] if reason_for_unsharded_state(job) else [1, 0, 2, 3] if replicas * cp > 1 or offloads else [1],
            ),
            options(
                "parallel.sequence_parallel",
                [False, True][: 1 + (tp > 1 and task_of(job, sizes).allows_sequence_parallel)],
            ),
        ):
            keys = {"engine": engine, "zero": zero, "sequence_parallel": splits, "tp": tp, "pp": pp, "cp": cp}
            layout = job.with_values(parallel=keys)
            if engine and any(engine_spec(engine).lacks(layout)):
                continue
            for size in options("train.micro_batch_size", batches):
                for settled in _settled(layout.with_values(train={"micro_batch_size": size}), sizes, open_keys):
                    if (chosen := tuple(value_of(settled, key) for key in CHOICES)) not in seen:
                        seen.add(chosen)
                        yield settled


def _settled(job: Job, sizes: ModelSizes, open_keys: Collection[str]) -> Iterator[Job]:
    """With each mode of recompute, on which no check depends."""
    try:
        settled = settle_layout(job, sizes, warn=False)
    except InputError:
        return
    for mode in ("none", "selective", "full") if "memory.recompute" in open_keys else ():
        yield settled.with_values(memory={"recompute": mode, "recompute_layers": job.memory.recompute_layers})
    if "memory.recompute" not in open_keys:
        yield settled
