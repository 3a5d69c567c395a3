"""Writing a LoRA in the form that its reader expects, with its scale and its base."""

import json
import math
from pathlib import Path

import torch
from safetensors.torch import save_file

from xbackend.checkpoint.weights import TrainedModel
from xbackend.job.lora import DIFFUSERS_CONFIG, FORMS
from xbackend.messages import note
from xbackend.training.lora import LoraFamily

#: What decides how an adapter computes. A reader with an older PEFT would refuse the newer keys.
_CARRIED = ("r", "lora_alpha", "use_rslora", "target_modules")


def write_adapter(model: TrainedModel, form: str, folder: Path) -> None:
    family, record, sizes = model.family, model.record, model.resolved.sizes
    assert isinstance(family, LoraFamily)
    config, settings, prefix = family.peft_config(), family.settings, FORMS[form].prefix
    tensors = {prefix + name: model.read(name) for name in model.adapter_names}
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
    elif (alpha := settings.alpha * (math.sqrt(settings.rank) if settings.rslora else 1)) != settings.rank:
        # ComfyUI takes a missing alpha for the rank, and without these tensors diffusers reads this form too.
        tensors |= {f"{prefix}{layer}.alpha": torch.tensor(float(alpha)) for layer in family.targets}
    save_file(tensors, folder / FORMS[form].file, metadata)
