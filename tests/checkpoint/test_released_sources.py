"""A run that began in format 1 goes on with the files that its release read, where a source has several forms."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file
from xbackend.tasks.language.assets import export_assets

from tests.checkpoint.released import assert_continued, copy_fixture
from tests.checkpoint.runs import assert_identical, train
from tests.sources.folders import edit_json
from xbackend.job.stored import stored_weights
from xbackend.rundir.checkpoints import find_checkpoint


@pytest.mark.exhaustive
def test_a_run_resumes_and_exports_although_its_sources_config_names_other_weights(xb):
    copy_fixture("v1-released-lora")
    assert xb("export", "run", "expected", "--merge", "--base", "base").status == 0

    doubled = {name: 2 * tensor for name, tensor in load_file("base/model.safetensors").items()}
    save_file(doubled, "base/other.safetensors")
    edit_json("base/config.json", transformers_weights="other.safetensors")

    result = xb("export", "run", "model", "--merge", "--base", "base")
    assert result.status == 0, result.err
    assert_identical(load_file("model/model.safetensors"), load_file("expected/model.safetensors"))

    for steps in (3, 5):  # The second resume is from today's format.
        resumed = train(xb, f"train.steps={steps}", devices=1)
        assert "the weights that the stock library reads" in resumed.err
    assert_continued()
    assert xb("export", "run", "last", "--merge").status == 0


def files_read(folder, *, format_1):
    """Return the names of the files in `folder` from which a run takes its weights."""
    tensors = stored_weights(Path(folder), format_1=format_1)
    return {tensor.file.name for tensor in tensors.values()}


def test_format_1_reads_a_diffusion_folders_single_file_before_its_index():
    copy_fixture("v1-released-lora")
    tensors = load_file("base/model.safetensors")

    Path("both").mkdir()
    save_file(tensors, "both/diffusion_pytorch_model.safetensors")
    save_file(tensors, "both/shard.safetensors")
    index = {"weight_map": dict.fromkeys(tensors, "shard.safetensors")}
    Path("both/diffusion_pytorch_model.safetensors.index.json").write_text(json.dumps(index))

    assert files_read("both", format_1=True) == {"diffusion_pytorch_model.safetensors"}
    assert files_read("both", format_1=False) == {"shard.safetensors"}


def test_a_format_1_export_has_no_login_from_the_sources_tokenizer():
    copy_fixture("v1-released-lora")
    checkpoint = find_checkpoint(Path("run"))
    # Make the run's tokenizer its source's own, so that the export takes the source's files.
    checkpoint.manifest.job["data"]["tokenizer"] = None
    shutil.copytree(checkpoint.folder / "assets", "base", dirs_exist_ok=True)
    edit_json("base/tokenizer_config.json", name_or_path="https://me:made-up-password@localhost/m")

    export_assets(checkpoint, str(Path("base").absolute()), Path("model"))
    assert "made-up-password" not in Path("model/tokenizer_config.json").read_text()


def test_a_format_1_export_takes_only_the_side_files_that_the_checkpoint_lacks(xb):
    copy_fixture("v1-released-lora")
    Path("run/checkpoints/step-00000002/assets/LICENSE").write_text("the checkpoint's")
    Path("base/LICENSE").write_text("the source's")
    Path("base/LICENSE.code").write_text("the source's")

    assert xb("export", "run", "model", "--base", "base").status == 0
    assert Path("model/LICENSE").read_text() == "the checkpoint's"
    assert Path("model/LICENSE.code").read_text() == "the source's"
