import json
import math
from pathlib import Path

import pytest

from tests.checkpoint.runs import train
from tests.jobs import write_job


def log(name, steps=range(1, 6), factor=1.0, norm=1.0, **at_step_3):
    lines = [{"step": s, "loss": factor * 9 / s, "grad_norm": norm} | (at_step_3 if s == 3 else {}) for s in steps]
    Path(name).write_text("".join(json.dumps(line) + "\n" for line in lines))
    return name


def test_logs_are_aligned_by_step_and_pass_at_one_percent(xb):
    result = xb("compare", log("a"), log("b", range(3, 9), factor=1.01))
    assert result.status == 0
    assert "|B - A| / |A| at most 0.02" in result.out
    assert "only 3 of 8 updates in common" in result.out
    assert "loss, 3 in common" in result.out
    assert "gradients of single layers were not compared" in result.out
    assert xb("compare", "a", "b", "--tolerance", 0.005).status == 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"factor": 1.03}, "the loss departs at update 1, by 3.00%"),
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
    result = xb("compare", log("a"), log("b", **options))
    assert (result.status, cause in result.out) == (1, True), result.out


@pytest.mark.parametrize("options", [{"steps": ()}, {"loss": math.nan}])
def test_a_bad_run_does_not_even_agree_with_itself(xb, options):
    assert xb("compare", log("a", **options), "a").status == 1


def test_what_is_no_log_is_bad_input(xb):
    Path("b").write_text('{"step": 1, "loss": 1}\nloss 2.5\n')
    for other, message in (("b", "b:2: expected an object"), ("c", "No such file"), (log("d", loss="3"), "a number")):
        result = xb("compare", log("a"), other)
        assert (result.status, message in result.err) == (2, True)


def test_fp32_runs_are_held_tighter(xb):
    write_job()
    train(xb, output="one")
    train(xb, "parallel.engine=mesh", devices=2, output="two")
    train(xb, "optimizer.lr=0.011", output="faster")
    result = xb("compare", "one", "two")
    assert (result.status, "Tolerances for fp32: |B - A| / |A| at most 0.001" in result.out) == (0, True)
    assert xb("compare", "one", "faster").status == 1
