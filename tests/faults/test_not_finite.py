"""Updates whose loss or gradients are not finite: all ranks stop or skip together, and no checkpoint is spoilt."""

import functools
import math
import os
import re
from types import SimpleNamespace

import pytest
import torch

from tests.checkpoint.runs import assert_identical, read_saved_tensors, steps_saved, train
from tests.faults.injected import read_event_history, read_events
from tests.harness import run_trace, wrap
from tests.jobs import SEQ_LEN, column, exhaustive, layout, write_job
from tests.reference import assert_parity, samples_for
from xbackend.engines.base import Engine, StepResult
from xbackend.engines.stage import Stage
from xbackend.errors import RunError
from xbackend.training.finite import NonFiniteGuard
from xbackend.training.loop import Trainer


def _inject_nan(what, steps):
    current_step = None
    forward_calls = 0

    def update(original, trainer, position, *args):
        nonlocal current_step, forward_calls
        current_step = position.step
        forward_calls = 0
        return original(trainer, position, *args)

    def forward(original, stage, *args):
        nonlocal forward_calls
        output = original(stage, *args)
        forward_calls += 1

        is_due = os.environ["LOCAL_RANK"] == "1" and current_step in steps and forward_calls == 2
        if is_due and what in ("loss", "both"):
            stage.losses[-1] = stage.losses[-1] * math.nan
        if is_due and what in ("gradient", "both"):
            output = output * math.nan
        return output

    wrap(Trainer, "_update", update)
    wrap(Stage, "forward", forward)


def make_nan_fault(what, *steps):
    """Return a `fault` for `train` that puts NaN into rank 1's second micro-batch of these updates.

    `what` is "loss", "gradient" or "both".
    """
    return functools.partial(_inject_nan, what, steps)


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
    error = train(xb, fault=make_nan_fault(what, 2), status=1).err
    assert re.search(rf"update 2 is not finite \(.*nan.*{samples}\(builtin:rehearsal at token \d+\)", error), error
    assert steps_saved() == [1]
    assert read_event_history() == [("start", 0), ("failure", 1)]

    train(xb, "train.skip_nonfinite=1", fault=make_nan_fault(what, 2))
    assert read_event_history()[2:] == [("start", 1), ("skip", 2), ("finish", 3)]
    assert re.search(samples, read_events()[3]["message"])
    has_loss = column("loss")[1] is not None
    assert has_loss == (what == "gradient")
    assert column("grad_norm")[1] is None
    assert_identical(read_saved_tensors(step=2), read_saved_tensors(step=1))
    assert all(tensor.isfinite().all() for tensor in read_saved_tensors(step=3).values())
    assert math.isfinite(column("loss")[2] + column("grad_norm")[2])


def test_skip_nonfinite_limits_consecutive_skips(xb):
    write_job(train={"steps": 7, "skip_nonfinite": 1}, cluster={"devices_per_node": 2})
    error = train(xb, fault=make_nan_fault("both", 1, 3, 4), status=1).err
    assert "update 4 is not finite" in error
    assert "number 2 in a row" in error
    assert [step for kind, step in read_event_history() if kind == "skip"] == [1, 3]


def make_a_weight_infinite_after_update_2():
    def step(original, engine, lr):
        result = original(engine, lr)
        if engine.optimizer_steps == 2:
            with torch.no_grad():
                next(engine.pieces("weight")).view.fill_(math.inf)
        return result

    wrap(Engine, "step", step)


def test_a_checkpoint_with_infinite_weights_does_not_replace_a_good_one(xb):
    write_job(train={"steps": 2}, checkpoint={"every_steps": 1, "keep": 1})
    assert "weight is not finite" in train(xb, fault=make_a_weight_infinite_after_update_2, status=1).err
    assert steps_saved() == [1]


@pytest.mark.parametrize(
    "parallel", [{"cp": 2, "dp": 2}, {"engine": "deepspeed", "dp": 2}, {"engine": "mesh", "dp": 2}]
)
def test_a_rank_whose_tokens_are_all_masked_gives_the_one_process_gradients(parallel):
    """The second replica has no label at all, nor has the second half of any sequence, nor one micro-batch."""
    samples = samples_for("llama")
    for index, sample in enumerate(samples):
        is_of_second_replica = index % 8 >= 4
        first_masked = 0 if is_of_second_replica else SEQ_LEN // 4
        sample["labels"][first_masked:] = -100

    trace = run_trace(layout(**parallel), "llama", samples)
    assert_parity("llama", samples, trace)


def test_a_gradient_norm_of_zero_is_not_reported_as_nan():
    settings = SimpleNamespace(micro_batch_size=1, skip_nonfinite=0, precision="fp32")
    job = SimpleNamespace(dp=1, micro_batches=1, global_batch_size=1, train=settings)
    guard = NonFiniteGuard(
        job,
        engine=SimpleNamespace(layout=SimpleNamespace(stages=[SimpleNamespace(losses=[])])),
        backend=SimpleNamespace(device="cpu", all_reduce=lambda tensor: tensor),
        dataset=SimpleNamespace(origin=lambda position: "a.txt"),
        on_skip=print,
    )

    with pytest.raises(RunError, match=r"loss inf, gradient norm 0\.0"):
        guard.check(step=1, first_sample=0, loss=math.inf, result=StepResult(grad_norm=0.0))
