"""Sliding-window attention over a long sequence gives torch's results, in memory that is linear in its length."""

import pytest
import torch
from torch.nn import functional

from tests.backends.helpers import PLATFORMS, load_backend


def load_unfused(platform):
    """Return a backend without fused kernels, which have tests of their own."""
    return load_backend(platform, fused_kernels=False)


@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize(
    ("queries", "keys", "window"),
    [(2100, 2100, 1), (2100, 2100, 65), (2100, 2100, 1500), (2048, 2048, 1024), (1100, 2100, 300), (1, 2100, 2100)],
)
def test_results_and_gradients_are_those_of_a_whole_mask(platform, queries, keys, window):
    torch.manual_seed(0)
    query = torch.randn(1, 2, queries, 8, requires_grad=True)
    key = torch.randn(1, 1, keys, 8, requires_grad=True)
    value = torch.randn(1, 1, keys, 8, requires_grad=True)
    distance = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
    mask = (distance >= 0) & (distance < window)

    actual = load_unfused(platform).attention(query, key, value, window=window)
    expected = functional.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)

    torch.testing.assert_close(actual, expected)
    output_gradient = torch.randn_like(expected)
    actual_gradients = torch.autograd.grad(actual, (query, key, value), output_gradient)
    expected_gradients = torch.autograd.grad(expected, (query, key, value), output_gradient)
    torch.testing.assert_close(actual_gradients, expected_gradients)


def count_saved_bytes(backend, tokens, layers):
    """Return how many bytes a stack of windowed attention layers keeps for the backward pass."""
    storages = {}

    def keep(tensor):
        storage = tensor.untyped_storage()
        storages[storage.data_ptr()] = storage.nbytes()
        return tensor

    hidden = torch.randn(1, 1, tokens, 8, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        for _ in range(layers):
            hidden = backend.attention(hidden, hidden, hidden, window=128)
    return sum(storages.values())


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_layers_share_one_mask_which_does_not_grow_with_the_sequence(platform):
    backend = load_unfused(platform)
    bytes_per_token = 128  # That is a few copies of a token's 8 values.

    small = count_saved_bytes(backend, tokens=2048, layers=1)
    large = count_saved_bytes(backend, tokens=8192, layers=4)

    assert large - small < 4 * 8192 * bytes_per_token
