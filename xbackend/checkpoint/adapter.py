"""Writes a trained LoRA adapter in the format of PEFT, diffusers or ComfyUI, for `xb export`.

The base is the frozen model that the adapter was trained on. The scale is the factor on the adapter's output, usually
alpha / rank. For readers that would not apply the scale, it is folded (multiplied) into the two LoRA matrices.
"""

import itertools
import json
import math
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from xbackend.checkpoint.tokenizer_files import write_json
from xbackend.checkpoint.weights import TrainedModel
from xbackend.job.adapters import (
    ADAPTER_FORMATS,
    BASE_OVERRIDES,
    DIFFUSERS_CONFIG,
    FOLDED_SCALE,
    LORA_MATRIX_SUFFIXES,
    PEFT_CONFIG,
    UPSTREAM_NAMES,
    strip_format_prefix,
)
from xbackend.job.expert_adapters import make_fused_patterns
from xbackend.messages import note
from xbackend.modeling.expert_lora import name_layers_as_peft, to_peft_layout
from xbackend.modeling.lora import LoraFamily
from xbackend.spec.family import Config
from xbackend.task import load_task


@dataclass(frozen=True)
class ModifiedBase:
    """A base model that is exported with its adapter, because `model.config` made it differ from `model.source`."""

    folder: Path
    #: The job's `model.config`.
    overrides: Config


def write_adapter(
    model: TrainedModel, adapter_format: str, folder: Path, modified_base: ModifiedBase | None = None
) -> None:
    """Write the model's adapter into `folder`, in `adapter_format`, which is a value of `--format`.

    The safetensors header records the base, any folded scale and any renamed layers, so that xbackend can read the file
    back. The "peft" format also gets a config file. `modified_base` is None if the base is the unchanged source.
    """
    family = model.family
    assert isinstance(family, LoraFamily)
    settings = family.settings
    header = _describe_adapter(model, family)
    header |= _describe_base(model, modified_base)

    peft_layers = {layer: layer for layer in family.targets} | name_layers_as_peft(list(family.stacks.values()))
    # PEFT reads a tied weight under each of its names, and wants a saved module's buffers too.
    in_saved_modules = [name for name in model.model_names if name.rpartition(".")[0] in family.trained_modules]
    saved_names = list(dict.fromkeys([*family.trained_parameters, *in_saved_modules]))

    # A layer or tensor may have a second name in the file, with which the adapter also loads onto a wrapper.
    task = load_task(model.resolved)
    exported_names = {}
    for name in (*peft_layers.values(), *saved_names):
        exported_names[name] = [task.adapter_layer_name(adapter_format, own) for own in _list_spellings(family, [name])]

    # PEFT reads the scale from its config. ComfyUI reads no header, and diffusers reads `.alpha` tensors for few
    # models, so for those two the scale is multiplied into the matrices.
    factors = dict.fromkeys(LORA_MATRIX_SUFFIXES, 1.0)
    if adapter_format == "peft":
        _write_peft_config(family, header.get("base_model"), folder)
    elif settings.scale != 1:
        factors = _split_scale(settings.scale)
        folded = {"lora_alpha": settings.alpha, "use_rslora": settings.rslora, **factors}
        header[FOLDED_SCALE] = json.dumps(folded)
    if adapter_format == "diffusers":
        header[DIFFUSERS_CONFIG] = json.dumps(
            _build_diffusers_config(family, prefix=ADAPTER_FORMATS[adapter_format].prefix)
        )

    # Where the format renames a layer, and does not only prefix it, the header tells how to read the file back.
    upstream_names: dict[str, str] = {}
    for layer, names in exported_names.items():
        upstream_names |= {name: layer for name in names if strip_format_prefix(name) != layer}
    if upstream_names:
        header[UPSTREAM_NAMES] = json.dumps(upstream_names)

    tensors: dict[str, Tensor] = {}
    for layer, peft_layer in peft_layers.items():
        for name, (suffix, factor) in itertools.product(exported_names[peft_layer], factors.items()):
            matrix = model.read_scaled(layer + suffix, factor)
            tensors[name + suffix] = to_peft_layout(suffix, matrix) if layer in family.stacks else matrix
    for saved_name in saved_names:
        for name in exported_names[saved_name]:
            tensors[name] = model.read(family.upstream_name(saved_name))
    save_file(tensors, folder / ADAPTER_FORMATS[adapter_format].file, header)


