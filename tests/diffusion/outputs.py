"""Reads what a diffusion run leaves behind: its generated samples, its weights and its adapters."""

import numpy as np
import pytest

from tests.checkpoint.runs import read_saved_tensors
from xbackend.diffusion import generate

_LORA_A = ".lora_A.weight"
_LORA_B = ".lora_B.weight"


def _save_as_array(path, frames, fps):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.save(path.with_suffix(".npy"), frames)


def write_samples_as_arrays():
    """Make this rank write samples as `.npy` files, since a codec would blur what is compared."""
    generate.write_media = _save_as_array


@pytest.fixture(autouse=True)
def samples_as_arrays(monkeypatch):
    """Make the test's own process write samples as `.npy` files. It applies to each module that imports it."""
    monkeypatch.setattr(generate, "write_media", _save_as_array)


def assert_sample_matches(path, expected):
    # A sample is rounded to whole levels.
    assert np.abs(np.load(path) - expected).max() < 0.6


def trained_weights(run="run"):
    """Return the model's tensors in the last checkpoint of `run`, without the optimizer's and the average's."""
    return {
        name: tensor for name, tensor in read_saved_tensors(run).items() if not name.startswith(("optimizer.", "ema."))
    }


def lora_products(tensors):
    """Return the product of the two halves of each adapted layer, by the layer's name."""
    products = {}
    for name, down in tensors.items():
        if name.endswith(_LORA_A):
            layer = name.removesuffix(_LORA_A)
            products[layer] = tensors[layer + _LORA_B].float() @ down.float()
    return products
