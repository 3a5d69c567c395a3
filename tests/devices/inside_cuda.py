"""The CUDA backend on the simulated GPU. test_backend.py runs this inside the simulator."""

import os

import pytest
import torch
from simulated_device import native
from torch.nn import functional

from xbackend.engines.pinned import allocate_pinned_tensors, count_pinned_bytes
from xbackend.ranks import RankInfo
from xbackend.spec.intents import Intents
from xbackend.spec.registry import backend_spec


@pytest.fixture(scope="module")
def backend():
    with backend_spec("cuda").load(Intents()) as started:
        started.start(RankInfo())
        yield started


def test_a_window_in_half_precision_keeps_no_mask_and_has_torchs_gradients(backend):
    torch.manual_seed(0)
    tokens = 256
    inputs = [torch.randn(1, heads, tokens, 8).half() for heads in (4, 2, 2)]
    on_device = [tensor.cuda().requires_grad_() for tensor in inputs]
    on_host = [tensor.float().requires_grad_() for tensor in inputs]
    # Each token sees itself and the four tokens before it.
    mask = torch.ones(tokens, tokens, dtype=torch.bool).tril().triu(-4)

    before = torch.cuda.memory_allocated()
    result = backend.attention(*on_device, window=5)
    assert torch.cuda.memory_allocated() - before == result.nbytes

    expected = functional.scaled_dot_product_attention(*on_host, mask, enable_gqa=True)
    gradients = torch.autograd.grad(result.square().sum(), on_device)
    expected_gradients = torch.autograd.grad(expected.square().sum(), on_host)
    actual = [tensor.float().cpu() for tensor in (result, *gradients)]
    torch.testing.assert_close(actual, [expected, *expected_gradients], atol=1e-2, rtol=2**-9)


@pytest.mark.parametrize(("capability", "has_bf16"), [("7.0", False), ("7.5", False), ("8.0", True)])
def test_bf16_is_refused_where_the_gpu_only_emulates_it(backend, monkeypatch, capability, has_bf16):
    monkeypatch.setitem(os.environ, "SIMULATED_CAPABILITY", capability)
    assert backend.supports(torch.bfloat16) == has_bf16
    assert backend.supports(torch.float16)


def test_packed_host_tensors_pin_the_predicted_bytes_and_waste_few(backend):
    templates = [torch.empty(1025, 33, device="meta")] * 20
    payload_bytes = sum(template.nbytes for template in templates)

    before = native.pinned_memory.current
    tensors = allocate_pinned_tensors(backend, templates)
    pinned_bytes = native.pinned_memory.current - before

    assert all(tensor.is_pinned() for tensor in tensors)
    assert pinned_bytes == count_pinned_bytes(templates)
    assert pinned_bytes < 1.2 * payload_bytes
