"""Writing a LoRA in the form that its reader expects, with its scale and its base."""

import json
import math
from pathlib import Path

import torch
from safetensors.torch import save_file

from xbackend.checkpoint.weights import TrainedModel
from xbackend.job.adapters import DIFFUSERS_CONFIG, FORMS, HALVES, UPSTREAM_NAMES
from xbackend.messages import note
from xbackend.spec.media import MediaSpec
from xbackend.training.lora import LoraFamily

#: What decides how an adapter computes. A reader with an older PEFT would refuse the newer keys.
_CARRIED = ("r", "lora_alpha", "use_rslora", "target_modules")


def write_adapter(model: TrainedModel, form: str, folder: Path) -> None:
    family, record, sizes = model.family, model.record, model.resolved.sizes
    assert isinstance(family, LoraFamily)
    config, settings, prefix = family.peft_config(), family.settings, FORMS[form].prefix
    spec, names = model.resolved.family, {layer: prefix + layer for layer in family.targets}
    if form == "comfyui" and isinstance(spec, MediaSpec):
        names = {layer: spec.comfyui_name(layer) for layer in names}
    tensors = {name + half: model.read(layer + half) for layer, name in names.items() for half in HALVES}
    facts = {"base_width": sizes.width, "base_depth": sizes.layers, "rank": settings.rank, "alpha": settings.alpha}
    metadata = {"format": "pt", "base_family": record.family} | {key: str(value) for key, value in facts.items()}
    if record.fingerprint is None:
        note("the adapter's frozen weights are random, so no file has them: --merge writes a model that stands alone")
    else:
        config.base_model_name_or_path = metadata["base_model"] = str(record.location)
    if form == "peft":
        config.task_type, config.inference_mode = family.base.peft_task, True
        config.save_pretrained(str(folder))
    elif form == "diffusers":
        stated = {prefix + key: getattr(config, key) for key in _CARRIED}
        metadata[DIFFUSERS_CONFIG] = json.dumps(stated, default=sorted)
    else:
        # ComfyUI takes a missing alpha for the rank, and without these tensors diffusers reads this form too.
        if (alpha := settings.alpha * (math.sqrt(settings.rank) if settings.rslora else 1)) != settings.rank:
            tensors |= {f"{name}.alpha": torch.tensor(float(alpha)) for name in names.values()}
        if renamed := {name: layer for layer, name in names.items() if not name.endswith(f".{layer}")}:
            metadata[UPSTREAM_NAMES] = json.dumps(renamed)
    save_file(tensors, folder / FORMS[form].file, metadata)
