import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.engines.test_traps import partial_gradients_not_summed
from tests.harness import run_with_fault, wrap
from tests.jobs import CONFIGS, LORA, write_job
from xbackend.backend import Backend
from xbackend.engines import base, layout
from xbackend.pieces import Piece
from xbackend.verify import scope
from xbackend.verify.sketch import sketch
from xbackend.verify.trace import read_trace, write_trace


def job(model="llama", **tables):
    return write_job(model={"config": CONFIGS[model] | {"vocab_size": 259}}, **tables)


def verify(xb, *options, fault=None):
    with run_with_fault(fault):
        return xb("verify", "job.toml", *options, *["--platform", "cpu"] * ("--platform" not in options))


@pytest.mark.parametrize(
    ("model", "tables"),
    [
        ("gpt2-dropout", {"parallel": {"tp": 2, "pp": 2, "sequence_parallel": True}, "memory": {"recompute": "full"}}),
        ("mistral", {"parallel": {"cp": 2}, "train": {"precision": "bf16"}}),
        ("llama", {"parallel": {"zero": 3}, "cluster": {"devices_per_node": 2}, "lora": LORA | {"dropout": 0.5}}),
        ("qwen3", {"parallel": {"engine": "mesh", "tp": 2}, "train": {"precision": "fp16", "loss_scale": 1e7}}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_sound_job_passes_and_leaves_nothing_behind(xb, model, tables):
    job(model, **tables)
    result = verify(xb)
    assert (result.status, result.out.splitlines()[-1]) == (0, "PASS: the same training."), result.out + result.err
    assert f"Tolerances for {tables.get('train', {}).get('precision', 'fp32')}" in result.out
    assert "dropout is off" in result.err
    assert not Path("run").exists()


def in_layer(number, change):
    """Pass the output of a block's unit through `change`, or with None only note when that block runs."""

    def wrap_unit(original, self, index, recompute):
        run = original(self, index, recompute)

        def faulty(*arguments):
            RUNNING[:] = [index - 1]
            return change(self, run(*arguments)) if change and index - 1 == number else run(*arguments)

        return faulty

    wrap(layout.RankLayout, "_wrap", wrap_unit)


RUNNING = []


def wrong_attention_scale():
    in_layer(2, None)
    wrap(
        Backend,
        "attention",
        lambda f, *args, scale, **rest: f(*args, scale=scale * (2 if RUNNING == [2] else 1), **rest),
    )


def one_gradient_off():
    def backward(original, self, batches):
        loss = original(self, batches)
        for piece in self.pieces("grad"):
            if piece.name == "model.layers.1.mlp.up_proj.weight":
                piece.view.neg_()
        return loss

    wrap(base.Engine, "backward", backward)


def backward_pass_off_from_layer_3_down():
    def scale_gradient(_, streams):
        streams["hidden"].register_hook(lambda gradient: 1.01 * gradient)
        return streams

    in_layer(3, scale_gradient)


def learning_rate_off():
    wrap(base.Engine, "step", lambda step, self, lr: step(self, 2 * lr))


def optimizer_does_nothing():
    wrap(base.Engine, "step", lambda step, self, lr: step(self, 0.0))


def test_an_idle_optimizer_fails_in_bf16_too_and_its_trace_vouches_for_nothing(xb):
    job(train={"precision": "bf16"})
    result = verify(xb, "--record", "bad.json", fault=optimizer_does_nothing)
    assert (result.status, "movement over all updates is off by 1.0e+00" in result.out) == (1, True)
    assert "failed its own check" in xb("compare", "bad.json", "bad.json").out


@pytest.mark.parametrize("tables", [{}, {"lora": LORA}], ids=["full", "lora"])
def test_a_model_that_is_sensitive_to_rounding_is_held_to_the_stock_models_own(xb, tables):
    job(train={"precision": "bf16"}, parallel={"tp": 2}, **tables)
    mild, wild = (("--set", f"model.config.initializer_range={std}") for std in (0.13, 0.5))
    result = verify(xb, *mild, "--record", "trace.json")
    assert (result.status, "Widened" in result.out) == (0, True), result.out
    assert "FAIL: the first layer" in verify(xb, *mild, fault=wrong_attention_scale).out
    result = verify(xb, *wild)
    assert (result.status, "INCONCLUSIVE" in result.out) == (1, True), result.out


def not_a_number():
    in_layer(1, None)
    wrap(Backend, "attention", lambda f, *args, **options: f(*args, **options) * (torch.nan if RUNNING == [1] else 1))


@pytest.mark.parametrize(
    ("fault", "model", "cause"),
    [
        (partial_gradients_not_summed, "qwen3", r"model.layers.4, in the backward pass: .*self_attn.[qk]_norm.weight"),
        (wrong_attention_scale, "llama", "model.layers.2, in the forward pass"),
        (one_gradient_off, "llama", "model.layers.1, in the backward pass: the gradient of model.layers.1.mlp.up_proj"),
        (backward_pass_off_from_layer_3_down, "llama", "model.layers.3, in the backward pass"),
        (learning_rate_off, "llama", "gradients agree, but the loss of update 2 does not"),
        (not_a_number, "llama", "model.layers.1, in the forward pass"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_planted_fault_fails_and_its_layer_is_named(xb, fault, model, cause):
    job(model, parallel={"tp": 2})
    # With one update, the flipped gradient leaves both the loss and the gradient norm as they were.
    result = verify(xb, *["--steps", 1] * (fault is one_gradient_off), fault=fault)
    assert result.status == 1
    assert re.search(f"FAIL: .*{cause}", result.out), result.out


def test_a_trace_from_one_platform_and_layout_checks_another(xb):
    job(train={"global_batch_size": 64})
    recording = verify(xb, "--platform", "cuda", "--emulate", "--record", "gpu.json", "--layers", 3, "--devices", 2)
    assert recording.status == 0
    assert "cut to its first 3 of 5 layers, at full width" in recording.err
    assert "8 samples in place of 64" in recording.err
    npu = ("--platform", "ascend", "--emulate", "--against", "gpu.json", "--set", "parallel.tp=2")
    checked = verify(xb, *npu, "--set", "parallel.engine=mesh")
    assert checked.status == 0
    assert re.search("Run: +mesh on 2 x Ascend NPU.*\nReference: +megatron on 2 x CUDA GPU", checked.out)
    assert "model.layers.2, in the forward pass" in verify(xb, *npu, fault=wrong_attention_scale).out
    for options, message in [
        (("--set", "train.seed=1"), "seed is 1 in one and 42 in the other"),
        (("--set", "data.path=builtin:python-docs"), "the samples differ"),
        (("--steps", 5), "the trace has 3"),
        (("--record", "gpu.json"), "exists already"),
    ]:
        result = verify(xb, *npu, *options)
        assert (result.status, message in result.err) == (2, True), result.err


def test_compare_names_the_layer_where_traces_part_though_their_losses_are_close(xb):
    job(train={"precision": "bf16"})
    assert verify(xb, "--record", "a.json").status == 0
    assert xb("compare", "a.json", "a.json").status == 0
    trace = read_trace(Path("a.json"))
    trace.losses = [1.005 * loss for loss in trace.losses]
    trace.layers[1].gradients["model.layers.0.mlp.down_proj.weight"] *= 1.5
    write_trace(Path("b.json"), trace)
    result = xb("compare", "a.json", "b.json")
    assert (result.status, "departs is model.layers.0," in result.out) == (1, True)
    Path("c.json").write_text(json.dumps(json.loads(Path("a.json").read_text()) | {"losses": []}))
    assert xb("compare", "c.json", "c.json").status == 2


def test_a_model_too_large_for_one_process_is_cut_in_depth(xb, monkeypatch):
    monkeypatch.setattr(scope, "_MOST_PARAMETERS", 40_000)  # 16,608 outside the layers, and 10,816 in each.
    job()
    result = verify(xb)
    assert (result.status, "cut to its first 2 of 5 layers" in result.err) == (0, True)


def test_a_recorded_trace_of_every_released_format_still_checks(xb):
    for fixture in (Path(__file__).parent / "fixtures").glob("v*"):
        result = xb("verify", fixture / "job.toml", "--platform", "cpu", "--against", fixture / "trace.json")
        assert result.status == 0, result.out + result.err
    assert fixture


@pytest.mark.parametrize("shape", [(300,), (90, 70), (9, 8, 30), (3, 5), ()])
def test_sketches_of_pieces_add_up_to_the_whole_tensors(shape):
    tensor = torch.randn(shape)
    whole = Piece.unsharded("w", tensor)
    assert np.allclose(sum(map(sketch, whole.parts(7))), sketch(whole))


@pytest.mark.parametrize("kind", ["dense", "rank one", "one row", "one element"])
def test_a_sketch_keeps_a_tensors_norm_to_about_a_tenth(kind):
    torch.manual_seed(0)
    tensor = torch.randn(200, 1) * torch.randn(1, 150) if kind == "rank one" else torch.randn(200, 150)
    if kind.startswith("one"):
        tensor[1:] = 0
        tensor[0, 1:] *= kind == "one row"
    ratios = np.array(
        [np.linalg.norm(sketch(Piece.unsharded(f"w{n}", tensor))) / tensor.norm().item() for n in range(100)]
    )
    assert np.sqrt(np.mean((ratios - 1) ** 2)) < 0.1
    assert np.abs(ratios - 1).max() < 0.35
