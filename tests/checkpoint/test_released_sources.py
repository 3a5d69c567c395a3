"""A run that began in format 1 goes on with the files that its release read, where a source has several forms."""

import json
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from tests.checkpoint.released import assert_continued, copy_fixture
from tests.checkpoint.runs import assert_identical, train
from tests.sources.folders import edit_json
from xbackend.job.stored import stored_weights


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
