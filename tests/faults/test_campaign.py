"""The short form of benchmarks/faults.py."""

import time

import pytest

from benchmarks.faults import BLOWS, LAYOUTS, MOMENTS, as_a_process, trial
from tests.harness import run_with_fault, wrap
from tests.jobs import exhaustive
from xbackend.training.loop import Trainer


def unhurried():
    """On a fast machine, the run could end before a blow has landed."""
    wrap(Trainer, "_update", lambda update, *given: time.sleep(0.03) or update(*given))


@pytest.mark.parametrize("layout", [*list(LAYOUTS)[:1], *map(exhaustive, list(LAYOUTS)[1:])])
def test_ranks_that_are_killed_at_random_change_no_bit(xb, tmp_path, layout):
    def here(job, run, saboteur):
        with run_with_fault(unhurried if saboteur.blows else None):
            return xb("train", job, "--platform", "cpu", "--output", run).status

    blows = [("one rank killed", "in a save"), ("one rank killed", "while starting")]
    landed = trial(tmp_path, layout, 0, [*blows, ("every process killed", "at any moment")], here)
    assert sum(landed[blow] for blow in BLOWS) == 3


@pytest.mark.exhaustive
def test_nor_does_any_other_blow(tmp_path):
    landed = trial(tmp_path, "megatron tp 2", 0, list(zip(BLOWS, MOMENTS * 2, strict=False)), as_a_process)
    assert [landed[blow] for blow in BLOWS] == [1] * len(BLOWS)
