"""The arithmetic of routed experts, against the eager `forward` of each kind of stock experts module."""

import copy
import importlib

import pytest
import torch
from transformers import AutoConfig
from xbackend.models.experts.arithmetic import make_arithmetic

from tests.backends.helpers import PLATFORMS, assert_same_output_and_gradients, load_backend
from xbackend.kernels.experts import Routing, apply_experts

EXPERTS = 5
WIDTH = 16
SIZES = {
    "hidden_size": WIDTH,
    "intermediate_size": 12,
    "moe_intermediate_size": 12,
    "num_experts": EXPERTS,
    "num_local_experts": EXPERTS,
    "n_routed_experts": EXPERTS,
}
#: Plain SwiGLU; interleaved, clamped and with biases; no gate; and a norm after each expert.
CLASSES = {
    "qwen3_moe": "Qwen3MoeExperts",
    "gpt_oss": "GptOssExperts",
    "nemotron_h": "NemotronHExperts",
    "ergo": "ErgoExperts",
}


def build_experts(model_type, **settings):
    config = AutoConfig.for_model(model_type).get_text_config()
    for key, value in (SIZES | settings).items():
        if hasattr(config, key):
            setattr(config, key, value)
    config._experts_implementation = "eager"
    modeling = importlib.import_module(f"transformers.models.{model_type}.modeling_{model_type}")
    module = getattr(modeling, CLASSES[model_type])(config)

    torch.manual_seed(0)
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    return module


def make_inputs(tokens=9):
    """Return tokens, and two choices for each with their weights. No token chooses the last expert."""
    hidden = torch.randn(tokens, WIDTH, requires_grad=True)
    choices = torch.rand(tokens, EXPERTS - 1).topk(2).indices
    return hidden, Routing(choices, torch.rand(tokens, 2, requires_grad=True))


def run_arithmetic(module, platform, hidden, routing):
    return apply_experts(hidden, routing, make_arithmetic(module, load_backend(platform).fused), experts=EXPERTS)


@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize(
    ("model_type", "settings"), [*[(name, {}) for name in CLASSES], ("qwen3_moe", {"hidden_act": "gelu"})]
)
def test_the_arithmetic_equals_the_stock_modules(platform, model_type, settings):
    module = build_experts(model_type, **settings)
    hidden, routing = make_inputs()

    actual = run_arithmetic(module, platform, hidden, routing)

    inputs = [hidden, routing.weights, *module.parameters()]
    assert_same_output_and_gradients(actual, module(hidden, *routing), inputs)


def test_swiglu_experts_keep_one_matrix_of_rows_for_the_backward_pass():
    module = build_experts("qwen3_moe")
    hidden, routing = make_inputs()
    rows = routing.choices.numel()
    saved_shapes = set()

    def save(tensor):
        saved_shapes.add(tensor.shape)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(save, lambda tensor: tensor):
        run_arithmetic(module, "cpu", hidden, routing)

    wide_rows = [shape for shape in saved_shapes if shape[0] == rows and shape.numel() > rows]
    assert wide_rows == [(rows, module.gate_up_proj.shape[1])]


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss"])
def test_an_adapter_equals_its_merged_weights(model_type):
    stock = build_experts(model_type)
    adapted = copy.deepcopy(stock)
    adapted.lora_scale = 0.7
    merged = {}
    matrices = []
    for name in ("gate_up_proj", "down_proj"):
        weight = getattr(stock, name)
        _experts, outputs, inputs = weight.mT.shape if stock.is_transposed else weight.shape
        lora_a = torch.nn.Parameter(torch.randn(EXPERTS, 3, inputs) / 5)
        lora_b = torch.nn.Parameter(torch.randn(EXPERTS, outputs, 3) / 5)
        setattr(adapted, f"{name}_lora_A", lora_a)
        setattr(adapted, f"{name}_lora_B", lora_b)
        change = adapted.lora_scale * lora_b @ lora_a
        merged[name] = weight + (change.mT if stock.is_transposed else change)
        matrices += [lora_a, lora_b]
    hidden, routing = make_inputs()

    actual = run_arithmetic(adapted, "cpu", hidden, routing)

    expected = torch.func.functional_call(stock, merged, (hidden, *routing))
    assert_same_output_and_gradients(actual, expected, [hidden, *matrices])
