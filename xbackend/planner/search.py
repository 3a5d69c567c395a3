"""Enumerates a job's valid parallel layouts, and ranks them by estimated step time. The global batch never changes.

A layout is a choice of values for `PLANNABLE_KEYS`: the engine, the parallel degrees, the ZeRO stage, sequence
parallelism, the micro-batch size and the recompute mode. Keys outside `searched_keys` keep the job's values.
"""

import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from xbackend.engines.partition import FrozenStageError
from xbackend.errors import InputError
from xbackend.job.checks import resolve_layout, with_global_batch
from xbackend.job.divisors import divisors
from xbackend.job.engine_spec import engine_names, engine_spec
from xbackend.job.model import ResolvedModel
from xbackend.job.optimizer import reason_for_unsharded_state
from xbackend.job.schema import PLANNABLE_KEYS, Job
from xbackend.job.task_spec import find_task_spec
from xbackend.messages import collected_notes
from xbackend.planner.estimate import Estimate, Estimator
from xbackend.planner.keys import get_job_value, list_layout_keys
from xbackend.spec.family import ModelSizes

_Value = TypeVar("_Value")

_LARGEST_MICRO_BATCH = 64
_LARGEST_CP = 16
_RECOMPUTE_MODES = ("none", "selective", "full")


@dataclass(frozen=True)
class Ranking:
    """The estimates of a job's valid layouts."""

    #: The layouts that fit, fastest first, followed by those that do not fit, in order of peak memory.
    estimates: list[Estimate]
    #: Job keys such as "parallel.tp".
    searched_keys: Collection[str]
    #: The other keys of the model's layout, which keep the job's values.
    fixed_keys: Sequence[str]

    @property
    def best(self) -> Estimate | None:
        """The fastest layout that fits, or None if none fits."""
        first = self.estimates[0]
        return first if first.fits else None

    @property
    def best_with_margin(self) -> Estimate | None:
        """The fastest layout that fits with a safety margin. If there is none, this is `best`."""
        for estimate in self.estimates:
            if estimate.fits and not estimate.barely_fits:
                return estimate
        return self.best


def rank_layouts(
    job: Job, model: ResolvedModel, estimator: Estimator, searched_keys: Collection[str], *, everything: bool = False
) -> Ranking:
    """Estimate the valid choices for `searched_keys`. The job must state its number of devices.

    Unless `everything` is true, a layout is left out if a smaller micro-batch has shown that it cannot fit.
    """
    job = with_global_batch(job)
    space = _SearchSpace(
        job=job, sizes=model.sizes, searched_keys=searched_keys, largest_tp=estimator.hardware.ranks_per_node(job)
    )
    # Notes about individual candidates would flood the user, so they are collected and discarded.
    with collected_notes():
        estimates = _estimate_layouts(space, estimator, everything=everything)
        if not estimates:
            # If the job's own layout is invalid, this call raises the more precise error.
            resolve_layout(job, model.sizes, warn=False)
            raise InputError(
                "no layout is valid with the parallel settings in the job. Remove some of them to widen the search."
            )

    # Sorting is stable, and simpler layouts are enumerated first, so a tie goes to the simpler layout.
    fitting = [estimate for estimate in estimates if estimate.fits]
    fitting.sort(key=lambda estimate: estimate.time.total)
    too_large = [estimate for estimate in estimates if not estimate.fits]
    too_large.sort(key=lambda estimate: estimate.peak_memory.total)
    fixed_keys = [key for key in list_layout_keys(model.sizes) if key not in searched_keys]
    return Ranking(fitting + too_large, searched_keys=searched_keys, fixed_keys=fixed_keys)


def _estimate_layouts(space: "_SearchSpace", estimator: Estimator, *, everything: bool) -> list[Estimate]:
    """Estimate the layouts in which every pipeline stage trains. Raises FrozenStageError if all have an idle one."""
    estimates: list[Estimate] = []
    refusal = None
    for series in space.enumerate_series():
        try:
            estimates += _estimate_series(series, space.recompute_modes, estimator, everything=everything)
        except FrozenStageError as error:
            refusal = error
    if refusal and not estimates:
        raise refusal
    return estimates


def _estimate_series(
    series: Iterable[Job], recompute_modes: Sequence[str], estimator: Estimator, *, everything: bool
) -> Iterator[Estimate]:
    """Estimate one layout at rising micro-batch sizes, under each mode of recompute. No check depends on the mode."""
    hopeful_modes = list(recompute_modes)
    for job in series:
        for mode in tuple(hopeful_modes):
            estimate = estimator(job.with_values(memory={"recompute": mode}))
            yield estimate
            if not everything and estimate.rules_out_larger_micro_batches:
                hopeful_modes.remove(mode)
        if not hopeful_modes:
            return


class _Degrees(NamedTuple):
    """The degrees of context, pipeline, tensor and data parallelism. Their product is the number of devices."""

    cp: int
    pp: int
    tp: int
    dp: int
    #: Expert parallelism takes no devices of its own: it divides `dp`.
    ep: int


