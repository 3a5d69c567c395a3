"""How every engine keeps its state: skipped updates, random starts, and ZeRO 3's shards."""

import math
from typing import NamedTuple

import numpy as np
import pytest
from torch.utils import cpp_extension

from tests.harness import run_trace, spawn, started
from tests.jobs import layout
from tests.reference import samples_for, stock_model
from xbackend.engines.loss_scale import LossScale
from xbackend.training.batches import build_micro_batches

SAFE_SCALE = 1024
OVERFLOWING_SCALE = 2.0**40


class Update(NamedTuple):
    loss: float
    grad_norm: float | None
    optimizer_steps: int


def _overflow_between_two_idle_updates(rank_info, job):
    """Run one batch three times. Only the update that overflows has a learning rate, and so could move the weights."""
    with started(rank_info, job, "gpt2") as (family, _, engine):
        batches = build_micro_batches(job, family, samples_for("gpt2"), engine.dp_rank, 1)

        def update(scale, lr):
            engine.loss_scale = LossScale(scale)
            loss = float(engine.backward(batches))
            result = engine.step(lr)
            return Update(loss, result.grad_norm, engine.optimizer_steps)

        return [update(SAFE_SCALE, lr=0.0), update(OVERFLOWING_SCALE, lr=1e-2), update(SAFE_SCALE, lr=0.0)]


@pytest.mark.parametrize(
    "settings",
    [
        {"engine": "deepspeed", "dp": 2, "zero": 2},
        {"engine": "deepspeed", "dp": 2, "zero": 3, "offload_optimizer": True},
        {"engine": "deepspeed", "pp": 2},
        {"engine": "mesh", "dp": 2},
    ],
    ids=str,
)
def test_an_overflow_is_skipped_and_leaves_no_trace(settings):
    job = layout(micro=2, precision="fp16", **settings)

    before, skipped, after = spawn(2, _overflow_between_two_idle_updates, job)[0]

    assert math.isfinite(before.grad_norm)
    assert skipped.grad_norm is None
    assert skipped.optimizer_steps == 1
    assert after == Update(before.loss, before.grad_norm, optimizer_steps=2)


def test_random_weights_are_the_same_under_every_engine():
    def starting_weights(**settings):
        job = layout(micro=4, lora={}, **settings).with_values(train={"steps": 1})
        return run_trace(job, "gpt2", samples_for("gpt2")).weights[0]

    under_megatron = starting_weights()
    under_deepspeed = starting_weights(engine="deepspeed", dp=2, zero=3)
    under_mesh = starting_weights(engine="mesh", tp=2)

    for name, weight in under_megatron.items():
        assert np.array_equal(under_deepspeed[name], weight), name
        assert np.array_equal(under_mesh[name], weight), name


def _count_owned_elements(rank_info, job):
    """Count this rank's elements of the weights and of one moment. Fail if starting the engine compiles anything."""
    cpp_extension.load = lambda *args, **kwargs: pytest.fail("the engine compiles an operator")

    counts = {}
    with started(rank_info, job, "llama") as (_, _, engine):
        for kind in ("weight", "exp_avg"):
            counts[kind] = sum(piece.view.numel() for piece in engine.pieces(kind))
    return counts


@pytest.mark.parametrize("engine", ["deepspeed", "mesh"])
def test_zero_3_gives_each_of_four_ranks_a_quarter_and_compiles_nothing(engine):
    quarter = stock_model("llama").num_parameters() / 4

    for counts in spawn(4, _count_owned_elements, layout(engine=engine, dp=4, zero=3)):
        assert counts == pytest.approx({"weight": quarter, "exp_avg": quarter}, rel=0.03)
