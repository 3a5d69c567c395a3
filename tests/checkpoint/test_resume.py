"""A resumed run is the same training as an unbroken one, in any layout, and another model is never resumed."""

import os
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.checkpoint.exports import contents
from tests.checkpoint.runs import assert_identical, read_saved_tensors, steps_saved, train
from tests.harness import wrap
from tests.jobs import CONFIGS, LORA, column, exhaustive, read_metrics, write_job
from tests.reference import scattered, stock_model
from xbackend.errors import InputError
from xbackend.rundir.folder import RunFolder
from xbackend.rundir.lock import lock_run_folder
from xbackend.rundir.manifest import Position
from xbackend.training import batches, loop

GPT2 = CONFIGS["gpt2"] | {"vocab_size": 259, "n_layer": 2}


class Layout(NamedTuple):
    devices: int
    #: The job's settings, as arguments of `--set`.
    settings: list[str]


LAYOUTS = {
    "megatron-tp2-pp2": Layout(4, ["parallel.engine=megatron", "parallel.tp=2", "parallel.pp=2"]),
    "megatron-dp2": Layout(2, ["parallel.engine=megatron", "parallel.bucket_elements=5000"]),
    "deepspeed-dp3-zero3": Layout(3, ["parallel.engine=deepspeed", "parallel.zero=3"]),
    "deepspeed-pp2": Layout(2, ["parallel.engine=deepspeed", "parallel.pp=2"]),
    "deepspeed-offload": Layout(2, ["parallel.engine=deepspeed", "parallel.zero=2", "memory.offload_optimizer=true"]),
    "mesh-dp2-tp2": Layout(4, ["parallel.engine=mesh", "parallel.tp=2", "parallel.zero=3"]),
    "mesh-pp2": Layout(2, ["parallel.engine=mesh", "parallel.pp=2"]),
}


#: The layouts that one run passes through, in this order.
LAYOUT_SEQUENCE = [
    "megatron-tp2-pp2",
    "deepspeed-dp3-zero3",
    "mesh-dp2-tp2",
    "megatron-dp2",
    "mesh-pp2",
    "deepspeed-pp2",
    "megatron-dp2",
]


def train_as(xb, name, *settings, **options):
    """Train ./job.toml in the layout `name`."""
    layout = LAYOUTS[name]
    return train(xb, *layout.settings, *settings, devices=layout.devices, **options)


@pytest.mark.parametrize("lora", [False, exhaustive(True)], ids=["full", "lora"])
def test_a_run_passes_from_every_engine_to_every_other(xb, lora):
    tables = {"lora": LORA} if lora else {}
    write_job(model={"config": GPT2}, train={"global_batch_size": 6, "steps": 14}, optimizer={"lr": 1e-3}, **tables)
    train(xb, output="straight")

    sequence = LAYOUT_SEQUENCE[:4] if lora else LAYOUT_SEQUENCE
    steps = 0
    for name in sequence:
        should_resume = steps > 0
        steps += 2
        result = train_as(xb, name, f"train.steps={steps}")
        has_resumed = "resuming from" in result.err
        assert has_resumed == should_resume

    assert column("step") == list(range(1, steps + 1))
    for metric in ("loss", "grad_norm"):
        assert column(metric) == pytest.approx(column(metric, "straight")[:steps], rel=1e-4)

    # Only the full sequence ends at the same update as the straight run.
    if not lora:
        tensors = read_saved_tensors()
        expected = read_saved_tensors("straight")
        assert tensors.keys() == expected.keys()
        for name, tensor in expected.items():
            assert (tensors[name] - tensor).norm() <= 1e-3 * tensor.norm(), name


def replace_training_with_a_save():
    """Replace training by saving the restored state as the last update's, and then ending the run with an error."""

    def save_without_training(self, start, steps, report, save):
        save(Position(steps, start.samples))
        raise InputError("saved")

    loop.Trainer.train = save_without_training


@pytest.mark.parametrize("name", ["megatron-tp2-pp2", "deepspeed-dp3-zero3", "mesh-dp2-tp2"])
def test_loading_into_another_layout_and_saving_changes_no_bit(xb, name):
    write_job(model={"config": GPT2}, train={"global_batch_size": 6})
    train_as(xb, "megatron-dp2")
    train_as(xb, name, "train.steps=4", fault=replace_training_with_a_save, status=2)
    assert_identical(read_saved_tensors(step=4), read_saved_tensors(step=3))


