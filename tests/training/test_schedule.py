import pytest
import torch
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from transformers import get_scheduler

from xbackend.job.schema import Schedule
from xbackend.training.schedule import learning_rate


def optimizer():
    return torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.1)


def ours(**keys):
    return [learning_rate(Schedule(**keys), 0.1, step, 20) for step in range(1, 21)]


@pytest.mark.parametrize("kind", ["constant", "linear", "cosine"])
@pytest.mark.parametrize(("warmup", "keys"), [(0, {}), (4, {"warmup_steps": 4}), (3, {"warmup_ratio": 0.11})])
def test_rates_are_those_of_transformers(kind, warmup, keys):
    name = "constant_with_warmup" if kind == "constant" else kind
    rate = get_scheduler(name, optimizer(), warmup, 20).lr_lambdas[0]
    assert ours(kind=kind, **keys) == pytest.approx([0.1 * rate(done) for done in range(20)])


@pytest.mark.parametrize("kind", ["linear", "cosine"])
def test_a_floor_and_an_early_end_are_megatrons(kind):
    sgd, expected = optimizer(), []
    scheduler = OptimizerParamScheduler(sgd, 0.0, 0.1, 0.01, 4, 15, kind, 0.0, 0.0, 20, "constant")
    for _ in range(20):
        expected.append(sgd.param_groups[0]["lr"])
        scheduler.step(1)
    assert ours(kind=kind, warmup_steps=4, decay_steps=15, min_lr=0.01) == pytest.approx(expected)
