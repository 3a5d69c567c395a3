"""Each safeguard against a silent error in a library is needed, and the parity check would notice its absence.

Every case trains twice: normally, which must match the reference, and with an injected fault that removes one
safeguard, which must not. An injected fault is a function that every rank calls before it builds the engine.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
import pytest
import torch

from tests.harness import run_trace, spawn, started, wrap
from tests.jobs import CONFIGS, exhaustive, layout
from tests.reference import assert_parity, samples_for
from xbackend.engines import allocation, cross_entropy, dropout, sharding
from xbackend.engines.deepspeed import state as deepspeed_state
from xbackend.engines.megatron import context_parallel
from xbackend.engines.megatron import engine as megatron_engine
from xbackend.engines.megatron import layers as megatron_layers
from xbackend.engines.megatron import optimizer as megatron_optimizer
from xbackend.sharding_plan import names_matching
from xbackend.training.batches import build_micro_batches

SEQUENCE_PARALLEL = {"tp": 2, "sequence_parallel": True}


def override_keywords(module, name, **overrides):
    """Make every call of `module.name` use these keyword arguments."""

    def call(original, *args, **kwargs):
        return original(*args, **(kwargs | overrides))

    wrap(module, name, call)


def replicas_counted_in_the_norm():
    override_keywords(allocation, "LocalTensor", is_replica=False)


def padding_idx_dropped():
    override_keywords(megatron_layers, "Embedding", padding_idx=None)


def padded_logits_counted():
    def compute_token_losses(original, logits, labels, vocabulary, gradient_scale):
        with_padding = dataclasses.replace(vocabulary, size=logits.shape[1])
        return original(logits, labels, with_padding, gradient_scale)

    wrap(cross_entropy, "_compute_token_losses", compute_token_losses)


def fused_qkv_sharded_as_one_matrix():
    def shard_linear(original, sharder, name, rule, **options):
        return original(sharder, name, dataclasses.replace(rule, parts=1), **options)

    wrap(sharding._LayerSharder, "shard_linear", shard_linear)


def partial_gradients_not_summed():
    override_keywords(allocation, "LocalTensor", summed_over_tp=False)


def replicated_streams_gradient_not_divided():
    megatron_layers.MegatronTensorParallel.divide_gradient = lambda self, x: x


def norms_and_biases_decayed():
    def without_overrides(original, config, chunks, overrides, **options):
        return original(config, chunks, {}, **options)

    wrap(megatron_optimizer, "get_megatron_optimizer", without_overrides)


def tied_gradients_not_added():
    override_keywords(allocation, "LocalTensor", tied_across_stages=False)


def deepspeed_masters_not_copied_to_the_model():
    deepspeed_state.Zero1And2State.copy_masters_to_model = lambda self: None


def megatron_masters_not_copied_to_the_model():
    megatron_optimizer.MegatronAdamW.copy_masters_to_model = lambda self: None


def sends_batched():
    override_keywords(megatron_engine, "TransformerConfig", batch_p2p_comm=True)


def loss_rescaled_by_megatron():
    override_keywords(megatron_engine, "TransformerConfig", calculate_per_token_loss=False)


def zigzag_order_not_undone():
    def shard_batch_in_zigzag(batch, sequence_keys, group):
        sharded = dict(batch)
        for name in batch.keys() & sequence_keys:
            chunks = batch[name].tensor_split(2 * group.size(), 1)
            sharded[name] = torch.cat([chunks[group.rank()], chunks[-1 - group.rank()]], 1)
        return sharded

    assert megatron_engine.shard_batch is context_parallel.shard_batch
    megatron_engine.shard_batch = shard_batch_in_zigzag


def format_case_id(value):
    return getattr(value, "__name__", str(value))


@pytest.mark.parametrize(
    ("fault", "model", "settings"),
    [
        (replicas_counted_in_the_norm, "llama", {"tp": 2}),
        (padding_idx_dropped, "llama", {"tp": 2}),
        (padded_logits_counted, "gpt2", {"tp": 2}),
        (fused_qkv_sharded_as_one_matrix, "gpt2", {"tp": 2}),
        (partial_gradients_not_summed, "qwen3", {"tp": 2}),
        (partial_gradients_not_summed, "llama", SEQUENCE_PARALLEL),
        (replicated_streams_gradient_not_divided, "toy", SEQUENCE_PARALLEL),
        (norms_and_biases_decayed, "gpt2", {}),
        (replicas_counted_in_the_norm, "gpt2", {"pp": 2}),
        (tied_gradients_not_added, "gpt2", {"pp": 2, "dp": 2}),
        (deepspeed_masters_not_copied_to_the_model, "llama", {"engine": "deepspeed", "dp": 2}),
        (sends_batched, "llama", {"pp": 2, "virtual_stages": 2}),
        (loss_rescaled_by_megatron, "llama", {"cp": 2}),
        (zigzag_order_not_undone, "llama", {"cp": 2}),
        (megatron_masters_not_copied_to_the_model, "llama", {"dp": 2, "overlap_param_gather": False}),
    ],
    ids=format_case_id,
)
def test_parity_holds_and_is_lost_without_the_safeguard(pretrained, fault, model, settings):
    # A pipeline needs several micro-batches, and the toy model's samples have equal shapes only in pairs.
    micro_batch_size = 2 if "pp" in settings or model == "toy" else 4
    job = layout(micro=micro_batch_size, **settings)
    samples = samples_for(model)

    assert_parity(model, samples, run_trace(job, model, samples, pretrained(model)))
    with pytest.raises(AssertionError):
        assert_parity(model, samples, run_trace(job, model, samples, pretrained(model), fault=fault))


def dropout_seeded_by_rank():
    def enter_unit(self, *arguments):
        self._backend.seed(self._backend.rank)

    dropout.DropoutSeeds.enter_unit = enter_unit


def test_tp_ranks_drop_the_same_shared_activations(pretrained):
    job = layout(tp=2, micro=2)
    samples = samples_for("gpt2-dropout")

    # run_trace asserts that the ranks' replicated weights and gradients are equal to the bit.
    with_dropout = run_trace(job, "gpt2-dropout", samples, pretrained("gpt2"))
    without_dropout = run_trace(job, "gpt2", samples, pretrained("gpt2"))

    assert with_dropout.losses[0] != pytest.approx(without_dropout.losses[0], rel=1e-4)
    with pytest.raises(AssertionError, match="replicas of"):
        run_trace(job, "gpt2-dropout", samples, pretrained("gpt2"), fault=dropout_seeded_by_rank)


class DropoutDraws(NamedTuple):
    """The numbers that a rank's generator would give at two places where GPT-2 has dropout."""

    #: One for each attention call.
    attention: list[float]
    #: One for each call of the dropout after the first block's attention.
    residual: list[float]


