"""Plans for models of the general family: mixed kinds of layers, refused axes, and models that cannot be traced."""

from pathlib import Path

import pytest

from tests.jobs import column, exhaustive
from tests.planner.jobs import FIXED, job_for
from xbackend.spec.registry import family_spec


def toy(model_type):
    """Return the `[model]` table of a tiny model. TOML has no null."""
    spec = family_spec("causal")
    config = spec.toy(spec.merge({}, {"model_type": model_type}), 2, 2)
    return {"config": {key: value for key, value in config.items() if value is not None}}


@pytest.mark.parametrize(
    ("model_type", "other_kind"),
    [("gemma3_text", "sliding_attention"), exhaustive("qwen3_5_text", "linear_attention")],
)
def test_each_kind_of_layer_has_its_own_cost(first_layout, model_type, other_kind):
    def compute_seconds(full_layers, other_layers):
        layer_types = ["full_attention"] * full_layers + [other_kind] * other_layers
        config = {"model_type": model_type, "num_hidden_layers": len(layer_types), "layer_types": layer_types}
        job = job_for({"config": config}, data={"seq_len": 16384})
        return first_layout(job, *FIXED)["seconds"]["compute"]

    one_of_each = compute_seconds(1, 1)
    full_layer = compute_seconds(2, 1) - one_of_each
    other_layer = compute_seconds(1, 2) - one_of_each
    assert full_layer != pytest.approx(other_layer, rel=0.05)
    assert compute_seconds(2, 3) == pytest.approx(one_of_each + full_layer + 2 * other_layer)


def test_dense_first_layers_make_a_lighter_first_stage(first_layout):
    job = job_for({"source": "deepseek-v3", "config": {"num_hidden_layers": 9}})
    first, second, _ = first_layout(job, *FIXED, "parallel.pp=3", "parallel.ep=1", "--devices", 3)["stages"]

    attention = 187_121_664
    embedding = 129280 * 7168
    assert first["weights"] == pytest.approx(2 * (embedding + 3 * (attention + 3 * 7168 * 18432)), rel=1e-3)
    assert second["weights"] == pytest.approx(2 * 3 * (attention + 257 * 3 * 7168 * 2048), rel=1e-3)


def test_the_search_leaves_out_the_axes_that_a_model_cannot_take(xb, plan):
    job = job_for(toy("qwen3_5_text"), data={"seq_len": 64}, cluster={"devices_per_node": 2})
    layouts = plan(job, "--all")["candidates"]
    assert {layout["cp"] for layout in layouts} == {1}
    assert {layout["pp"] for layout in layouts} == {1, 2}

    refused = xb("plan", job, "--set", "parallel.cp=2")
    assert refused.status == 2
    assert "cannot take parallel.cp" in refused.err


@pytest.mark.parametrize(
    ("model_type", "reason"),
    [("jetmoe", "JetMoeDecoderLayer does not run on meta tensors"), exhaustive("gemma3n_text", "its own forward")],
)
def test_a_model_that_cannot_be_traced_is_not_planned_but_trains(xb, model_type, reason):
    # On so small a device, `xb check` and `xb train` ask the planner whether the job fits.
    Path("tiny.toml").write_text('[tiny]\nlike = "cpu"\nmemory_gib = 0.0001\nreserved_gib = 0\n')
    job = job_for(
        toy(model_type),
        data={"path": "builtin:python-docs", "tokenizer": "bytes", "seq_len": 16},
        train={"steps": 1, "global_batch_size": 2, "micro_batch_size": "auto", "precision": "fp32"},
        cluster={"devices_per_node": 1, "hardware": "tiny.toml"},
    )

    planned = xb("plan", job)
    assert planned.status == 2
    assert "cannot estimate this model" in planned.err
    assert reason in planned.err

    checked = xb("check", job, "--platform", "cpu")
    assert checked.status == 0, checked.err
    assert "memory cannot be estimated" in checked.out + checked.err

    trained = xb("train", job, "--platform", "cpu", "--output", "run")
    assert trained.status == 0, trained.err
    assert 'the keys that are "auto" have their defaults' in trained.err
    assert len(column("loss")) == 1
