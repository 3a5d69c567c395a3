"""Learning rates, compared with those of transformers' and Megatron's schedulers."""

import pytest
import torch
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from transformers import get_scheduler

from xbackend.job.schema import Schedule
from xbackend.training.schedule import learning_rate


def new_optimizer():
    return torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.1)


def our_rates(**settings):
    """Return the rate of each of 20 updates, with a peak of 0.1."""
    return [learning_rate(Schedule(**settings), 0.1, step, 20) for step in range(1, 21)]


@pytest.mark.parametrize("kind", ["constant", "linear", "cosine"])
@pytest.mark.parametrize(("warmup", "settings"), [(0, {}), (4, {"warmup_steps": 4}), (3, {"warmup_ratio": 0.11})])
def test_rates_are_those_of_transformers(kind, warmup, settings):
    name = "constant_with_warmup" if kind == "constant" else kind
    scheduler = get_scheduler(name, new_optimizer(), num_warmup_steps=warmup, num_training_steps=20)
    share_of_peak = scheduler.lr_lambdas[0]
    assert our_rates(kind=kind, **settings) == pytest.approx([0.1 * share_of_peak(done) for done in range(20)])


@pytest.mark.parametrize("kind", ["linear", "cosine"])
def test_a_floor_and_an_early_end_are_megatrons(kind):
    sgd = new_optimizer()
    scheduler = OptimizerParamScheduler(
        sgd,
        init_lr=0.0,
        max_lr=0.1,
        min_lr=0.01,
        lr_warmup_steps=4,
        lr_decay_steps=15,
        lr_decay_style=kind,
        start_wd=0.0,
        end_wd=0.0,
        wd_incr_steps=20,
        wd_incr_style="constant",
    )

    expected = []
    for _ in range(20):
        expected.append(sgd.param_groups[0]["lr"])
        scheduler.step(1)
    assert our_rates(kind=kind, warmup_steps=4, decay_steps=15, min_lr=0.01) == pytest.approx(expected)
