"""An optimizer follows the job's rate, or the job is told."""

import pytest
import pytorch_optimizer
import torch

from xbackend.engines.optimizers.unsharded import UnshardedOptimizer, try_optimizer
from xbackend.job.schema import Job


def job_with(name, **settings):
    return Job.model_validate({"optimizer": {"name": name, "lr": 0.01, "weight_decay": 0.0, **settings}})


def trained(make_optimizer, rates):
    torch.manual_seed(0)  # Gravity draws its starting velocity.
    weight = torch.randn(8, 8)
    optimizer = make_optimizer(weight)
    for rate in rates:
        weight.grad = weight.detach().sin()
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
    return weight


@pytest.mark.parametrize(
    ("options", "stock_options"),
    [({}, {"relative_step": False, "scale_parameter": False}), ({"relative_step": True}, {})],
    ids=str,
)
def test_adafactor_follows_the_rate_unless_it_is_asked_for_its_own_steps(options, stock_options):
    rates = [0.001, 0.02, 0.01]
    ours = trained(lambda weight: UnshardedOptimizer({"w": weight}, job_with("adafactor", options=options)), rates)
    torch.testing.assert_close(
        ours, trained(lambda weight: pytorch_optimizer.AdaFactor([weight], **stock_options), rates)
    )


@pytest.mark.parametrize("name", ["asgd", "ftrl", "gravity"])
def test_an_optimizer_that_divides_by_the_rate_passes_over_a_rate_of_zero(name):
    ours = trained(lambda weight: UnshardedOptimizer({"w": weight}, job_with(name)), [0.0, 0.01, 0.01])
    stock = pytorch_optimizer.load_optimizer(name)
    torch.testing.assert_close(ours, trained(lambda weight: stock([weight], lr=0.01), [0.01, 0.01]))


@pytest.mark.parametrize(
    ("name", "warning"),
    [("a2grad", "have no effect"), ("nero", "even at a rate of 0"), ("prodigy", ""), ("schedulefreeadamw", "")],
)
def test_the_trial_tells_of_an_optimizer_that_does_not_obey_the_rate(capsys, name, warning):
    try_optimizer(job_with(name))
    said = capsys.readouterr().err
    assert (warning in said, "warning" in said) == (True, bool(warning))
