"""Unusual folders and settings that transformers and PEFT accept silently, or reject with an unrelated error."""

import codecs
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoTokenizer

from tests.checkpoint import published
from tests.checkpoint.runs import train
from tests.jobs import LORA, write_job
from tests.sources.folders import (
    check_findings,
    edit_json,
    edit_tensors,
    job_on,
    load_job,
    load_with_transformers,
    save_adapter,
    save_model,
)
from xbackend.data.indexed import open_tokens
from xbackend.data.tokens import prepare_tokens
from xbackend.errors import InputError
from xbackend.job.lora import read_adapter
from xbackend.job.model import resolve_model
from xbackend.modeling.loading import load_family


def write_job_with_model_tokenizer(**tables):
    """Write ./job.toml on ./base, with a text that the model's own tokenizer is to read."""
    Path("text.txt").write_text(published.TEXT)
    write_job(model={"source": "base", "config": None}, data={"path": "text.txt", "tokenizer": None}, **tables)


def tokenize_corpus(*settings):
    """Tokenize the corpus of ./job.toml, with each `key=value` applied, and return its tokens."""
    file = load_job(*settings)
    (corpus,) = prepare_tokens(file, resolve_model(file)).training_corpora
    return open_tokens(corpus.prefixes[0]).tolist()


def test_documents_end_with_the_configs_end_token_where_the_tokenizer_has_none():
    published.write_chat_model("base")
    tokenizer = AutoTokenizer.from_pretrained("base")
    end_token_in_config = 1
    expected = [*tokenizer.encode(published.TEXT, add_special_tokens=False), end_token_in_config]
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        Path("base", name).unlink()
    write_job_with_model_tokenizer()
    assert tokenize_corpus()[-len(expected) :] == expected

    edit_json("base/config.json", eos_token_id=50)
    with pytest.raises(InputError, match="documents would run into each other"):
        tokenize_corpus()
    assert tokenize_corpus("model.config.eos_token_id=50")[-1] == 50


@pytest.mark.exhaustive
def test_a_continued_adapter_brings_its_own_tokenizer(xb):
    published.write_chat_model("base")
    save_adapter()
    tokenizer = AutoTokenizer.from_pretrained("base", eos_token="<|end_of_turn|>")
    tokenizer.chat_template = "The adapter's."
    tokenizer.save_pretrained("adapter")
    write_job_with_model_tokenizer(lora={"adapter": "adapter"}, train={"steps": 1})
    assert tokenize_corpus()[-1] == tokenizer.eos_token_id == 3
    train(xb)
    assert xb("export", "run", "out").status == 0
    exported = AutoTokenizer.from_pretrained("out")
    assert exported.eos_token_id == 3
    assert exported.chat_template == "The adapter's."


@pytest.mark.exhaustive
def test_an_adapter_is_continued_only_on_the_base_that_its_runs_config_made(xb):
    save_model()
    job_on(config={"rope_theta": 50.0}, lora=LORA, train={"steps": 1})
    train(xb)
    assert xb("export", "run", "adapter", "--format", "peft").status == 0
    job_on(lora={"adapter": "adapter"})
    assert "was trained with model.config.rope_theta = 50.0" in check_findings(xb)
    for setting in ("model.config.rope_theta=50.0", "model.config.rope_theta=60.0", "model.source=adapter/base"):
        assert "error" not in check_findings(xb, setting)


@pytest.mark.exhaustive
def test_an_export_refuses_fp16_overflow_and_no_checkpoint_has_the_sources_password(xb):
    published.write_chat_model("base")
    edit_tensors(lambda tensors: tensors | {"model.norm.weight": 1e5 * torch.ones_like(tensors["model.norm.weight"])})
    edit_json("base/config.json", _name_or_path="https://me:made-up-password@localhost/m")
    write_job_with_model_tokenizer(train={"steps": 1, "global_batch_size": 1})
    train(xb)

    result = xb("export", "run", "out", "--dtype", "fp16")
    assert result.status == 2
    assert "beyond fp16's largest" in result.err
    assert not Path("out").exists()

    for file in Path("run").rglob("*"):
        assert file.is_dir() or b"made-up-password" not in file.read_bytes(), file

    sample_command = ("sample", "run", "the", "--platform", "cpu", "--max-tokens", 3)
    greedy = xb(*sample_command)
    nearly_greedy = xb(*sample_command, "--temperature", 1e-45)
    assert nearly_greedy.out == greedy.out
    assert "not UTF-8" in xb("sample", "run", "a\udcff", "--platform", "cpu").err


def test_a_rope_scaling_that_hides_the_configs_theta_is_reported(xb):
    save_model(rope_parameters={"rope_type": "default", "rope_theta": 100.0})
    edit_json("base/config.json", rope_scaling={"rope_type": "linear", "factor": 2.0})
    assert load_with_transformers().config.rope_parameters["rope_theta"] != 100.0
    assert "set model.config.rope_theta = 100.0" in check_findings(xb)
    assert "rope_scaling beside" not in check_findings(xb, "model.config.rope_theta=100.0")


@pytest.mark.parametrize("setting", ["attention_dropout=1.5", "rms_norm_eps=-1", "eos_token_id=[0, 999]"])
def test_an_override_out_of_range_is_refused(setting):
    write_job()
    with pytest.raises(InputError, match=setting.partition("=")[0]):
        resolve_model(load_job(f"model.config.{setting}"))


def test_all_linear_targets_what_peft_does():
    save_model()
    job_on(lora={"targets": ["all-linear"]})
    adapted = peft.get_peft_model(load_with_transformers(), peft.LoraConfig(target_modules="all-linear"))
    family = load_family(resolve_model(load_job()), "fp32")
    assert set(family.targets) == set(adapted.targeted_module_names)


def test_an_adapter_of_a_text_encoder_is_named_as_one():
    halves = {f"text_encoder.q_proj.lora_{half}.weight": torch.zeros(2, 2) for half in "AB"}
    save_file(halves, "lora.safetensors")
    with pytest.raises(InputError, match="also adapts a text encoder"):
        read_adapter("lora.adapter", Path("lora.safetensors"))


def test_a_vocabulary_that_is_too_small_and_a_byte_order_mark_are_named_as_the_cause():
    published.write_chat_model("base")
    write_job_with_model_tokenizer()
    edit_json("base/config.json", vocab_size=270)
    with pytest.raises(InputError, match="resize_token_embeddings"):
        tokenize_corpus()

    config = Path("base/config.json")
    config.write_bytes(codecs.BOM_UTF8 + config.read_bytes())
    with pytest.raises(InputError, match=r"config\.json begins with a byte-order mark"):
        tokenize_corpus()
