"""How the megatron engine works: its kernels, recomputation, memory, overlapped collectives and half precision."""

import collections
from typing import NamedTuple

import numpy as np
import pytest

from tests.engines.recorder import OperatorRecorder
from tests.harness import run_trace, spawn, started, wrap
from tests.jobs import CONFIGS, layout
from tests.reference import samples_for, stock_model
from xbackend.training.batches import build_micro_batches

FUSED_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
ALLOCATING_OPERATORS = ("zeros", "empty", "clone", "_to_copy")


class RecordedUpdate(NamedTuple):
    """The operators of one update on one rank, counted by name."""

    backward_calls: collections.Counter
    #: The places in `backward` at which the host would wait for the device.
    backward_waits: list
    step_calls: collections.Counter


def _record_update(rank_info, job, model):
    with started(rank_info, job, model) as (family, _, engine):
        batches = build_micro_batches(job, family, samples_for(model), engine.dp_rank, 1)
        with OperatorRecorder() as backward:
            engine.backward(batches)
        with OperatorRecorder() as step:
            engine.step(1e-3)
    return RecordedUpdate(backward.calls, backward.waits, step.calls)


@pytest.mark.parametrize("model", ["llama", "gpt2"])
def test_an_update_takes_the_fused_paths_and_never_waits_for_the_device(model):
    job = layout(tp=2, pp=2, cp=2, sequence_parallel=True, precision="bf16")

    for update in spawn(8, _record_update, job, model):
        assert update.backward_waits == []
        assert update.backward_calls[FUSED_ATTENTION] > 0
        assert update.backward_calls["_softmax"] == 0
        assert update.backward_calls["_safe_softmax"] == 0
        assert update.step_calls["_fused_adamw_"] > 0
        # The step reads one number from the device, which is the gradient norm.
        assert update.step_calls["_local_scalar_dense"] == 1


@pytest.mark.parametrize(
    ("memory", "recomputed_mlps", "recomputed_attentions"),
    [
        ({}, [0, 0], [0, 0]),
        ({"recompute": "selective"}, [3, 2], [0, 0]),
        ({"recompute": "full"}, [3, 2], [3, 2]),
        ({"recompute": "full", "recompute_layers": 1}, [1, 1], [1, 1]),
    ],
)
def test_recompute_redoes_what_it_says_on_each_stage(memory, recomputed_mlps, recomputed_attentions):
    blocks_per_stage = [3, 2]

    updates = spawn(2, _record_update, layout(pp=2, micro=8, **memory), "llama")

    for stage, blocks in enumerate(blocks_per_stage):
        calls = updates[stage].backward_calls
        # The CPU's SwiGLU computes one more SiLU in each backward pass.
        mlp_forwards = calls["silu"] - calls["silu_backward"]
        assert mlp_forwards == blocks + recomputed_mlps[stage]
        assert calls[FUSED_ATTENTION] == blocks + recomputed_attentions[stage]


class ElementCounts(NamedTuple):
    #: The elements of the rank's weights, before data parallelism shards their masters.
    local: int
    #: The elements of the master weights that the rank updates.
    owned: int
    #: The elements of all the tensors that were allocated while the engine started.
    allocated: int


def _count_elements_at_start(rank_info, job, config, weights):
    with OperatorRecorder() as recorder, started(rank_info, job, config, weights) as (_, _, engine):
        local = sum(entry.tensor.numel() for entry in engine.layout.tensors.values())
        owned = sum(piece.view.numel() for piece in engine.pieces("weight"))
    allocated = sum(output.elements for output in recorder.outputs if output.operator in ALLOCATING_OPERATORS)
    return ElementCounts(local, owned, allocated)


