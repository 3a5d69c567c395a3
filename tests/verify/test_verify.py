"""`xb verify` passes a sound job, and names the layer in which a fault was injected."""

import functools
import json
import re
from pathlib import Path

import pytest
import torch

from tests.engines.test_traps import partial_gradients_not_summed
from tests.harness import wrap
from tests.jobs import CONFIGS, LORA, write_job
from tests.verify.command import FIXTURES, verify
from xbackend.backend import Backend
from xbackend.engines import base, layout
from xbackend.verify import scope
from xbackend.verify.trace import read_trace, write_trace


def write_model_job(model="llama", **tables):
    """Write job.toml for a tiny model whose vocabulary fits the byte tokenizer."""
    config = CONFIGS[model] | {"vocab_size": 259}
    write_job(model={"config": config}, **tables)


SOUND_JOBS = {
    "gpt2-dropout": {"parallel": {"tp": 2, "pp": 2, "sequence_parallel": True}, "memory": {"recompute": "full"}},
    "mistral": {"parallel": {"cp": 2}, "train": {"precision": "bf16"}},
    "llama": {"parallel": {"zero": 3}, "cluster": {"devices_per_node": 2}, "lora": LORA | {"dropout": 0.5}},
    "qwen3": {"parallel": {"engine": "mesh", "tp": 2}, "train": {"precision": "fp16", "loss_scale": 1e7}},
}


@pytest.mark.parametrize("model", SOUND_JOBS)
def test_a_sound_job_passes_and_leaves_nothing_behind(xb, model):
    tables = SOUND_JOBS[model]
    precision = tables.get("train", {}).get("precision", "fp32")
    write_model_job(model, **tables)

    result = verify(xb)

    assert result.status == 0, result.out + result.err
    assert result.out.splitlines()[-1] == "PASS: the same training."
    assert f"Tolerances for {precision}" in result.out
    assert "dropout is off" in result.err
    assert not Path("run").exists()


# The functions from here to the next test inject faults. They run inside the workers, where
# `wrap(owner, name, wrapper)` makes `owner.name` call `wrapper(original, ...)` for the rest of the process.


def wrap_block(block_number, wrapper):
    """Make the forward pass of one transformer block call `wrapper(original, ...)`."""

    def wrap_unit(original, rank_layout, unit_index, recompute):
        forward = original(rank_layout, unit_index, recompute)
        # Unit 0 is the embedding.
        if unit_index == block_number + 1:
            return functools.partial(wrapper, forward)
        return forward

    wrap(layout.RankLayout, "_wrap_unit_forward", wrap_unit)


def wrap_attention_of_block(block_number, wrapper):
    """Make the attention of one transformer block, and of no other, call `wrapper(original, ...)`."""
    is_in_block = False

    def run_block(forward, *arguments):
        nonlocal is_in_block
        is_in_block = True
        streams = forward(*arguments)
        is_in_block = False
        return streams

    def attention(original, *arguments, **options):
        if is_in_block:
            return wrapper(original, *arguments, **options)
        return original(*arguments, **options)

    wrap_block(block_number, run_block)
    wrap(Backend, "attention", attention)


def double_the_attention_scale_in_block_2():
    def attention(original, *arguments, scale, **options):
        return original(*arguments, scale=2 * scale, **options)

    wrap_attention_of_block(2, attention)


def make_attention_nan_in_block_1():
    def attention(original, *arguments, **options):
        return original(*arguments, **options) * torch.nan

    wrap_attention_of_block(1, attention)


def negate_one_gradient_in_block_1():
    def backward(original, engine, batches):
        loss = original(engine, batches)
        for piece in engine.pieces("grad"):
            if piece.name == "model.layers.1.mlp.up_proj.weight":
                piece.view.neg_()
        return loss

    wrap(base.Engine, "backward", backward)


def scale_the_gradient_that_enters_block_3():
    def run_block(forward, *arguments):
        streams = forward(*arguments)
        streams["hidden"].register_hook(lambda gradient: 1.01 * gradient)
        return streams

    wrap_block(3, run_block)


def double_the_learning_rate():
    wrap(base.Engine, "step", lambda step, engine, lr: step(engine, 2 * lr))


def zero_the_learning_rate():
    wrap(base.Engine, "step", lambda step, engine, lr: step(engine, 0.0))