@dataclass(frozen=True, kw_only=True)
class _SearchSpace:
    """The layouts that a job can have if its `searched_keys` may change."""

    job: Job
    sizes: ModelSizes
    searched_keys: Collection[str]
    #: Tensor parallelism stays within a node.
    largest_tp: int

    @property
    def recompute_modes(self) -> Sequence[str]:
        return self._values_to_try("memory.recompute", _RECOMPUTE_MODES)

    def enumerate_series(self) -> Iterator[Iterator[Job]]:
        """Yield, for each choice of the parallel keys, its valid layouts by rising micro-batch size.

        Each layout comes once, with its defaults filled in. Simpler layouts come first.
        """
        seen: set[tuple[object, ...]] = set()
        for degrees in self._enumerate_degrees():
            samples_per_replica = self.job.global_batch_size // degrees.dp
            sizes = [size for size in divisors(samples_per_replica) if size <= _LARGEST_MICRO_BATCH]
            for candidate in self._with_each_engine_setting(degrees):
                yield self._with_each_micro_batch_size(candidate, sizes, seen)

    def _with_each_micro_batch_size(
        self, candidate: Job, sizes: Sequence[int], seen: set[tuple[object, ...]]
    ) -> Iterator[Job]:
        """Yield the candidate at each size at which it is valid and not among the layouts in `seen`, which grows."""
        for size in self._values_to_try("train.micro_batch_size", sizes):
            try:
                sized = candidate.with_values(train={"micro_batch_size": size})
                validated = resolve_layout(sized, self.sizes, warn=False)
            except InputError:
                continue

            # Filling in the defaults can turn two candidates into the same layout.
            choices = tuple(get_job_value(validated, key) for key in PLANNABLE_KEYS)
            if choices in seen:
                continue
            seen.add(choices)
            if "memory.recompute" in self.searched_keys:
                # Validation has dropped this limit if the job's own mode is "none".
                validated = validated.with_values(memory={"recompute_layers": self.job.memory.recompute_layers})
            yield validated

    def _enumerate_degrees(self) -> Iterator[_Degrees]:
        """Yield each way to factor the devices into parallel degrees that divide the global batch."""
        factors = divisors(self.job.world_size)
        # The TP degree must divide every size that it shards, such as the number of heads.
        sharded_sizes_gcd = math.gcd(*self.sizes.split_by_tp.values())
        cp_degrees = [degree for degree in factors if degree <= _LARGEST_CP]
        pp_degrees = [degree for degree in factors if degree <= self.sizes.layers]
        tp_degrees = [degree for degree in factors if degree <= self.largest_tp and sharded_sizes_gcd % degree == 0]
        experts = self.sizes.experts.count if self.sizes.experts else 1

        for cp, pp, tp in itertools.product(
            self._values_to_try("parallel.cp", cp_degrees),
            self._values_to_try("parallel.pp", pp_degrees),
            self._values_to_try("parallel.tp", tp_degrees),
        ):
            dp, spare_devices = divmod(self.job.world_size, cp * pp * tp)
            if spare_devices or self.job.global_batch_size % dp:
                continue
            for ep in self._values_to_try("parallel.ep", divisors(math.gcd(dp, experts))):
                yield _Degrees(cp=cp, pp=pp, tp=tp, dp=dp, ep=ep)

    def _with_each_engine_setting(self, degrees: _Degrees) -> Iterator[Job]:
        """Yield the job with `degrees` and each engine, ZeRO stage and sequence parallelism that go together."""
        sequence_parallel_choices = [False]
        if degrees.tp > 1 and find_task_spec(self.job, self.sizes).allows_sequence_parallel:
            sequence_parallel_choices.append(True)

        for engine, zero, sequence_parallel in itertools.product(
            self._values_to_try("parallel.engine", list(engine_names())),
            self._values_to_try("parallel.zero", self._useful_zero_stages(degrees)),
            self._values_to_try("parallel.sequence_parallel", sequence_parallel_choices),
        ):
            parallel = {
                "engine": engine,
                "zero": zero,
                "sequence_parallel": sequence_parallel,
                "tp": degrees.tp,
                "pp": degrees.pp,
                "cp": degrees.cp,
                "ep": degrees.ep,
            }
            candidate = self.job.with_values(parallel=parallel)
            # Rejecting unsupported settings here avoids validating the candidate at every micro-batch size.
            if engine and any(engine_spec(engine).find_unsupported_settings(candidate)):
                continue
            yield candidate

    def _useful_zero_stages(self, degrees: _Degrees) -> list[int]:
        """Return the ZeRO stages that can make a difference, with the default stage first."""
        if reason_for_unsharded_state(self.job):
            return [0]
        is_offloading = self.job.memory.offload_optimizer or self.job.memory.offload_parameters
        # Tensor-parallel ranks are replicas of the experts.
        shards_experts = self.sizes.experts is not None and degrees.tp > 1
        if degrees.dp * degrees.cp > 1 or is_offloading or shards_experts:
            return [1, 0, 2, 3]
        return [1]

    def _values_to_try(self, key: str, choices: Sequence[_Value]) -> Sequence[_Value]:
        """Return the values to try for a key: `choices`, or only the job's own value if the key is fixed.

        Of an axis that the model cannot take, only the first choice is tried, which leaves the axis unused.
        """
        if key not in self.searched_keys:
            return [get_job_value(self.job, key)]
        if key.removeprefix("parallel.") in self.sizes.refused_axes:
            return choices[:1]
        return choices
