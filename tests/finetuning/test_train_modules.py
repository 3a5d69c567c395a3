"""Modules that train beside a LoRA are PEFT's `modules_to_save`, in an adapter that is continued or exported."""

import peft
import pytest
import torch

from tests.checkpoint.exports import export, load
from tests.checkpoint.runs import train
from tests.finetuning.jobs import (
    ADDED_TOKENS,
    assert_same_training,
    load_with_peft,
    trained_parameters,
    write_job_on_base,
)
from tests.jobs import exhaustive
from tests.reference import scattered
from tests.sources.folders import (
    TEXT,
    TOKENS,
    build_starting_model,
    check_findings,
    edit_json,
    load_with_transformers,
    save_adapter,
    save_model,
)
from tests.verify.command import verify

BOTH = ["embed_tokens", "lm_head"]
#: A model, and PEFT's options for an adapter on it. The head of `qwen3` is tied, and PEFT unties it unless told not to.
PEFT_ADAPTERS = {
    "norms": ("llama", {"modules_to_save": ["input_layernorm", "norm"]}),
    "container": ("llama", {"modules_to_save": ["layers.1.mlp"]}),
    "both": ("llama", {"modules_to_save": BOTH}),
    "kept-tied": ("qwen3", {"modules_to_save": BOTH, "ensure_weight_tying": True}),
    "untied": ("qwen3", {"modules_to_save": BOTH}),
    "untied-embedding": ("qwen3", {"modules_to_save": ["embed_tokens"]}),
    "untied-head": ("qwen3", {"modules_to_save": ["lm_head"]}),
}


def write_job_on_peft_adapter(case):
    model, options = PEFT_ADAPTERS[case]
    save_model(model)
    # PEFT edits the list that it is given.
    save_adapter(**options | {"modules_to_save": list(options["modules_to_save"])})
    write_job_on_base(TEXT, lora={"adapter": "adapter"})


def save_resized_adapter(rows):
    """Save with PEFT an adapter whose embedding and head have `rows` rows."""
    base = load_with_transformers()
    base.resize_token_embeddings(rows, mean_resizing=False)
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=list(BOTH))
    scattered(peft.get_peft_model(base, config), seed=1).save_pretrained("adapter")


@pytest.mark.parametrize("case", PEFT_ADAPTERS)
def test_an_adapter_of_peft_with_saved_modules_is_continued(case):
    write_job_on_peft_adapter(case)
    assert_same_training(build_starting_model(), load_with_peft(), TOKENS)


def test_an_adapter_of_peft_with_a_resized_vocabulary_is_continued():
    save_model()
    save_resized_adapter(264)
    write_job_on_base(TEXT, lora={"adapter": "adapter"})
    assert_same_training(build_starting_model(), load_with_peft(rows=264), TOKENS)


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", ["container", "kept-tied", "untied", "untied-embedding"])
def test_a_continued_adapter_is_verified_and_exported(xb, case):
    write_job_on_peft_adapter(case)
    result = verify(xb)
    assert result.status == 0, result.out + result.err
    assert "no stock loader" not in result.err

    train(xb, "train.steps=1")
    train(xb, "train.steps=2")
    export(xb, "run", "trained")
    export(xb, "run", "merged", "--merge")
    exported = load_with_peft("trained")
    torch.testing.assert_close(exported(TOKENS).logits, load("merged")(TOKENS).logits, rtol=1e-4, atol=1e-4)
    assert_same_training(build_starting_model("lora.adapter=trained"), exported, TOKENS)


@pytest.mark.exhaustive
def test_tokens_are_added_to_an_adapter_with_a_resized_vocabulary(xb):
    save_model("qwen3")
    save_resized_adapter(260)
    write_job_on_base(TEXT, model={"added_tokens": ADDED_TOKENS}, lora={"adapter": "adapter"})
    result = verify(xb)
    assert result.status == 0, result.out + result.err


@pytest.mark.parametrize(
    ("model", "patterns", "peft_modules"),
    [
        ("llama", ["head", "layers.0.mlp"], ["lm_head", "layers.0.mlp"]),
        ("qwen3", "embedding, q_norm", ["embed_tokens", "q_norm"]),
        exhaustive("gpt2", ["head", "ln_f.bias"], ["lm_head", "ln_f"]),
    ],
)
def test_all_linear_and_train_modules_choose_what_peft_chooses(model, patterns, peft_modules):
    save_model(model)
    write_job_on_base(TEXT, lora={"targets": "all-linear", "train_modules": patterns})
    config = peft.LoraConfig(target_modules="all-linear", modules_to_save=peft_modules)
    config.ensure_weight_tying = model != "llama"
    expected = peft.get_peft_model(load_with_transformers(), config)

    assert trained_parameters(build_starting_model()).keys() == trained_parameters(expected).keys()


@pytest.mark.parametrize(
    ("patterns", "message"),
    [
        ('["lm_haed"]', "lora.train_modules: 'lm_haed' matches no module or parameter of the model. Did you mean lm_h"),
        ('["layers"]', "lora.train_modules covers every layer of lora.targets"),
    ],
)
def test_unusable_patterns_are_refused(xb, patterns, message):
    save_model()
    write_job_on_base(TEXT, lora={})
    assert check_findings(xb, f"lora.train_modules={patterns}").count(message) == 1


def test_a_tensor_that_the_adapters_config_does_not_list_is_refused(xb):
    write_job_on_peft_adapter("both")
    edit_json("adapter/adapter_config.json", modules_to_save=["embed_tokens"])
    assert "is not a plain LoRA: it has lm_head.weight" in check_findings(xb)


def test_saved_modules_beside_the_sources_weights_are_refused(xb):
    save_model()
    save_adapter("base", modules_to_save=["lm_head"])
    assert "that also replaces lm_head" in check_findings(xb)
