"""Experts train as in the plain loop under expert parallelism, alone and with every other axis."""

import warnings

import numpy as np
import pytest

from tests.experts.models import MODELS, QWEN, SP
from tests.harness import run_trace, spawn, started, wrap
from tests.jobs import exhaustive, layout
from tests.reference import assert_gradients, assert_parity, samples_for, stock_model, with_weights
from tests.stock_documents import DPO, make_conversations, make_pairs, with_stock_reference
from xbackend.engines.experts.runner import ExpertRunner

MESH = {"engine": "mesh"}


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("deepseek", {"dp": 2, "ep": 2, "tp": 2, "zero": 3, "recompute": "full", **MESH, **SP}),
        exhaustive("deepseek", {"dp": 2, "ep": 2, "pp": 3}),
        exhaustive("deepseek", {"dp": 2, "ep": 2, "pp": 3, "zero": 0}),
        exhaustive("deepseek", {"dp": 2, "ep": 2, "pp": 3, "zero": 2, **MESH}),
        exhaustive("gpt-oss", {"dp": 2, "ep": 2, "cp": 2}),
        exhaustive("gpt-oss", {"dp": 4, "ep": 2, "zero": 3, "recompute": "selective", **MESH}),
        exhaustive("qwen", {"dp": 2, "ep": 2, "cp": 2, "zero": 0}),
        exhaustive("qwen", {"dp": 2, "ep": 2, "pp": 2, "tp": 2, "zero": 1, **MESH}),
        exhaustive("qwen", {"tp": 2, "zero": 0, **MESH}),
        exhaustive("qwen", {"dp": 2, "ep": 2, "tp": 2, "zero": 2, "recompute": "full", **MESH}),
        exhaustive("qwen", {"dp": 4, "ep": 2, "overlap_grad_reduce": False, "overlap_param_gather": False}),
        exhaustive("qwen", {"engine": "deepspeed", "dp": 2, "pp": 2}),
    ],
    ids=str,
)
def test_layout_has_parity(model, settings):
    samples = samples_for("llama")
    assert_parity(MODELS[model], samples, run_trace(layout(**settings), MODELS[model], samples))


def _add_to_the_experts_result_in_place():
    """Some stock blocks add their shared experts in this way."""
    warnings.filterwarnings("error", message=".*returned a view tensor")

    def make_block_add(prepare, runner, *arguments, model, **options):
        prepare(runner, *arguments, model=model, **options)
        for block in model.model.layers:
            wrap(block.mlp.experts, "_call_impl", lambda call, *inputs: call(*inputs).add_(0))

    wrap(ExpertRunner, "__init__", make_block_add)


@pytest.mark.parametrize("settings", [{"tp": 2}, exhaustive({"tp": 2, **SP}), exhaustive({"dp": 4, "ep": 2})], ids=str)
def test_block_may_change_the_experts_result_in_place(settings):
    samples = samples_for("llama")
    job = layout(zero=3, micro=2, **MESH, **settings)
    assert_parity(QWEN, samples, run_trace(job, QWEN, samples, fault=_add_to_the_experts_result_in_place))


@pytest.mark.exhaustive
def test_interleaved_pipeline_has_parity():
    config = QWEN | {"num_hidden_layers": 4}
    samples = samples_for("llama")
    assert_parity(config, samples, run_trace(layout(dp=2, ep=2, pp=2, virtual_stages=2), config, samples))


@pytest.mark.parametrize(("engine", "ep"), [("mesh", 2), exhaustive("mesh", 1), exhaustive("megatron", 2)])
def test_replicas_may_outnumber_their_experts(engine, ep):
    """Four ranks share two experts, and so each has half of one. The moving average is sharded in the same way."""
    config = QWEN | {"num_experts": 2, "num_experts_per_tok": 1}
    samples = samples_for("llama")
    job = layout(engine=engine, dp=4, ep=ep, zero=1, micro=2, ema={"decay": 0.5, "warmup": False})
    trace = run_trace(job, config, samples)
    assert_parity(config, samples, trace)

    _start, first, second, third = trace.weights
    for name, average in trace.average.items():
        np.testing.assert_allclose(average, first[name] / 4 + second[name] / 4 + third[name] / 2, atol=1e-6)


@pytest.mark.parametrize(
    "settings",
    [{"tp": 2, "micro": 2}, exhaustive({"dp": 2, "ep": 2, "cp": 2, "tp": 2, "micro": 2, **SP})],
    ids=str,
)
def test_conversations_have_parity(settings):
    """Without sequence parallelism, the tensor-parallel ranks must split odd numbers of tokens."""
    samples = make_conversations(QWEN["vocab_size"])
    assert_parity(QWEN, samples, run_trace(layout(**settings), QWEN, samples))


@pytest.mark.parametrize(
    "settings", [{"dp": 2, "ep": 2, "micro": 2, **MESH}, exhaustive({"cp": 2, "pp": 2, "micro": 2})], ids=str
)
def test_preference_pairs_have_parity(settings):
    """A pair's prompt is computed once, and counts in the balancing loss of both answers."""
    pairs = make_pairs(QWEN["vocab_size"])
    trace = run_trace(layout(**settings).with_values(train={"objective": "dpo"}, dpo=DPO), QWEN, pairs)
    assert_parity(QWEN, with_stock_reference(with_weights(QWEN, trace.weights[0]), pairs), trace)


@pytest.mark.exhaustive
@pytest.mark.parametrize("platform", ["ascend", "cuda"])
@pytest.mark.parametrize("engine", ["megatron", "mesh"])
def test_emulated_platform_has_parity(engine, platform):
    samples = samples_for("llama")
    trace = run_trace(layout(engine=engine, dp=2, ep=2, micro=2), QWEN, samples, platform=platform, emulate=True)
    assert_parity(QWEN, samples, trace)


@pytest.mark.exhaustive
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize(
    "settings",
    [{"ep": 2}, {"ep": 2, "zero": 0}, {"ep": 2, "zero": 3, **MESH}, {"engine": "deepspeed", "zero": 2}],
    ids=str,
)
def test_half_precision_has_the_gradients_of_fp32(settings, precision):
    """Every token chooses all the experts here, because rounding would change some choices among fewer."""
    config = QWEN | {"num_experts": 4, "num_experts_per_tok": 4}
    samples = samples_for("llama")
    trace = run_trace(layout(dp=2, micro=2, precision=precision, **settings), config, samples)
    assert_gradients(config, samples, trace, precision)


def _count_expert_elements(rank_info, job):
    """Return how many elements of the experts this rank's model and optimizer hold."""
    with started(rank_info, job, QWEN) as (_, _, engine):
        parameters = engine.layout.model.named_parameters()
        counts = {"model": sum(parameter.numel() for name, parameter in parameters if ".experts." in name)}
        for kind in ("weight", "exp_avg", "exp_avg_sq", "ema"):
            counts[kind] = sum(piece.view.numel() for piece in engine.pieces(kind) if ".experts." in piece.name)
        return counts


@pytest.mark.parametrize("engine", ["megatron", exhaustive("mesh")])
def test_rank_holds_a_quarter_of_the_experts_under_ep_4(engine):
    job = layout(engine=engine, dp=4, ep=4, zero=0, ema={})
    layers = stock_model(QWEN).model.layers
    total = sum(parameter.numel() for layer in layers for parameter in layer.mlp.experts.parameters())

    for counts in spawn(4, _count_expert_elements, job):
        assert set(counts.values()) == {total // 4}
