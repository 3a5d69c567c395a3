"""Ascend's fused operators agree with torch and transformers, and the backend uses them where it should."""

import collections
import dataclasses
import json
from pathlib import Path

import pytest
import torch
from torch.nn import functional
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb
from xbackend.backends.ascend import runtime
from xbackend.backends.ascend.emulator import operators

import xbackend
from tests.backends.helpers import (
    assert_same_output_and_gradients,
    attend_to_each_document,
    load_backend,
    spelled_out_attention,
)
from tests.harness import run_trace, spawn, wrap
from tests.jobs import layout
from tests.reference import assert_parity, samples_for

CALL_COUNTS = Path("calls.json")


def test_the_attention_operator_hides_what_is_true_and_does_not_scale():
    inputs = [torch.randn(2, 2, 5, 8, requires_grad=True) for _ in range(3)]
    future = torch.ones(5, 5, dtype=torch.uint8).triu(1)

    actual = operators.npu_fusion_attention(*inputs, 2, "BNSD", atten_mask=future)[0]

    expected = spelled_out_attention(*inputs, causal=True, scale=1.0)
    assert_same_output_and_gradients(actual, expected, inputs)


@pytest.mark.parametrize(("sparse_mode", "torch_mask"), [(2, "causal_upper_left"), (3, "causal_lower_right")])
def test_the_causal_modes_start_from_their_own_corners(sparse_mode, torch_mask):
    biases = pytest.importorskip("torch.nn.attention.bias")
    query = torch.randn(1, 1, 2, 8)
    key = torch.randn(1, 1, 5, 8)
    future = torch.ones(2048, 2048, dtype=torch.bool).triu(1)

    actual = operators.npu_fusion_attention(query, key, key, 1, "BNSD", atten_mask=future, sparse_mode=sparse_mode)[0]

    mask = getattr(biases, torch_mask)(2, 5)
    expected = functional.scaled_dot_product_attention(query, key, key, mask, scale=1.0)
    torch.testing.assert_close(actual, expected)


def test_rms_norm_agrees_with_torch():
    hidden = torch.randn(2, 3, 5, 8, requires_grad=True)
    weight = torch.randn(8, requires_grad=True)

    actual = load_backend("ascend").fused.rms_norm(hidden, weight, 0.1)

    expected = functional.rms_norm(hidden, (8,), weight, 0.1)
    assert_same_output_and_gradients(actual, expected, [hidden, weight])


def test_swiglu_agrees_with_torch():
    gate = torch.randn(2, 3, 5, 8, requires_grad=True)
    up = torch.randn(2, 3, 5, 8, requires_grad=True)

    actual = load_backend("ascend").fused.swiglu(gate, up)

    assert_same_output_and_gradients(actual, functional.silu(gate) * up, [gate, up])


def test_rotary_agrees_with_transformers():
    states = torch.randn(2, 3, 5, 8, requires_grad=True)
    cos, sin = torch.randn(2, 1, 5, 8)

    actual = load_backend("ascend").fused.rotary(states, cos[None], sin[None])

    expected, _ = apply_rotary_pos_emb(states, states, cos, sin)
    assert_same_output_and_gradients(actual, expected, [states])


def test_a_kernel_declines_inputs_outside_its_contract():
    fused = load_backend("ascend").fused
    too_wide = torch.randn(1, 1, 2, 896)
    empty = too_wide[:0]

    assert fused.rotary(too_wide, too_wide, too_wide) is None
    assert fused.swiglu(empty, empty) is None
    assert fused.rms_norm(too_wide.bfloat16(), torch.ones(896).half(), 1e-6) is None


def test_attention_over_too_many_heads_is_left_to_torch():
    backend = load_backend("ascend")
    states = torch.randn(1, 260, 3, 4)

    with backend.computing():
        actual = backend.attention(states, states, states)

    torch.testing.assert_close(actual, spelled_out_attention(states, states, states, scale=0.5))


def test_attention_drops_out_at_the_rate_asked():
    ones = torch.ones(64, 8, 1, 4)

    output = load_backend("ascend").attention(ones, ones, ones, dropout=0.25)

    assert (output == 0).float().mean() == pytest.approx(0.25, abs=0.08)
    assert output.max() == pytest.approx(1 / 0.75)


@pytest.fixture
def attention_layouts(monkeypatch):
    """Return a list that gets the layout of each call to the attention operator."""
    layouts = []
    operator = operators.npu_fusion_attention

    def record(query, key, value, head_num, input_layout, **options):
        layouts.append(input_layout)
        return operator(query, key, value, head_num, input_layout, **options)

    monkeypatch.setattr(operators, "npu_fusion_attention", record)
    return layouts


