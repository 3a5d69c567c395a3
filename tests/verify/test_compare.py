"""`xb compare` holds one run's metrics to another's."""

import json
import math
from pathlib import Path

import pytest

from tests.checkpoint.runs import train
from tests.jobs import write_job


def write_log(name, steps=range(1, 6), loss_factor=1.0, norm=1.0, **at_step_3):
    """Write a metrics file with a falling loss, and return its name. `at_step_3` overrides the metrics of step 3."""
    lines = []
    for step in steps:
        record = {"step": step, "loss": loss_factor * 9 / step, "grad_norm": norm}
        if step == 3:
            record.update(at_step_3)
        lines.append(json.dumps(record) + "\n")

    Path(name).write_text("".join(lines))
    return name


def test_logs_are_aligned_by_step_and_pass_at_one_percent(xb):
    write_log("a")
    write_log("b", steps=range(3, 9), loss_factor=1.01)

    result = xb("compare", "a", "b")

    assert result.status == 0
    assert "|B - A| / |A| at most 0.02" in result.out
    assert "only 3 of 8 updates in common" in result.out
    assert "loss, 3 in common" in result.out
    assert "gradients of single layers were not compared" in result.out
    assert xb("compare", "a", "b", "--tolerance", 0.005).status == 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"loss_factor": 1.03}, "the loss departs at update 1, by 3.00%"),
        ({"loss": 3.1}, "the loss departs at update 3"),
        ({"norm": 1.5}, "the gradient norms are 50.00% apart"),
        ({"steps": ()}, "b has no updates"),
        ({"steps": range(6, 9)}, "no update with a loss in common"),
        ({"loss": math.nan}, "b is not finite at update 3"),
        ({"loss": None}, "b is not finite at update 3"),
        ({"test_loss": math.nan}, "b is not finite at update 3"),
        ({"norm": None}, "b skipped every update"),
        ({"grad_norm": math.inf}, "b is not finite at update 3"),
    ],
    ids=str,
)
def test_runs_that_differ_or_prove_nothing_fail(xb, options, cause):
    write_log("a")
    write_log("b", **options)

    result = xb("compare", "a", "b")

    assert result.status == 1, result.out
    assert cause in result.out


@pytest.mark.parametrize("options", [{"steps": ()}, {"loss": math.nan}])
def test_a_bad_run_does_not_even_agree_with_itself(xb, options):
    write_log("a", **options)
    assert xb("compare", "a", "a").status == 1


@pytest.mark.parametrize(
    ("file", "message"),
    [("not-json", "not-json:2: expected an object"), ("missing", "No such file"), ("loss-is-text", "a number")],
)
def test_a_file_that_is_not_a_metrics_log_is_bad_input(xb, file, message):
    write_log("a")
    Path("not-json").write_text('{"step": 1, "loss": 1}\nloss 2.5\n')
    write_log("loss-is-text", loss="3")

    result = xb("compare", "a", file)

    assert result.status == 2
    assert message in result.err


def test_fp32_runs_are_held_tighter(xb):
    write_job()
    train(xb, output="one")
    train(xb, "parallel.engine=mesh", devices=2, output="two")
    train(xb, "optimizer.lr=0.011", output="faster")

    result = xb("compare", "one", "two")

    assert result.status == 0
    assert "Tolerances for fp32: |B - A| / |A| at most 0.001" in result.out
    assert xb("compare", "one", "faster").status == 1
