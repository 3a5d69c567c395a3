"""`xb train` from end to end: from a job file to the run's folder."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.data.test_indexed import write_with_megatron
from tests.harness import run_with_fault, wrap
from tests.jobs import SEQ_LEN, column, exhaustive, read_metrics, write_job
from tests.reference import mean_loss, plain_loop, scattered, stock_model
from xbackend.job.examples import example_names
from xbackend.training import agreement

#: The metrics that every update logs.
METRIC_KEYS = {
    "step",
    "loss",
    "grad_norm",
    "lr",
    "step_seconds",
    "samples_per_second",
    "tokens_per_second",
    "mfu",
    "peak_memory_bytes",
}


@pytest.fixture
def train(xb):
    """Return a function that writes a tiny job with `tables`, trains it, and asserts the command's exit status."""

    def run(*options, platform="cpu", status=0, **tables):
        job = write_job(**tables)
        result = xb("train", job, "--platform", platform, *options)
        assert result.status == status, result.err
        return result

    return run


def cut_into_samples(tokens, count):
    """Return the first `count` samples of a token stream. Each sample's labels are its tokens, shifted by one."""
    samples = []
    for index in range(count):
        start = index * SEQ_LEN
        window = tokens[start : start + SEQ_LEN + 1]
        samples.append({"tokens": window[:-1], "labels": window[1:]})
    return samples


@pytest.mark.parametrize(
    ("name", "parallel", "devices"), [exhaustive("gpt2", {"tp": 2}, 4), ("llama", {"pp": 2, "cp": 2}, 8)]
)
def test_twenty_updates_and_their_evaluations_are_the_plain_loops(train, name, parallel, devices):
    model = scattered(stock_model(name))
    model.save_pretrained("model")
    tokens = np.random.default_rng(0).integers(67, size=60 * SEQ_LEN + 5)
    write_with_megatron("corpus", np.array_split(tokens, 7))

    train(
        "--devices",
        devices,
        model={"source": "model", "config": None},
        data={"path": "corpus", "shuffle": False, "split": [50, 7, 3]},
        train={"steps": 20},
        schedule={"kind": "linear", "warmup_steps": 4},
        eval={"every_steps": 15},
        parallel=parallel,
    )

    samples = cut_into_samples(tokens, count=60)
    training_samples = samples[:50]
    validation_samples = samples[50:57]
    test_samples = samples[57:]

    # Twenty updates of four samples go into a second epoch.
    two_epochs = training_samples + training_samples
    batches = [two_epochs[4 * index : 4 * index + 4] for index in range(20)]
    # The rate rises for four updates, and then falls towards zero.
    rates = [0.01 * min(index / 4, (20 - index) / 16) for index in range(20)]

    # The plain loop is lazy, so `model` has the weights of the update at hand.
    updates = zip(read_metrics(), plain_loop(model, batches, rates), strict=True)
    for step, (logged, (loss, grad_norm)) in enumerate(updates, start=1):
        expected = {"step": step, "loss": loss, "grad_norm": grad_norm, "lr": rates[step - 1]}
        if step in (15, 20):
            expected["eval_loss"] = mean_loss(model, validation_samples).item()
        if step == 20:
            expected["test_loss"] = mean_loss(model, test_samples).item()

        assert logged.keys() == METRIC_KEYS | expected.keys()
        compared = {key: logged[key] for key in expected}
        assert compared == pytest.approx(expected, rel=1e-4)


def test_shuffled_data_and_random_weights_depend_on_the_seed_alone(train):
    train()
    train("--devices", 4, "--output", "other", train={"steps": 5, "micro_batch_size": 2}, parallel={"pp": 2})
    train("--output", "reseeded", train={"seed": 1})

    for key in ("loss", "grad_norm"):
        assert column(key, "other")[:3] == pytest.approx(column(key), rel=1e-4)
        assert column(key, "reseeded") != pytest.approx(column(key), rel=1e-3)


@pytest.mark.parametrize("platform", ["cuda", "ascend"])
def test_emulation_trains_as_the_cpu_does(train, platform):
    intents = {"interface": "bond0", "rdma_traffic_class": 162, "tf32": True, "deterministic": True}
    train()

    result = train("--emulate", "--devices", 2, "--output", "emulated", platform=platform, backend=intents)

    assert column("loss", "emulated") == pytest.approx(column("loss"), rel=1e-5)
    # Only Ascend rounds the traffic class, and it says so.
    assert ("from 162 to 160" in result.err) == (platform == "ascend")


