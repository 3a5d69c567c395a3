"""Routed experts on either simulated device. test_backend.py runs this inside the simulator."""

import os

import pytest
import torch
from simulated_device import native
from xbackend.models.experts.arithmetic import make_arithmetic
from xbackend.models.hidream.experts import route_through_sorted_rows

from tests.diffusion.test_hidream_experts import build_mixture, make_tokens
from tests.kernels.test_grouped import UNEVEN, apply_each_layer, make_inputs
from tests.models.test_expert_arithmetic import EXPERTS, build_experts
from tests.models.test_expert_arithmetic import make_inputs as make_routed_tokens
from tests.simulator.rules import DEVICE
from xbackend.kernels.experts import Routing, apply_experts
from xbackend.ranks import RankInfo
from xbackend.spec.intents import Intents
from xbackend.spec.registry import backend_spec


@pytest.fixture(scope="module")
def backend():
    with backend_spec({"cuda": "cuda", "npu": "ascend"}[DEVICE]).load(Intents()) as started:
        started.start(RankInfo())
        yield started


def to_device(tensor):
    return tensor.detach().to(DEVICE).requires_grad_(tensor.requires_grad)


@pytest.mark.parametrize("capability", ["8.0", "9.0", "10.0"])
def test_a_grouped_product_takes_odd_sizes_and_addresses_and_clears_empty_groups(backend, monkeypatch, capability):
    monkeypatch.setitem(os.environ, "SIMULATED_CAPABILITY", capability)
    rows, weights = make_inputs(UNEVEN, width=16, outputs=3, dtype=torch.bfloat16)
    misaligned_rows = torch.cat([rows.new_zeros(1), rows.flatten()]).to(DEVICE)[1:].view(rows.shape)

    output = backend.grouped_linear(misaligned_rows, weights.to(DEVICE), torch.tensor(UNEVEN).to(DEVICE)).cpu()

    expected = apply_each_layer(rows, weights, UNEVEN)
    torch.testing.assert_close(output, expected)
    torch.testing.assert_close(*(torch.autograd.grad(result.sum(), [rows, weights]) for result in (output, expected)))


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss"])
def test_the_host_never_waits_for_stock_experts(backend, model_type):
    module = build_experts(model_type).to(DEVICE, torch.bfloat16)
    hidden, routing = make_routed_tokens()
    hidden = to_device(hidden.bfloat16())
    routing = Routing(*map(to_device, routing))
    native.take_waits()

    apply_experts(hidden, routing, make_arithmetic(module, backend.fused), experts=EXPERTS).sum().backward()

    assert native.take_waits() == {}
    assert all(parameter.grad.isfinite().all() for parameter in module.parameters())


@pytest.mark.parametrize(("is_hooked", "waits"), [(False, 0), (True, 1)])
def test_the_host_waits_for_hidreams_experts_only_if_they_must_be_called(backend, is_hooked, waits):
    mixture = build_mixture(adapted=["w1", "w2", "w3"]).to(DEVICE, torch.bfloat16)
    route_through_sorted_rows(mixture, backend.fused.grouped)
    if is_hooked:
        mixture.experts[0].w1.base_layer.register_forward_pre_hook(lambda module, args: None)
    tokens = to_device(make_tokens().bfloat16())
    native.take_waits()

    mixture(tokens).sum().backward()

    assert sum(native.take_waits().values()) == waits
