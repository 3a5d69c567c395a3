"""The libraries' silent traps. Each layout here has parity, and loses it when its safeguard is taken away."""

import dataclasses

import numpy as np
import pytest
import torch

from tests.harness import run_trace, spawn, started, wrap
from tests.jobs import exhaustive, layout
from tests.reference import assert_parity, samples_for
from xbackend import family
from xbackend.engines import cross_entropy, sharding
from xbackend.engines import layout as rank_layout
from xbackend.engines.deepspeed import state as deepspeed_state
from xbackend.engines.megatron import context, engine, layers, optimizer
from xbackend.training.batches import micro_batches


def held_with(**fields):
    wrap(rank_layout, "Held", lambda make, *args, **stated: make(*args, **stated | fields))


def replicas_counted_in_the_norm():
    held_with(is_replica=False)


def padding_idx_dropped():
    wrap(layers, "Embedding", lambda make, rows, width, _, config: make(rows, width, None, config))


def padded_logits_counted():
    def chunk(original, logits, labels, vocabulary, scale):
        return original(logits, labels, dataclasses.replace(vocabulary, size=logits.shape[1]), scale)

    wrap(cross_entropy, "_chunk", chunk)


def fused_qkv_split_whole():
    wrap(
        sharding,
        "_shard_linear",
        lambda f, model, name, linear, *rest: f(model, name, dataclasses.replace(linear, parts=1), *rest),
    )


def partial_gradients_not_summed():
    held_with(summed_over_tp=False)


def second_stream_not_summed():
    layers.TensorSplit.share_gradient = lambda self, x: x


def norms_and_biases_decayed():
    wrap(optimizer, "get_megatron_optimizer", lambda f, config, chunks, _, **options: f(config, chunks, {}, **options))


def tied_gradients_not_added():
    held_with(tied_across_stages=False)


def partitions_not_published():
    deepspeed_state.FlatPartitions.publish_masters = lambda self: None


def sends_batched():
    wrap(engine, "TransformerConfig", lambda make, **options: make(**options | {"batch_p2p_comm": True}))


def loss_rescaled_by_megatron():
    wrap(engine, "TransformerConfig", lambda make, **options: make(**options | {"calculate_per_token_loss": False}))


def zigzag_order_not_undone():
    def own_part(batch, sequence, cp):
        def cut(tensor):
            chunks = tensor.tensor_split(2 * cp.size(), 1)
            return torch.cat([chunks[cp.rank()], chunks[-1 - cp.rank()]], 1)

        return {name: cut(tensor) if name in sequence else tensor for name, tensor in batch.items()}

    assert engine.own_part is context.own_part
    engine.own_part = own_part


def masters_not_published():
    optimizer.Optimizer.publish_masters = lambda self: None


SP = {"tp": 2, "sequence_parallel": True}
TRAPS = [
    (replicas_counted_in_the_norm, "llama", {"tp": 2}),
    (padding_idx_dropped, "llama", {"tp": 2}),
    (padded_logits_counted, "gpt2", {"tp": 2}),
    (fused_qkv_split_whole, "gpt2", {"tp": 2}),
    (partial_gradients_not_summed, "qwen3", {"tp": 2}),
    (partial_gradients_not_summed, "llama", SP),
    (second_stream_not_summed, "toy", SP),
    (norms_and_biases_decayed, "gpt2", {}),
    (replicas_counted_in_the_norm, "gpt2", {"pp": 2}),
    (tied_gradients_not_added, "gpt2", {"pp": 2, "dp": 2}),
    (partitions_not_published, "llama", {"engine": "deepspeed", "dp": 2}),
    (sends_batched, "llama", {"pp": 2, "virtual_stages": 2}),
    (loss_rescaled_by_megatron, "llama", {"cp": 2}),
    (zigzag_order_not_undone, "llama", {"cp": 2}),
    (masters_not_published, "llama", {"dp": 2, "overlap_param_gather": False}),
]


@pytest.mark.parametrize(("fault", "model", "options"), TRAPS, ids=lambda value: getattr(value, "__name__", str(value)))
def test_trap_is_avoided_and_would_be_caught(pretrained, fault, model, options):
    job, samples = layout(micro=2 if "pp" in options or model == "toy" else 4, **options), samples_for(model)
    assert_parity(model, samples, run_trace(job, model, samples, pretrained(model)))
    with pytest.raises(AssertionError):
        assert_parity(model, samples, run_trace(job, model, samples, pretrained(model), fault=fault))