def test_the_folder_has_metrics_curves_and_a_job_that_runs_again(train, xb):
    train(data={"split": [9, 1]})
    first_run = read_metrics()
    first_update = first_run[0]
    assert first_update["tokens_per_second"] == pytest.approx(4 * SEQ_LEN / first_update["step_seconds"])
    assert first_update["peak_memory_bytes"] > 10**7

    curves = EventAccumulator("run/tensorboard").Reload()
    loss_points = [(point.step, point.value) for point in curves.Scalars("loss")]
    assert loss_points == list(enumerate(column("loss"), start=1))
    assert [point.step for point in curves.Scalars("eval_loss")] == [3]

    Path("run/notes.txt").write_text("mine")
    again = xb("train", "run/job.resolved.toml", "--platform", "cpu", "--set", "checkpoint.resume=false")
    assert again.status == 0
    assert column("loss") == [update["loss"] for update in first_run]
    assert read_metrics("run/earlier/1") == first_run
    assert Path("run/notes.txt").read_text() == "mine"


def test_epochs_are_rounded_up_to_whole_updates(train):
    write_with_megatron("corpus", [np.arange(10 * SEQ_LEN + 1)])
    train(data={"path": "corpus"}, train={"steps": None, "epochs": 1.5})
    assert column("step") == [1, 2, 3, 4]


def test_a_skipped_fp16_update_is_valid_json(train):
    train(train={"precision": "fp16", "loss_scale": 2.0**40, "steps": 1})

    # Python would accept NaN and Infinity, which JSON does not have.
    logged = json.loads(Path("run/metrics.jsonl").read_text(), parse_constant=pytest.fail)
    assert logged["grad_norm"] is None
    assert logged["loss_scale"] == 2.0**40


def test_a_run_that_diverges_stops(train):
    result = train("--devices", 2, optimizer={"lr": 1e30}, status=1)
    assert "is not finite" in result.err


def test_bad_data_that_one_rank_meets_later_ends_the_run_with_its_message(train):
    # The token that is outside the vocabulary lies in sample 19, which belongs to update 5.
    bad_position = 19 * SEQ_LEN + 3
    tokens = [1] * (bad_position + 100)
    tokens[bad_position] = 999
    write_with_megatron("corpus", [tokens])

    result = train("--devices", 2, data={"path": "corpus", "shuffle": False}, train={"steps": 6}, status=2)

    assert "token 307 is 999" in result.err
    assert "Traceback" not in result.err
    assert column("step") == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"data": {"path": None}}, "the job has no data"),
        ({"data": {"path": "nowhere"}}, "there is no"),
        ({"model": {"source": "./nowhere"}}, "model.source: there is no"),
        ({"model": {"source": "."}}, "has no config.json"),
        ({"cluster": {"nodes": 2}}, "xb render"),
        ({"output": {"dir": "job.toml/run"}}, "cannot make the folder"),
    ],
)
def test_bad_input_starts_nothing(train, tables, message):
    result = train(status=2, **tables)

    assert message in result.err
    assert not Path("run").exists()


#: These examples run only in the exhaustive suite, since another example has the same family or nearly the same.
SIMILAR_EXAMPLES = ("chat_lora", "cogvideox_i2v", "dpo", "flux_lora", "llama_pretrain")
EXAMPLES = [exhaustive(name) if name in SIMILAR_EXAMPLES else name for name in example_names()]


@pytest.mark.parametrize("example", EXAMPLES)
def test_every_example_initialises_renders_and_rehearses(xb, tmp_path, example):
    assert xb("init", example).status == 0
    assert xb("render", "--platform", "ascend").status == 0

    result = xb("train", "--rehearse", "--platform", "cpu")
    assert result.status == 0, result.err
    (folder,) = tmp_path.glob("xb-rehearsal-*")
    assert column("step", folder) == [1, 2, 3]
    assert not Path("runs").exists()


def test_rehearsals_agree_across_layouts_and_leave_a_real_run_alone(train):
    tables = {
        "model": {"source": "llama-7b", "config": None},
        "data": {"path": "absent"},
        "train": {"micro_batch_size": 2},
    }
    train("--rehearse", "--output", "one", **tables)
    train("--rehearse", "--output", "four", parallel={"tp": 2, "pp": 2}, **tables)
    assert column("grad_norm", "four") == pytest.approx(column("grad_norm", "one"), rel=1e-4)

    train()
    real_metrics = read_metrics()
    refused = train("--rehearse", "--output", "run", status=2)
    assert "holds a real run" in refused.err
    assert read_metrics() == real_metrics


def test_init_never_overwrites(xb):
    Path("xb.toml").write_text("mine")

    assert xb("init").status == 2
    assert Path("xb.toml").read_text() == "mine"
    assert "Did you mean demo?" in xb("init", "dmeo").err


def give_each_rank_another_data_digest():
    """Inject a fault into a worker: when the ranks compare their starting points, each seems to have other data."""

    def check(original, plan, backend):
        setup = dataclasses.replace(plan.setup, data_digest=str(backend.rank))
        return original(dataclasses.replace(plan, setup=setup), backend)

    wrap(agreement, "_require_one_start", check)


def test_workers_that_found_different_data_do_not_start(train):
    with run_with_fault(give_each_rank_another_data_digest):
        result = train("--devices", 2, status=2)

    assert "different data" in result.err
