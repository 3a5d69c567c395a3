import os
import shutil
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.checkpoint.runs import assert_identical, steps_saved, stored, train
from tests.harness import wrap
from tests.jobs import CONFIGS, LORA, column, exhaustive, read_metrics, write_job
from tests.reference import scattered, stock_model
from xbackend.errors import InputError
from xbackend.rundir.folder import RunFolder
from xbackend.rundir.manifest import Position
from xbackend.training import batches, loop

GPT2 = CONFIGS["gpt2"] | {"vocab_size": 259, "n_layer": 2}
#: Devices, and settings.
LAYOUTS = {
    "megatron-tp2-pp2": (4, "parallel.engine=megatron", "parallel.tp=2", "parallel.pp=2"),
    "megatron-dp2": (2, "parallel.engine=megatron", "parallel.bucket_elements=5000"),
    "deepspeed-dp3-zero3": (3, "parallel.engine=deepspeed", "parallel.zero=3"),
    "deepspeed-pp2": (2, "parallel.engine=deepspeed", "parallel.pp=2"),
    "deepspeed-offload": (2, "parallel.engine=deepspeed", "parallel.zero=2", "memory.offload_optimizer=true"),
    "mesh-dp2-tp2": (4, "parallel.engine=mesh", "parallel.tp=2", "parallel.zero=3"),
    "mesh-pp2": (2, "parallel.engine=mesh", "parallel.pp=2"),
}


def train_as(xb, name, *settings, **options):
    devices, *layout = LAYOUTS[name]
    return train(xb, *layout, *settings, devices=devices, **options)


@pytest.mark.parametrize("lora", [False, exhaustive(True)], ids=["full", "lora"])
def test_a_run_passes_from_every_engine_to_every_other(xb, lora):
    tables = {"lora": LORA} if lora else {}
    write_job(model={"config": GPT2}, train={"global_batch_size": 6, "steps": 14}, optimizer={"lr": 1e-3}, **tables)
    train(xb, output="straight")
    tour = ["megatron-tp2-pp2", "deepspeed-dp3-zero3", "mesh-dp2-tp2", "megatron-dp2"]
    tour += ["mesh-pp2", "deepspeed-pp2", "megatron-dp2"]
    for leg, name in enumerate(tour[:4] if lora else tour, 1):
        assert ("resuming from" in train_as(xb, name, f"train.steps={2 * leg}").err) == (leg > 1)
    steps = 2 * leg
    assert column("step") == list(range(1, steps + 1))
    for key in ("loss", "grad_norm"):
        assert column(key) == pytest.approx(column(key, "straight")[:steps], rel=1e-4)
    if not lora:
        tensors, expected = stored(), stored("straight")
        assert tensors.keys() == expected.keys()
        for name, tensor in expected.items():
            assert (tensors[name] - tensor).norm() <= 1e-3 * tensor.norm(), name


def only_save():
    def train(self, start, steps, report, save):
        save(Position(steps, start.samples))
        raise InputError("saved")

    loop.Trainer.train = train


@pytest.mark.parametrize("name", ["megatron-tp2-pp2", "deepspeed-dp3-zero3", "mesh-dp2-tp2"])
def test_loading_into_another_layout_and_saving_changes_no_bit(xb, name):
    write_job(model={"config": GPT2}, train={"global_batch_size": 6})
    train_as(xb, "megatron-dp2")
    train_as(xb, name, "train.steps=4", fault=only_save, status=2)
    assert_identical(stored(step=4), stored(step=3))


def die_in_update_10():
    def update(original, self, end, *rest):
        return original(self, end, *rest) if end.step < 10 else os._exit(9)

    wrap(loop.Trainer, "_update", update)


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
    """With dropout and accumulation, from the middle of the second epoch."""
    Path("text.txt").write_text(" ".join(map(str, range(145))))
    write_job(
        model={"config": GPT2 | {"resid_pdrop": 0.1, "attn_pdrop": 0.1, "embd_pdrop": 0.1}},
        data={"path": "text.txt"},
        train={"steps": 11, "global_batch_size": 6},
        schedule={"kind": "cosine", "warmup_steps": 2},
        checkpoint={"every_steps": 7},
    )
    assert "29 training samples" in train_as(xb, name, *settings, output="straight").err
    # What a kill in update 10 leaves: the checkpoint of 7, and metrics beyond it that end in a torn line.
    shutil.copytree("straight", "run", ignore=shutil.ignore_patterns("step-00000011"))
    lines = Path("run/metrics.jsonl").read_text().splitlines(keepends=True)
    Path("run/metrics.jsonl").write_text("".join(lines[:9]) + lines[9][:20])
    assert "after update 7" in train_as(xb, name, *settings).err
    for key in ("step", "loss", "grad_norm", "lr", *["loss_scale"] * ("train.precision=fp16" in settings)):
        assert column(key) == column(key, "straight")
    assert_identical(stored(), stored("straight"))


def test_a_run_that_dies_goes_on_from_its_last_checkpoint(xb):
    write_job(train={"steps": 12}, checkpoint={"every_steps": 7})
    train(xb, output="straight")
    assert "exited with status 9" in train(xb, "checkpoint.background=false", fault=die_in_update_10, status=1).err
    assert (steps_saved(), len(read_metrics())) == ([7], 9)
    train(xb)
    assert column("loss") == column("loss", "straight")
    events = EventAccumulator("run/tensorboard").Reload()
    assert [event.step for event in events.Scalars("loss")] == list(range(1, 13))


