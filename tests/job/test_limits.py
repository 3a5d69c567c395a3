"""Sizes and nesting beyond their limits are refused before any work is done."""

import json
from pathlib import Path

import pytest

from tests.jobs import CONFIGS, column, write_job
from xbackend.job.file import parse_job

COMMANDS = (["check"], ["plan"], ["render", "--platform", "cuda"], ["train", "--platform", "cpu"])


def run_rejected_commands(xb, *arguments):
    """Run each command, require that it refuses before a run begins, and return what each one printed."""
    results = [xb(*command, *arguments) for command in COMMANDS]
    assert all(result.status in (1, 2) for result in results), results
    assert not Path("run").exists()
    return [result.out + result.err for result in results]


@pytest.mark.parametrize(
    "assignment",
    [
        "train.steps=1000000000000000000",
        "train.global_batch_size=1000000000000",
        "train.micro_batch_size=1000000000",
        "train.accumulation_steps=1000000000",
        "train.epochs=1e18",
        "train.max_minutes=1e300",
        f"train.seed={2**64}",
        "data.seq_len=1000000000000",
        "data.repeats=1000000000000",
        "data.resolutions=[512,1000000000]",
        "lora.rank=1000000000",
        "cluster.nodes=1000000000",
        "cluster.devices_per_node=1000000",
        "parallel.tp=1000000000000000003",
        "backend.threads=1000000",
        "optimizer.lr=1e300",
        "checkpoint.every_epochs=1e-320",
        f"eval.every_steps={10**30}",
        "model.config.num_hidden_layers=100000000",
        "model.config.hidden_size=1000000000000",
        "model.config.vocab_size=1000000000000",
        "model.config.vae.num_res_blocks=100000000",
    ],
)
def test_a_number_beyond_its_limit_is_refused(xb, assignment):
    key = assignment.partition("=")[0]
    for text in run_rejected_commands(xb, write_job(), "--set", assignment):
        assert f"{key} is " in text
        assert "its limit of" in text


def test_a_batch_that_is_too_large_only_as_a_product_is_refused(xb):
    write_job(train={"global_batch_size": None, "micro_batch_size": 4096, "accumulation_steps": 4096})
    assert all("its limit of" in text for text in run_rejected_commands(xb, "job.toml"))


@pytest.mark.parametrize(
    ("file", "config"),
    [
        ("config.json", CONFIGS["llama"] | {"num_hidden_layers": 10**8}),
        ("config.json", {"model_type": "gpt2", "n_positions": 10**12}),
        ("transformer/config.json", {"_class_name": "WanTransformer3DModel", "num_layers": 10**8}),
        ("transformer/config.json", {"_class_name": "FluxTransformer2DModel", "attention_head_dim": 10**9}),
    ],
)
def test_a_size_in_a_models_own_config_is_refused(xb, file, config):
    Path("model/transformer").mkdir(parents=True)
    Path("model", file).write_text(json.dumps(config))
    write_job(model={"source": "model", "config": None})
    assert all("its limit of" in text for text in run_rejected_commands(xb, "job.toml"))


def test_the_largest_real_jobs_are_within_the_limits():
    job = parse_job(
        "[train]\nsteps = 1_000_000_000\nglobal_batch_size = 65536\nseed = 18446744073709551615\n"
        "[data]\nseq_len = 10485760\n[cluster]\nnodes = 16384\n[eval]\nevery_steps = 9223372036854775807\n"
        "[model.config]\nnum_hidden_layers = 1000\nvocab_size = 1048576\nrope_theta = 75_000_000_000",
        "job.toml",
    )
    assert job.train.steps == 10**9


@pytest.mark.exhaustive
@pytest.mark.parametrize("length", [{"steps": 10**10}, {"steps": None, "epochs": 1e9}])
def test_a_job_at_the_limits_trains(xb, length):
    train = length | {"seed": 2**64 - 1, "max_minutes": 0.001}
    write_job(train=train, schedule={"kind": "cosine", "warmup_ratio": 0.1}, checkpoint={"every_epochs": 1e-9})
    result = xb("train", "job.toml", "--platform", "cpu")
    assert result.status == 75, result.err
    assert column("step") == [1]


@pytest.mark.exhaustive
@pytest.mark.parametrize("assignment", ["train.global_batch_size=1048576", "model.config.num_hidden_layers=2048"])
def test_a_job_at_the_limits_is_planned(xb, assignment):
    result = xb("plan", write_job(), "--set", assignment)
    assert result.status == 0, result.err


#: Lists that are nested beyond Python's own limit on recursion.
DEEP = "[" * 2000 + "]" * 2000


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"[data]\npath = {DEEP}", "nested more than"),
        (f"[model.config]\na = {'[' * 200}{']' * 200}", "nested more than"),
        (f"[model]\nconfig = {'{a=' * 2000}1{'}' * 2000}", "nested more than"),
        (f"[model.config]\n{'a.' * 2000}a = 1", "nested more than"),
        (f"[train]\nsteps = {'9' * 5000}", "digits"),
        (f"[train]\nsteps = 0x{'f' * 5000}", "digits"),
        ("#" * 17 * 2**20, "16 MiB"),
    ],
    ids=["lists", "fewer lists", "tables", "dotted key", "digits", "hexadecimal digits", "bytes"],
)
def test_a_job_file_beyond_the_limits_is_refused(xb, text, cause):
    Path("job.toml").write_text(text)
    assert all(cause in refusal for refusal in run_rejected_commands(xb, "job.toml"))


@pytest.mark.parametrize(
    "assignment",
    [f"data.path={DEEP}", f"model.config.{'a.' * 2000}a=1", f"train.steps={'9' * 5000}"],
    ids=["lists", "dotted key", "digits"],
)
def test_an_option_beyond_the_limits_is_refused_briefly(xb, assignment):
    for text in run_rejected_commands(xb, write_job(), "--set", assignment):
        assert "the limit" in text
        assert len(text) < 500


def test_a_config_or_a_hardware_file_that_is_nested_too_deep_is_refused(xb):
    Path("model").mkdir()
    Path("model/config.json").write_text(f'{{"model_type": "llama", "a": {DEEP}}}')
    write_job(model={"source": "model", "config": None})
    assert all("nested more than" in text for text in run_rejected_commands(xb, "job.toml"))

    Path("hardware.toml").write_text(f"[mine]\ntflops = {DEEP}")
    write_job(cluster={"hardware": "hardware.toml"})
    assert "nested more than" in xb("plan", "job.toml").err
