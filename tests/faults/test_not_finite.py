import functools
import math
import os
import re

import pytest
import torch

from tests.checkpoint.runs import assert_identical, steps_saved, stored, train
from tests.faults.injected import events, history
from tests.harness import run_trace, wrap
from tests.jobs import SEQ_LEN, column, exhaustive, layout, write_job
from tests.reference import assert_parity, samples_for
from xbackend.engines.base import Engine
from xbackend.engines.stage import Stage
from xbackend.training.loop import Trainer


def _poison(what, steps):
    """Rank 1's second micro-batch."""
    now = {}

    def update(original, trainer, end, *rest):
        now.update(step=end.step, calls=0)
        return original(trainer, end, *rest)

    def forward(original, stage, *given):
        output = original(stage, *given)
        now["calls"] += 1
        if os.environ["LOCAL_RANK"] != "1" or now["step"] not in steps or now["calls"] != 2:
            return output
        if what != "gradient":
            stage.losses[-1] = stage.losses[-1] * math.nan
        return output if what == "loss" else output * math.nan

    wrap(Trainer, "_update", update)
    wrap(Stage, "forward", forward)


def poisoned(what, *steps):
    return functools.partial(_poison, what, steps)


@pytest.mark.parametrize(
    ("parallel", "what", "samples"),
    [
        ({"engine": "megatron"}, "both", "not finite for sample 7 "),
        ({"engine": "deepspeed", "pp": 2}, "loss", "not finite for sample 5 "),
        ({"engine": "mesh", "zero": 3}, "gradient", "had samples 4 .*, 7 "),
        exhaustive({"engine": "megatron", "pp": 2}, "both", "not finite for sample 5 "),
        exhaustive({"engine": "megatron", "tp": 2}, "gradient", "had samples 4 .*, 7 "),
        exhaustive({"engine": "deepspeed", "zero": 2}, "both", "not finite for sample 7 "),
        exhaustive({"engine": "deepspeed", "zero": 3}, "both", "not finite for sample 7 "),
        exhaustive({"engine": "mesh", "pp": 2}, "both", "not finite for sample 5 "),
    ],
)
def test_a_nan_on_one_rank_stops_or_is_skipped_on_all_and_reaches_no_checkpoint(xb, parallel, what, samples):
    cluster = {"devices_per_node": 2, "max_restarts": 1}
    write_job(parallel=parallel, checkpoint={"every_steps": 1}, ema={}, cluster=cluster)
    error = train(xb, fault=poisoned(what, 2), status=1).err
    assert re.search(rf"update 2 is not finite \(.*nan.*{samples}\(builtin:rehearsal at token \d+\)", error), error
    assert (steps_saved(), history()) == ([1], [("start", 0), ("failure", 1)])

    train(xb, "train.skip_nonfinite=1", fault=poisoned(what, 2))
    assert history()[2:] == [("start", 1), ("skip", 2), ("finish", 3)] and re.search(samples, events()[3]["message"])
    assert (column("loss")[1] is None, column("grad_norm")[1]) == (what != "gradient", None)
    assert_identical(stored(step=2), stored(step=1))
    assert all(tensor.isfinite().all() for tensor in stored(step=3).values())
    assert math.isfinite(column("loss")[2] + column("grad_norm")[2])


def test_only_so_many_in_a_row_are_skipped(xb):
    write_job(train={"steps": 7, "skip_nonfinite": 1}, cluster={"devices_per_node": 2})
    error = train(xb, fault=poisoned("both", 1, 3, 4), status=1).err
    assert "update 4 is not finite" in error and "number 2 in a row" in error
    assert [step for kind, step in history() if kind == "skip"] == [1, 3]


def optimizer_gone_wrong():
    def step(original, engine, lr):
        result = original(engine, lr)
        if engine.optimizer_steps == 2:
            with torch.no_grad():
                next(engine.pieces("weight")).view.fill_(math.inf)
        return result

    wrap(Engine, "step", step)


def test_weights_that_finite_gradients_have_spoilt_displace_no_checkpoint(xb):
    write_job(train={"steps": 2}, checkpoint={"every_steps": 1, "keep": 1})
    assert "weight is not finite" in train(xb, fault=optimizer_gone_wrong, status=1).err
    assert steps_saved() == [1]


@pytest.mark.parametrize(
    "parallel", [{"cp": 2, "dp": 2}, {"engine": "deepspeed", "dp": 2}, {"engine": "mesh", "dp": 2}]
)
def test_a_rank_whose_tokens_are_all_masked_gives_the_one_process_gradients(parallel):
    """The second replica has no label at all, nor has the second half of any sequence, nor one micro-batch."""
    samples = samples_for("llama")
    for index, sample in enumerate(samples):
        sample["labels"][0 if index % 8 >= 4 else SEQ_LEN // 4 :] = -100
    assert_parity("llama", samples, run_trace(layout(**parallel), "llama", samples))
