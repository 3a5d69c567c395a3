"""`xb train` from a job file to its folder."""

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
from xbackend.job.file import example_names
from xbackend.training import agreement

KEYS = {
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
    def run(*options, status=0, **tables):
        result = xb("train", write_job(**tables), *options, *["--platform", "cpu"] * ("--platform" not in options))
        assert result.status == status, result.err
        return result

    return run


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
    windows = [tokens[index * SEQ_LEN : (index + 1) * SEQ_LEN + 1] for index in range(60)]
    samples = [{"tokens": window[:-1], "labels": window[1:]} for window in windows]
    batches = [[samples[(4 * step + i) % 50] for i in range(4)] for step in range(20)]
    rates = [0.01 * min(step / 4, (20 - step) / 16) for step in range(20)]
    for step, (line, (loss, norm)) in enumerate(zip(read_metrics(), plain_loop(model, batches, rates), strict=True), 1):
        held_out = {"eval_loss": samples[50:57]} if step in (15, 20) else {}
        held_out |= {"test_loss": samples[57:]} if step == 20 else {}
        expected = {"step": step, "loss": loss, "grad_norm": norm, "lr": rates[step - 1]}
        expected |= {key: mean_loss(model, part).item() for key, part in held_out.items()}
        assert line.keys() == KEYS | held_out.keys()
        assert {key: line[key] for key in expected} == pytest.approx(expected, rel=1e-4)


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
    result = train("--platform", platform, "--emulate", "--devices", 2, "--output", "emulated", backend=intents)
    assert column("loss", "emulated") == pytest.approx(column("loss"), rel=1e-5)
    assert ("from 162 to 160" in result.err) == (platform == "ascend")


def test_the_folder_has_metrics_curves_and_a_job_that_runs_again(train, xb):
    train(data={"split": [9, 1]})
    first = read_metrics()
    assert first[0]["tokens_per_second"] == pytest.approx(4 * SEQ_LEN / first[0]["step_seconds"])
    assert first[0]["peak_memory_bytes"] > 10**7
    curves = EventAccumulator("run/tensorboard").Reload()
    assert [(point.step, point.value) for point in curves.Scalars("loss")] == list(enumerate(column("loss"), 1))
    assert [point.step for point in curves.Scalars("eval_loss")] == [3]

    Path("run/notes.txt").write_text("mine")
    assert xb("train", "run/job.resolved.toml", "--platform", "cpu", "--set", "checkpoint.resume=false").status == 0
    assert column("loss") == [line["loss"] for line in first]
    assert read_metrics("run/earlier/1") == first
    assert Path("run/notes.txt").read_text() == "mine"


def test_epochs_are_rounded_up_to_whole_updates(train):
    write_with_megatron("corpus", [np.arange(10 * SEQ_LEN + 1)])
    train(data={"path": "corpus"}, train={"steps": None, "epochs": 1.5})
    assert column("step") == [1, 2, 3, 4]


def test_a_skipped_fp16_update_is_valid_json(train):
    train(train={"precision": "fp16", "loss_scale": 2.0**40, "steps": 1})
    line = json.loads(Path("run/metrics.jsonl").read_text(), parse_constant=pytest.fail)
    assert (line["grad_norm"], line["loss_scale"]) == (None, 2.0**40)


def test_a_run_that_diverges_stops(train):
    assert "is not finite" in train("--devices", 2, optimizer={"lr": 1e30}, status=1).err


def test_bad_data_that_one_rank_meets_later_ends_the_run_with_its_message(train):
    write_with_megatron("corpus", [[1] * (19 * SEQ_LEN + 3) + [999] + [1] * 99])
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
    assert message in train(status=2, **tables).err
    assert not Path("run").exists()


#: Another example has the same family or nearly.
ALIKE = ("cogvideox_i2v", "flux_lora", "llama_pretrain")


@pytest.mark.parametrize("example", [exhaustive(name) if name in ALIKE else name for name in example_names()])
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
    real = read_metrics()
    assert "holds a real run" in train("--rehearse", "--output", "run", status=2).err
    assert read_metrics() == real


def test_init_never_overwrites(xb):
    Path("xb.toml").write_text("mine")
    assert (xb("init").status, Path("xb.toml").read_text()) == (2, "mine")
    assert "Did you mean demo?" in xb("init", "dmeo").err


def other_data_on_rank_1():
    def check(original, plan, backend):
        setup = dataclasses.replace(plan.setup, data_digest=str(backend.rank))
        return original(dataclasses.replace(plan, setup=setup), backend)

    wrap(agreement, "_require_one_start", check)


def test_workers_that_found_different_data_do_not_start(train):
    with run_with_fault(other_data_on_rank_1):
        assert "different data" in train("--devices", 2, status=2).err
