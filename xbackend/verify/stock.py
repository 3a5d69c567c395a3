"""The reference's starting model, read by transformers, diffusers and PEFT themselves.

It calls none of the code that reads weights for training, so a source that we misread fails `xb verify`.
"""

import contextlib
import inspect
import json
import re
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from peft.tuners.lora import LoraLayer
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import nn

from xbackend.errors import InputError
from xbackend.family import Family, named_tensors
from xbackend.job.adapters import FOLDED_SCALE, UPSTREAM_NAMES
from xbackend.job.model import ResolvedModel
from xbackend.libraries.quiet import quiet_transformers
from xbackend.messages import note
from xbackend.modeling.loading import fill_start
from xbackend.modeling.lora import LoraFamily, is_adapter
from xbackend.pieces import Piece
from xbackend.runplan import Setup

#: What single files put before diffusers' names.
_FILE_PREFIXES = ("", "model.diffusion_model.", "diffusion_model.", "dit.")
_COMFYUI_PREFIXES = ("diffusion_model.", "transformer.")
_PEFT_FILE = "adapter_model.safetensors"


def starting_model(setup: Setup, family: Family) -> nn.Module:
    """In fp32, with its adapter, and with the weights that the job begins with."""
    with _stock_errors(), quiet_transformers(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="peft")  # It remarks on the layers that were cut.
        model = _base_model(setup, family.base)
        if not isinstance(family, LoraFamily):
            return model
        adapter = family.settings.adapter
        if adapter and _load_adapter(model, adapter):
            return model
    if adapter:
        note(f"no stock loader reads {adapter} as it is trained, so the reference reads it as the job does")
    family.adapt(model)
    _fill_as_the_job_does(model, setup, family, adapters=True)
    return model


@contextlib.contextmanager
def _stock_errors() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, TypeError, RuntimeError, SafetensorError) as error:
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"the stock library cannot load the job's model, so it has no reference: {cause}") from None


def _base_model(setup: Setup, family: Family) -> nn.Module:
    if setup.weights is not None:
        with torch.device("meta"):
            stock_class = type(family.build_plain())
        if issubclass(stock_class, transformers.PreTrainedModel):
            return _from_transformers(setup.model, setup.weights)
        if setup.model.family.components:
            model = _from_diffusers(stock_class, setup.model, setup.weights, family)
            if model is not None:
                return model
        note(f"no stock loader reads {setup.weights}, so the reference reads it as the job does")
    model = family.build_plain()
    _fill_as_the_job_does(model, setup, family, adapters=False)
    return model


def _fill_as_the_job_does(model: nn.Module, setup: Setup, family: Family, adapters: bool) -> None:
    tensors = named_tensors(model, family)
    pieces = [Piece.unsharded(name, tensor) for name, tensor in tensors.items() if is_adapter(name) == adapters]
    fill_start(pieces, setup, family, report=False)


def _from_transformers(resolved: ResolvedModel, folder: Path) -> nn.Module:
    config = _config_with_changes(resolved, folder)
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(
        folder, config=config, dtype=torch.float32, attn_implementation="sdpa", trust_remote_code=False
    )
    # It has applied an adapter that lies in the folder. The one that the job trains on takes that one's place.
    is_replaced = resolved.lora is not None and resolved.lora.adapter is not None
    for name, layer in list(model.named_modules()):
        if isinstance(layer, LoraLayer):
            if not is_replaced:
                layer.merge()
            model.set_submodule(name, layer.get_base_layer())
    vars(model).pop("peft_config", None)
    trainable: nn.Module = model.requires_grad_(True)
    return trainable


def _config_with_changes(resolved: ResolvedModel, folder: Path) -> Any:
    """The folder's config as transformers reads it, with only what the job and the cut to size have changed."""
    values, _ = transformers.PreTrainedConfig.get_config_dict(folder)
    spec = resolved.family
    unchanged = spec.merge(spec.read_config(values), {})
    for key in unchanged.keys() - resolved.config.keys():
        values.pop(key, None)
    for key, value in resolved.config.items():
        if key in resolved.changed_by_weights:
            # Whether the weights overrule the config is for transformers to find.
            if key in resolved.overrides:
                values[key] = resolved.overrides[key]
        elif key not in unchanged or value != unchanged[key]:
            values[key] = value
    values.setdefault("model_type", resolved.config["model_type"])
    with tempfile.TemporaryDirectory() as temporary:
        Path(temporary, "config.json").write_text(json.dumps(values), encoding="utf-8")
        return transformers.AutoConfig.from_pretrained(temporary, trust_remote_code=False)


