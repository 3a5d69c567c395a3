"""The fused linear cross-entropy computes what torch does, without ever holding all of the logits."""

from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

from tests.engines.recorder import OperatorRecorder
from xbackend.engines.cross_entropy import VocabularyShard, linear_cross_entropy, token_cross_entropy
from xbackend.sharding_plan import LogitTransform

TOKENS = 1000
WIDTH = 8
VOCABULARY = 301
PADDING_ROWS = 3
#: A chunk has at least 256 tokens.
CHUNKS = 4


class Inputs(NamedTuple):
    hidden: torch.Tensor
    weight: torch.Tensor
    labels: torch.Tensor


@pytest.fixture
def inputs():
    generator = torch.Generator().manual_seed(0)
    hidden = torch.randn(2, TOKENS // 2, WIDTH, generator=generator, requires_grad=True)
    weight = torch.randn(VOCABULARY + PADDING_ROWS, WIDTH, generator=generator, requires_grad=True)
    labels = torch.randint(VOCABULARY, (2, TOKENS // 2), generator=generator)
    labels[0, 100:400] = -100
    return Inputs(hidden, weight, labels)


def fused_loss(inputs, expected_gradient=1.0):
    vocabulary = VocabularyShard(start=0, size=VOCABULARY)
    return linear_cross_entropy(*inputs, vocabulary=vocabulary, expected_gradient=torch.tensor(expected_gradient))


def count_products(recorder):
    return recorder.calls["mm"] + recorder.calls["addmm_"]


@pytest.mark.parametrize("expected_gradient", [0.25, 7.0])
def test_loss_and_gradients_are_torchs_whatever_gradient_was_expected(inputs, expected_gradient):
    logits = F.linear(inputs.hidden, inputs.weight[:VOCABULARY])
    torch_loss = F.cross_entropy(logits.flatten(0, 1), inputs.labels.flatten(), reduction="sum")
    torch_gradients = torch.autograd.grad(torch_loss / 4, (inputs.hidden, inputs.weight))

    loss = fused_loss(inputs, expected_gradient)
    gradients = torch.autograd.grad(loss / 4, (inputs.hidden, inputs.weight))

    torch.testing.assert_close(loss, torch_loss)
    torch.testing.assert_close(gradients, torch_gradients)


def test_the_logits_never_exist_all_at_once(inputs):
    with OperatorRecorder() as recorder:
        fused_loss(inputs).backward()

    assert max(output.elements for output in recorder.outputs) < TOKENS * VOCABULARY / 3
    # Each chunk has a product for the logits and one for each of the two gradients, so nothing is computed twice.
    assert count_products(recorder) == 3 * CHUNKS


def test_a_frozen_weight_costs_no_gradient(inputs):
    frozen = inputs._replace(weight=inputs.weight.detach())
    with OperatorRecorder() as recorder:
        fused_loss(frozen).backward()

    assert count_products(recorder) == 2 * CHUNKS


def test_an_evaluation_costs_no_gradient(inputs):
    with OperatorRecorder() as recorder, torch.no_grad():
        fused_loss(inputs)

    assert count_products(recorder) == CHUNKS


@pytest.mark.parametrize(("scale", "softcap"), [(0.25, None), (1.0, 3.0), (2.0, 5.0)])
@pytest.mark.parametrize("is_per_token", [False, True])
def test_a_scale_and_a_soft_cap_apply_to_the_logits(inputs, scale, softcap, is_per_token):
    logits = scale * F.linear(inputs.hidden, inputs.weight[:VOCABULARY])
    if softcap:
        logits = softcap * torch.tanh(logits / softcap)
    torch_loss = F.cross_entropy(logits.flatten(0, 1), inputs.labels.flatten(), reduction="sum")
    torch_gradients = torch.autograd.grad(torch_loss / 4, (inputs.hidden, inputs.weight))

    vocabulary = VocabularyShard(start=0, size=VOCABULARY, transform=LogitTransform(scale, softcap))
    if is_per_token:
        loss = token_cross_entropy(*inputs, vocabulary=vocabulary).sum()
    else:
        loss = linear_cross_entropy(*inputs, vocabulary=vocabulary, expected_gradient=torch.tensor(1.0))
    gradients = torch.autograd.grad(loss / 4, (inputs.hidden, inputs.weight))

    torch.testing.assert_close(loss, torch_loss)
    torch.testing.assert_close(gradients, torch_gradients)
