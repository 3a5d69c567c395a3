"""A run that a released version began resumes and exports, with the settings and the samples that it began with."""

import os
from pathlib import Path

import pytest
from PIL import Image
from safetensors.torch import load_file, save_file

from tests.checkpoint.released import assert_continued, copy_fixture
from tests.checkpoint.runs import train
from tests.commands import load_job
from tests.data.corpora import write, write_documents
from tests.dialects.scripts import PIPE
from xbackend.data.media.plan import prepare_media
from xbackend.data.tokens import prepare_tokens
from xbackend.job.file import open_job
from xbackend.job.model import resolve_model
from xbackend.messages import collected_notes
from xbackend.rundir.checkpoints import find_checkpoint
from xbackend.rundir.inherited import with_inherited_settings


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
    base_option = ["--base", "base"] if fixture.endswith("lora") else []
    assert xb("export", "run", "model", "--merge", *base_option).status == 0

    for steps in (3, 5):
        resumed = train(xb, f"train.steps={steps}", devices=1)
        assert "resuming from" in resumed.err
        assert "have changed" not in resumed.err
    assert_continued()


def test_a_checkpoint_of_format_1_still_refuses_other_weights(xb):
    copy_fixture("v1-released-lora")
    tensors = load_file("base/model.safetensors")
    tensors["model.norm.weight"] += 1
    save_file(tensors, "base/model.safetensors")
    assert "holds another model" in train(xb, status=2).err


def resumed_job_file(*settings):
    """Return ./job.toml with `settings` applied, and with the settings that ./run inherits from its checkpoint."""
    file = open_job("job.toml", ["output.dir=run", *settings])
    resumed_file, _ = with_inherited_settings(file)
    return resumed_file


def resumed_job(*settings):
    return resumed_job_file(*settings).job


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
    assert resumed_job(*settings).train.global_batch_size == batch


def samples_match_checkpoint(*settings):
    """Return whether the resumed job's samples have the digest that the release stored."""
    file = resumed_job_file(*settings)
    model = resolve_model(file)
    rules = model.sizes.diffusion
    data = prepare_media(file, model, rules) if rules else prepare_tokens(file, model)

    stored_digest = find_checkpoint(Path("run")).manifest.data_digest
    return data.digest(file.job, 16) == stored_digest


@pytest.mark.parametrize(
    "names",
    [("dev_to_articles.txt", "training_manuals.jsonl"), ("README.txt", "test.jsonl"), ("about.txt", "val/b.jsonl")],
    ids=str,
)
def test_a_run_goes_on_with_the_text_files_that_it_began_with(names):
    """The release read files of these names as it did the fixture's, and read no tables."""
    copy_fixture("v1-released-full")
    text_name, jsonl_name = names
    os.renames("corpus/a.txt", f"corpus/{text_name}")
    os.renames("corpus/b.jsonl", f"corpus/{jsonl_name}")
    write_documents("corpus", "more.parquet", "more.jsonl.zst")
    write("corpus/more.csv", "text\n" + "one more row\n" * 99)

    assert samples_match_checkpoint()
    assert samples_match_checkpoint("eval.path=corpus")


def test_a_run_is_told_of_held_out_files_that_it_trains_on():
    copy_fixture("v1-released-full")
    os.rename("corpus/b.jsonl", "corpus/test.jsonl")

    with collected_notes() as notes:
        assert samples_match_checkpoint()
    assert "warning: data.file_rules = 1 trains on test.jsonl" in "\n".join(notes)
    assert not samples_match_checkpoint("data.file_rules=2")


@pytest.mark.parametrize("folder", ["test", "masks"])
def test_a_run_goes_on_with_the_pictures_that_it_began_with(folder):
    copy_fixture("v1-released-diffusion")
    for extension in ("png", "txt"):
        os.renames(f"clips/3_stripes/red.{extension}", f"clips/{folder}/bar.{extension}")
    Image.new("RGB", (32, 32)).save("clips/unread.tga")
    Path("clips/unread.txt").write_text("in a format that the release passed over")

    assert samples_match_checkpoint()
    assert samples_match_checkpoint(f"eval.path=clips/{folder}")


def test_a_run_keeps_filling_the_last_batch_of_its_buckets():
    copy_fixture("v1-released-diffusion")
    assert resumed_job().data.last_batch == "fill"


def test_other_samples_under_the_same_job_are_refused(xb):
    copy_fixture("v1-released-full")
    write_documents("corpus", "c.jsonl")
    assert "--set data.file_rules=1" in train(xb, status=2).err


@pytest.mark.exhaustive
@pytest.mark.parametrize("setting", ["data.file_rules=1", "data.seq_len=8"])
def test_other_samples_that_the_job_asks_for_are_accepted(xb, setting):
    copy_fixture("v1-released-full")
    write_documents("corpus", "c.jsonl")
    assert "have changed" in train(xb, setting, "train.steps=3").err


def test_a_stated_key_takes_the_place_of_an_earlier_default():
    copy_fixture("v1-released-diffusion")
    assert resumed_job().data.sizes == ["832x480"]
    assert resumed_job("data.sizes=64x64").data.sizes == ["64x64"]
    assert resumed_job("data.resolutions=64").data.sizes is None


def test_a_branch_onto_other_data_has_todays_defaults():
    copy_fixture("v1-released-diffusion")
    assert resumed_job("output.dir=branch", "checkpoint.start_from=run", "data.path=other").data.sizes is None


def test_an_imported_job_keeps_what_its_run_had_where_the_trainer_implies_otherwise():
    copy_fixture("v1-released-diffusion")
    Path("run.toml").write_text(PIPE.replace("'flux'", "'wan'").replace("diffusers_path", "ckpt_path"))
    Path("dataset.toml").write_text("resolutions = [64]\n[[directory]]\npath = 'clips'\n")

    imported = load_job("run.toml", ["output.dir=run"])
    assert imported.job.data.subfolders is False
    assert imported.job.prepare.vae_tiling is False
    assert imported.job.diffusion.posterior == "mean"

    resumed, _ = with_inherited_settings(imported)
    assert resumed.job.data.subfolders is True
    assert resumed.job.prepare.vae_tiling is True
    assert resumed.job.diffusion.posterior == "sample"
    assert resumed.job.data.resolutions == [64]
