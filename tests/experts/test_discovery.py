"""Finding the experts and the routers of stock models."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from xbackend.models.experts.discovery import describe_experts, find_expert_layers

from xbackend.spec.family import ExpertSizes

USUAL = {"balance_weight": 0.001, "balance_origin": "router_aux_loss_coef"}
JETMOES = {"balance_weight": 0.01, "balance_origin": "aux_loss_coef"}


def discover(model_type, **settings):
    config = AutoConfig.for_model(model_type, **settings)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    layers = find_expert_layers(model, within="model.layers")
    return layers, describe_experts(model, layers)


@pytest.mark.parametrize(
    ("model_type", "expected"),
    [
        ("mixtral", ExpertSizes(count=8, **USUAL)),
        ("minimax_m2", ExpertSizes(count=256, **USUAL, has_bias=True)),
        ("longcat_flash", ExpertSizes(count=512, has_routers=False)),
        ("jetmoe", ExpertSizes(count=8, **JETMOES, is_dispatched=False, has_routers=False)),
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


@pytest.mark.parametrize("model_type", ["deepseek_v2", "deepseek_v3"])
def test_deepseeks_factor_is_converted(model_type):
    """With an even routing, DeepSeek's loss is 1 in each of the 3 layers of experts, and ours is 4."""
    settings = {"num_hidden_layers": 4, "first_k_dense_replace": 1, "num_experts_per_tok": 4}
    _, sizes = discover(model_type, aux_loss_alpha=0.002, **settings)

    assert sizes.balance_weight * 4 == pytest.approx(0.002 * 3)
    assert sizes.balance_origin.startswith("aux_loss_alpha = 0.002, times 3 layer(s)")
