"""Added tokens, trained modules and frozen parameters train in every layout as they do in transformers and PEFT.

Each run makes its first update in one layout, and resumes in another.
"""

import peft
import pytest
import torch

from tests.checkpoint.exports import export, load
from tests.checkpoint.runs import read_saved_tensors, train
from tests.finetuning.jobs import (
    ADDED_TOKENS,
    TEXT_WITH_ADDED_TOKENS,
    TOKENS_WITH_ADDED_TOKENS,
    adapt_with_peft,
    add_rows_with_transformers,
    assert_same_gradients,
    trained_parameters,
    write_job_on_base,
)
from tests.jobs import OPTIMIZER, column, exhaustive
from tests.reference import EPSILON, plain_loop
from tests.sources.folders import TEXT, TOKENS, load_with_transformers, save_adapter, save_model

_MOMENT_PREFIX = "optimizer.exp_avg."
#: The number of devices and the keys of `[parallel]`.
LAYOUTS = {
    "one": (1, {"engine": "mesh"}),
    "tp2-sp": (2, {"engine": "megatron", "tp": 2, "sequence_parallel": "true"}),
    "tp2-pp2": (4, {"engine": "megatron", "tp": 2, "pp": 2}),
    "dp2-cp2": (4, {"engine": "megatron", "cp": 2}),
    "deepspeed-zero2": (2, {"engine": "deepspeed", "zero": 2}),
    "deepspeed-zero3": (2, {"engine": "deepspeed", "zero": 3}),
    "deepspeed-dp2-pp2": (4, {"engine": "deepspeed", "pp": 2}),
    "mesh-dp2-tp2-zero3": (4, {"engine": "mesh", "tp": 2, "zero": 3}),
    "mesh-dp2-pp2": (4, {"engine": "mesh", "pp": 2}),
    "mesh-pp2": (2, {"engine": "mesh", "pp": 2}),
}
#: The model, its first layout, and the layout that resumes it. The models `qwen3` and `gpt2` have a tied head.
RUNS = [
    exhaustive("qwen3", "tp2-pp2", "deepspeed-zero3"),
    exhaustive("llama", "deepspeed-zero3", "mesh-dp2-tp2-zero3"),
    exhaustive("qwen3", "mesh-dp2-tp2-zero3", "dp2-cp2"),
    exhaustive("gpt2", "deepspeed-dp2-pp2", "tp2-sp"),
    exhaustive("llama", "dp2-cp2", "mesh-dp2-pp2"),
    exhaustive("gpt2", "mesh-dp2-pp2", "deepspeed-zero2"),
]


def train_in_two_layouts(xb, first, second, *settings):
    """Make update 1 in the layout `first`, and updates 2 and 3 in `second`. Returns the tensors after update 1."""

    def train_until(step, layout):
        devices, parallel = LAYOUTS[layout]
        keys = [f"parallel.{key}={value}" for key, value in parallel.items()]
        train(xb, f"train.steps={step}", *keys, *settings, devices=devices)

    train_until(1, first)
    after_first_update = read_saved_tensors()
    train_until(3, second)
    return after_first_update


def run_plain_loop(model, tokens):
    """Train the stock `model` for three updates. Returns them, and the clipped gradients of the first."""
    sample = {"tokens": tokens[0, :-1].numpy(), "labels": tokens[0, 1:].numpy()}
    loop = plain_loop(model, [[sample]] * 3)
    first = next(loop)
    gradients = {name: parameter.grad.clone() for name, parameter in trained_parameters(model).items()}
    return [first, *loop], gradients


def assert_trains_like(xb, expected, tokens, first, second):
    """Assert that ./job.toml has the losses and gradients of the stock model `expected`, which is trained in place."""
    saved = train_in_two_layouts(xb, first, second)
    updates, gradients = run_plain_loop(expected, tokens)

    # After one update, Adam's first moment is a fixed share of the gradient.
    share = 1 - OPTIMIZER["betas"][0]
    moments = {
        name.removeprefix(_MOMENT_PREFIX): tensor for name, tensor in saved.items() if name.startswith(_MOMENT_PREFIX)
    }
    assert_same_gradients({name: moment / share for name, moment in moments.items()}, gradients)
    assert column("loss") == pytest.approx([update.loss for update in updates], rel=1e-4)
    assert column("grad_norm") == pytest.approx([update.grad_norm for update in updates], rel=1e-4)


def assert_close_logits(model, expected, tokens):
    """The two models were trained apart, so they agree only as far as parity over several updates does."""
    logits = expected(tokens).logits
    assert (model(tokens).logits - logits).norm() <= 1e-3 * logits.norm()


