"""A diffusion adapter has the trainer's strength in every form, whichever loader reads it."""

import math
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.checkpoint.runs import train
from tests.diffusion.outputs import lora_products, trained_weights
from tests.diffusion.pipelines import load_pipeline, write_media_job
from tests.jobs import exhaustive

FILE_OF_FORMAT = {"diffusers": "pytorch_lora_weights.safetensors", "comfyui": "comfyui_lora.safetensors"}


def weight_changes_in_comfyui(file):
    """Return what ComfyUI adds to each layer. It reads no header, and scales only by an `.alpha` tensor."""
    tensors = load_file(file)
    changes = lora_products(tensors)
    for layer in changes:
        if f"{layer}.alpha" in tensors:
            rank = len(tensors[f"{layer}.lora_A.weight"])
            changes[layer] *= tensors[f"{layer}.alpha"].item() / rank
    return changes


def weight_changes_in_diffusers(pipeline, adapter):
    """Return what diffusers adds to each layer, for an adapter's path or its tensors."""
    pipeline.load_lora_weights(adapter, adapter_name="tried")
    changes = {}
    for name, layer in pipeline.transformer.named_modules():
        if hasattr(layer, "lora_A"):
            changes[name] = layer.get_delta_weight("tried").detach()

    pipeline.unload_lora_weights()
    return changes


def sorted_norms(changes):
    """Return a summary of weight changes that does not depend on the layers' names."""
    norms = torch.stack([change.norm() for change in changes.values()])
    return norms.sort().values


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
    products = lora_products(trained_weights())
    trained = {layer: scale * product for layer, product in products.items()}

    pipeline = load_pipeline(pipelines(name))
    for form, file_name in FILE_OF_FORMAT.items():
        assert xb("export", "run", form, "--format", form).status == 0
        file = Path(form, file_name)
        torch.testing.assert_close(sorted_norms(weight_changes_in_comfyui(file)), sorted_norms(trained))
        if (name, form) == ("cogvideox", "comfyui"):
            # diffusers has no converter for these names, which are those of ComfyUI's own CogVideoX.
            assert "diffusion_model.blocks.0.q" in weight_changes_in_comfyui(file)
            continue
        torch.testing.assert_close(weight_changes_in_diffusers(pipeline, str(file)), trained)
        # Some wrappers read the tensors themselves, and so drop the header.
        torch.testing.assert_close(weight_changes_in_diffusers(pipeline, load_file(file)), trained)


@pytest.mark.exhaustive
@pytest.mark.parametrize("form", FILE_OF_FORMAT)
def test_an_adapter_is_continued_with_the_weights_and_alpha_that_it_was_trained_with(xb, pipelines, form):
    lora = {"rank": 3, "alpha": 20, "rslora": True}
    write_media_job("wan", pipelines, lora=lora, train={"steps": 1}, export={"format": form})
    train(xb)

    lora["adapter"] = "run/exports/step-00000001"
    write_media_job("wan", pipelines, lora=lora, train={"steps": 1}, optimizer={"lr": 0})
    train(xb, output="next")
    torch.testing.assert_close(lora_products(trained_weights("next")), lora_products(trained_weights()))
