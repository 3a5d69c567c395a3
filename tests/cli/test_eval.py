"""`xb eval` gives the validation loss that training logged, in any layout, and only reads the run's folder."""

import itertools
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks.conversations import MedianWords, generate_rows, write_chat_model, write_rows
from tests.checkpoint.runs import train
from tests.cli.test_train import cut_into_samples
from tests.data.test_indexed import write_with_megatron
from tests.harness import run_with_fault, wrap
from tests.jobs import LORA, SEQ_LEN, column, exhaustive, read_metrics, write_job
from tests.reference import mean_loss, scattered, stock_model
from xbackend.checkpoint.tensors import StoredTensors
from xbackend.rundir.checkpoints import delete_checkpoints
from xbackend.rundir.folder import RunFolder
from xbackend.rundir.lock import lock_run_folder

#: The validation loss is taken, and a checkpoint is saved, after each update.
EVERY_UPDATE = {"eval": {"every_steps": 1, "max_samples": 6}, "checkpoint": {"every_steps": 1}}
HELD_OUT = {"split": [8, 2]}


def run_eval(xb, *options, status=0):
    result = xb("eval", "job.toml", "--platform", "cpu", *options)
    assert result.status == status, result.err
    return result


def evaluate(xb, *settings, step=None, devices=None):
    """Return the metrics that `xb eval --json` prints for ./job.toml, with `settings` as its `--set` options."""
    options = ["--json"]
    for setting in settings:
        options += ["--set", setting]
    if step:
        options += ["--step", step]
    if devices:
        options += ["--devices", devices]
    return json.loads(run_eval(xb, *options).out)


def logged_validation_metrics():
    """Return the validation metrics of the last update of ./run."""
    return {name: value for name, value in read_metrics()[-1].items() if name.startswith("eval_")}


def describe_files(folder):
    """Return the size and the time of change of everything in a folder, and of the folder itself."""
    paths = [Path(folder), *Path(folder).rglob("*")]
    return {path: (path.stat().st_size, path.stat().st_mtime_ns) for path in paths}


def test_the_loss_is_the_logged_one_and_a_locked_run_is_only_read(xb):
    write_job(data=HELD_OUT, **EVERY_UPDATE)
    train(xb)
    losses = column("eval_loss")

    with lock_run_folder(RunFolder(Path("run"))):
        before = describe_files("run")
        assert evaluate(xb, "checkpoint.resume=false") == {"eval_loss": losses[-1]}
        assert evaluate(xb, "parallel.tp=2", step=2) == pytest.approx({"eval_loss": losses[1]}, rel=1e-5)
        assert describe_files("run") == before

    error = run_eval(xb, "--set", "model.config.num_hidden_layers=3", status=2).err
    assert "holds another model: model.config.num_hidden_layers was 2, and is now 3" in error
    assert "has no checkpoint of update 9" in run_eval(xb, "--step", 9, status=2).err
    assert "Name the job, or run/job.resolved.toml" in xb("eval", "run").err


def test_an_adapter_is_not_evaluated_at_another_scale_than_it_was_trained_at(xb):
    write_job(data=HELD_OUT, lora=LORA)
    train(xb, "lora.alpha=48", "train.steps=1")

    assert "holds another model: lora.alpha was 48.0, and is now 12.0" in run_eval(xb, status=2).err


def test_without_a_checkpoint_the_loss_is_the_stock_models(xb):
    model = scattered(stock_model("llama"))
    model.save_pretrained("model")
    tokens = np.random.default_rng(0).integers(67, size=5 * SEQ_LEN + 1)
    write_with_megatron("corpus", [tokens[::-1]])
    write_with_megatron("held-out", [tokens])
    write_job(model={"source": "model", "config": None}, data={"path": "corpus"}, eval={"path": "held-out"})

    result = run_eval(xb)

    name, value = result.out.split()
    assert name == "eval_loss"
    assert float(value) == pytest.approx(float(mean_loss(model, cut_into_samples(tokens, 5))), rel=1e-5)
    assert "has no checkpoint: evaluating the model that the job starts from" in result.err
    assert not Path("run").exists()


def test_a_job_without_validation_data_is_told_how_to_get_some(xb):
    write_job()

    result = run_eval(xb, "--json", status=2)

    assert "--set eval.path=PATH" in result.err
    assert "data.split = [98, 2]" in result.err
    assert result.out == ""


