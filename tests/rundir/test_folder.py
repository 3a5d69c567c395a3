"""Starting a run in a folder that another has used, or is using."""

import os
import shutil
import signal
import socket
from pathlib import Path

import pytest

from tests.checkpoint.runs import steps_saved, train
from tests.faults.injected import in_update, kill_self
from tests.jobs import LORA, write_job
from xbackend.errors import InputError
from xbackend.job.schema import Job
from xbackend.rundir.folder import RunFolder
from xbackend.rundir.folder_checks import require_usable_folder
from xbackend.rundir.lock import lock_run_folder
from xbackend.rundir.start import begin_run

EXPORT = Path("run/exports/step-00000003")


def read_files(folder):
    """Return the bytes of every file under `folder`, by path."""
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def start_afresh(job):
    """Make ./run ready for a new run of `job`."""
    begin_run(RunFolder(Path("run")), job, rehearsal=False)


def test_the_refusal_of_a_second_run_names_the_first():
    folder = RunFolder(Path("run"))
    with lock_run_folder(folder):
        pass
    with lock_run_folder(folder), pytest.raises(InputError) as refusal, lock_run_folder(folder):
        pass
    assert f"run: process {os.getpid()} on {socket.gethostname()}. Wait" in str(refusal.value)


def test_a_source_in_the_runs_own_folder_stays_usable_and_so_does_a_loras_base(xb):
    write_job(export={})
    train(xb)
    base = read_files(EXPORT)

    write_job(model={"source": str(EXPORT), "config": None}, lora=LORA, export={})
    train(xb, "checkpoint.resume=false")
    assert read_files(EXPORT) == base
    assert Path("run/exports/step-00000003.2/adapter_config.json").is_file()
    assert "Nothing to train" in train(xb).out
    assert sorted(os.listdir("run/exports")) == ["step-00000003", "step-00000003.2"]

    # This job does not read the export, but the LoRA that it sets aside refers to it.
    write_job(train={"steps": 1})
    train(xb, "checkpoint.resume=false")
    assert read_files(EXPORT) == base
    assert os.listdir("run/earlier/2/exports") == ["step-00000003.2"]
    assert xb("export", "run/earlier/2", "merged", "--merge").status == 0


def test_starting_again_spares_an_export_while_a_lora_in_another_folder_needs_it(xb):
    write_job(export={})
    train(xb)
    base = read_files(EXPORT)
    write_job(model={"source": str(EXPORT), "config": None}, lora=LORA)
    train(xb, output="adapter")

    start_afresh(Job())
    assert read_files(EXPORT) == base
    assert xb("export", "adapter", "merged", "--merge").status == 0

    shutil.rmtree("adapter")
    start_afresh(Job())
    assert not EXPORT.exists()


def make_job_reading(key, path):
    """Return a job whose only setting is the dotted `key`, which names `path`."""
    value = str(Path(path).absolute())
    if key == "sample.images":
        value = [value]
    for name in reversed(key.split(".")):
        value = {name: value}
    return Job.model_validate(value)


@pytest.mark.parametrize(
    ("key", "named"),
    [
        ("model.source", "run/exports/step-00000003"),
        ("model.components.vae", "run/exports/step-00000003/part"),
        ("lora.adapter", "run/exports/step-00000003/part/file"),
        ("data.tokenizer", "latest"),
        ("model.source", "put together"),
        ("data.path", "run/exports/*3/part/*"),
        ("eval.path", "run/exports/step-00000003/part"),
        ("sample.images", "run/exports/step-00000003/part/file"),
    ],
)
def test_whatever_the_job_reads_stays_and_the_rest_is_set_aside(key, named):
    for step in (2, 3):
        Path(f"run/exports/step-{step:08}/part").mkdir(parents=True)
        Path(f"run/exports/step-{step:08}/part/file").touch()
    Path("latest").symlink_to(EXPORT)
    Path("put together/transformer").mkdir(parents=True)
    Path("put together/transformer/file").symlink_to((EXPORT / "part/file").absolute())

    start_afresh(make_job_reading(key, named))
    assert os.listdir("run/exports") == ["step-00000003"]
    assert os.listdir("run/earlier/1/exports") == ["step-00000002"]