@pytest.mark.parametrize(
    ("fault", "model", "cause"),
    [
        (partial_gradients_not_summed, "qwen3", r"model.layers.4, in the backward pass: .*self_attn.[qk]_norm.weight"),
        (double_the_attention_scale_in_block_2, "llama", "model.layers.2, in the forward pass"),
        (
            negate_one_gradient_in_block_1,
            "llama",
            "model.layers.1, in the backward pass: the gradient of model.layers.1.mlp.up_proj",
        ),
        (scale_the_gradient_that_enters_block_3, "llama", "model.layers.3, in the backward pass"),
        (double_the_learning_rate, "llama", "gradients agree, but the loss of update 2 does not"),
        (make_attention_nan_in_block_1, "llama", "model.layers.1, in the forward pass"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_an_injected_fault_fails_and_its_layer_is_named(xb, fault, model, cause):
    write_model_job(model, parallel={"tp": 2})
    options = []
    if fault is negate_one_gradient_in_block_1:
        # With one update, the negated gradient leaves both the loss and the gradient norm as they were.
        options = ["--steps", 1]

    result = verify(xb, *options, fault=fault)

    assert result.status == 1
    assert re.search(f"FAIL: .*{cause}", result.out), result.out


def test_an_idle_optimizer_fails_in_bf16_too_and_its_trace_is_marked_as_failed(xb):
    write_model_job(train={"precision": "bf16"})

    result = verify(xb, "--record", "bad.json", fault=zero_the_learning_rate)

    assert result.status == 1
    assert "weight change over all updates is off by 1.0e+00" in result.out
    assert "failed its own check" in xb("compare", "bad.json", "bad.json").out


@pytest.mark.parametrize("tables", [{}, {"lora": LORA}], ids=["full", "lora"])
def test_a_model_that_is_sensitive_to_rounding_is_held_to_the_stock_models_own(xb, tables):
    write_model_job(train={"precision": "bf16"}, parallel={"tp": 2}, **tables)
    # Larger weights make the model more sensitive.
    sensitive = ("--set", "model.config.initializer_range=0.13")
    very_sensitive = ("--set", "model.config.initializer_range=0.5")

    sound = verify(xb, *sensitive, "--record", "trace.json")
    assert sound.status == 0, sound.out
    assert "Widened" in sound.out

    faulty = verify(xb, *sensitive, fault=double_the_attention_scale_in_block_2)
    assert "FAIL: the first layer" in faulty.out

    noisy = verify(xb, *very_sensitive)
    assert noisy.status == 1, noisy.out
    assert "INCONCLUSIVE" in noisy.out


def test_a_trace_from_one_platform_and_layout_checks_another(xb):
    write_model_job(train={"global_batch_size": 64})

    recording = verify(xb, "--emulate", "--record", "gpu.json", "--layers", 3, "--devices", 2, platform="cuda")
    assert recording.status == 0
    assert "cut to its first 3 of 5 layers, at full width" in recording.err
    assert "8 samples in place of 64" in recording.err

    def check_on_npu(*options, fault=None):
        against_gpu = ("--emulate", "--against", "gpu.json", "--set", "parallel.tp=2")
        return verify(xb, *against_gpu, *options, platform="ascend", fault=fault)

    sound = check_on_npu("--set", "parallel.engine=mesh")
    assert sound.status == 0
    assert re.search("Run: +mesh on 2 x Ascend NPU.*\nReference: +megatron on 2 x CUDA GPU", sound.out)

    faulty = check_on_npu(fault=double_the_attention_scale_in_block_2)
    assert "model.layers.2, in the forward pass" in faulty.out

    refusals = {
        ("--set", "train.seed=1"): "seed is 1 in one and 42 in the other",
        ("--set", "data.path=builtin:python-docs"): "the samples differ",
        ("--steps", 5): "the trace has 3",
        ("--record", "gpu.json"): "exists already",
    }
    for options, message in refusals.items():
        refused = check_on_npu(*options)
        assert refused.status == 2, refused.err
        assert message in refused.err


def test_compare_names_the_layer_where_traces_differ_although_their_losses_are_close(xb):
    write_model_job(train={"precision": "bf16"})
    assert verify(xb, "--record", "sound.json").status == 0
    assert xb("compare", "sound.json", "sound.json").status == 0

    trace = read_trace(Path("sound.json"))
    trace.losses = [1.005 * loss for loss in trace.losses]
    trace.layers[1].gradient_sketches["model.layers.0.mlp.down_proj.weight"] *= 1.5
    write_trace(Path("altered.json"), trace)
    result = xb("compare", "sound.json", "altered.json")
    assert result.status == 1
    assert "differs is model.layers.0," in result.out

    damaged = json.loads(Path("sound.json").read_text())
    damaged["losses"] = []
    Path("damaged.json").write_text(json.dumps(damaged))
    assert xb("compare", "damaged.json", "damaged.json").status == 2


def test_a_model_too_large_for_one_process_is_cut_in_depth(xb, monkeypatch):
    # The model has 16,608 parameters outside its layers, and 10,816 in each.
    monkeypatch.setattr(scope, "_MAX_PARAMETERS", 40_000)
    write_model_job()

    result = verify(xb)

    assert result.status == 0
    assert "cut to its first 2 of 5 layers" in result.err


def test_a_recorded_trace_of_every_released_format_still_checks(xb):
    fixtures = list(FIXTURES.glob("v*"))
    assert fixtures

    for fixture in fixtures:
        result = xb("verify", fixture / "job.toml", "--platform", "cpu", "--against", fixture / "trace.json")
        assert result.status == 0, result.out + result.err
