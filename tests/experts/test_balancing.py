"""The balancing loss and bias balancing are the same however a batch is cut.

Trainers have let this loss grow with accumulation, shrink with replicas, change with TP and CP, or reach no router.
"""

import numpy as np
import pytest
import torch

from tests.experts.models import DEEPSEEK, QWEN, SP
from tests.harness import run_trace
from tests.jobs import exhaustive, layout
from tests.reference import assert_gradients, assert_parity, global_batches, mean_loss, samples_for, with_weights
from tests.stock_balancing import list_routers, measure_balance

#: The first two cut the batch of 8 samples into 8 micro-batches of 1, and into 1 of 8.
LAYOUTS = {
    "accumulated": {"micro": 1},
    "one micro-batch": {"micro": 8},
    "replicas": {"dp": 2, "micro": 2},
    "pp": {"pp": 2, "micro": 2},
    "tp": {"tp": 2, "micro": 2},
    "sp": {"tp": 2, "micro": 2, **SP},
    "cp": {"cp": 2, "micro": 2},
    "ep": {"dp": 2, "ep": 2, "micro": 2},
    "mesh pp": {"engine": "mesh", "pp": 2, "micro": 2},
    "deepspeed pp": {"engine": "deepspeed", "pp": 2, "micro": 2},
}
DEFAULT_CASES = {("pp", "full"), ("cp", "none")}


def list_cases():
    cases = []
    for name in LAYOUTS:
        for recompute in ("none", "full"):
            cases.append((name, recompute) if (name, recompute) in DEFAULT_CASES else exhaustive(name, recompute))
    return cases


def assert_logged_balance(config, samples, trace):
    """Assert that each update reports the stock model's balancing loss and loads, apart from the language loss."""
    for weights, batch, logged in zip(trace.weights, global_batches(samples), trace.balance, strict=False):
        with torch.no_grad():
            balance = measure_balance(with_weights(config, weights), batch)
        expected = {"balance_loss": balance.loss.item()}
        for index, loads in enumerate(balance.loads.float()):
            expected[f"expert_load/{index}"] = (loads.max() / loads.mean()).item()
        assert logged == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("name", "recompute"), list_cases())
def test_balancing_loss_is_the_same_in_every_layout(name, recompute):
    samples = samples_for("llama")
    trace = run_trace(layout(recompute=recompute, **LAYOUTS[name]), QWEN, samples)

    assert_parity(QWEN, samples, trace)
    assert_logged_balance(QWEN, samples, trace)
    assert trace.balance[0]["expert_load/0"] > 1.2, "the routing is too even to test anything"

    # The gradients are far from those without the balancing loss, in the first stage too.
    without_balancing = with_weights(QWEN | {"router_aux_loss_coef": 0.0}, trace.weights[0])
    mean_loss(without_balancing, global_batches(samples)[0]).backward()
    for index, router in enumerate(list_routers(without_balancing)):
        gradient = trace.grads[0][f"model.layers.{index}.mlp.gate.weight"]
        assert np.linalg.norm(gradient - router.weight.grad.numpy()) > 0.5 * np.linalg.norm(gradient)


@pytest.mark.parametrize("weight", [0.0, exhaustive(0.25)])
def test_job_overrides_the_coefficient_and_padding_changes_nothing(weight):
    samples = samples_for("llama")
    padded = [
        {"tokens": np.pad(sample["tokens"], (0, 6)), "labels": np.pad(sample["labels"], (0, 6), constant_values=-100)}
        for sample in samples
    ]
    trace = run_trace(layout(micro=4).with_values(moe={"balance_weight": weight}), QWEN, padded)

    assert_gradients(QWEN | {"router_aux_loss_coef": weight}, samples, trace)
    assert_logged_balance(QWEN, samples, trace)


@pytest.mark.parametrize(
    "settings",
    [
        {"dp": 2, "ep": 2, "micro": 2, "recompute": "full"},
        exhaustive({"tp": 2, "cp": 2, "pp": 2, "micro": 2, **SP}),
        exhaustive({"engine": "mesh", "tp": 2, "dp": 2, "zero": 3}),
        exhaustive({"engine": "deepspeed", "dp": 2, "zero": 3}),
    ],
    ids=str,
)
def test_biases_follow_the_load_of_the_global_batch(settings):
    """The rule is DeepSeek-V3's. The rate is high, so that it changes the next choices."""
    rate = 0.05
    samples = samples_for("llama")
    trace = run_trace(layout(**settings).with_values(moe={"bias_update_rate": rate}), DEEPSEEK, samples)
    assert_gradients(DEEPSEEK, samples, trace)
    assert_logged_balance(DEEPSEEK, samples, trace)

    names = [name for name in trace.weights[0] if name.endswith("e_score_correction_bias")]
    assert len(names) == 2
    for before, after, batch in zip(trace.weights, trace.weights[1:], global_batches(samples), strict=False):
        with torch.no_grad():
            loads = measure_balance(with_weights(DEEPSEEK, before), batch).loads.numpy()
        for name, layer_loads in zip(sorted(names), loads, strict=True):
            expected_step = rate * np.sign(layer_loads.mean() - layer_loads)
            np.testing.assert_allclose(after[name] - before[name], expected_step, atol=1e-6)
