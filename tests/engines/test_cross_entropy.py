import math

import pytest
import torch
import torch.nn.functional as F

from tests.engines.test_megatron import Recorder
from xbackend.engines.cross_entropy import VocabularySlice, chunked_cross_entropy

TOKENS, WIDTH, WORDS = 1000, 8, 301


def tensors(dtype=torch.float32, padding=3):
    generator = torch.Generator().manual_seed(0)
    hidden = torch.randn(2, TOKENS // 2, WIDTH, generator=generator).to(dtype).requires_grad_()
    weight = torch.randn(WORDS + padding, WIDTH, generator=generator).to(dtype).requires_grad_()
    labels = torch.randint(WORDS, (2, TOKENS // 2), generator=generator)
    labels[0, 100:400] = -100
    return hidden, weight, labels


@pytest.mark.parametrize("expected_gradient", [0.25, 7.0])
def test_loss_and_gradients_are_torchs_whatever_gradient_was_expected(expected_gradient):
    hidden, weight, labels = tensors()
    ours = chunked_cross_entropy(hidden, weight, labels, VocabularySlice(0, WORDS), torch.tensor(expected_gradient))
    theirs = F.cross_entropy(F.linear(hidden, weight[:WORDS]).flatten(0, 1), labels.flatten(), reduction="sum")
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(loss / 4, (hidden, weight)) for loss in (ours, theirs)))


def test_the_logits_never_exist_whole():
    hidden, weight, labels = tensors()
    with Recorder() as recorder:
        chunked_cross_entropy(hidden, weight, labels, VocabularySlice(0, WORDS), torch.tensor(1.0)).backward()
    assert max(math.prod(shape) for _, shape in recorder.sizes) < TOKENS * WORDS / 3
    assert recorder.calls["mm"] + recorder.calls["addmm_"] == 3 * 4  # Nothing is computed twice.


def test_a_frozen_weight_and_an_evaluation_cost_no_gradient():
    hidden, weight, labels = tensors()
    arguments = (labels, VocabularySlice(0, WORDS), torch.tensor(1.0))
    with Recorder() as frozen:
        chunked_cross_entropy(hidden, weight.detach(), *arguments).backward()
    with Recorder() as evaluation, torch.no_grad():
        chunked_cross_entropy(hidden, weight, *arguments)
    assert [run.calls["mm"] + run.calls["addmm_"] for run in (frozen, evaluation)] == [2 * 4, 4]
