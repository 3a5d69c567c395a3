"""A diffusion model's tensors are used or reported too, in its transformer and in each frozen component."""

import shutil

import diffusers
import pytest
import torch

from tests.diffusion.conftest import pipelines  # noqa: F401
from tests.diffusion.pipelines import write_media_job
from tests.jobs import exhaustive
from tests.sources.folders import check_findings, edit_json, edit_tensors
from xbackend.job.stored import stored_weights

FILES = {
    "transformer": "diffusion_pytorch_model.safetensors",
    "vae": "diffusion_pytorch_model.safetensors",
    "text_encoder": "model.safetensors",
}


@pytest.fixture
def copy_pipeline(pipelines, tmp_path):  # noqa: F811
    """Return a function that copies a family's tiny pipeline to ./model, writes a job on it, and returns the copy."""

    def copy(name):
        write_media_job(name, pipelines, model={"source": "model"})
        return shutil.copytree(pipelines(name), tmp_path / "model")

    return copy


@pytest.mark.parametrize("name", ["wan", exhaustive("flux"), exhaustive("hidream"), exhaustive("cogvideox-5b-i2v")])
def test_a_stock_pipeline_has_nothing_unused(xb, copy_pipeline, name):
    copy_pipeline(name)
    assert "/model" not in check_findings(xb)


@pytest.mark.parametrize("component", FILES)
def test_a_tensor_too_many_is_reported_and_one_too_few_is_an_error(xb, copy_pipeline, component):
    file = copy_pipeline("wan") / component / FILES[component]
    edit_tensors(lambda tensors: tensors | {"control.weight": torch.ones(2)}, file)
    assert f"warning: {file.parent} has 1 tensor(s) that the model has no place for" in check_findings(xb)

    lost = max(name for name in stored_weights(file) if "norm" in name)
    edit_tensors(lambda tensors: {name: tensor for name, tensor in tensors.items() if name != lost}, file)
    assert f"no weights for {lost}" in check_findings(xb)


def test_blocks_that_the_config_lacks_are_reported(xb, copy_pipeline):
    edit_json(copy_pipeline("wan") / "transformer/config.json", num_layers=1)
    assert "left unused: blocks.1." in check_findings(xb)


def test_shards_beside_a_single_file_are_read_as_diffusers_reads_them(xb, copy_pipeline):
    path = copy_pipeline("wan") / "transformer"
    newer = diffusers.WanTransformer3DModel.from_pretrained(path)
    newer.proj_out.weight.data.zero_()
    newer.save_pretrained("newer", max_shard_size="50KB")
    shutil.copytree("newer", path, dirs_exist_ok=True)

    assert not diffusers.WanTransformer3DModel.from_pretrained(path).proj_out.weight.any()
    assert "-of-" in stored_weights(path)["proj_out.weight"].file.name
    assert f"not read: {FILES['transformer']}" in check_findings(xb)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("scheduler.flow_shfit=5.0", "Did you mean flow_shift?"),
        ("text_encoder.num_layer=1", "Did you mean num_layers?"),
    ],
)
def test_a_mistyped_setting_of_a_component_is_refused(xb, copy_pipeline, setting, message):
    copy_pipeline("wan")
    assert message in check_findings(xb, f"model.config.{setting}")