@pytest.mark.parametrize(("data", "stays"), [("run/samples", True), ("run", False), (".", False)])
def test_a_data_folder_protects_its_results_unless_it_contains_the_whole_run(data, stays):
    Path("run/samples/step-00000003").mkdir(parents=True)
    start_afresh(make_job_reading("data.path", data))
    assert Path("run/samples/step-00000003").exists() == stays


def test_a_source_inside_a_checkpoint_stays_when_the_checkpoint_is_archived():
    checkpoint = Path("run/checkpoints/step-00000003")
    (checkpoint / "hf").mkdir(parents=True)
    (checkpoint / "checkpoint.json").write_text("{}")
    start_afresh(make_job_reading("model.source", checkpoint / "hf"))
    assert os.listdir(checkpoint) == ["hf"]
    assert steps_saved("run/earlier/1") == [3]


@pytest.mark.exhaustive
def test_a_checkpoint_that_the_job_reads_is_neither_pruned_nor_set_aside(xb):
    write_job(train={"steps": 4}, checkpoint={"keep": 1, "every_steps": 1})
    train(xb, "train.max_minutes=1e-9", status=75)
    tokenizer = "data.tokenizer=run/checkpoints/step-00000001/assets"
    train(xb, tokenizer)
    assert steps_saved() == [1, 4]
    assert "would have to set aside" in train(xb, tokenizer, "checkpoint.resume=false", status=2).err
    assert steps_saved() == [1, 4]


def test_a_rehearsal_leaves_alone_a_folder_that_has_only_exports():
    EXPORT.mkdir(parents=True)
    with pytest.raises(InputError, match="holds a real run"):
        require_usable_folder(RunFolder(Path("run")), rehearsal=True)


@pytest.mark.exhaustive
def test_a_start_with_nothing_to_train_keeps_the_record_and_the_export(xb):
    write_job(lora=LORA)
    train(xb)
    record = Path("run/job.resolved.toml").read_text()
    assert "Nothing to train" in train(xb, "lora.alpha=32", "export.dtype=fp32").out
    assert EXPORT.exists()
    assert Path("run/job.resolved.toml").read_text() == record
    assert "Its export stays as it was written" in train(xb, "export.dtype=bf16").out


@pytest.mark.exhaustive
def test_a_stop_after_a_restart_says_that_the_same_command_would_start_again(xb):
    write_job(train={"max_minutes": 1e-9}, checkpoint={"resume": False}, cluster={"max_restarts": 1})
    stopped = train(xb, fault=in_update(1, kill_self, signal.SIGKILL, rank=0), status=75)
    assert "restart 1 of 1" in stopped.err
    assert "without checkpoint.resume=false" in stopped.out


@pytest.mark.exhaustive
def test_a_renamed_checkpoint_is_named_with_the_way_to_resume_it(xb):
    write_job()
    train(xb)
    Path("run/checkpoints/step-00000003").rename("run/checkpoints/best")
    assert "checkpoints/best has update 3" in train(xb, "train.steps=1").err

    Path("run/checkpoints/step-00000003").symlink_to("best")
    resumed = train(xb, "train.steps=4").err
    assert "after update 3" in resumed
    assert "passed over" not in resumed


def test_a_run_whose_checkpoints_lead_to_another_runs_is_refused(xb):
    Path("disk").mkdir()
    for name in ("run", "other"):
        Path(name).mkdir()
        Path(name, "checkpoints").symlink_to("../disk")
    write_job(train={"steps": 1})
    train(xb)
    assert "holds that run's checkpoints" in train(xb, "checkpoint.resume=false", output="other", status=2).err
    assert steps_saved() == [1]

    # A run that has only been moved is not taken for another run.
    Path("run").rename("moved")
    require_usable_folder(RunFolder(Path("moved")), rehearsal=False)
