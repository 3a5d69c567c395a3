"""What every engine does with its state, besides computing the right numbers."""

import math

import numpy as np
import pytest
from torch.utils import cpp_extension

from tests.harness import run_trace, spawn, started
from tests.jobs import layout
from tests.reference import samples_for, stock_model
from xbackend.engines.loss_scale import LossScale
from xbackend.engines.partition import balance_units
from xbackend.training.batches import micro_batches

OTHERS = [
    {"engine": "deepspeed", "dp": 2, "zero": 2},
    {"engine": "deepspeed", "dp": 2, "zero": 3, "offload_optimizer": True},
    {"engine": "deepspeed", "pp": 2},
    {"engine": "mesh", "dp": 2},
]


def _overflow_then_update(rank_info, job):
    with started(rank_info, job, "gpt2") as (family, _, engine):
        batches, results = micro_batches(job, family, samples_for("gpt2"), engine.dp_rank, 1), []
        for scale in (1024, 2.0**40, 1024):
            engine.loss_scale = LossScale(scale)
            loss = float(engine.backward(batches))
            results.append((loss, engine.step(1e-2 * (scale > 1024)).grad_norm, engine.optimizer_steps))
    return results


@pytest.mark.parametrize("options", OTHERS, ids=str)
def test_an_overflow_is_skipped_and_leaves_no_trace(options):
    before, skipped, after = spawn(2, _overflow_then_update, layout(micro=2, precision="fp16", **options))[0]
    assert math.isfinite(before[1])
    assert skipped[1:] == (None, 1)
    assert after == (*before[:2], 2)


def test_random_weights_are_the_same_under_every_engine():
    first, *others = (
        run_trace(layout(micro=4, lora={}, **options).with_values(train={"steps": 1}), "gpt2", samples_for("gpt2"))
        for options in ({}, {"engine": "deepspeed", "dp": 2, "zero": 3}, {"engine": "mesh", "tp": 2})
    )
    for other in others:
        assert all(np.array_equal(other.weights[0][name], weight) for name, weight in first.weights[0].items())


def _owned(rank_info, job):
    cpp_extension.load = lambda *args, **kwargs: pytest.fail("it compiles an operator")
    with started(rank_info, job, "llama") as (_, _, engine):
        return [sum(piece.view.numel() for piece in engine.pieces(kind)) for kind in ("weight", "exp_avg")]


@pytest.mark.parametrize("engine", ["deepspeed", "mesh"])
def test_stage_3_gives_each_of_four_ranks_a_quarter_and_compiles_nothing(engine):
    quarter = stock_model("llama").num_parameters() / 4
    for owned in spawn(4, _owned, layout(engine=engine, dp=4, zero=3)):
        assert owned == pytest.approx([quarter] * 2, rel=0.03)


@pytest.mark.parametrize(
    ("sizes", "stages", "ends"),
    [
        ([4, 1, 1, 1, 1, 1, 1, 0], 2, [2, 8]),
        ([0, 1, 1, 1, 1, 1, 1, 2], 2, [5, 8]),
        ([9, 1, 1, 1, 9], 3, [2, 3, 5]),
        ([9, 1, 1, 1, 1, 1, 1, 0], 3, [2, 4, 8]),
    ],
)
def test_stages_split_by_parameters_are_even_and_each_has_a_block(sizes, stages, ends):
    assert [run.stop for run in balance_units(sizes, stages)] == ends
