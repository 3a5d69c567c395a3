"""The default cases of the conformance suite meet every pair of engine, family, parallel axis and precision."""

import itertools
import typing
from typing import NamedTuple

from tests.engines.parity_cases import DEFAULT_CASES, family_name, fp32_cases, half_precision_cases, is_diffusion
from tests.jobs import layout
from xbackend.job.engine_spec import engine_names, engine_spec
from xbackend.job.schema import Train
from xbackend.spec.registry import family_specs

#: Each parallel axis, with the arguments of `layout` that use it.
AXES = {
    "dp": {"dp": 2},
    "tp": {"tp": 2},
    "sp": {"tp": 2, "sequence_parallel": True},
    "pp": {"pp": 2},
    "cp": {"cp": 2},
}
PRECISIONS = typing.get_args(Train.model_fields["precision"].annotation)


class Combination(NamedTuple):
    engine: str
    family: str
    axis: str
    precision: str

    def pairs(self):
        return set(itertools.combinations(self._asdict().items(), 2))


def list_used_axes(job):
    parallel = job.parallel
    is_used = {
        "dp": job.dp > 1,
        "tp": parallel.tp > 1,
        "sp": parallel.sequence_parallel,
        "pp": parallel.pp > 1,
        "cp": parallel.cp > 1,
    }
    return [axis for axis in AXES if is_used[axis]]


def find_runnable_pairs():
    """Return every pair of values that can run together, for the engines and the families that are installed."""
    families = [spec.name for spec in family_specs()]
    pairs = set()
    for engine, axis, precision in itertools.product(engine_names(), AXES, PRECISIONS):
        job = layout(precision=precision, **AXES[axis])
        if list(engine_spec(engine).find_unsupported_settings(job)):
            continue
        for family in families:
            # The checks of a diffusion job turn sequence parallelism off.
            if axis == "sp" and is_diffusion(family):
                continue
            pairs |= Combination(engine, family, axis, precision).pairs()
    return pairs


def find_covered_pairs(cases):
    pairs = set()
    for case in cases:
        job = case.job()
        for axis in list_used_axes(job):
            pairs |= Combination(job.parallel.engine, family_name(case.model), axis, job.train.precision).pairs()
    return pairs


def test_the_default_cases_meet_every_pair_that_can_run():
    required = find_runnable_pairs()
    cases_of_real_families = [case for case in DEFAULT_CASES if case.model != "toy"]

    assert find_covered_pairs(cases_of_real_families) == required


def test_every_default_case_is_one_that_the_suite_runs():
    assert set(DEFAULT_CASES) <= {*fp32_cases(), *half_precision_cases()}
