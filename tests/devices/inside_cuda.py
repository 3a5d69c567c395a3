"""The CUDA backend on the simulated GPU. test_backend.py runs this inside the simulator."""

import gc
import os

import pytest
import torch
from simulated_device import native
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from tests.backends.helpers import attend_to_each_document
from tests.kernels.test_blockwise_attention import MASKS, SCALE, TOKENS, stock_attention
from xbackend.engines.pinned import allocate_pinned_tensors, count_pinned_bytes
from xbackend.ranks import RankInfo
from xbackend.spec.intents import Intents
from xbackend.spec.registry import backend_spec


@pytest.fixture(scope="module")
def backend():
    with backend_spec("cuda").load(Intents()) as started:
        started.start(RankInfo())
        yield started


@pytest.fixture(autouse=True)
def _collect_earlier_tests_garbage():
    """Tests here count allocated bytes, which a collection in the middle of the count would lower."""
    gc.collect()


def count_kept_bytes(result):
    """Return the bytes of FlashAttention's result, and of the log-sum-exp that it saves for each query and head."""
    return result.nbytes + result.shape[:-1].numel() * torch.float32.itemsize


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
    assert torch.cuda.memory_allocated() - before == count_kept_bytes(result)

    expected = functional.scaled_dot_product_attention(*on_host, mask, enable_gqa=True)
    gradients = torch.autograd.grad(result.square().sum(), on_device)
    expected_gradients = torch.autograd.grad(expected.square().sum(), on_host)
    actual = [tensor.float().cpu() for tensor in (result, *gradients)]
    torch.testing.assert_close(actual, [expected, *expected_gradients], atol=1e-2, rtol=2**-9)


class FlashCalls(TorchDispatchMode):
    """Records the offsets that each call to FlashAttention's forward operator is given."""

    def __init__(self):
        super().__init__()
        self.forward_offsets = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is torch.ops.aten._flash_attention_forward.default:
            self.forward_offsets.append(args[3])
        return operator(*args, **kwargs or {})


def make_joined_states(lengths, dtype):
    """Return a query, and a key and a value with fewer heads: once on the device, and once in fp32 on the host."""
    torch.manual_seed(0)
    inputs = [torch.randn(1, heads, sum(lengths), 8).to(dtype) for heads in (4, 2, 2)]
    on_device = [tensor.cuda().requires_grad_() for tensor in inputs]
    on_host = [tensor.float().requires_grad_() for tensor in inputs]
    return on_device, on_host


def assert_close_with_gradients(result, on_device, expected, on_host):
    gradients = torch.autograd.grad(result.square().sum(), on_device)
    expected_gradients = torch.autograd.grad(expected.square().sum(), on_host)
    actual = [tensor.float().cpu() for tensor in (result, *gradients)]
    torch.testing.assert_close(actual, [expected, *expected_gradients], atol=1e-2, rtol=2**-9)


@pytest.mark.parametrize(("window", "scale"), [(None, None), (5, 0.2), (1, None), (64, None)])
def test_joined_documents_share_a_call_and_agree_with_each_alone(backend, window, scale):
    lengths = (17, 1, 40, 6)
    on_device, on_host = make_joined_states(lengths, torch.float16)

    with FlashCalls() as calls:
        result = backend.attention(*on_device, causal=True, window=window, scale=scale, document_lengths=lengths)

    assert len(calls.forward_offsets) == 1
    expected = attend_to_each_document(*on_host, lengths, window=window, scale=scale)
    assert_close_with_gradients(result, on_device, expected, on_host)


def test_layers_share_one_copy_of_the_offsets_and_the_host_never_waits(backend):
    lengths = (300, 9, 200)
    (query, key, value), _on_host = make_joined_states(lengths, torch.bfloat16)
    native.take_waits()
    before = torch.cuda.memory_allocated()

    with FlashCalls() as calls:
        for _layer in range(2):
            query = backend.attention(query, key, value, causal=True, document_lengths=lengths)
    kept_bytes = torch.cuda.memory_allocated() - before
    query.sum().backward()

    first, second = calls.forward_offsets
    assert first.data_ptr() == second.data_ptr()
    assert kept_bytes == 2 * count_kept_bytes(query) + first.nbytes
    assert native.take_waits() == {}


@pytest.mark.parametrize(("mode", "call_count"), [("full", 2), ("selective", 1)])
def test_selective_recompute_attends_to_joined_documents_once(backend, mode, call_count):
    lengths = (11, 3, 20)
    on_device, on_host = make_joined_states(lengths, torch.float16)

    def block(query, key, value):
        return backend.attention(-query, key, value, causal=True, document_lengths=lengths).tanh()

    query, key, value = on_host
    expected = attend_to_each_document(-query, key, value, lengths).tanh()
    with FlashCalls() as calls:
        result = backend.recompute(block, mode)(*on_device)
        assert_close_with_gradients(result, on_device, expected, on_host)

    assert len(calls.forward_offsets) == call_count


@pytest.mark.parametrize("mask", ["causal", "window", "documents", "documents in a window"])
@pytest.mark.parametrize("mode", [None, "selective"])
def test_sinks_take_one_flash_attention_call_and_agree_with_gpt_oss(backend, mask, mode):
    on_device, on_host = make_joined_states([TOKENS], torch.float16)
    sinks = torch.randn(4).half()
    on_device.append(sinks.cuda().requires_grad_())
    on_host.append(sinks.float().requires_grad_())

    def attend(query, key, value, sinks):
        return backend.attention(query, key, value, sinks=sinks, scale=SCALE, **MASKS[mask])

    expected = stock_attention(*on_host[:3], sinks=on_host[3], **MASKS[mask])
    with FlashCalls() as calls:
        result = (backend.recompute(attend, mode) if mode else attend)(*on_device)
        assert_close_with_gradients(result, on_device, expected, on_host)

    assert len(calls.forward_offsets) == 1


@pytest.mark.parametrize(
    ("dtype", "capability", "dropout"),
    [(torch.float32, "9.0", 0.0), (torch.float16, "7.5", 0.0), (torch.float16, "9.0", 1e-9)],
    ids=["fp32", "an old card", "dropout"],
)
def test_documents_that_flash_attention_cannot_take_are_left_to_torch(backend, monkeypatch, dtype, capability, dropout):
    monkeypatch.setitem(os.environ, "SIMULATED_CAPABILITY", capability)
    lengths = (9, 1, 14)
    on_device, on_host = make_joined_states(lengths, dtype)

    with FlashCalls() as calls:
        result = backend.attention(*on_device, causal=True, dropout=dropout, document_lengths=lengths)

    assert calls.forward_offsets == []
    assert_close_with_gradients(result, on_device, attend_to_each_document(*on_host, lengths), on_host)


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
