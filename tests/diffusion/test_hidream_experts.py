"""HiDream's mixture of experts on sorted rows, against diffusers' own `forward`."""

import peft
import pytest
import torch
from diffusers.models.transformers.transformer_hidream_image import MOEFeedForwardSwiGLU
from xbackend.models.hidream.experts import route_through_sorted_rows

from tests.backends.helpers import assert_same_output_and_gradients, load_backend

WIDTH = 16


def build_mixture(adapted=(), dropout=0.0):
    """Return a stock mixture of 4 experts, with LoRA on the layers `adapted`. No token chooses the last expert."""
    torch.manual_seed(0)
    mixture = MOEFeedForwardSwiGLU(WIDTH, hidden_dim=32, num_routed_experts=4, num_activated_experts=2)
    mixture.gate.eval()
    with torch.no_grad():
        mixture.gate.weight[-1] = -1
    if adapted:
        config = peft.LoraConfig(
            r=3, lora_alpha=1, lora_dropout=dropout, target_modules=list(adapted), init_lora_weights=False
        )
        peft.inject_adapter_in_model(config, mixture)
    return mixture


def make_tokens():
    return (torch.randn(2, 9, WIDTH) + 1).requires_grad_()


@pytest.mark.parametrize(
    ("adapted", "is_grouped"), [((), True), (("w1", "w2", "w3"), True), (("w2",), True), (("experts.1.w1",), False)]
)
def test_sorted_rows_give_the_stock_output_and_gradients(adapted, is_grouped):
    mixture = build_mixture(adapted)
    tokens = make_tokens()
    expected = mixture(tokens)
    calls = []
    mixture.experts[-1].register_forward_hook(lambda module, args, output: calls.append(len(output)))

    route_through_sorted_rows(mixture, load_backend("cpu").fused.grouped)
    actual = mixture(tokens)

    trained = [parameter for parameter in mixture.parameters() if parameter.requires_grad]
    assert_same_output_and_gradients(actual, expected, [tokens, *trained])
    assert calls == ([] if is_grouped else [0])


def test_the_adapters_dropout_applies_in_training_only():
    mixture = build_mixture([f"experts.{index}.w1" for index in range(4)], dropout=0.5)
    route_through_sorted_rows(mixture, None)
    tokens = make_tokens()

    assert not torch.equal(mixture(tokens), mixture(tokens))
    mixture.eval()
    assert torch.equal(mixture(tokens), mixture(tokens))
