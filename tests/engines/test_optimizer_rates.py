"""An optimizer follows the job's learning rate, or the user is warned."""

import pytest
import pytorch_optimizer
import torch

from xbackend.engines.optimizers.trial import try_optimizer
from xbackend.engines.optimizers.unsharded import UnshardedOptimizer
from xbackend.job.schema import Job

LR = 0.01


def make_job(name, **settings):
    return Job.model_validate({"optimizer": {"name": name, "lr": LR, "weight_decay": 0.0, **settings}})


def random_weight():
    # The seed also fixes the starting velocity that Gravity draws.
    torch.manual_seed(0)
    return torch.randn(8, 8)


def run_updates(optimizer, weight, rates):
    for rate in rates:
        weight.grad = weight.detach().sin()
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()


def train_with_job(job, rates):
    """Return a random weight after one update at each rate, by the job's optimizer."""
    weight = random_weight()
    run_updates(UnshardedOptimizer({"weight": weight}, job), weight, rates)
    return weight


def train_with_library(optimizer_class, rates, **options):
    """Return the same random weight after one update at each rate, by a library's own optimizer."""
    weight = random_weight()
    run_updates(optimizer_class([weight], **options), weight, rates)
    return weight


@pytest.mark.parametrize(
    ("options", "stock_options"),
    [
        ({}, {"relative_step": False, "scale_parameter": False}),
        ({"relative_step": True}, {}),
    ],
    ids=str,
)
def test_adafactor_follows_the_rate_unless_it_is_asked_for_its_own_steps(options, stock_options):
    rates = [0.001, 0.02, 0.01]

    weight = train_with_job(make_job("adafactor", options=options), rates)

    torch.testing.assert_close(weight, train_with_library(pytorch_optimizer.AdaFactor, rates, **stock_options))


@pytest.mark.parametrize("name", ["asgd", "ftrl", "gravity"])
def test_an_optimizer_that_divides_by_the_rate_skips_a_rate_of_zero(name):
    weight = train_with_job(make_job(name), [0.0, LR, LR])

    torch.testing.assert_close(weight, train_with_library(pytorch_optimizer.load_optimizer(name), [LR, LR], lr=LR))


@pytest.mark.parametrize(("name", "warning"), [("a2grad", "have no effect"), ("nero", "even at a rate of 0")])
def test_the_trial_warns_of_an_optimizer_that_does_not_obey_the_rate(capsys, name, warning):
    try_optimizer(make_job(name))

    messages = capsys.readouterr().err
    assert "warning" in messages
    assert warning in messages


@pytest.mark.parametrize("name", ["prodigy", "schedulefreeadamw"])
def test_the_trial_does_not_warn_of_an_adaptive_optimizer_that_obeys_the_rate(capsys, name):
    try_optimizer(make_job(name))

    assert "warning" not in capsys.readouterr().err
