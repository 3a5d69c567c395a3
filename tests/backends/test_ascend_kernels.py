"""The fused operators: their contracts against torch and transformers, and when the backend uses them."""

import collections
import json
from pathlib import Path

import pytest
import torch
from torch.nn import functional
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb
from xbackend.backends.ascend.emulator import library, operators

import xbackend
from tests.backends.test_runtime import load, spelled_out_attention
from tests.harness import run_trace, spawn, wrap
from tests.jobs import layout
from tests.reference import assert_parity, samples_for


def assert_same(ours, theirs, inputs):
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(output.square().sum(), inputs) for output in (ours, theirs)))


def test_the_operator_hides_what_is_true_and_does_not_scale():
    inputs = [torch.randn(2, 2, 5, 8, requires_grad=True) for _ in range(3)]
    ours = operators.npu_fusion_attention(*inputs, 2, "BNSD", atten_mask=torch.ones(5, 5, dtype=torch.uint8).triu(1))
    assert_same(ours[0], spelled_out_attention(*inputs, True, None, 1.0), inputs)


def test_the_causal_modes_start_from_their_own_corners():
    query, key = torch.randn(1, 1, 2, 8), torch.randn(1, 1, 5, 8)
    future = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
    for mode, bias in ((2, "causal_upper_left"), (3, "causal_lower_right")):
        ours = operators.npu_fusion_attention(query, key, key, 1, "BNSD", atten_mask=future, sparse_mode=mode)[0]
        mask = getattr(pytest.importorskip("torch.nn.attention.bias"), bias)(2, 5)
        torch.testing.assert_close(ours, functional.scaled_dot_product_attention(query, key, key, mask, scale=1.0))


def test_the_other_kernels_are_torchs_and_transformers():
    fused = load("ascend").fused
    x, y, weight = (torch.randn(shape, requires_grad=True) for shape in ((2, 3, 5, 8), (2, 3, 5, 8), (8,)))
    cos, sin = torch.randn(2, 1, 5, 8)
    assert_same(fused.rms_norm(x, weight, 0.1), functional.rms_norm(x, (8,), weight, 0.1), [x, weight])
    assert_same(fused.swiglu(x, y), functional.silu(x) * y, [x, y])
    assert_same(fused.rotary(x, cos[None], sin[None]), apply_rotary_pos_emb(x, x, cos, sin)[0], [x])


def test_outside_their_contracts_the_plain_path_is_taken():
    backend, wide, many = load("ascend"), torch.randn(1, 1, 2, 896), torch.randn(1, 260, 3, 4)
    assert backend.fused.rotary(wide, wide, wide) is None
    assert backend.fused.swiglu(wide[:0], wide[:0]) is None
    assert backend.fused.rms_norm(wide.bfloat16(), wide[0, 0, 0].half(), 1e-6) is None
    with backend.computing():
        torch.testing.assert_close(
            backend.attention(many, many, many), spelled_out_attention(*[many] * 3, False, None, 0.5)
        )


def test_attention_drops_out_at_the_rate_asked():
    ones = torch.ones(64, 8, 1, 4)
    kept = load("ascend").attention(ones, ones, ones, dropout=0.25)
    assert (kept == 0).float().mean() == pytest.approx(0.25, abs=0.08)
    assert kept.max() == pytest.approx(1 / 0.75)


def count_calls():
    calls = collections.Counter()

    def counted(function, *arguments, **options):
        calls[function.__name__] += 1
        Path("calls.json").write_text(json.dumps(calls))
        return function(*arguments, **options)

    Path("calls.json").write_text("{}")
    for name in ("npu_fusion_attention", "npu_rms_norm", "npu_swiglu", "npu_rotary_mul"):
        wrap(operators, name, counted)


def without_fused_adamw():
    count_calls()
    wrap(library, "replace", lambda replace, driver, **changes: replace(driver, has_kernel=lambda *_: False, **changes))
    torch._fused_adamw_ = None


@pytest.mark.parametrize(("fused", "fault"), [(True, without_fused_adamw), (False, count_calls)])
def test_a_llama_uses_each_kernel_in_every_layer_unless_told_not_to(fused, fault):
    job, samples = layout(micro=8).with_values(backend={"fused_kernels": fused}), samples_for("qwen3")
    assert_parity("qwen3", samples, run_trace(job, "qwen3", samples, None, "ascend", True, fault))
    # Three updates and an evaluation, through five layers.
    expected = {"npu_fusion_attention": 20, "npu_swiglu": 20, "npu_rotary_mul": 40, "npu_rms_norm": 4 * (5 * 4 + 1)}
    assert json.loads(Path("calls.json").read_text()) == (expected if fused else {})


def _profile(rank_info, platform):
    with xbackend.open_backend(platform, emulate=platform != "cpu") as backend, backend.profile("trace"):
        torch.ones(4, 4) @ torch.ones(4, 4)


@pytest.mark.parametrize("platform", ["cpu", "ascend"])
def test_the_profiler_writes_a_trace(platform):
    spawn(1, _profile, platform)
    (trace,) = Path("trace").glob("rank0*.json")
    assert "aten::mm" in trace.read_text()
