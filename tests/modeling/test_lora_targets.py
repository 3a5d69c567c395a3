"""LoRA on language models that have no plan for tensor parallelism, or layers that no adapter can reach."""

import math

import pytest

from tests.checkpoint.exports import export
from tests.jobs import exhaustive
from tests.sources.folders import edit_json, job_on
from tests.sources.stock_folders import assert_adapter_equals_merge, load_stock, save_stock_model, toy_config, train
from xbackend.errors import InputError
from xbackend.job.lora import LoraSettings
from xbackend.modeling.lora import LoraFamily
from xbackend.spec.registry import family_spec


def adapt(model_type, targets=None):
    base = family_spec("causal").load(toy_config(model_type), "fp32")
    return LoraFamily(base, LoraSettings(rank=2, alpha=2, targets=targets))


def test_a_layer_whose_weight_is_read_directly_is_skipped_with_a_note():
    family = adapt("mamba")
    assert family.targets == ["backbone.layers.0.mixer.in_proj", "backbone.layers.1.mixer.in_proj"]
    assert family.describe_coverage() == [
        "these layers cannot have an adapter, and stay frozen: x_proj, dt_proj, out_proj"
    ]


def test_such_a_layer_is_refused_as_a_target():
    with pytest.raises(InputError, match="MambaMixer reads its weight directly, and would skip the adapter"):
        adapt("mamba", targets=("in_proj", "dt_proj"))


def test_bloom_reads_no_weight_directly_unless_its_config_says_so():
    assert "transformer.h.0.self_attention.dense" in adapt("bloom").targets


@pytest.mark.parametrize("model_type", [exhaustive(name) for name in ("mamba2", "gpt-sw3", "falcon", "jetmoe")])
def test_the_default_adapter_in_peft_equals_the_merged_model(xb, model_type):
    save_stock_model(toy_config(model_type), "base")
    job_on(lora={"rank": 2, "alpha": 8.0})
    train(xb)
    assert_adapter_equals_merge(xb)


@pytest.mark.exhaustive
def test_a_config_with_a_bare_infinity_survives_a_checkpoint(xb):
    """transformers 4 wrote Mamba-2's limit so, and version 5 writes a table in its place."""
    save_stock_model(toy_config("mamba2"), "base")
    edit_json("base/config.json", time_step_limit=[0.0, math.inf])
    job_on(lora={"rank": 2})
    train(xb)
    export(xb, "run", "merged", "--merge")
    assert load_stock("merged").config.time_step_limit == [0.0, math.inf]
