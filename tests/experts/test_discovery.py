"""Finding the experts and the routers of stock models."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from xbackend.models.experts.discovery import describe_experts, find_expert_layers

from xbackend.spec.family import ExpertSizes


def discover(model_type, **settings):
    config = AutoConfig.for_model(model_type, **settings)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    layers = find_expert_layers(model, within="model.layers")
    return layers, describe_experts(model, layers)


@pytest.mark.parametrize(
    ("model_type", "expected"),
    [
        ("mixtral", ExpertSizes(count=8, balance_weight=0.001)),
        ("minimax_m2", ExpertSizes(count=256, balance_weight=0.001, has_bias=True)),
        ("longcat_flash", ExpertSizes(count=512, has_routers=False)),
        ("jetmoe", ExpertSizes(count=8, balance_weight=0.01, is_dispatched=False, has_routers=False)),
        ("llama", None),
    ],
)
def test_what_a_job_may_ask(model_type, expected):
    assert discover(model_type, num_hidden_layers=2)[1] == expected


def test_dense_first_layers_are_left_out():
    layers, _ = discover("deepseek_v3", num_hidden_layers=3, first_k_dense_replace=2)

    (layer,) = layers
    assert layer.module == "model.layers.2.mlp.experts"
    assert layer.router.module == "model.layers.2.mlp.gate"
    assert layer.router.bias == "model.layers.2.mlp.gate.e_score_correction_bias"
    assert layer.router.score is torch.sigmoid
