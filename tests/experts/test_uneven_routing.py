"""Routing that treats the ranks differently: idle experts, a rank without tokens, and gradients of unequal size.

Trainers have hung when ranks used different experts, and have clipped each rank's experts by their own norm.
"""

import functools

import numpy as np
import pytest
import torch

from tests.experts.models import EXPERTS, QWEN, save_edited
from tests.harness import run_trace
from tests.jobs import LORA, OPTIMIZER, exhaustive, layout
from tests.reference import assert_parity, global_batches, samples_for, with_weights
from tests.stock_balancing import measure_balance

#: Without a balancing loss, nothing pulls the routers out of their skew.
UNBALANCED = QWEN | {"router_aux_loss_coef": 0.0}
RARE_TOKEN = 66
RARE_EXPERT = 2
#: Under EP 2, the experts from here on are the second rank's.
HALF = EXPERTS // 2


def skew_routers(model):
    """Send every token to the experts 0 and 1, except that RARE_TOKEN also goes to RARE_EXPERT."""
    embedding = model.model.embed_tokens.weight
    embedding[:, 0] = 30.0
    embedding[RARE_TOKEN, 1] = 30.0
    for layer in model.model.layers:
        layer.post_attention_layernorm.weight[:2] = 1.0
        router = layer.mlp.gate.weight
        router.mul_(0.1)
        router[:, 0] = torch.tensor([0.3, 0.2, -0.2] + [-0.6] * (EXPERTS - 3))
        router[RARE_EXPERT, 1] = 0.6


def samples_with_one_rare_token():
    """Only the first sample of each update, which the first rank gets, has RARE_TOKEN."""
    samples = samples_for("llama")
    for sample in samples:
        sample["tokens"] = sample["tokens"] % RARE_TOKEN
    for batch in global_batches(samples):
        batch[0]["tokens"][3] = RARE_TOKEN
    return samples


@pytest.fixture(scope="module")
def skewed_model(tmp_path_factory):
    return save_edited(UNBALANCED, tmp_path_factory.mktemp("skewed"), skew_routers)


@pytest.fixture(scope="module")
def skewed_trace_on_one_rank(skewed_model):
    @functools.cache
    def trace(has_lora):
        job = layout(micro=8, lora=LORA if has_lora else None)
        return run_trace(job, UNBALANCED, samples_with_one_rare_token(), skewed_model)

    return trace


def list_skewed_cases():
    layouts = [{"engine": "megatron", "zero": zero, "ep": ep} for zero in (0, 1) for ep in (1, 2)]
    layouts += [{"engine": "mesh", "zero": zero, "ep": ep} for zero in range(4) for ep in (1, 2)]
    layouts += [{"engine": "deepspeed", "zero": zero} for zero in range(4)]
    layouts += [{"engine": "mesh", "zero": 3, "ep": 2, "dp": 4, "recompute": "full"}]
    default_cases = [({"engine": "megatron", "zero": 1, "ep": 2}, False), ({"engine": "deepspeed", "zero": 3}, False)]
    cases = [(settings, has_lora) for settings in layouts for has_lora in (False, True)]
    return [case if case in default_cases else exhaustive(*case) for case in cases]


@pytest.mark.parametrize(("settings", "has_lora"), list_skewed_cases(), ids=str)
def test_idle_experts_and_ranks_train_alike_in_every_layout(skewed_model, skewed_trace_on_one_rank, settings, has_lora):
    samples = samples_with_one_rare_token()
    job = layout(**{"dp": 2, "micro": 2, "lora": LORA if has_lora else None} | settings)
    trace = run_trace(job, UNBALANCED, samples, skewed_model)

    expected = skewed_trace_on_one_rank(has_lora)
    assert trace.losses == pytest.approx(expected.losses, rel=1e-4)
    assert [step.grad_norm for step in trace.steps] == pytest.approx([step.grad_norm for step in expected.steps], 1e-4)

    trained_experts = [name for name in trace.grads[0] if ".experts." in name]
    assert trained_experts
    idle = slice(RARE_EXPERT + 1, None)
    decay = (1 - OPTIMIZER["lr"] * OPTIMIZER["weight_decay"]) ** len(trace.steps)
    for name in trained_experts:
        assert all(grads[name][RARE_EXPERT].any() for grads in trace.grads), name
        # A gradient of zero still decays the weights. With no gradient at all, AdamW would leave them alone.
        np.testing.assert_allclose(trace.weights[-1][name][idle], trace.weights[0][name][idle] * decay, rtol=1e-6)
        assert np.array_equal(trace.weights[-1][name][idle], expected.weights[-1][name][idle])
        assert not any(moments[name][idle].any() for moments in trace.moments.values())

    if not has_lora:
        assert_parity(UNBALANCED, samples, trace)
        for weights, batch in zip(trace.weights, global_batches(samples), strict=False):
            loads = measure_balance(with_weights(UNBALANCED, weights), batch).loads
            assert loads[:, RARE_EXPERT:].tolist() == [[1, 0, 0, 0, 0, 0]] * 2


def weaken_second_half(model):
    for layer in model.model.layers:
        layer.mlp.experts.gate_up_proj[HALF:] *= 0.1
        layer.mlp.experts.down_proj[HALF:] *= 0.1


@pytest.mark.parametrize(
    "settings",
    [
        exhaustive({"dp": 2}),
        exhaustive({"dp": 2, "ep": 2}),
        {"dp": 2, "ep": 2, "tp": 2, "zero": 0},
        exhaustive({"dp": 2, "ep": 2, "tp": 2}),
        exhaustive({"dp": 4, "ep": 2}),
        exhaustive({"dp": 4, "ep": 2, "zero": 0}),
        exhaustive({"engine": "mesh", "dp": 2, "ep": 2}),
        exhaustive({"engine": "mesh", "dp": 2, "ep": 2, "tp": 2, "zero": 0}),
        exhaustive({"engine": "mesh", "dp": 4, "ep": 2, "zero": 2}),
    ],
    ids=str,
)
def test_every_rank_clips_by_the_norm_of_all_the_experts(tmp_path, settings):
    """`run_trace` asserts that every rank has the same norm, and that replicas agree to the bit after each update."""
    updates = 5
    samples = samples_for("llama", updates)
    job = layout(micro=2, **settings).with_values(train={"steps": updates})
    trace = run_trace(job, UNBALANCED, samples, save_edited(UNBALANCED, tmp_path / "model", weaken_second_half))

    for name, gradient in trace.grads[0].items():
        if ".experts." in name:
            assert np.linalg.norm(gradient[:HALF]) > 10 * np.linalg.norm(gradient[HALF:])
    assert min(step.grad_norm for step in trace.steps) > 3 * OPTIMIZER["clip_grad_norm"]
    assert_parity(UNBALANCED, samples, trace)
