"""A language model inside a vision-language wrapper trains on text, and is exported whole."""

import shutil
from pathlib import Path

import peft
import pytest
import torch
from transformers import AutoModelForImageTextToText as AutoWrapper

from tests.checkpoint.exports import export
from tests.checkpoint.published import read_json
from tests.jobs import column, exhaustive, write_job
from tests.reference import scattered
from tests.sources.folders import TOKENS, build_starting_model, edit_tensors, job_on
from tests.sources.stock_folders import (
    assert_adapter_equals_merge,
    assert_same_tensors,
    compute_logits,
    load_stock,
    read_tensors,
    save_stock_model,
    toy_config,
    train,
)

OTHER_WRAPPERS = [exhaustive(name) for name in ("qwen3_5_moe", "llama4", "got_ocr2")]
PROCESSOR_FILES = ("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json")


def is_language(name):
    return "language_model" in name or "lm_head" in name


@pytest.mark.parametrize("model_type", ["gemma3", "qwen3_5", *OTHER_WRAPPERS])
def test_the_export_is_whole_and_the_tower_is_unchanged(xb, model_type):
    stock = save_stock_model(toy_config(model_type), "base")
    for name in PROCESSOR_FILES:
        Path("base", name).write_text('{"size": 7}')
    job_on(train={"steps": 2})
    train(xb)
    stock_loss = load_stock("base", AutoWrapper)(input_ids=TOKENS, labels=TOKENS, use_cache=False).loss.item()
    assert column("loss")[0] == pytest.approx(stock_loss, rel=1e-5)

    # The source is in fp32, so a tower in bf16 would not be the source's.
    export(xb, "run", "out", "--dtype", "bf16")
    source = read_tensors("base")
    exported = read_tensors("out")
    assert exported.keys() == source.keys()
    tower = [name for name in source if not is_language(name)]
    assert tower
    assert_same_tensors({name: exported[name] for name in tower}, {name: source[name] for name in tower})

    trained = load_stock("out", AutoWrapper)
    assert trained(input_ids=TOKENS, labels=TOKENS, use_cache=False).loss.item() < column("loss")[1] < stock_loss
    assert read_json("out/config.json")["architectures"] == [type(stock).__name__]
    assert all(read_json(f"out/{name}") == {"size": 7} for name in PROCESSOR_FILES)

    # Sampling needs no tower, and so no source. An export does, and must not take another model's.
    Path("base").rename("moved")
    assert xb("sample", "run", "six", "--max-tokens", "2").status == 0
    assert "does not hold them now. Name their folder with --base" in xb("export", "run", "again").err
    export(xb, "run", "again", "--dtype", "bf16", "--base", "moved")
    assert_same_tensors(read_tensors("again"), exported)
    edit_tensors(lambda tensors: tensors | {tower[0]: tensors[tower[0]] + 1}, "moved/model.safetensors")
    assert "does not hold them now" in xb("export", "run", "changed", "--base", "moved").err


@pytest.mark.parametrize("model_type", [exhaustive("gemma3"), "qwen3_5", *OTHER_WRAPPERS])
def test_the_adapter_loads_on_the_wrapper_and_on_its_causal_model(xb, model_type):
    save_stock_model(toy_config(model_type), "base")
    edit_tensors(lambda tensors: tensors | ({"mtp.fc.weight": torch.ones(2, 2)} if "qwen" in model_type else {}))
    # PEFT would take the names of Llama 4's norms to mean those of its tower as well.
    job_on(lora={"rank": 2, "alpha": 8.0, "train_modules": [] if model_type == "llama4" else ["*norm"]})
    train(xb)
    assert_adapter_equals_merge(xb, AutoWrapper)
    if model_type != "llama4":  # transformers itself reports the tower as unexpected there.
        assert_adapter_equals_merge(xb)
    assert read_tensors("merged").keys() == read_tensors("base").keys()

    job_on(lora={"adapter": "adapter"})
    expected = compute_logits(load_stock("merged", AutoWrapper))
    torch.testing.assert_close(compute_logits(build_starting_model()), expected, rtol=1e-4, atol=1e-4)


def test_an_adapter_that_peft_made_on_the_wrapper_is_continued():
    save_stock_model(toy_config("qwen3_5"), "base")
    config = peft.LoraConfig(r=2, target_modules=["gate_proj", "q_proj"])
    adapted = peft.get_peft_model(load_stock("base", AutoWrapper), config)
    scattered(torch.nn.ParameterList(weight for weight in adapted.parameters() if weight.requires_grad))
    adapted.save_pretrained("adapter")

    job_on(lora={"adapter": "adapter"})
    torch.testing.assert_close(compute_logits(build_starting_model()), compute_logits(adapted), rtol=1e-4, atol=1e-4)


def test_a_source_without_its_tower_is_refused_before_training(xb):
    save_stock_model(toy_config("qwen3_5"), "base")
    edit_tensors(lambda tensors: {name: tensor for name, tensor in tensors.items() if is_language(name)})
    job_on()
    result = xb("check", "job.toml")
    assert result.status != 0
    assert "has no weights for model.visual." in " ".join(result.out.split())


@pytest.mark.exhaustive
@pytest.mark.parametrize("model_type", ["gemma3", "qwen3_5"])
def test_a_wrapper_that_starts_at_random_exports_a_random_tower(xb, model_type):
    save_stock_model(toy_config(model_type), "base")
    write_job(model={"source": "base", "config": None, "init": "random"}, train={"steps": 1})
    train(xb)
    shutil.rmtree("base")

    result = xb("export", "run", "out")
    assert "the untrained parts are random too" in result.err
    for name, weight in load_stock("out", AutoWrapper).named_parameters():
        assert weight.isfinite().all(), name
        assert weight.ndim < 2 or is_language(name) or weight.any() or "mm_input_projection" in name, name


@pytest.mark.exhaustive
@pytest.mark.parametrize("lora", [{}, {"lora": {"rank": 2}}], ids=str)
@pytest.mark.parametrize("model_type", ["gemma3", "qwen3_5_moe"])
def test_a_wrapper_verifies(xb, model_type, lora):
    save_stock_model(toy_config(model_type), "base")
    job_on(**lora)
    result = xb("verify", "job.toml")
    assert result.status == 0, result.out + result.err