def dropout_drifts_between_tp_ranks():
    rank_layout.DropoutSeeds.enter_unit = lambda self, *_: self._backend.seed(self._backend.rank)


def test_tp_ranks_drop_the_same_shared_activations(pretrained):
    job, samples = layout(tp=2, micro=2), samples_for("gpt2-dropout")
    with_dropout = run_trace(job, "gpt2-dropout", samples, pretrained("gpt2"))  # It holds replicas equal to the bit.
    assert with_dropout.losses[0] != pytest.approx(run_trace(job, "gpt2", samples, pretrained("gpt2")).losses[0], 1e-4)
    with pytest.raises(AssertionError, match="replicas of"):
        run_trace(job, "gpt2-dropout", samples, pretrained("gpt2"), fault=dropout_drifts_between_tp_ranks)


def _masks(rank_info, job):
    """What each rank's generator would draw in attention, and in the dropout after it, per micro-batch."""
    draws = {"attention": [], "residual": []}
    with started(rank_info, job, "gpt2-dropout") as (gpt2, backend, megatron):
        wrap(backend, "attention", lambda f, *a, **k: (draws["attention"].append(torch.rand(1).item()), f(*a, **k))[1])
        block = megatron.layout.model.transformer.h[0]
        block.attn.resid_dropout.register_forward_pre_hook(lambda *_: draws["residual"].append(torch.rand(1).item()))
        megatron.backward(micro_batches(job, gpt2, samples_for("gpt2"), megatron.dp_rank, 1))
    return draws


@pytest.mark.parametrize(
    ("options", "shared"), [({"tp": 2}, True), (SP, False), ({"cp": 2}, False), ({"dp": 2}, False)]
)
def test_ranks_with_different_activations_drop_differently(options, shared):
    job = layout(micro=2, **options)
    first, second = spawn(2, _masks, job)
    attention = first["attention"] + second["attention"]
    assert len(set(attention)) == len(attention) == 2 * 5 * job.micro_batches
    assert len({*first["residual"], *second["residual"]}) == job.micro_batches * (1 if shared else 2)


@pytest.mark.parametrize("mode", [exhaustive("full"), "selective"])
def test_recompute_repeats_the_dropout_masks(pretrained, mode):
    samples = samples_for("gpt2")
    kept, redone = (
        run_trace(layout(micro=2, recompute=recompute, **SP), "gpt2-dropout", samples, pretrained("gpt2"))
        for recompute in ("none", mode)
    )
    assert kept.losses == redone.losses
    assert all(np.array_equal(grad, redone.grads[-1][name]) for name, grad in kept.grads[-1].items())


def _after_an_update(rank_info, job):
    cuda = dict(vars(torch.cuda))
    with started(rank_info, job, "llama") as (llama, _, megatron):
        megatron.backward(micro_batches(job, llama, samples_for("llama"), megatron.dp_rank, 1))
        megatron.step(1e-3)
        names = {held.tensor.type() for held in megatron.layout.held.values()}
    patched = [name for name, value in cuda.items() if vars(torch.cuda)[name] is not value]
    return names, patched, dict(torch._dynamo.utils.counters["frames"])


def test_torch_is_left_unpatched_and_nothing_is_compiled():
    assert spawn(2, _after_an_update, layout(tp=2)) == [({"torch.FloatTensor"}, [], {})] * 2


def _strided_gradient(rank_info):
    with started(rank_info, layout(tp=2), "toy") as (_, _, megatron):
        x = torch.ones(2, 3, requires_grad=True)
        megatron.layout._split.sum_gradient(x).backward(torch.arange(6.0).view(3, 2).t())
    return x.grad.tolist()


def test_a_gradient_that_is_not_contiguous_is_summed_too():
    assert spawn(2, _strided_gradient) == [[[0, 4, 8], [2, 6, 10]]] * 2


def test_a_pattern_that_matches_nothing_is_an_error():
    assert family.matching("a.*.c", ["a.0.c", "a.0.b.c", "a.1.c.d"]) == ["a.0.c"]
    with pytest.raises(LookupError, match="renamed_proj"):
        family.matching("layers.*.renamed_proj", ["layers.0.q_proj"])
