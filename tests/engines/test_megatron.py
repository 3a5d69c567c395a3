"""What the engine does besides computing the right numbers."""

import collections
import math
import traceback

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.harness import run_trace, spawn, started, wrap
from tests.jobs import CONFIGS, layout
from tests.reference import samples_for, stock_model
from xbackend.engines.partition import split_units
from xbackend.training.batches import micro_batches


class Recorder(TorchDispatchMode):
    """Counts operators, and keeps the size of each real tensor that they make."""

    def __init__(self):
        super().__init__()
        self.calls, self.sizes, self.waits = collections.Counter(), [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        name = operator.__name__.partition(".")[0]
        self.calls[name] += 1
        self.sizes += [(name, t.shape) for t in tree_leaves(result) if isinstance(t, torch.Tensor) and not t.is_meta]
        if name in ("_local_scalar_dense", "nonzero", "masked_select", "equal"):
            self.waits.append(traceback.format_stack()[-3:])
        return result


def _record_update(rank_info, job, model):
    with started(rank_info, job, model) as (family, _, engine):
        batches = micro_batches(job, family, samples_for(model), engine.dp_rank, 1)
        with Recorder() as backward:
            engine.backward(batches)
        with Recorder() as step:
            engine.step(1e-3)
    return backward.calls, backward.waits, step.calls


@pytest.mark.parametrize("model", ["llama", "gpt2"])
def test_an_update_takes_the_fused_paths_and_never_waits_for_the_device(model):
    job = layout(tp=2, pp=2, cp=2, sequence_parallel=True, precision="bf16")
    for calls, waits, step in spawn(8, _record_update, job, model):
        assert waits == []
        assert calls["_scaled_dot_product_flash_attention_for_cpu"] > 0
        assert calls["_softmax"] == calls["_safe_softmax"] == 0
        assert step["_fused_adamw_"] > 0
        assert step["_local_scalar_dense"] == 1  # The gradient norm.


@pytest.mark.parametrize(
    ("memory", "redone_blocks", "redone_attentions"),
    [
        ({}, 0, 0),
        ({"recompute": "selective"}, [3, 2], 0),
        ({"recompute": "full"}, [3, 2], [3, 2]),
        ({"recompute": "full", "recompute_layers": 1}, 1, 1),
    ],
)
def test_recompute_redoes_what_it_says_on_each_stage(memory, redone_blocks, redone_attentions):
    stages = spawn(2, _record_update, layout(pp=2, micro=8, **memory), "llama")
    blocks = np.array([3, 2])
    # The CPU's SwiGLU computes one more in each backward pass.
    assert [calls["silu"] - calls["silu_backward"] for calls, _, _ in stages] == list(blocks + redone_blocks)
    attentions = [calls["_scaled_dot_product_flash_attention_for_cpu"] for calls, _, _ in stages]
    assert attentions == list(blocks + redone_attentions)


def _record_start(rank_info, job, config, weights):
    with Recorder() as recorder, started(rank_info, job, config, weights) as (_, _, engine):
        held = sum(held.tensor.numel() for held in engine.layout.held.values())
        owned = sum(piece.view.numel() for piece in engine.pieces("weight"))
    made = sum(math.prod(shape) for name, shape in recorder.sizes if name in ("zeros", "empty", "clone", "_to_copy"))
    return held, owned, made


def test_a_rank_allocates_and_reads_only_its_share(tmp_path):
    config = CONFIGS["llama"] | {"num_hidden_layers": 4, "vocab_size": 512, "hidden_size": 64, "intermediate_size": 256}
    model = stock_model(config)
    model.save_pretrained(tmp_path, max_shard_size="200KB")
    whole = model.num_parameters()
    ranks = spawn(8, _record_start, layout(dp=2, tp=2, pp=2, bucket_elements=10**6), config, tmp_path)
    for held, owned, made in ranks:
        assert held == pytest.approx(whole / 4, rel=0.01)
        assert owned == pytest.approx(whole / 8, rel=0.02)
        # The weights, the flat buffer that they then move to, and their gradients.
        assert made <= 3.05 * held


def test_gradient_reduce_and_parameter_gather_overlap_with_compute():
    overlapped = spawn(2, _overlapped_collectives, layout(dp=2))[0]
    assert overlapped["start_grad_sync"] > 1
    assert overlapped["start_param_sync"] > 1
    plain = layout(dp=2, overlap_grad_reduce=False, overlap_param_gather=False)
    assert spawn(2, _overlapped_collectives, plain)[0] == {}


def _overlapped_collectives(rank_info, job):
    """The bucket collectives of the second update that start between its first and last matrix product."""
    from megatron.core.distributed.param_and_grad_buffer import _ParamAndGradBucketGroup as Buckets

    started_at = []

    def spy(method, *args, **kwargs):
        started_at.append((method.__name__, recorder.calls["mm"]))
        return method(*args, **kwargs)

    wrap(Buckets, "start_grad_sync", spy)
    wrap(Buckets, "start_param_sync", spy)
    recorder = Recorder()
    with started(rank_info, job, "llama") as (family, _, engine):
        for step in (1, 2):
            started_at.clear()
            with Recorder() as recorder:
                engine.backward(micro_batches(job, family, samples_for("llama"), engine.dp_rank, step))
            engine.step(1e-3)
    return collections.Counter(name for name, products in started_at if 0 < products < recorder.calls["mm"])


def test_random_weights_are_the_same_in_every_layout():
    samples = samples_for("gpt2")
    one, split = (
        run_trace(layout(micro=2, **options), "gpt2", samples).weights[0]
        for options in ({}, {"dp": 2, "tp": 2, "pp": 2, "precision": "bf16"})
    )
    assert one.keys() == split.keys()
    assert all(np.array_equal(one[name], split[name]) for name in one)


@pytest.mark.parametrize("zero", [0, 1])
def test_bf16_accumulates_updates_too_small_for_it_in_fp32_masters(pretrained, zero):
    job = layout(dp=2, precision="bf16", zero=zero).with_values(optimizer={"lr": 1e-5})
    trace = run_trace(job, "llama", samples_for("llama"), pretrained("llama"))
    before, after = (weights["model.norm.weight"] for weights in trace.weights[:2])
    assert np.abs(after - before) == pytest.approx(1e-5, rel=0.05)  # Adam's first step, and 1/400 of a bf16 step.


def test_fp16_skips_an_overflow_on_every_rank_and_halves_the_scale(pretrained):
    job = layout(tp=2, pp=2, precision="fp16").with_values(train={"loss_scale": 2.0**40})
    trace = run_trace(job, "llama", samples_for("llama"), pretrained("llama"))
    assert [(step.grad_norm, step.loss_scale) for step in trace.steps] == [(None, 2.0**n) for n in (40, 39, 38)]
    assert all(np.array_equal(weight, trace.weights[-1][name]) for name, weight in trace.weights[0].items())
    assert np.isfinite(trace.losses).all()


def test_fp16_doubles_the_scale_after_a_quiet_window(pretrained):
    job = layout(precision="fp16").with_values(train={"loss_scale": 8.0, "loss_scale_window": 2})
    assert [step.loss_scale for step in run_trace(job, "llama", samples_for("llama")).steps] == [8, 8, 16]


@pytest.mark.parametrize(
    ("blocks", "stages", "expected"),
    [(4, 1, [4]), (4, 2, [2, 2]), (5, 2, [3, 2]), (30, 4, [7, 8, 8, 7]), (7, 4, [2, 2, 2, 1]), (3, 3, [1, 1, 1])],
)
def test_spare_layers_go_to_the_middle_stages(blocks, stages, expected):
    runs = split_units(blocks, stages)
    assert [index for run in runs for index in run] == list(range(blocks + 2))
    assert [sum(0 < index <= blocks for index in run) for run in runs] == expected
