"""Holding a source's tensors to the model's, from their headers. Each is used or reported, and none may be missing."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import peft
import torch
from peft.tuners.tuners_utils import check_target_module_exists
from torch import Tensor, nn

from xbackend.errors import InputError
from xbackend.family import Family, named_tensors
from xbackend.job.adapters import FORMS, adapter_tensors, peft_config
from xbackend.job.lora import LoraSettings
from xbackend.job.model import ResolvedModel
from xbackend.job.stored import (
    StoredTensor,
    have_same_values,
    stored_weights,
    unread_files,
    unread_files_warning,
    unused_tensors_warning,
)
from xbackend.modeling.lora import LoraFamily, is_adapter
from xbackend.modeling.weights import find_in_adapter, find_pretrained

#: Tables that older libraries saved, and that every model now computes from its config.
_COMPUTED_BUFFERS = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$", r"\.attn\.masked_bias$")
#: PEFT's settings that choose an adapter's layers.
_LAYER_CHOICES = ("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern")


def source_warnings(model: ResolvedModel, family: Family, weights: Path | None) -> list[str]:
    """Where the model is not simply what its files say. Raises InputError where the files cannot fill it.

    `weights` is None where they are random, or not on this machine.
    """
    warnings = [
        f"model.config.{key} has no effect: train.precision decides"
        for key in ("dtype", "torch_dtype")
        if key in model.overrides
    ]
    warnings += model.family.config_warnings(model.config)
    if model.lora and model.lora.adapter:
        _require_fitting_adapter(model, family, model.lora)
    if model.merged_adapter:
        _require_fitting_adapter(model, LoraFamily(family, model.merged_adapter), model.merged_adapter)
    if weights is None:
        return warnings

    for key, change in model.changed_by_weights.items():
        value = str(change.value).lower()
        warnings.append(f"{weights} is trained with {key} = {value}, as the stock library loads it: {change.reason}")
    warnings += _file_warnings(model, weights)
    unused = _unused_tensors(family.base, weights, model.format_1)
    if unused:
        warnings.append(unused_tensors_warning(weights, unused, "model.config"))
    return warnings


def _file_warnings(model: ResolvedModel, weights: Path) -> Iterator[str]:
    unread = unread_files(weights, format_1=model.format_1)
    own_adapter = weights / FORMS["peft"].file
    applied = model.merged_adapter or model.lora
    if applied and applied.adapter and applied.adapter in unread:
        unread.remove(applied.adapter)
    if applied and applied.adapter == own_adapter:
        use = "merged into them" if model.merged_adapter else "the one that this job trains on"
        yield f"{weights} has an adapter beside its weights, which is {use}"
    if unread:
        yield unread_files_warning(weights, unread)


def _empty_model(family: Family) -> nn.Module:
    with torch.device("meta"):
        return family.build()


def _unused_tensors(family: Family, weights: Path, format_1: bool) -> list[str]:
    stored = stored_weights(weights, format_1=format_1)
    empty = _empty_model(family)
    used = set()
    for name, tensor in named_tensors(empty, family).items():
        found = find_pretrained(name, tuple(tensor.shape), family, weights, stored)
        _require_usable(found, tensor)
        # A file may hold a tensor under several of its names, as it may a tied head.
        for other in family.stored_names(name):
            if other in stored and (stored[other] is found or have_same_values(stored[other], found)):
                used.add(other)
    harmless = [*_COMPUTED_BUFFERS, *(getattr(empty, "_keys_to_ignore_on_load_unexpected", None) or ())]
    return [name for name in stored if name not in used and not re.search("|".join(harmless), name)]


def _require_usable(stored: StoredTensor, tensor: Tensor) -> None:
    if stored.span.stop > stored.file.stat().st_size:
        raise InputError(f"{stored.file} cannot be read: it ends before {stored.key} does. Download or copy it again.")
    if tensor.is_floating_point() and not stored.dtype.startswith(("F", "BF")):
        raise InputError(f"{stored.file}: {stored.key} is quantized to {stored.dtype}. Name weights in bf16 or fp32.")


def _require_fitting_adapter(model: ResolvedModel, family: Family, settings: LoraSettings) -> None:
    assert settings.adapter is not None
    stored = adapter_tensors(settings.adapter)
    for name, tensor in named_tensors(_empty_model(family), family).items():
        if is_adapter(name):
            find_in_adapter(name, tuple(tensor.shape), settings.adapter, stored, model.location)
    if not model.format_1:
        _require_targeted(settings, peft_config(settings.adapter))


def _require_targeted(settings: LoraSettings, config: Mapping[str, object]) -> None:
    """PEFT leaves out the tensors of a layer that the adapter's config does not choose."""
    if config.get("target_modules") in (None, "all-linear"):
        return
    choice = peft.LoraConfig()
    for key in _LAYER_CHOICES:
        setattr(choice, key, config.get(key))
    for layer in settings.targets or ():
        if not check_target_module_exists(choice, layer):
            raise InputError(
                f"{settings.adapter} has weights for {layer}, which its config does not target, so PEFT would leave "
                "them out. Give the adapter its own config, or remove those tensors."
            )