def _list_spellings(family: LoraFamily, names: Collection[str]) -> list[str]:
    """Return the names, and then those that they have in the multimodal model around the trained one, if any."""
    form = family.base.stored_form
    return list(dict.fromkeys([*names, *map(form.name_in_wrapper, names)]))


def _describe_adapter(model: TrainedModel, family: LoraFamily) -> dict[str, str]:
    """Return the entries of the safetensors header that give the adapter's size, and the kind of model that it fits."""
    sizes = model.resolved.sizes
    return {
        "format": "pt",
        "base_family": model.record.family,
        "base_width": str(sizes.width),
        "base_depth": str(sizes.layers),
        "rank": str(family.settings.rank),
        "alpha": str(family.settings.alpha),
    }


def _describe_base(model: TrainedModel, modified_base: ModifiedBase | None) -> dict[str, str]:
    """Return the header entries that locate the base. A random base has no fingerprint, and gets a message instead."""
    if model.record.fingerprint is None:
        note("the adapter's frozen weights are random, so no file has them. Use --merge to export a complete model")
        return {}
    if modified_base:
        return {"base_model": str(modified_base.folder), BASE_OVERRIDES: json.dumps(modified_base.overrides)}
    return {"base_model": str(model.resolved.location)}


def _split_scale(scale: float) -> dict[str, float]:
    """Split the scale into a factor for each of LoRA's two matrices, keyed by the suffix of the matrix's name.

    In fp16, a small scale on one matrix alone would make its values underflow. The first factor is a power of two near
    the scale's square root, so it causes no rounding. A scale of 0.125 gives 0.5 for A and 0.25 for B.
    """
    down_suffix, up_suffix = LORA_MATRIX_SUFFIXES
    power_of_two = 2.0 ** math.trunc(math.log2(scale) / 2)
    return {down_suffix: power_of_two, up_suffix: scale / power_of_two}


def _build_diffusers_config(family: LoraFamily, *, prefix: str) -> Config:
    """Return the LoRA's config as diffusers reads it from a header. Its scale is 1, since the matrices hold that."""
    rank = family.settings.rank
    targets = sorted(family.peft_config().target_modules or ())
    config = {"r": rank, "lora_alpha": rank, "use_rslora": False, "target_modules": targets}
    return {prefix + key: value for key, value in config.items()}


def _write_peft_config(family: LoraFamily, base: str | None, folder: Path) -> None:
    """Write PEFT's config with only the keys that this adapter needs, since an older PEFT refuses unknown ones."""
    config = family.peft_config()
    carried_parts = family.base.stored_form.carried_parts
    targets = family.targets if carried_parts else config.target_modules or ()
    values: dict[str, object] = {
        "peft_type": "LORA",
        "task_type": family.base.peft_task,
        "base_model_name_or_path": base,
        "inference_mode": True,
        "r": config.r,
        "lora_alpha": config.lora_alpha,
        "use_rslora": config.use_rslora,
        "lora_dropout": config.lora_dropout,
        "target_modules": sorted(_list_spellings(family, targets)),
        "fan_in_fan_out": config.fan_in_fan_out,
        "bias": "none",
    }
    if carried_parts:
        # A vision tower's layers can have the same short names, and in Llama 4 they even end in the same full names.
        values["exclude_modules"] = f"({'|'.join(map(re.escape, carried_parts))})\\..*"
    if family.stacks:
        # PEFT refuses dropout beside adapters on stacks.
        values |= {"target_parameters": _list_spellings(family, family.stacks), "lora_dropout": 0.0}
    if family.settings.doubles_fused_rank:
        values |= make_fused_patterns(family.settings.rank, family.settings.alpha)
    if family.trained_modules:
        values["modules_to_save"] = _list_spellings(family, family.trained_modules)
    if any(name in family.plan.tied for name in family.trained_parameters):
        # Without this, PEFT would give the embedding and the head a copy each.
        values["ensure_weight_tying"] = True
    write_json(folder / PEFT_CONFIG, values)
