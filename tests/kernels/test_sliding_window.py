"""A sliding window over a long sequence: torch's results, in memory that is linear in its length."""

import pytest
import torch
from torch.nn import functional

from xbackend.spec.intents import Intents
from xbackend.spec.registry import backend_spec

PLATFORMS = ["cpu", "cuda", "ascend"]


def load(platform):
    """Without fused kernels, which have tests of their own."""
    return backend_spec(platform).load(Intents(fused_kernels=False), emulate=platform != "cpu")


@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize(
    ("queries", "keys", "window"),
    [(2100, 2100, 1), (2100, 2100, 65), (2100, 2100, 1500), (2048, 2048, 1024), (1100, 2100, 300), (1, 2100, 2100)],
)
def test_results_and_gradients_are_those_of_a_whole_mask(platform, queries, keys, window):
    torch.manual_seed(0)
    query = torch.randn(1, 2, queries, 8, requires_grad=True)
    key, value = (torch.randn(1, 1, keys, 8, requires_grad=True) for _ in range(2))
    distance = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
    mask = (distance >= 0) & (distance < window)

    ours = load(platform).attention(query, key, value, window=window)
    theirs = functional.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)

    weights = torch.randn_like(theirs)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(
        *(torch.autograd.grad(result, (query, key, value), weights) for result in (ours, theirs))
    )


def kept_bytes(backend, tokens, layers):
    storages = {}

    def keep(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    hidden = torch.randn(1, 1, tokens, 8, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        for _ in range(layers):
            hidden = backend.attention(hidden, hidden, hidden, window=128)
    return sum(storages.values())


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_layers_share_one_mask_which_does_not_grow_with_the_sequence(platform):
    backend = load(platform)
    bytes_per_token = 128  # A few copies of a token's 8 values.
    base = kept_bytes(backend, tokens=2048, layers=1)
    assert kept_bytes(backend, tokens=8192, layers=4) - base < 4 * 8192 * bytes_per_token
