"""A diffusion model loads from folders, single files and the hub, and a source that is wrong is refused."""

import fnmatch
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.checkpoint.runs import train
from tests.diffusion.pipelines import run_check, write_media_job
from tests.jobs import column
from xbackend.job.components import fetch_component
from xbackend.spec.registry import family_spec

WEIGHTS = "diffusion_pytorch_model.safetensors"


def test_components_may_be_single_files_or_folders_of_their_own(xb, pipelines):
    complete = pipelines("cogvideox-i2v")
    write_media_job("cogvideox-i2v", pipelines)
    train(xb, output="complete")

    tensors = load_file(complete / "transformer" / WEIGHTS)
    save_file({f"model.diffusion_model.{key}": value for key, value in tensors.items()}, "dit.safetensors")
    shutil.copy(complete / "text_encoder/model.safetensors", "t5.safetensors")
    shutil.copytree(complete / "vae", "my-vae")
    shutil.copytree(complete, "configs", ignore=shutil.ignore_patterns("*.safetensors"))

    components = {"transformer": "dit.safetensors", "text_encoder": "t5.safetensors", "vae": f"my-vae/{WEIGHTS}"}
    write_media_job("cogvideox-i2v", pipelines, model={"source": "configs", "components": components})
    train(xb, "data.cache=second")
    assert column("loss") == column("loss", "complete")

    # With no config at all, the transformer's follows from its tensors.
    components = {"text_encoder": str(complete), "vae": "my-vae"}
    model = {"source": "dit.safetensors", "components": components, "config": {"out_channels": 4, "in_channels": 8}}
    write_media_job("cogvideox-i2v", pipelines, model=model, data={"frames": 9})
    train(xb, output="alone")
    assert column("loss", "alone") == column("loss", "complete")


def test_a_hub_name_is_read_from_the_hubs_cache(xb, pipelines, monkeypatch):
    repository = Path("hub/models--acme--tiny").absolute()
    commit = "0" * 40
    shutil.copytree(pipelines("cogvideox"), repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    write_media_job("cogvideox", pipelines)
    train(xb, output="local")
    train(xb, "model.source=acme/tiny")
    assert column("loss") == column("loss", "local")


def test_a_hub_repository_may_be_one_component(monkeypatch):
    def download(name, allow_patterns):
        for file in ("config.json", "model.safetensors", "original/consolidated.pth"):
            if any(fnmatch.fnmatch(file, pattern) for pattern in allow_patterns):
                Path("snapshot").mkdir(exist_ok=True)
                Path("snapshot", file).touch()
        return "snapshot"

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    folder = fetch_component(family_spec("hidream"), "text_encoder_4", {"text_encoder_4": "acme/llama"})
    assert sorted(path.name for path in folder.iterdir()) == ["config.json", "model.safetensors"]


def test_unsupported_components_and_caption_lengths_are_refused(xb, pipelines):
    write_media_job("cogvideox-5b-i2v", pipelines, data={"sizes": None})
    save_file({"q.weight": torch.ones(1), "q.scale_weight": torch.ones(1)}, "t5.safetensors")
    assert "quantized with scales" in train(xb, "model.components.text_encoder=t5.safetensors", status=2).err
    assert "has no scheduler_config.json" in train(xb, "model.components.scheduler=./typo", status=2).err
    assert "learned positions for 5" in train(xb, "data.caption_tokens=4", status=2).err


@pytest.mark.parametrize(
    ("setting", "finding"),
    [
        ("lora.targets=q_proj", "error: the LoRA target q_proj"),
        ("model.config.vae.invert_scale_latent=false", "Did you mean invert_scale_latents?"),
        ("model.components.vae={}", "is a AutoencoderKL, but cogvideox needs"),
        ("model.components.text_encoder={}", "is a clip_text_model, but cogvideox needs"),
        ("model.source=Wan-AI/Wan2.2-T2V-A14B-Diffusers", "Only version 2.1"),
        ("model.source=Wan-AI/Wan2.1-T2V-14B", "Wan's own format"),
        ("eval.path=media", "are trained on too"),
        ('data.sizes=["32x32x9", "48x48"]', "only some of its entries a number of frames"),
    ],
)
def test_xb_check_reports_a_setting_that_does_not_fit_the_model(xb, pipelines, setting, finding):
    write_media_job("cogvideox", pipelines)
    assert finding in run_check(xb, setting.format(pipelines("hidream"))).findings


def test_only_an_adapter_is_warned_of_a_size_that_its_base_does_not_render(xb, pipelines):
    # The export of a fully trained model has its bounds raised, so it needs no warning.
    write_media_job("cogvideox", pipelines)
    assert "refuses sizes above" not in run_check(xb, "data.sizes=48x64").findings

    write_media_job("cogvideox", pipelines, lora={"rank": 2})
    assert "refuses sizes above" in run_check(xb, "data.sizes=48x64").findings


@pytest.mark.parametrize("name", ["transformer", "vae", "text_encoder"])
def test_a_missing_path_or_tensor_never_becomes_random_weights(xb, pipelines, name):
    shutil.copytree(pipelines("cogvideox"), "model")
    write_media_job("cogvideox", pipelines, model={"source": "model"})
    assert "there is no" in train(xb, f"model.components.{name}=./typo", status=2).err

    (file,) = Path("model", name).glob("*.safetensors")
    tensors = load_file(file)
    lost = max(key for key in tensors if "norm" in key)
    del tensors[lost]
    save_file(tensors, file, {"format": "pt"})
    assert f"no weights for {lost}" in train(xb, status=2).err

    file.unlink()
    assert name in train(xb, "data.cache=second", status=2).err
    assert run_check(xb).status == 1


@pytest.mark.parametrize(
    ("file", "source", "trainer", "equivalent"),
    [
        ("i2v_1.5/iter_0005000/mp_rank_00/model_optim_rng.pt", "i2v_1.5", "MindSpeed", "THUDM/CogVideoX1.5-5B-I2V."),
        ("CogVideoX-2b-sat/1000/mp_rank_00_model_states.pt", "CogVideoX-2b-sat", "SAT", "THUDM/CogVideoX-2b."),
        ("converted.safetensors", "converted.safetensors", "MindSpeed", "THUDM/CogVideoX1.5-5B or"),
    ],
)
def test_another_trainers_checkpoint_is_refused_with_its_equivalent(xb, pipelines, file, source, trainer, equivalent):
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    save_file({"videodit_blocks.0.norm1.weight": torch.ones(1)}, file)
    write_media_job("cogvideox", pipelines, model={"source": source})

    error = train(xb, status=2).err
    assert f"is a {trainer} checkpoint" in error
    assert equivalent in error
