"""What the tests of backends share: loading one, and references to compare its kernels with."""

import torch
from torch.nn import functional

from xbackend.spec.intents import Intents
from xbackend.spec.registry import backend_spec

PLATFORMS = ["cpu", "cuda", "ascend"]


def load_backend(platform, **intents):
    """Return the platform's backend, not yet started. An accelerator is emulated."""
    return backend_spec(platform).load(Intents(**intents), emulate=platform != "cpu")


def spelled_out_attention(query, key, value, *, scale, causal=False, window=None):
    """Compute attention from its definition, over (batch, heads, sequence, head size)."""
    queries_per_key = query.shape[1] // key.shape[1]
    key = key.repeat_interleave(queries_per_key, dim=1)
    value = value.repeat_interleave(queries_per_key, dim=1)

    scores = query @ key.mT * scale
    distance_back = torch.arange(query.shape[2])[:, None] - torch.arange(key.shape[2])
    if causal:
        scores = scores.masked_fill(distance_back < 0, -torch.inf)
    if window is not None:
        scores = scores.masked_fill(distance_back >= window, -torch.inf)
    return scores.softmax(dim=-1) @ value


def assert_same_output_and_gradients(actual, expected, inputs):
    torch.testing.assert_close(actual, expected)
    actual_gradients = torch.autograd.grad(actual.square().sum(), inputs)
    expected_gradients = torch.autograd.grad(expected.square().sum(), inputs)
    torch.testing.assert_close(actual_gradients, expected_gradients)


def attend_to_each_document(query, key, value, lengths, *, window=None, scale=None):
    """Run torch's causal attention on each of the joined documents alone, over (1, heads, tokens, head size)."""
    parts = [tensor.split(lengths, dim=2) for tensor in (query, key, value)]
    outputs = []
    for length, *states in zip(lengths, *parts, strict=True):
        is_visible = torch.ones(length, length, dtype=torch.bool).tril().triu(1 - (window or length))
        outputs.append(functional.scaled_dot_product_attention(*states, is_visible, scale=scale, enable_gqa=True))
    return torch.cat(outputs, dim=2)
