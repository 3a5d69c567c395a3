"""A diffusion adapter has the trainer's strength in every form, whichever loader reads it."""

import math
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.checkpoint.runs import stored, train
from tests.diffusion.pipelines import load_pipeline, write_media_job
from tests.jobs import exhaustive

FILES = {"diffusers": "pytorch_lora_weights.safetensors", "comfyui": "comfyui_lora.safetensors"}
_A = ".lora_A.weight"
_B = ".lora_B.weight"


def products(tensors):
    """By layer, the product of the adapter's two halves."""
    layers = [name.removesuffix(_A) for name in tensors if name.endswith(_A) and not name.startswith("optimizer.")]
    return {layer: tensors[layer + _B].float() @ tensors[layer + _A].float() for layer in layers}


def in_comfyui(file):
    """ComfyUI reads no header. It scales a layer by its `.alpha` tensor over the rank, or else by 1."""
    tensors = load_file(file)
    changes = products(tensors)
    for layer in changes:
        if f"{layer}.alpha" in tensors:
            changes[layer] *= tensors[f"{layer}.alpha"].item() / len(tensors[layer + _A])
    return changes


def in_diffusers(pipeline, adapter):
    pipeline.load_lora_weights(adapter, adapter_name="tried")
    layers = {name: layer for name, layer in pipeline.transformer.named_modules() if hasattr(layer, "lora_A")}
    changes = {name: layer.get_delta_weight("tried").detach() for name, layer in layers.items()}
    pipeline.unload_lora_weights()
    return changes


def sizes(changes):
    """For comparing layers whose names differ."""
    return torch.stack([change.norm() for change in changes.values()]).sort().values


@pytest.mark.parametrize(
    ("name", "lora", "scale"),
    [
        ("flux", {"rank": 4, "alpha": 1}, 1 / 4),
        exhaustive("hidream", {"rank": 2, "alpha": 7}, 7 / 2),
        exhaustive("wan", {"rank": 3, "alpha": 5, "rslora": True}, 5 / math.sqrt(3)),
        exhaustive("cogvideox", {"rank": 8, "alpha": 1}, 1 / 8),
    ],
    ids=str,
)
def test_every_loader_applies_every_form_at_the_trainers_strength(xb, pipelines, name, lora, scale):
    write_media_job(name, pipelines, lora=lora, train={"steps": 1})
    train(xb)
    trained = {layer: scale * product for layer, product in products(stored()).items()}
    pipeline = load_pipeline(pipelines(name))
    for form, file_name in FILES.items():
        assert xb("export", "run", form, "--format", form).status == 0
        file = Path(form, file_name)
        torch.testing.assert_close(sizes(in_comfyui(file)), sizes(trained))
        if (name, form) == ("cogvideox", "comfyui"):
            # diffusers has no converter for these names, which are those of ComfyUI's own CogVideoX.
            assert "diffusion_model.blocks.0.q" in in_comfyui(file)
            continue
        torch.testing.assert_close(in_diffusers(pipeline, str(file)), trained)
        # As a wrapper does that reads the tensors itself, and so drops the header.
        torch.testing.assert_close(in_diffusers(pipeline, load_file(file)), trained)


@pytest.mark.exhaustive
@pytest.mark.parametrize("form", FILES)
def test_an_adapter_is_continued_with_the_weights_and_alpha_that_it_was_trained_with(xb, pipelines, form):
    lora = {"rank": 3, "alpha": 20, "rslora": True}
    write_media_job("wan", pipelines, lora=lora, train={"steps": 1}, export={"format": form})
    train(xb)
    lora["adapter"] = "run/exports/step-00000001"
    write_media_job("wan", pipelines, lora=lora, train={"steps": 1}, optimizer={"lr": 0})
    train(xb, output="next")
    torch.testing.assert_close(products(stored("next")), products(stored()))
