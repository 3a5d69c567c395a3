"""Load a LoRA adapter into the reference model of `xb verify`, with PEFT's or diffusers' own loader.

xbackend's code for reading adapters is not used, so that an adapter which the job misreads makes `xb verify` fail.
"""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import peft
import torch
from peft.tuners.lora import LoraLayer
from peft.utils import ModulesToSaveWrapper
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn

from xbackend.job.adapters import FOLDED_SCALE, UPSTREAM_NAMES

#: The prefixes of the keys of an adapter in ComfyUI's format.
_COMFYUI_PREFIXES = ("diffusion_model.", "transformer.")
_PEFT_FILE = "adapter_model.safetensors"
#: The name under which PEFT keeps a model's only adapter.
_ADAPTER_NAME = "default"

#: A model or a model class of diffusers, whose loading methods come from mixins without type hints.
DiffusersModel = Any


def try_to_load_adapter(model: nn.Module, file: Path) -> bool:
    """Put an adapter into `model`, trainable and without dropout. Returns False if no stock loader reads the file.

    The format is recognized by the file's name and keys: PEFT's (`base_model.model.*` in `adapter_model.safetensors`),
    diffusers' (`transformer.*`), or ComfyUI's (`diffusion_model.*`, or with `.alpha` tensors).
    """
    with safe_open(file, framework="pt") as opened:
        keys = list(opened.keys())
        metadata = opened.metadata() or {}

    has_peft_name = file.name == _PEFT_FILE
    has_alphas = any(key.endswith(".alpha") for key in keys)
    is_from_peft = has_peft_name and all(key.startswith("base_model.model.") for key in keys)
    is_from_diffusers = not has_peft_name and all(key.startswith("transformer.") for key in keys)
    diffusers_model: DiffusersModel = model

    if is_from_peft and not has_alphas:
        peft.PeftModel.from_pretrained(model, file.parent, is_trainable=True, torch_device="cpu")
    elif not hasattr(model, "load_lora_adapter"):
        return False
    elif is_from_diffusers and not has_alphas:
        with quiet_diffusers():
            diffusers_model.load_lora_adapter(str(file.parent), weight_name=file.name, adapter_name=_ADAPTER_NAME)
    elif all(key.startswith(_COMFYUI_PREFIXES) for key in keys):
        layer_names = json.loads(metadata.get(UPSTREAM_NAMES, "{}"))
        _load_comfyui_adapter(diffusers_model, file, layer_names)
    else:
        return False

    if FOLDED_SCALE in metadata:
        _unfold_scale(model, json.loads(metadata[FOLDED_SCALE]))

    _prepare_for_training(model)
    return True


def _prepare_for_training(model: nn.Module) -> None:
    """Freeze every parameter except the LoRA matrices and the saved modules, and turn off LoRA's dropout."""
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(".lora_" in name or ".modules_to_save." in name)

    # A saved module takes the place of PEFT's wrapper around it, so that it has the name that it has in the job.
    for name, module in list(model.named_modules()):
        if isinstance(module, ModulesToSaveWrapper):
            model.set_submodule(name, module.modules_to_save[_ADAPTER_NAME])
    for layer in model.modules():
        if isinstance(layer, LoraLayer):
            layer.lora_dropout[_ADAPTER_NAME] = nn.Identity()


def _load_comfyui_adapter(model: DiffusersModel, file: Path, layer_names: Mapping[str, str]) -> None:
    """Load an adapter in ComfyUI's format through diffusers, and then set each layer's scale.

    diffusers loads the LoRA matrices at the scale 1. A layer's real alpha is its `.alpha` tensor, or else that of the
    PEFT config beside the file. `layer_names` has diffusers' name for each layer that is renamed in the file.
    """
    matrices = {}
    alphas = {}
    for key, tensor in load_file(file).items():
        # The key `diffusion_model.blocks.0.q.lora_A.weight` belongs to the layer `blocks.0.q`.
        stored_layer = re.sub(r"\.(lora_[AB]\.weight|alpha)$", "", key)
        without_prefix = stored_layer.partition(".")[2]
        layer = layer_names.get(stored_layer, without_prefix)

        if key.endswith(".alpha"):
            alphas[layer] = tensor.item()
        else:
            suffix = key.removeprefix(stored_layer)
            matrices[f"transformer.{layer}{suffix}"] = tensor

    with quiet_diffusers():
        model.load_lora_adapter(matrices, adapter_name=_ADAPTER_NAME)

    config = None
    if file.name == _PEFT_FILE:
        config = peft.LoraConfig.from_pretrained(str(file.parent))

    for name, module in model.named_modules():
        if not isinstance(module, LoraLayer):
            continue
        if isinstance(config, peft.LoraConfig):
            module.lora_alpha[_ADAPTER_NAME] = config.lora_alpha
            module.use_rslora[_ADAPTER_NAME] = config.use_rslora
        if name in alphas:
            module.lora_alpha[_ADAPTER_NAME] = alphas[name]
        # This makes PEFT compute the layer's scale again, from its alpha and rank.
        module.set_scale(_ADAPTER_NAME, 1.0)


@torch.no_grad()
def _unfold_scale(model: nn.Module, factors: Mapping[str, float]) -> None:
    """Move the factors that an export multiplied into the LoRA matrices back into each layer's scale.

    The model's output stays the same, and its gradients become those of the matrices that the job trains. `factors`
    is keyed by the suffix of a matrix's name, such as `.lora_A.weight`.
    """
    for layer in model.modules():
        if not isinstance(layer, LoraLayer):
            continue
        for matrix_name in ("lora_A", "lora_B"):
            factor = factors.get(f".{matrix_name}.weight", 1.0)
            matrix = getattr(layer, matrix_name)[_ADAPTER_NAME].weight
            matrix.div_(factor)
            layer.scaling[_ADAPTER_NAME] *= factor


@contextlib.contextmanager
def quiet_diffusers() -> Iterator[None]:
    """Silence diffusers' warnings, which would list the tensors of the layers that were cut."""
    from diffusers.utils import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