def replace_checkpoint_while_it_is_read():
    """Do what a run does on a save, just before the tensors are read: add update 3, and delete update 2."""

    def fill_after_a_save(fill, *arguments):
        if Path("newer").exists():
            shutil.move("newer", "run/checkpoints/step-00000003")
            delete_checkpoints(Path("run/checkpoints"), [Path("run/checkpoints/step-00000002")])
        return fill(*arguments)

    wrap(StoredTensors, "fill", fill_after_a_save)


def test_a_deleted_checkpoint_gives_way_to_the_newer_one_and_a_damaged_one_is_an_error(xb):
    write_job(data=HELD_OUT, **EVERY_UPDATE)
    train(xb)
    shutil.move("run/checkpoints/step-00000003", "newer")

    with run_with_fault(replace_checkpoint_while_it_is_read):
        assert evaluate(xb) == {"eval_loss": column("eval_loss")[-1]}
    assert not Path("run/checkpoints/step-00000002").exists()

    tensors = Path("run/checkpoints/step-00000003/__0_0.distcp")
    tensors.write_bytes(tensors.read_bytes()[::-1])
    assert "step-00000003 is damaged" in run_eval(xb, status=2).err


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("tables", "settings", "devices"),
    [
        ({}, ["parallel.engine=deepspeed", "parallel.zero=3"], 2),
        ({}, ["parallel.engine=mesh", "parallel.pp=2"], 4),
        ({"lora": LORA}, ["parallel.pp=2", "parallel.cp=2"], 4),
        ({"ema": {}}, ["parallel.tp=2"], 2),
        ({"optimizer": {"name": "muon", "betas": None, "eps": None}}, ["parallel.pp=2"], 2),
        ({"optimizer": {"name": "schedulefreeadamw"}}, [], 2),
    ],
)
def test_another_layout_gives_the_logged_loss(xb, tables, settings, devices):
    write_job(data=HELD_OUT, eval={"max_samples": 6}, **tables)
    train(xb)

    assert evaluate(xb, *settings, devices=devices) == pytest.approx(logged_validation_metrics(), rel=1e-5)


@pytest.mark.exhaustive
def test_a_run_that_has_not_begun_is_its_start_from_checkpoint(xb):
    write_job(data=HELD_OUT, eval={"max_samples": 6})
    train(xb)

    assert evaluate(xb, "output.dir=second", "checkpoint.start_from=run") == logged_validation_metrics()


@pytest.mark.parametrize(("task", "tables"), [exhaustive("chat", {}), ("dpo", {}), exhaustive("dpo", {"lora": LORA})])
def test_conversations_and_preferences_give_the_logged_metrics(xb, task, tables):
    tokenizer = write_chat_model(Path("model"), layers=2, width=32, mlp_width=64, heads=4, vocabulary=300)
    rows = generate_rows(task, MedianWords(question=2, answer=3), tokenizer, max_tokens=128)
    write_rows(Path("rows.jsonl"), itertools.islice(rows, 12))
    write_rows(Path("held-out.jsonl"), itertools.islice(rows, 5))
    write_job(
        model={"source": "model", "config": None},
        data={"path": "rows.jsonl", "tokenizer": None, "seq_len": 128},
        eval={"path": "held-out.jsonl"},
        **tables,
    )
    train(xb)
    before = describe_files("run")

    # With an empty cache, DPO's reference is computed again. It must be the starting model, and not the checkpoint.
    metrics = evaluate(xb, "parallel.pp=2", "data.cache=empty")

    assert metrics == pytest.approx(logged_validation_metrics(), rel=1e-4, abs=1e-5)
    assert describe_files("run") == before


@pytest.mark.exhaustive
def test_under_torchrun_standard_output_has_one_object_and_nothing_else(xb):
    write_job(data=HELD_OUT, eval={"max_samples": 6}, parallel={"engine": "deepspeed"})
    train(xb)

    launcher = ["torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    command = [sys.executable, "-m", *launcher, "-m", "xbackend", "eval", "job.toml", "--platform", "cpu", "--json"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)

    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == pytest.approx(logged_validation_metrics(), rel=1e-5)