def _from_diffusers(stock_class: Any, resolved: ResolvedModel, path: Path, family: Family) -> nn.Module | None:
    """None for a folder that is not diffusers' own, and has no single file of weights either."""
    stored_config = {}
    if (path / "config.json").is_file() and any(path.glob("diffusion_pytorch_model*.safetensors")):
        stored_config = stock_class.load_config(path)
    if stored_config.get("_class_name") != stock_class.__name__:
        file = path if path.is_file() else path / "diffusion_pytorch_model.safetensors"
        return _from_single_file(family.build_plain(), file) if file.is_file() else None

    changes = {}
    for key, argument in inspect.signature(stock_class.__init__).parameters.items():
        if key in resolved.config and resolved.config[key] != stored_config.get(key, argument.default):
            changes[key] = resolved.config[key]
    with _quiet_diffusers():
        model: nn.Module = stock_class.from_pretrained(path, torch_dtype=torch.float32, use_safetensors=True, **changes)
    return model


def _from_single_file(model: nn.Module, file: Path) -> nn.Module:
    """By safetensors and torch alone: diffusers' `from_single_file` expects the original trainers' names."""
    weights = {}
    with safe_open(file, framework="pt") as opened:
        keys = set(opened.keys())
        for name in model.state_dict():
            key = next((prefix + name for prefix in _FILE_PREFIXES if prefix + name in keys), name)
            weights[name] = opened.get_tensor(key)
    model.load_state_dict(weights)
    return model


def _load_adapter(model: Any, file: Path) -> bool:
    """Whether a stock loader has put the adapter into `model`. Its dropout is then off."""
    with safe_open(file, framework="pt") as opened:
        keys = list(opened.keys())
        metadata = opened.metadata() or {}
    has_alphas = any(key.endswith(".alpha") for key in keys)
    is_from_peft = file.name == _PEFT_FILE and all(key.startswith("base_model.model.") for key in keys)
    is_from_diffusers = file.name != _PEFT_FILE and all(key.startswith("transformer.") for key in keys)
    if is_from_peft and not has_alphas:
        peft.PeftModel.from_pretrained(model, file.parent, is_trainable=True, torch_device="cpu")
    elif not hasattr(model, "load_lora_adapter"):
        return False
    elif is_from_diffusers and not has_alphas:
        with _quiet_diffusers():
            model.load_lora_adapter(str(file.parent), weight_name=file.name, adapter_name="default")
    elif all(key.startswith(_COMFYUI_PREFIXES) for key in keys):
        _load_comfyui_adapter(model, file, json.loads(metadata.get(UPSTREAM_NAMES, "{}")))
    else:
        return False
    if FOLDED_SCALE in metadata:
        _unfold_scale(model, json.loads(metadata[FOLDED_SCALE]))
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(".lora_" in name)
    for layer in model.modules():
        if isinstance(layer, LoraLayer):
            layer.lora_dropout["default"] = nn.Identity()
    return True


def _load_comfyui_adapter(model: Any, file: Path, layer_names: Mapping[str, str]) -> None:
    """diffusers loads the halves at the scale 1. A layer's alpha is then its `.alpha` tensor, or that of PEFT's config.

    `layer_names` has diffusers' name for each layer that the file calls otherwise.
    """
    halves = {}
    alphas = {}
    for key, tensor in load_file(file).items():
        stored_layer = re.sub(r"\.(lora_[AB]\.weight|alpha)$", "", key)
        layer = layer_names.get(stored_layer, stored_layer.partition(".")[2])
        if key.endswith(".alpha"):
            alphas[layer] = tensor.item()
        else:
            halves[f"transformer.{layer}{key.removeprefix(stored_layer)}"] = tensor
    with _quiet_diffusers():
        model.load_lora_adapter(halves, adapter_name="default")

    config = peft.LoraConfig.from_pretrained(str(file.parent)) if file.name == _PEFT_FILE else None
    for name, module in model.named_modules():
        if not isinstance(module, LoraLayer):
            continue
        if isinstance(config, peft.LoraConfig):
            module.lora_alpha["default"] = config.lora_alpha
            module.use_rslora["default"] = config.use_rslora
        if name in alphas:
            module.lora_alpha["default"] = alphas[name]
        module.set_scale("default", 1.0)


@torch.no_grad()
def _unfold_scale(model: nn.Module, factors: Mapping[str, float]) -> None:
    """Move what an export multiplied into each half to the layer's scale, where training has it.

    The model computes what it did as the stock loader made it, and its gradients are those of the trained halves.
    """
    for layer in model.modules():
        if isinstance(layer, LoraLayer):
            for half in ("lora_A", "lora_B"):
                factor = factors.get(f".{half}.weight", 1.0)
                getattr(layer, half)["default"].weight.div_(factor)
                layer.scaling["default"] *= factor


@contextlib.contextmanager
def _quiet_diffusers() -> Iterator[None]:
    """It would list the tensors of the layers that were cut."""
    from diffusers.utils import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