def test_a_rank_allocates_and_reads_only_its_shards(tmp_path):
    config = CONFIGS["llama"] | {"num_hidden_layers": 4, "vocab_size": 512, "hidden_size": 64, "intermediate_size": 256}
    model = stock_model(config)
    model.save_pretrained(tmp_path, max_shard_size="200KB")
    job = layout(dp=2, tp=2, pp=2, bucket_elements=10**6)

    for counts in spawn(8, _count_elements_at_start, job, config, tmp_path):
        assert counts.local == pytest.approx(model.num_parameters() / 4, rel=0.01)
        assert counts.owned == pytest.approx(model.num_parameters() / 8, rel=0.02)
        # The rank allocates the weights, the flat buffer that they then move to, and their gradients.
        assert counts.allocated <= 3.05 * counts.local


def _count_overlapped_collectives(rank_info, job):
    """Count by name the bucket collectives of the second update that start between its first and last product."""
    from megatron.core.distributed.param_and_grad_buffer import _ParamAndGradBucketGroup

    recorder = OperatorRecorder()
    # For each collective, its name and the number of matrix products before it.
    starts = []

    def record_start(method, *args, **kwargs):
        starts.append((method.__name__, recorder.calls["mm"]))
        return method(*args, **kwargs)

    wrap(_ParamAndGradBucketGroup, "start_grad_sync", record_start)
    wrap(_ParamAndGradBucketGroup, "start_param_sync", record_start)

    with started(rank_info, job, "llama") as (family, _, engine):
        for step in (1, 2):
            starts.clear()
            with OperatorRecorder() as recorder:
                engine.backward(build_micro_batches(job, family, samples_for("llama"), engine.dp_rank, step))
            engine.step(1e-3)

    all_products = recorder.calls["mm"]
    return collections.Counter(name for name, products in starts if 0 < products < all_products)


def test_gradient_reduce_and_parameter_gather_overlap_with_compute():
    by_default = spawn(2, _count_overlapped_collectives, layout(dp=2))[0]
    assert by_default["start_grad_sync"] > 1
    assert by_default["start_param_sync"] > 1

    without_overlap = layout(dp=2, overlap_grad_reduce=False, overlap_param_gather=False)
    assert spawn(2, _count_overlapped_collectives, without_overlap)[0] == {}


def test_random_weights_are_the_same_in_every_layout():
    samples = samples_for("gpt2")
    sharded_job = layout(micro=2, dp=2, tp=2, pp=2, precision="bf16")

    unsharded = run_trace(layout(micro=2), "gpt2", samples).weights[0]
    sharded = run_trace(sharded_job, "gpt2", samples).weights[0]

    assert unsharded.keys() == sharded.keys()
    for name, weight in unsharded.items():
        assert np.array_equal(weight, sharded[name]), name


@pytest.mark.parametrize("zero", [0, 1])
def test_bf16_accumulates_updates_too_small_for_it_in_fp32_masters(pretrained, zero):
    # Adam's first update moves each weight by the learning rate. This one is 1/400 of a bf16 step.
    lr = 1e-5
    job = layout(dp=2, precision="bf16", zero=zero).with_values(optimizer={"lr": lr})

    trace = run_trace(job, "llama", samples_for("llama"), pretrained("llama"))

    before = trace.weights[0]["model.norm.weight"]
    after = trace.weights[1]["model.norm.weight"]
    assert np.abs(after - before) == pytest.approx(lr, rel=0.05)


def test_fp16_skips_an_overflow_on_every_rank_and_halves_the_scale(pretrained):
    job = layout(tp=2, pp=2, precision="fp16").with_values(train={"loss_scale": 2.0**40})

    trace = run_trace(job, "llama", samples_for("llama"), pretrained("llama"))

    assert [step.grad_norm for step in trace.steps] == [None, None, None]
    assert [step.loss_scale for step in trace.steps] == [2.0**40, 2.0**39, 2.0**38]
    assert np.isfinite(trace.losses).all()
    for name, weight in trace.weights[0].items():
        assert np.array_equal(weight, trace.weights[-1][name]), name


def test_fp16_doubles_the_scale_after_a_window_without_overflows():
    job = layout(precision="fp16").with_values(train={"loss_scale": 8.0, "loss_scale_window": 2})

    trace = run_trace(job, "llama", samples_for("llama"))

    assert [step.loss_scale for step in trace.steps] == [8, 8, 16]