def die_in_update_10():
    def update_or_exit(update, trainer, position, *arguments):
        if position.step >= 10:
            os._exit(9)
        return update(trainer, position, *arguments)

    wrap(loop.Trainer, "_update", update_or_exit)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        exhaustive("megatron-tp2-pp2", ()),
        ("megatron-dp2", ("train.precision=bf16", "parallel.overlap_param_gather=false")),
        ("megatron-dp2", ("train.precision=fp16", "train.loss_scale=1e6", "train.loss_scale_window=3")),
        ("deepspeed-offload", ("train.precision=bf16",)),
        ("deepspeed-pp2", ("train.precision=bf16",)),
        exhaustive("deepspeed-dp3-zero3", ("train.precision=bf16", "lora.dropout=0.1")),
        ("mesh-pp2", ("train.precision=bf16", "lora.dropout=0.1")),
        exhaustive("mesh-dp2-tp2", ("train.precision=bf16",)),
    ],
    ids=str,
)
def test_a_killed_run_resumes_bit_for_bit(xb, name, settings):
    """The run has dropout and gradient accumulation, and resumes in the middle of its second epoch."""
    Path("text.txt").write_text(" ".join(map(str, range(145))))
    write_job(
        model={"config": GPT2 | {"resid_pdrop": 0.1, "attn_pdrop": 0.1, "embd_pdrop": 0.1}},
        data={"path": "text.txt"},
        train={"steps": 11, "global_batch_size": 6},
        schedule={"kind": "cosine", "warmup_steps": 2},
        checkpoint={"every_steps": 7},
    )
    assert "29 training samples" in train_as(xb, name, *settings, output="straight").err

    # A kill in update 10 leaves the checkpoint of update 7, and metrics beyond it that end in a torn line.
    shutil.copytree("straight", "run", ignore=shutil.ignore_patterns("step-00000011"))
    lines = Path("run/metrics.jsonl").read_text().splitlines(keepends=True)
    Path("run/metrics.jsonl").write_text("".join(lines[:9]) + lines[9][:20])
    assert "after update 7" in train_as(xb, name, *settings).err

    metrics = ["step", "loss", "grad_norm", "lr"]
    if "train.precision=fp16" in settings:
        metrics.append("loss_scale")
    for metric in metrics:
        assert column(metric) == column(metric, "straight")
    assert_identical(read_saved_tensors(), read_saved_tensors("straight"))


def test_a_run_that_dies_goes_on_from_its_last_checkpoint(xb):
    write_job(train={"steps": 12}, checkpoint={"every_steps": 7})
    train(xb, output="straight")

    died = train(xb, "checkpoint.background=false", fault=die_in_update_10, status=1)
    assert "exited with status 9" in died.err
    assert steps_saved() == [7]
    assert len(read_metrics()) == 9

    train(xb)
    assert column("loss") == column("loss", "straight")
    events = EventAccumulator("run/tensorboard").Reload()
    assert [event.step for event in events.Scalars("loss")] == list(range(1, 13))


def log_samples():
    """Append the tokens of every sample that a rank reads to seen.txt."""

    def log_and_initialize(initialize, sample, values, *arguments, **keywords):
        with open("seen.txt", "a") as file:
            file.write(f"{values['tokens'].tolist()}\n")
        return initialize(sample, values, *arguments, **keywords)

    wrap(batches.Sample, "__init__", log_and_initialize)


def test_no_sample_is_repeated_or_skipped_when_devices_and_batch_change(xb):
    Path("text.txt").write_text("".join(f"{number:015}\n" for number in range(48)))
    write_job(data={"path": "text.txt"}, train={"steps": None, "epochs": 1})
    train(xb, "train.steps=2", devices=4, fault=log_samples)
    train(xb, "train.steps=4", devices=2, fault=log_samples)
    result = train(xb, "train.global_batch_size=8", devices=4, fault=log_samples)
    assert "train.global_batch_size was 4, and is now 8" in result.err

    seen = Path("seen.txt").read_text().splitlines()
    assert len(seen) == 48
    assert len(set(seen)) == 48
    assert steps_saved() == [2, 4, 8]


def test_a_changed_setting_is_applied_and_shown(xb):
    write_job()
    train(xb)
    result = train(xb, "train.steps=4", "optimizer.lr=2e-5", "model.config.attention_dropout=0.1")
    assert "changed on resume: optimizer.lr was 0.01, and is now 2e-05" in result.err
    assert "model.config.attention_dropout was unset, and is now 0.1" in result.err
    assert column("lr") == [0.01, 0.01, 0.01, 2e-5]

    # Adam moves a weight by about the learning rate, so the optimizer itself has the new one.
    change = read_saved_tensors(step=4)["model.norm.weight"] - read_saved_tensors(step=3)["model.norm.weight"]
    assert 0 < change.abs().max() < 4e-5


