"""Writing a LoRA in the form that its reader expects, with its scale and its base."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from xbackend.checkpoint.tokenizer_files import write_json
from xbackend.checkpoint.weights import TrainedModel
from xbackend.job.adapters import (
    BASE_OVERRIDES,
    DIFFUSERS_CONFIG,
    FOLDED_SCALE,
    FORMS,
    HALVES,
    PEFT_CONFIG,
    UPSTREAM_NAMES,
)
from xbackend.messages import note
from xbackend.modeling.lora import LoraFamily
from xbackend.spec.family import Config
from xbackend.task import load_task


@dataclass(frozen=True)
class OwnBase:
    """The base that an adapter names in place of the run's source, and the `model.config` that made it of that."""

    folder: Path
    overrides: Config


def write_adapter(model: TrainedModel, form: str, folder: Path, own_base: OwnBase | None = None) -> None:
    family = model.family
    assert isinstance(family, LoraFamily)
    settings = family.settings
    sizes = model.resolved.sizes
    metadata = {
        "format": "pt",
        "base_family": model.record.family,
        "base_width": str(sizes.width),
        "base_depth": str(sizes.layers),
        "rank": str(settings.rank),
        "alpha": str(settings.alpha),
    }
    if model.record.fingerprint is None:
        note("the adapter's frozen weights are random, so no file has them: --merge writes a model that stands alone")
    elif own_base:
        metadata["base_model"] = str(own_base.folder)
        metadata[BASE_OVERRIDES] = json.dumps(own_base.overrides)
    else:
        metadata["base_model"] = str(model.resolved.location)

    prefix = FORMS[form].prefix
    task = load_task(model.resolved)
    names = {layer: task.adapter_layer_name(form, layer) for layer in family.targets}
    factors = dict.fromkeys(HALVES, 1.0)
    if form == "peft":
        _write_peft_config(family, metadata.get("base_model"), folder)
    elif settings.scale != 1:
        # ComfyUI reads no header, and diffusers reads `.alpha` tensors for few models. A scale of 1 needs neither.
        factors = _split_over_halves(settings.scale)
        metadata[FOLDED_SCALE] = json.dumps({"lora_alpha": settings.alpha, "use_rslora": settings.rslora} | factors)
    if form == "diffusers":
        targets = sorted(family.peft_config().target_modules or ())
        stated = {"r": settings.rank, "lora_alpha": settings.rank, "use_rslora": False, "target_modules": targets}
        metadata[DIFFUSERS_CONFIG] = json.dumps({prefix + key: value for key, value in stated.items()})
    renamed = {name: layer for layer, name in names.items() if not name.endswith(f".{layer}")}
    if renamed:
        metadata[UPSTREAM_NAMES] = json.dumps(renamed)

    tensors: dict[str, Tensor] = {}
    for layer, name in names.items():
        for half in HALVES:
            tensors[name + half] = model.read_scaled(layer + half, factors[half])
    save_file(tensors, folder / FORMS[form].file, metadata)


def _split_over_halves(scale: float) -> dict[str, float]:
    """A factor for each half. In fp16, a small scale on one half alone would push its values out of range."""
    power_of_two = 2.0 ** math.trunc(math.log2(scale) / 2)
    return {HALVES[0]: power_of_two, HALVES[1]: scale / power_of_two}


def _write_peft_config(family: LoraFamily, base: str | None, folder: Path) -> None:
    """With only the keys that a plain LoRA needs, since an older PEFT refuses those that it does not know."""
    config = family.peft_config()
    values = {
        "peft_type": "LORA",
        "task_type": family.base.peft_task,
        "base_model_name_or_path": base,
        "inference_mode": True,
        "r": config.r,
        "lora_alpha": config.lora_alpha,
        "use_rslora": config.use_rslora,
        "lora_dropout": config.lora_dropout,
        "target_modules": sorted(config.target_modules or ()),
        "fan_in_fan_out": config.fan_in_fan_out,
        "bias": "none",
    }
    write_json(folder / PEFT_CONFIG, values)
