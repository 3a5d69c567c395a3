"""A continued adapter gives the same loss and gradients as it does in PEFT, or is rejected."""

import dataclasses
import json
import shutil
from dataclasses import replace

import peft
import pytest
import torch
from safetensors.torch import save_file

from tests.sources.folders import (
    assert_same_model,
    build_starting_model,
    check_findings,
    edit_json,
    edit_tensors,
    job_on,
    load_job,
    load_with_transformers,
    save_adapter,
    save_model,
)
from xbackend.errors import InputError
from xbackend.job.model import resolve_model

CONFIG = "adapter/adapter_config.json"


@pytest.fixture(autouse=True)
def _job(_own_folder_and_environment):
    """Give each test a model in ./base, and a job that continues the adapter in ./adapter."""
    save_model()
    job_on(lora={"adapter": "adapter"})


def load_with_peft():
    """Load ./adapter on ./base with PEFT alone."""
    return peft.PeftModel.from_pretrained(load_with_transformers(), "adapter", is_trainable=True)


@pytest.mark.parametrize("start", ["pissa", "pissa_niter_4", "olora"])
def test_an_adapter_that_rewrites_its_base_is_refused(xb, start):
    save_adapter(init_lora_weights=start)
    assert f'it has init_lora_weights = "{start}"' in check_findings(xb)

    older_run = replace(load_job(), began_in_format_1=True)
    assert resolve_model(older_run).lora.rank == 2


@pytest.mark.parametrize(
    "options",
    [
        {"init_lora_weights": False},
        {"init_lora_weights": "gaussian"},
        {"init_lora_weights": "orthogonal"},
        {"use_rslora": True},
        {"layers_to_transform": [1]},
        {"bias": "all"},
    ],
    ids=str,
)
def test_settings_of_a_plain_lora_are_accepted(options):
    save_adapter(**options)
    edit_json(CONFIG, a_future_switch=False, a_future_table=None)
    assert_same_model(build_starting_model(), load_with_peft())


def test_a_config_without_an_alpha_has_pefts_default():
    save_adapter()
    edit_json(CONFIG, remove=["lora_alpha"])
    assert_same_model(build_starting_model(), load_with_peft())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"a_future_switch": True}, "it has a_future_switch = true"),
        ({"use_qalora": True}, "it has use_qalora"),
        ({"alpha_pattern": {"q_proj": 1}}, "it has alpha_pattern"),
        ({"r": 4}, "its config says 4"),
        ({"target_modules": ["q_proj"]}, "which its config does not target"),
        ({"layers_to_transform": [0]}, "which its config does not target"),
    ],
    ids=str,
)
def test_other_settings_are_refused(xb, change, message):
    save_adapter()
    edit_json(CONFIG, **change)
    assert message in check_findings(xb)


def test_a_renamed_file_keeps_its_scale_or_is_refused(xb):
    save_adapter()
    shutil.copy("adapter/adapter_model.safetensors", "adapter/mine.safetensors")
    assert_same_model(build_starting_model("lora.adapter=adapter/mine.safetensors"), load_with_peft())

    shutil.move("adapter/mine.safetensors", ".")
    assert "keeps its scale in adapter_config.json" in check_findings(xb, "lora.adapter=./mine.safetensors")


def write_single_file_adapter(alphas=(), **settings):
    """Return a job on an adapter file of two layers in diffusers' format.

    The first layers get `alphas` as tensors, and any `settings` make a PEFT config in the file's metadata.
    """
    layers = ("transformer.first", "transformer.second")
    tensors = {}
    for layer in layers:
        tensors[f"{layer}.lora_A.weight"] = torch.ones(2, 4)
        tensors[f"{layer}.lora_B.weight"] = torch.ones(4, 2)
    for layer, alpha in zip(layers, alphas, strict=False):
        tensors[f"{layer}.alpha"] = torch.tensor(alpha)

    metadata = None
    if settings:
        config = dataclasses.asdict(peft.LoraConfig(r=2, **settings))
        pipeline_config = {f"transformer.{key}": value for key, value in config.items()}
        metadata = {"lora_adapter_metadata": json.dumps(pipeline_config)}

    save_file(tensors, "file.safetensors", metadata)
    return load_job("lora.adapter=./file.safetensors")


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"alphas": [8.0]}, "no single rank and alpha"),
        ({"alphas": [8.0, 8.0], "lora_alpha": 3}, "another in its config"),
    ],
    ids=str,
)
def test_a_single_file_adapter_gets_the_same_checks(contents, message):
    assert resolve_model(write_single_file_adapter(lora_alpha=3)).lora.alpha == 3
    with pytest.raises(InputError, match=message):
        resolve_model(write_single_file_adapter(**contents))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64], ids=str)
def test_an_alpha_tensor_is_read_in_each_type(dtype):
    file = write_single_file_adapter()
    alphas = {f"transformer.{layer}.alpha": torch.tensor(6, dtype=dtype) for layer in ("first", "second")}
    edit_tensors(lambda tensors: tensors | alphas, "file.safetensors")
    assert resolve_model(file).lora.alpha == 6