def write_lora_job(model):
    """Write a job that continues a LoRA, adds tokens and trains the norms. Returns the same model from PEFT."""
    save_model(model)
    if model == "gpt2":
        save_adapter(targets=["c_attn"], fan_in_fan_out=True)
        norms = ["ln_1", "ln_f"]
        embedding = "wte"
    else:
        save_adapter()
        norms = ["input_layernorm", "norm", *(["q_norm"] if model == "qwen3" else [])]
        embedding = "embed_tokens"

    lora = {"adapter": "adapter", "train_modules": norms}
    write_job_on_base(TEXT_WITH_ADDED_TOKENS, model={"added_tokens": ADDED_TOKENS}, lora=lora)
    resized = add_rows_with_transformers(load_with_transformers(), len(ADDED_TOKENS))
    return adapt_with_peft(resized, [*norms, embedding, "lm_head"])


@pytest.mark.parametrize(("model", "first", "second"), [("qwen3", "tp2-sp", "mesh-pp2"), *RUNS])
def test_a_lora_with_added_tokens_and_trained_norms(xb, model, first, second):
    expected = write_lora_job(model)
    tokens = TOKENS_WITH_ADDED_TOKENS
    assert_trains_like(xb, expected, tokens, first, second)

    export(xb, "run", "trained-adapter")
    export(xb, "run", "merged", "--merge")
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained("trained-adapter")
    assert_close_logits(adapted, expected, tokens)
    torch.testing.assert_close(adapted(tokens).logits, load("merged")(tokens).logits, rtol=1e-4, atol=1e-4)

    is_tied = adapted.get_input_embeddings().weight is adapted.get_output_embeddings().weight
    assert is_tied == (model != "llama")


@pytest.mark.parametrize(("model", "first", "second"), RUNS)
def test_added_tokens_with_a_frozen_module(xb, model, first, second):
    save_model(model)
    write_job_on_base(TEXT_WITH_ADDED_TOKENS, model={"added_tokens": ADDED_TOKENS, "freeze": ["0.mlp"]})
    expected = add_rows_with_transformers(load_with_transformers(), len(ADDED_TOKENS))
    for name, parameter in expected.named_parameters():
        parameter.requires_grad_(".0.mlp." not in name)
    assert_trains_like(xb, expected, TOKENS_WITH_ADDED_TOKENS, first, second)

    export(xb, "run", "model")
    assert_close_logits(load("model"), expected, TOKENS_WITH_ADDED_TOKENS)


def write_frozen_job(model, patterns, frozen_words):
    """Write a job that freezes `patterns`. Returns the stock model, frozen where a name has one of `frozen_words`."""
    save_model(model)
    write_job_on_base(TEXT, model={"freeze": patterns})
    expected = load_with_transformers()
    for name, parameter in expected.named_parameters():
        parameter.requires_grad_(not any(word in name for word in frozen_words))
    return expected


@pytest.mark.parametrize(("model", "first", "second"), [exhaustive("gpt2", "deepspeed-zero3", "one"), *RUNS])
def test_a_frozen_embedding_and_attention(xb, model, first, second):
    expected = write_frozen_job(model, ["embedding", "*attn"], ["embed_tokens", "wte", "attn."])
    assert_trains_like(xb, expected, TOKENS, first, second)

    export(xb, "run", "model")
    exported = load("model")
    assert_close_logits(exported, expected, TOKENS)
    for name, parameter in expected.named_parameters():
        if not parameter.requires_grad:
            assert torch.equal(exported.get_parameter(name), parameter), name


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("first", "second"), [("tp2-sp", "deepspeed-zero3"), ("deepspeed-zero2", "mesh-dp2-tp2-zero3")]
)
@pytest.mark.parametrize(
    ("patterns", "frozen_words"),
    [(["model"], ["model."]), (["embedding", "head", "*_proj"], ["embed_tokens", "lm_head", "_proj"])],
    ids=["only-the-head", "only-the-norms"],
)
def test_very_little_is_left_to_train(xb, patterns, frozen_words, first, second):
    expected = write_frozen_job("llama", patterns, frozen_words)
    assert_trains_like(xb, expected, TOKENS, first, second)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("first", "second"), [("tp2-pp2", "deepspeed-zero3"), ("mesh-dp2-tp2-zero3", "deepspeed-dp2-pp2")]
)
@pytest.mark.parametrize("has_lora", [True, False], ids=["lora", "frozen"])
def test_bf16_stays_within_a_few_roundings(xb, has_lora, first, second):
    if has_lora:
        expected = write_lora_job("qwen3")
        tokens = TOKENS_WITH_ADDED_TOKENS
    else:
        expected = write_frozen_job("qwen3", ["embedding", "*attn"], ["embed_tokens", "attn."])
        tokens = TOKENS

    train_in_two_layouts(xb, first, second, "train.precision=bf16")
    updates, _ = run_plain_loop(expected, tokens)
    assert column("loss") == pytest.approx([update.loss for update in updates], rel=EPSILON["bf16"])
    assert column("grad_norm")[0] == pytest.approx(updates[0].grad_norm, rel=4 * EPSILON["bf16"])