def log_samples():
    def make(original, self, values, *rest, **named):
        with open("seen.txt", "a") as file:
            file.write(f"{values['tokens'].tolist()}\n")
        return original(self, values, *rest, **named)

    wrap(batches.Sample, "__init__", make)


def test_no_sample_is_repeated_or_skipped_when_devices_and_batch_change(xb):
    Path("text.txt").write_text("".join(f"{number:015}\n" for number in range(48)))
    write_job(data={"path": "text.txt"}, train={"steps": None, "epochs": 1})
    train(xb, "train.steps=2", devices=4, fault=log_samples)
    train(xb, "train.steps=4", devices=2, fault=log_samples)
    result = train(xb, "train.global_batch_size=8", devices=4, fault=log_samples)
    assert "train.global_batch_size was 4, and is now 8" in result.err
    seen = Path("seen.txt").read_text().splitlines()
    assert len(seen) == len(set(seen)) == 48
    assert steps_saved() == [2, 4, 8]


def test_a_changed_setting_is_applied_and_shown(xb):
    write_job()
    train(xb)
    result = train(xb, "train.steps=4", "optimizer.lr=2e-5", "model.config.attention_dropout=0.1")
    assert "changed on resume: optimizer.lr was 0.01, and is now 2e-05" in result.err
    assert "model.config.attention_dropout was unset, and is now 0.1" in result.err
    assert column("lr") == [0.01, 0.01, 0.01, 2e-5]
    moved = (stored(step=4)["model.norm.weight"] - stored(step=3)["model.norm.weight"]).abs().max()
    assert 0 < moved < 4e-5


def test_another_model_is_refused_and_nothing_is_lost(xb):
    config = CONFIGS["llama"] | {"vocab_size": 259, "num_hidden_layers": 2}
    for seed, name in enumerate(("base", "other")):
        scattered(stock_model(config), seed).save_pretrained(name)
    write_job(model={"source": "base", "config": None}, lora=LORA)
    train(xb)
    before = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    for setting, cause in {
        "model.source=other": "it began with the weights of",
        "model.init=random": "not random weights",
        "model.config.num_hidden_layers=1": "num_hidden_layers was 2, and is now 1",
        "model.config.rms_norm_eps=0.1": "rms_norm_eps",
        "lora.rank=4": "lora.rank was 3, and is now 4",
        "lora.targets=q_proj": "lora.targets",
    }.items():
        error = train(xb, setting, "train.steps=5", status=2).err
        assert "holds another model" in error
        assert cause in error
    assert {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()} == before
    Path("base").rename("moved")
    assert "model.source was" in train(xb, "model.source=moved", "train.steps=4").err


def test_a_finished_run_is_left_alone_unless_told_to_start_again(xb):
    write_job()
    train(xb)
    first = Path("run/metrics.jsonl").read_text()
    assert "Nothing to train" in train(xb).out
    train(xb, "checkpoint.resume=false", "train.steps=2")
    assert (steps_saved(), steps_saved("run/earlier/1")) == ([2], [3])
    assert Path("run/earlier/1/metrics.jsonl").read_text() == first


def test_a_run_can_branch_from_another(xb):
    write_job(train={"steps": 4}, checkpoint={"every_steps": 2})
    train(xb, output="trunk")
    train(xb, "checkpoint.start_from=trunk/checkpoints/step-00000002")
    assert column("loss") == column("loss", "trunk")[2:]
    assert steps_saved("trunk") == [2, 4]


def test_changed_data_is_said_and_a_branch_reads_it_from_its_start(xb):
    Path("text.txt").write_text("x" * 192)
    write_job(data={"path": "text.txt"}, train={"steps": None, "epochs": 1})
    train(xb, output="trunk")
    Path("text.txt").write_text("y" * 128)
    assert "reading it from its start" in train(xb, "checkpoint.start_from=trunk").err
    assert column("step") == [4, 5]
    assert "going on from sample 12" in train(xb, output="trunk").err


def test_an_edit_anywhere_in_the_corpus_is_said(xb):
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
    assert (merged.status, "does not hold the weights" in merged.err) == (2, True)


def test_a_run_keeps_its_global_batch_on_fewer_devices(xb):
    write_job(train={"global_batch_size": None, "micro_batch_size": 2})
    train(xb, "train.global_batch_size=4", output="straight")
    train(xb, "train.steps=1", devices=2)
    assert "keeping the run's train.global_batch_size = 4" in train(xb, devices=1).err
    for key in ("loss", "grad_norm"):
        assert column(key) == pytest.approx(column(key, "straight"), rel=1e-4)


def test_a_folder_that_is_in_use_is_refused(xb):
    write_job()
    with RunFolder(Path("run")).claimed():
        assert "another run is using" in train(xb, status=2).err


def test_a_rehearsal_is_never_resumed(xb):
    write_job()
    for options in (["--rehearse"], ["--rehearse"], []):
        result = xb("train", "job.toml", "--platform", "cpu", "--output", "run", *options)
        assert (result.status, "resuming" in result.err, column("step")) == (0, False, [1, 2, 3])


def test_lora_stores_only_what_it_trains(xb):
    write_job(lora=LORA)
    train(xb)
    assert len(stored()) == 2 * 7 * 2 * 3  # Layers, projections, halves, and the weight with its moments.
    assert all(".lora_" in name for name in stored())
