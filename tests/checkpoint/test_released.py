"""Run folders that released versions wrote. Each `continued.json` has the figures with which that release went on."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from tests.checkpoint.runs import train
from tests.dialects.scripts import PIPE
from tests.jobs import column
from xbackend.checkpoint.carried import with_carried_settings
from xbackend.cli.options import load_job
from xbackend.job.file import open_job

FIXTURES = Path(__file__).parent / "fixtures"


def copy_fixture(name):
    shutil.copytree(FIXTURES / name, ".", dirs_exist_ok=True)


def assert_continued():
    for key, values in json.loads(Path("continued.json").read_text()).items():
        assert column(key) == pytest.approx(values, rel=1e-4)


@pytest.mark.parametrize("fixture", ["v1-full", "v1-lora", "v1-diffusion"])
def test_checkpoints_of_every_released_format_resume_and_export(xb, fixture):
    copy_fixture(fixture)
    assert xb("export", "run", "model", "--merge").status == 0
    assert "resuming from" in train(xb).err
    assert_continued()


@pytest.mark.parametrize("fixture", ["v1-released-full", "v1-released-lora", "v1-released-diffusion"])
def test_a_run_goes_on_with_the_defaults_and_fingerprints_that_it_began_with(xb, fixture):
    """These jobs leave their batch, sizes, rate and tiling unstated. The second resume is from today's format."""
    copy_fixture(fixture)
    base = ["--base", "base"] if fixture.endswith("lora") else []
    assert xb("export", "run", "model", "--merge", *base).status == 0
    for steps in (3, 5):
        said = train(xb, f"train.steps={steps}", devices=1).err
        assert "resuming from" in said
        assert "have changed" not in said
    assert_continued()


def test_a_checkpoint_of_format_1_still_refuses_other_weights(xb):
    copy_fixture("v1-released-lora")
    tensors = load_file("base/model.safetensors")
    tensors["model.norm.weight"] += 1
    save_file(tensors, "base/model.safetensors")
    assert "holds another model" in train(xb, status=2).err


def carried_job(*settings):
    file, _ = with_carried_settings(open_job("job.toml", ["output.dir=run", *settings]))
    return file.job


@pytest.mark.parametrize(
    ("settings", "batch"),
    [
        ((), 4),
        (("train.micro_batch_size=2",), 4),
        (("train.micro_batch_size=2", "train.accumulation_steps=1"), 4),
        (("train.accumulation_steps=3",), None),
        (("train.global_batch_size=6",), 6),
        (("checkpoint.resume=false",), None),
        (("output.dir=branch", "checkpoint.start_from=run"), 4),
    ],
    ids=str,
)
def test_only_the_job_changes_a_runs_batch(settings, batch):
    """The run had two replicas, each accumulating two micro-batches of one. None leaves the batch to the layout."""
    copy_fixture("v1-released-lora")
    assert carried_job(*settings).train.global_batch_size == batch


def test_a_stated_key_takes_the_place_of_an_earlier_default():
    copy_fixture("v1-released-diffusion")
    assert carried_job().data.sizes == ["832x480"]
    assert carried_job("data.sizes=64x64").data.sizes == ["64x64"]
    assert carried_job("data.resolutions=64").data.sizes is None


def test_a_branch_onto_other_data_has_todays_defaults():
    copy_fixture("v1-released-diffusion")
    assert carried_job("output.dir=branch", "checkpoint.start_from=run", "data.path=other").data.sizes is None


def test_an_imported_job_keeps_what_its_run_had_where_the_trainer_implies_otherwise():
    copy_fixture("v1-released-diffusion")
    Path("run.toml").write_text(PIPE.replace("'flux'", "'wan'").replace("diffusers_path", "ckpt_path"))
    Path("dataset.toml").write_text("resolutions = [64]\n[[directory]]\npath = 'clips'\n")
    fresh = load_job("run.toml", ["output.dir=run"])
    job = fresh.job
    assert (job.data.subfolders, job.prepare.vae_tiling, job.diffusion.posterior) == (
        False,
        False,
        "mean",
    )
    job = with_carried_settings(fresh)[0].job
    assert (job.data.subfolders, job.prepare.vae_tiling, job.diffusion.posterior) == (True, True, "sample")
    assert job.data.resolutions == [64]
