"""Conversations and preference pairs train in every layout as a plain loop over each document alone does."""

import math

import pytest

from tests.harness import run_trace
from tests.jobs import CONFIGS, LORA, exhaustive, layout
from tests.reference import assert_gradients, assert_parity, with_weights
from tests.stock_documents import DPO, make_conversations, make_pairs, with_stock_reference

SP = {"sequence_parallel": True}

#: `make test` runs these for both tasks. They have every engine and axis, learned positions and a sliding window.
DEFAULT_CASES = [
    ("gpt2", {"tp": 2, "cp": 2, "micro": 4, **SP}),
    ("mistral", {"engine": "deepspeed", "dp": 2, "zero": 3, "micro": 2}),
    ("qwen3", {"engine": "mesh", "tp": 2, "pp": 2, "micro": 2, "lora": LORA}),
]
OTHER_CASES = [
    ("llama", {"micro": 1}),
    ("llama", {"micro": 8}),
    ("llama", {"cp": 2, "micro": 1}),
    ("llama", {"cp": 4, "micro": 2, "lora": LORA}),
    ("llama", {"tp": 2, "pp": 2, "cp": 2, "micro": 2, **SP}),
    ("llama", {"dp": 2, "zero": 1, "micro": 2, "recompute": "selective"}),
    ("llama", {"pp": 2, "virtual_stages": 2, "micro": 2, "recompute": "full"}),
    ("llama-dynamic-rope", {"cp": 2, "micro": 4}),
    ("qwen2", {"tp": 2, "dp": 2, "micro": 2, "lora": LORA}),
    ("llama-tied-biased", {"pp": 2, "dp": 2, "micro": 1}),
    ("llama", {"engine": "deepspeed", "dp": 2, "zero": 2, "micro": 4}),
    ("llama", {"engine": "deepspeed", "dp": 2, "zero": 3, "micro": 1, "lora": LORA}),
    ("gpt2", {"engine": "deepspeed", "pp": 2, "dp": 2, "zero": 1, "micro": 2}),
    ("llama", {"engine": "mesh", "dp": 2, "zero": 3, "micro": 2}),
    ("gpt2", {"engine": "mesh", "tp": 2, "dp": 2, "zero": 2, "micro": 2, **SP}),
    ("llama-tied-biased", {"engine": "mesh", "pp": 2, "dp": 2, "zero": 3, "micro": 1}),
]
CASES = [*DEFAULT_CASES, *(exhaustive(*case) for case in OTHER_CASES)]


def dpo_job(dpo=DPO, **settings):
    return layout(**settings).with_values(train={"objective": "dpo"}, dpo=dpo)


@pytest.mark.parametrize(("model", "settings"), CASES, ids=str)
def test_conversations_have_parity(pretrained, model, settings):
    samples = make_conversations(CONFIGS[model]["vocab_size"])
    trace = run_trace(layout(**settings), model, samples, pretrained(model))
    assert_parity(model, samples, trace)


@pytest.mark.parametrize(("model", "settings"), CASES, ids=str)
def test_preference_pairs_have_parity(pretrained, model, settings):
    """No adapter matrix starts at zero here, so the reference must include the adapter."""
    pairs = make_pairs(CONFIGS[model]["vocab_size"])
    trace = run_trace(dpo_job(**settings), model, pairs, pretrained(model))

    starting_model = with_weights(model, trace.weights[0])
    assert_parity(model, with_stock_reference(starting_model, pairs), trace)


@pytest.mark.parametrize("platform", ["ascend", exhaustive("cuda")])
def test_emulated_platform_has_parity_on_pairs(pretrained, platform):
    pairs = make_pairs(CONFIGS["mistral"]["vocab_size"])
    trace = run_trace(dpo_job(micro=2), "mistral", pairs, pretrained("mistral"), platform=platform, emulate=True)

    starting_model = with_weights("mistral", trace.weights[0])
    assert_parity("mistral", with_stock_reference(starting_model, pairs), trace)


@pytest.mark.parametrize(
    "settings",
    [
        {"precision": "bf16", "micro": 2, "lora": LORA},
        exhaustive({"precision": "bf16", "tp": 2, "cp": 2, "micro": 2, **SP}),
        exhaustive({"precision": "bf16", "engine": "deepspeed", "dp": 2, "zero": 3, "micro": 2}),
        exhaustive({"precision": "fp16", "engine": "mesh", "dp": 2, "pp": 2, "micro": 2}),
    ],
    ids=str,
)
def test_first_dpo_loss_is_ln_2_in_half_precision(pretrained, settings):
    pairs = make_pairs(CONFIGS["llama"]["vocab_size"])
    trace = run_trace(dpo_job(dpo={"beta": 1.0}, **settings), "llama", pairs, pretrained("llama"))

    assert trace.losses[0] == pytest.approx(math.log(2), abs=1e-6)
    assert trace.losses[1] != pytest.approx(math.log(2), abs=1e-3)


@pytest.mark.exhaustive
@pytest.mark.parametrize("engine", ["megatron", "deepspeed", "mesh"])
def test_conversations_in_bf16_have_the_stock_gradients(pretrained, engine):
    samples = make_conversations(CONFIGS["llama"]["vocab_size"])
    job = layout(precision="bf16", engine=engine, dp=2, zero=1, micro=2)
    trace = run_trace(job, "llama", samples, pretrained("llama"))
    assert_gradients("llama", samples, trace, "bf16")