def test_another_model_is_refused_and_nothing_is_lost(xb):
    config = CONFIGS["llama"] | {"vocab_size": 259, "num_hidden_layers": 2}
    for seed, name in enumerate(("base", "other")):
        scattered(stock_model(config), seed).save_pretrained(name)
    write_job(model={"source": "base", "config": None}, lora=LORA)
    train(xb)
    before = contents("run")

    cause_by_setting = {
        "model.source=other": "it began with the weights of",
        "model.init=random": "not random weights",
        "model.config.num_hidden_layers=1": "num_hidden_layers was 2, and is now 1",
        "model.config.rms_norm_eps=0.1": "rms_norm_eps",
        "lora.rank=4": "lora.rank was 3, and is now 4",
        "lora.targets=q_proj": "lora.targets",
    }
    for setting, cause in cause_by_setting.items():
        error = train(xb, setting, "train.steps=5", status=2).err
        assert "holds another model" in error
        assert cause in error
    assert contents("run") == before

    Path("base").rename("moved")
    assert "model.source was" in train(xb, "model.source=moved", "train.steps=4").err


def test_a_finished_run_is_left_alone_unless_told_to_start_again(xb):
    write_job()
    train(xb)
    first_metrics = Path("run/metrics.jsonl").read_text()
    assert "Nothing to train" in train(xb).out

    train(xb, "checkpoint.resume=false", "train.steps=2")
    assert steps_saved() == [2]
    assert steps_saved("run/earlier/1") == [3]
    assert Path("run/earlier/1/metrics.jsonl").read_text() == first_metrics


def test_a_run_can_branch_from_another(xb):
    write_job(train={"steps": 4}, checkpoint={"every_steps": 2})
    train(xb, output="trunk")
    train(xb, "checkpoint.start_from=trunk/checkpoints/step-00000002")
    assert column("loss") == column("loss", "trunk")[2:]
    assert steps_saved("trunk") == [2, 4]


def test_changed_data_is_reported_and_a_branch_reads_it_from_its_start(xb):
    Path("text.txt").write_text("x" * 192)
    write_job(data={"path": "text.txt"}, train={"steps": None, "epochs": 1})
    train(xb, output="trunk")

    Path("text.txt").write_text("y" * 128)
    assert "reading it from its start" in train(xb, "checkpoint.start_from=trunk").err
    assert column("step") == [4, 5]
    assert "going on from sample 12" in train(xb, output="trunk").err


def test_an_edit_anywhere_in_the_corpus_is_reported(xb):
    text = "".join(f"{number:07}\n" for number in range(20_000))
    Path("text.txt").write_text(text)
    write_job(data={"path": "text.txt"})
    train(xb)
    assert "have changed" not in train(xb).err

    Path("text.txt").write_text(text[:80_000] + "x" * 20 + text[80_020:])
    assert "the samples or their order have changed" in train(xb).err


def test_a_base_with_two_edited_rows_is_another_model(xb):
    model = scattered(stock_model(CONFIGS["llama"] | {"vocab_size": 2048, "num_hidden_layers": 1}), 0)
    model.save_pretrained("base")
    write_job(model={"source": "base", "config": None}, lora=LORA)
    train(xb)

    model.get_input_embeddings().weight.data[60:62] = 0
    model.save_pretrained("base")
    assert "which have changed" in train(xb, "train.steps=5", status=2).err

    merged = xb("export", "run", "model", "--merge")
    assert merged.status == 2
    assert "does not hold the weights" in merged.err


def test_a_run_keeps_its_global_batch_on_fewer_devices(xb):
    write_job(train={"global_batch_size": None, "micro_batch_size": 2})
    train(xb, "train.global_batch_size=4", output="straight")
    train(xb, "train.steps=1", devices=2)
    assert "keeping the run's train.global_batch_size = 4" in train(xb, devices=1).err
    for key in ("loss", "grad_norm"):
        assert column(key) == pytest.approx(column(key, "straight"), rel=1e-4)


def test_a_folder_that_is_in_use_is_refused(xb):
    write_job()
    with lock_run_folder(RunFolder(Path("run"))):
        assert "another run is using" in train(xb, status=2).err


def test_a_rehearsal_is_never_resumed(xb):
    write_job()
    for options in (["--rehearse"], ["--rehearse"], []):
        result = xb("train", "job.toml", "--platform", "cpu", "--output", "run", *options)
        assert result.status == 0
        assert "resuming" not in result.err
        assert column("step") == [1, 2, 3]


def test_lora_stores_only_what_it_trains(xb):
    write_job(lora=LORA)
    train(xb)

    # 2 layers have 7 projections with 2 LoRA matrices each, and a matrix is stored with Adam's 2 moments.
    tensors = read_saved_tensors()
    assert len(tensors) == 2 * 7 * 2 * 3
    assert all(".lora_" in name for name in tensors)