@pytest.mark.parametrize(
    ("lengths", "window", "scale", "calls"),
    [
        ((7, 1, 12, 3), None, None, 1),
        ((7, 1, 12, 3), 4, 0.2, 1),
        ((7, 1, 12, 3), 12, None, 1),
        ((1, 2) * 520, None, None, 2),
    ],
    ids=["causal", "window", "wide window", "more documents than a call takes"],
)
def test_joined_documents_share_a_call_and_agree_with_each_alone(attention_layouts, lengths, window, scale, calls):
    torch.manual_seed(0)
    inputs = [torch.randn(1, heads, sum(lengths), 8, requires_grad=True) for heads in (4, 2, 2)]

    actual = load_backend("ascend").attention(
        *inputs, causal=True, window=window, scale=scale, document_lengths=lengths
    )

    assert attention_layouts == ["TND"] * calls
    expected = attend_to_each_document(*inputs, lengths, window=window, scale=scale)
    assert_same_output_and_gradients(actual, expected, inputs)


def test_joined_documents_drop_out_at_the_rate_asked(attention_layouts):
    ones = torch.ones(1, 8, 64, 4)

    output = load_backend("ascend").attention(ones, ones, ones, causal=True, dropout=0.25, document_lengths=(1,) * 64)

    assert attention_layouts == ["TND"]
    assert (output == 0).float().mean() == pytest.approx(0.25, abs=0.08)


def test_joined_documents_have_their_gradients_under_selective_recompute():
    torch.manual_seed(0)
    backend = load_backend("ascend")
    lengths = (7, 1, 12)
    inputs = [torch.randn(1, heads, sum(lengths), 8, requires_grad=True) for heads in (4, 2, 2)]

    def block(query, key, value):
        return backend.attention(query.sin(), key, value, window=4, document_lengths=lengths).tanh()

    actual = backend.recompute(block, "selective")(*inputs)

    query, key, value = inputs
    expected = attend_to_each_document(query.sin(), key, value, lengths, window=4).tanh()
    assert_same_output_and_gradients(actual, expected, inputs)


def count_operator_calls():
    """In a worker, keep the number of calls to each fused operator in a file."""
    calls = collections.Counter()

    def counted(operator, *args, **kwargs):
        calls[operator.__name__] += 1
        CALL_COUNTS.write_text(json.dumps(calls))
        return operator(*args, **kwargs)

    CALL_COUNTS.write_text("{}")
    for name in ("npu_fusion_attention", "npu_rms_norm", "npu_swiglu", "npu_rotary_mul"):
        wrap(operators, name, counted)


def count_operator_calls_without_fused_adamw():
    """In a worker, also emulate a torch_npu that has no fused AdamW, so that calling it would fail."""

    def driver_without_kernels(make_driver, emulator):
        return dataclasses.replace(make_driver(emulator), has_kernel=lambda *_: False)

    count_operator_calls()
    wrap(runtime, "emulated_npu_driver", driver_without_kernels)
    torch._fused_adamw_ = None


def operator_calls_in_a_run(*, fused_kernels, setup):
    """Train a Qwen3 on the emulator, check its parity, and return how often it called each fused operator."""
    job = layout(micro=8).with_values(backend={"fused_kernels": fused_kernels})
    samples = samples_for("qwen3")
    trace = run_trace(job, "qwen3", samples, platform="ascend", emulate=True, fault=setup)
    assert_parity("qwen3", samples, trace)
    return json.loads(CALL_COUNTS.read_text())


def test_a_llama_uses_each_kernel_in_every_layer():
    calls = operator_calls_in_a_run(fused_kernels=True, setup=count_operator_calls_without_fused_adamw)

    passes = 4  # Three updates and an evaluation.
    layers = 5
    assert calls == {
        "npu_fusion_attention": passes * layers,
        "npu_swiglu": passes * layers,
        "npu_rotary_mul": passes * layers * 2,  # For the queries and for the keys.
        "npu_rms_norm": passes * (layers * 4 + 1),  # Each layer has four norms, and the output has one.
    }


def test_a_job_can_turn_the_kernels_off():
    assert operator_calls_in_a_run(fused_kernels=False, setup=count_operator_calls) == {}


def _profile_a_product(rank_info, platform):
    with xbackend.open_backend(platform, emulate=platform != "cpu") as backend, backend.profile("trace"):
        torch.ones(4, 4) @ torch.ones(4, 4)


@pytest.mark.parametrize("platform", ["cpu", "ascend"])
def test_the_profiler_writes_a_trace(platform):
    spawn(1, _profile_a_product, platform)

    (trace,) = Path("trace").glob("rank0*.json")
    assert "aten::mm" in trace.read_text()
