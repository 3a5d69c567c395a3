"""A short form of the fault campaign in benchmarks/faults.py.

A trial trains once without faults and once with them, and fails unless both runs agree bit for bit.
"""

import itertools
import time

import pytest

from benchmarks.faults import FAULT_KINDS, LAYOUTS, MOMENTS, launch_in_subprocess, run_trial
from tests.harness import run_with_fault, wrap
from tests.jobs import exhaustive
from xbackend.training.loop import Trainer

DEFAULT_LAYOUT, *OTHER_LAYOUTS = LAYOUTS


def slow_down_updates():
    """Keep a fast machine from finishing the run before the faults have landed."""

    def slow_update(update, *args):
        time.sleep(0.03)
        return update(*args)

    wrap(Trainer, "_update", slow_update)


@pytest.mark.parametrize("layout", [DEFAULT_LAYOUT, *[exhaustive(layout) for layout in OTHER_LAYOUTS]])
def test_ranks_that_are_killed_at_random_change_no_bit(xb, tmp_path, layout):
    def in_this_process(job, run, injector):
        with run_with_fault(slow_down_updates if injector.schedule else None):
            return xb("train", job, "--platform", "cpu", "--output", run).status

    schedule = [
        ("one rank killed", "in a save"),
        ("one rank killed", "while starting"),
        ("every process killed", "at any moment"),
    ]
    landed = run_trial(tmp_path, layout, seed=0, schedule=schedule, launch=in_this_process)
    assert sum(landed[kind] for kind in FAULT_KINDS) == 3


@pytest.mark.exhaustive
def test_no_kind_of_injected_fault_changes_a_bit(tmp_path):
    schedule = list(zip(FAULT_KINDS, itertools.cycle(MOMENTS)))
    landed = run_trial(tmp_path, "megatron tp 2", seed=0, schedule=schedule, launch=launch_in_subprocess)
    for kind in FAULT_KINDS:
        assert landed[kind] == 1, kind
