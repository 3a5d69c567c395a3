"""What the tests of backends share: loading one, and references to compare its kernels with."""

import torch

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