def _record_dropout_draws(rank_info, job):
    draws = DropoutDraws(attention=[], residual=[])

    def draw_in_attention(attention, *args, **kwargs):
        draws.attention.append(torch.rand(1).item())
        return attention(*args, **kwargs)

    def draw_in_residual_dropout(module, args):
        draws.residual.append(torch.rand(1).item())

    with started(rank_info, job, "gpt2-dropout") as (family, backend, engine):
        wrap(backend, "attention", draw_in_attention)
        first_block = engine.layout.model.transformer.h[0]
        first_block.attn.resid_dropout.register_forward_pre_hook(draw_in_residual_dropout)
        engine.backward(build_micro_batches(job, family, samples_for("gpt2"), engine.dp_rank, 1))
    return draws


@pytest.mark.parametrize(
    ("settings", "distinct_residual_masks"),
    [({"tp": 2}, 1), (SEQUENCE_PARALLEL, 2), ({"cp": 2}, 2), ({"dp": 2}, 2)],
)
def test_ranks_with_different_activations_drop_differently(settings, distinct_residual_masks):
    job = layout(micro=2, **settings)

    first, second = spawn(2, _record_dropout_draws, job)

    attention_draws = first.attention + second.attention
    assert len(attention_draws) == 2 * CONFIGS["gpt2"]["n_layer"] * job.micro_batches
    assert len(set(attention_draws)) == len(attention_draws)
    assert len({*first.residual, *second.residual}) == distinct_residual_masks * job.micro_batches


@pytest.mark.parametrize("mode", [exhaustive("full"), "selective"])
def test_recompute_repeats_the_dropout_masks(pretrained, mode):
    def train(recompute):
        job = layout(micro=2, recompute=recompute, **SEQUENCE_PARALLEL)
        return run_trace(job, "gpt2-dropout", samples_for("gpt2"), pretrained("gpt2"))

    plain = train("none")
    recomputed = train(mode)

    assert plain.losses == recomputed.losses
    for name, grad in plain.grads[-1].items():
        assert np.array_equal(grad, recomputed.grads[-1][name]), name


class TorchAfterUpdate(NamedTuple):
    #: What the weights' `type()` returns.
    type_names: set[str]
    #: The attributes of `torch.cuda` that have been replaced.
    patched_names: list[str]
    #: dynamo's counts of the frames that it has compiled.
    compiled_frames: dict[str, int]


def _inspect_torch_after_an_update(rank_info, job):
    cuda_before = dict(vars(torch.cuda))
    with started(rank_info, job, "llama") as (family, _, engine):
        engine.backward(build_micro_batches(job, family, samples_for("llama"), engine.dp_rank, 1))
        engine.step(1e-3)
        type_names = {local.tensor.type() for local in engine.layout.tensors.values()}

    patched_names = [name for name, value in cuda_before.items() if vars(torch.cuda)[name] is not value]
    return TorchAfterUpdate(type_names, patched_names, dict(torch._dynamo.utils.counters["frames"]))


def test_torch_is_left_unpatched_and_nothing_is_compiled():
    expected = TorchAfterUpdate(type_names={"torch.FloatTensor"}, patched_names=[], compiled_frames={})
    assert spawn(2, _inspect_torch_after_an_update, layout(tp=2)) == [expected, expected]


def _sum_a_strided_gradient(rank_info):
    with started(rank_info, layout(tp=2), "toy") as (_, _, engine):
        activations = torch.ones(2, 3, requires_grad=True)
        strided_gradient = torch.arange(6.0).view(3, 2).t()
        engine.layout.tensor_parallel.sum_gradient(activations).backward(strided_gradient)
    return activations.grad.tolist()


def test_a_gradient_that_is_not_contiguous_is_summed_too():
    doubled = [[0, 4, 8], [2, 6, 10]]
    assert spawn(2, _sum_a_strided_gradient) == [doubled, doubled]


def test_a_pattern_that_matches_nothing_is_an_error():
    assert names_matching("a.*.c", ["a.0.c", "a.0.b.c", "a.1.c.d"]) == ["a.0.c"]
    with pytest.raises(LookupError, match="renamed_proj"):
        names_matching("layers.*.renamed_proj", ["layers.0.q_proj"])
