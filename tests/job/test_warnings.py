"""Warnings about intervals that are longer than the run."""

import pytest

from xbackend.job.schema import Job
from xbackend.job.warnings import find_long_intervals


@pytest.mark.parametrize(("every_epochs", "loses_everything"), [(None, True), (1, False)])
def test_a_crash_is_said_to_lose_everything_only_if_no_interval_saves(every_epochs, loses_everything):
    checkpoint = {"every_steps": 1000, "every_epochs": every_epochs, "every_minutes": 0}
    job = Job.model_validate({"model": {"source": "base"}, "train": {"steps": 100}, "checkpoint": checkpoint})

    warning = next(find_long_intervals(job))
    assert warning.startswith("checkpoint.every_steps = 1,000 is longer")
    assert ("a crash loses everything" in warning) == loses_everything
