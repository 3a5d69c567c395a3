"""Checks the tensors in a pretrained model's files against those that the model needs, before any is loaded.

A tensor that the model needs and the files lack is an error. A stored tensor that the model does not use is a warning.
Only the files' headers are read, except to compare tensors that are stored under two names.
"""

import re
from collections.abc import Mapping
from pathlib import Path

import peft
import torch
from peft.tuners.tuners_utils import check_target_module_exists
from torch import Tensor, nn

from xbackend.errors import InputError
from xbackend.family import Family, named_tensors
from xbackend.job.adapters import ADAPTER_FORMATS, read_peft_config
from xbackend.job.derivations import BlockFp8, Computed, Joined, Mxfp4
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
from xbackend.libraries.transformers_compat import get_ignored_tensor_patterns
from xbackend.modeling.added_tokens import find_vocabulary_weights
from xbackend.modeling.lora import LoraFamily, is_lora_matrix
from xbackend.modeling.stored_tensors import find_in_adapter, find_pretrained

#: Patterns of buffers that older libraries saved, and that every model now computes from its config.
_COMPUTED_BUFFERS = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$", r"\.attn\.masked_bias$")
#: Matches the start of the name of a block's tensor, such as "model.layers.3.".
_UP_TO_BLOCK_NUMBER = re.compile(r"^.*?\.\d+\.")
#: PEFT's settings that choose an adapter's layers.
_PEFT_LAYER_KEYS = ("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern")


def collect_source_warnings(model: ResolvedModel, family: Family, weights: Path | None) -> list[str]:
    """Return warnings about `model.source`: ignored or overruled config keys, unread files and unused tensors.

    `weights` is the folder or file of the pretrained weights, or None if they are random or not on this machine.
    Raises InputError if the files cannot fill the model or its adapter.
    """
    warnings = []
    for key in ("dtype", "torch_dtype"):
        if key in model.overrides:
            warnings.append(f"model.config.{key} has no effect: train.precision decides")
    warnings += model.family.config_warnings(model.config)
    warnings += _collect_frozen_row_warnings(model, family)

    if model.lora and model.lora.adapter:
        assert isinstance(family, LoraFamily)
        _check_adapter_shapes(model, family, model.lora)
    if model.merged_adapter:
        # This adapter was found beside the pretrained weights, and will be merged into them.
        _check_adapter_shapes(model, LoraFamily(family, model.merged_adapter), model.merged_adapter)
    if weights is None:
        return warnings

    for key, change in model.changed_by_weights.items():
        value = str(change.value).lower()
        warnings.append(f"{weights} is trained with {key} = {value}, as the stock library loads it: {change.reason}")
    warnings += _collect_file_warnings(model, weights)

    unused = _find_unused_tensors(model, family, weights)
    if unused:
        warnings.append(unused_tensors_warning(weights, unused, "model.config"))
    return warnings


def _collect_frozen_row_warnings(model: ResolvedModel, family: Family) -> list[str]:
    """Return a warning if `model.freeze` keeps the rows of added tokens as they start, which is all alike."""
    has_new_tokens = model.added_tokens is not None and len(model.added_tokens.new_ids) > 0
    if not (has_new_tokens and model.freeze and model.pretrained):
        return []

    tensors = named_tensors(_build_on_meta_device(family), family)
    frozen_names = [name for name in sorted(find_vocabulary_weights(family)) if not tensors[name].requires_grad]
    if not frozen_names:
        return []
    return [
        f"model.freeze matches {' and '.join(frozen_names)}, so the rows of model.added_tokens there stay the mean of "
        "the old ones, and are not learned. Take the embedding and the head out of model.freeze"
    ]


def _collect_file_warnings(model: ResolvedModel, weights: Path) -> list[str]:
    """Return warnings about an adapter that is stored beside the weights, and about weight files that are not read."""
    applied_lora = model.merged_adapter or model.lora
    applied_file = applied_lora.adapter if applied_lora else None

    warnings = []
    if applied_file == weights / ADAPTER_FORMATS["peft"].file:
        use = "merged into them" if model.merged_adapter else "the one that this job trains on"
        warnings.append(f"{weights} has an adapter beside its weights, which is {use}")

    unread = unread_files(weights, format_1=model.format_1)
    if applied_file and applied_file in unread:
        unread.remove(applied_file)
    if unread:
        warnings.append(unread_files_warning(weights, unread))
    return warnings


def _build_on_meta_device(family: Family) -> nn.Module:
    with torch.device("meta"):
        return family.build()


def _get_stored_shape(model: ResolvedModel, family: Family, name: str, tensor: Tensor) -> tuple[int, ...]:
    """Return the shape that the files must have for the model's tensor `name`, which is without added tokens' rows."""
    if model.added_tokens and name in find_vocabulary_weights(family):
        return (model.added_tokens.old_rows, *tensor.shape[1:])
    return tuple(tensor.shape)


def _find_unused_tensors(model: ResolvedModel, family: Family, weights: Path) -> list[str]:
    """Return the names of the stored tensors that the model does not use, except those known to be harmless.

    Raises InputError if a tensor that the model needs is missing or unusable.
    """
    stored = stored_weights(weights, format_1=model.format_1)
    form = family.base.stored_form
    converted = form.read(stored)
    meta_model = _build_on_meta_device(family.base)
    replaced_by_adapter = model.lora.saved.tensors if model.lora else ()

    used = [stored[name] for name in form.find_carried(stored)]
    for name, tensor in named_tensors(meta_model, family).items():
        # A file may hold the same tensor under several of its names, as it may a tied head.
        candidates = [converted[stored_name] for stored_name in family.stored_names(name) if stored_name in converted]
        if name in replaced_by_adapter or name in form.idle_names:
            used += candidates
            continue

        shape = _get_stored_shape(model, family, name, tensor)
        found = find_pretrained(name, shape, family=family, path=weights, stored=stored)
        _check_stored_tensor(found, tensor)
        used += [candidate for candidate in candidates if candidate is found or have_same_values(candidate, found)]

    used_keys = {part.key for tensor in used for part in tensor.list_file_tensors()}
    harmless_pattern = "|".join([*_COMPUTED_BUFFERS, *get_ignored_tensor_patterns(meta_model)])
    unused = [name for name, tensor in stored.items() if tensor.key not in used_keys]
    return [name for name in unused if not re.search(harmless_pattern, name)]


def describe_untrained_parts(model: ResolvedModel, family: Family, weights: Path | None) -> list[str]:
    """Return notes about what the run does not train as it is stored, such as a vision tower or quantized weights."""
    form = family.base.stored_form
    notes = []
    if form.carried_parts:
        origin = "copies them from model.source" if model.pretrained else "gives them random weights"
        notes.append(f"the weights of {', '.join(form.carried_parts)} are not loaded or trained. An export {origin}")
    if weights is None:
        return notes

    stored = stored_weights(weights, format_1=model.format_1)
    if any(isinstance(tensor.derivation, BlockFp8 | Mxfp4) for tensor in stored.values()):
        notes.append(f"{weights} is quantized. Its weights are dequantized as they are read, and exports are plain")

    ignored = form.find_ignored(stored)
    if ignored:
        fate = "An export of the model copies them" if form.carried_parts else "Exports leave them out"
        notes.append(
            f"{weights} has {len(ignored)} tensor(s) that transformers does not load, such as {ignored[0]}. {fate}"
        )
    return notes


def describe_narrowed_parameters(family: Family) -> list[str]:
    """Return a note if the run computes in half precision with parameters that the stock library keeps in fp32."""
    names = family.base.stored_form.list_narrowed_parameters()
    if not names:
        return []
    kinds = ", ".join(dict.fromkeys(_UP_TO_BLOCK_NUMBER.sub("", name) for name in names))
    return [f"the run computes with these in train.precision, though transformers keeps them in fp32: {kinds}"]


def _check_stored_tensor(stored: StoredTensor, needed: Tensor) -> None:
    """Refuse a stored tensor whose file is truncated, or that has integers where the model needs floats."""
    for part in stored.list_file_tensors():
        if part.span.stop > part.file.stat().st_size:
            raise InputError(f"{part.file} cannot be read: it ends before {part.key} does. Download or copy it again.")

    parts = stored.derivation.parts if isinstance(stored.derivation, Joined | Computed) else (stored,)
    for part in parts:
        is_stored_as_float = part.dtype.startswith(("F", "BF"))
        if needed.is_floating_point() and not is_stored_as_float:
            raise InputError(f"{part.file}: {part.key} is quantized to {part.dtype}. Name weights in bf16 or fp32.")


def _check_adapter_shapes(model: ResolvedModel, lora_family: LoraFamily, settings: LoraSettings) -> None:
    """Refuse a stored adapter unless it has every LoRA matrix and saved module in the right shape."""
    adapter_file = settings.adapter
    assert adapter_file is not None
    stored = lora_family.read_adapter(adapter_file)

    meta_model = _build_on_meta_device(lora_family)
    tensors = named_tensors(meta_model, lora_family)
    for name, tensor in tensors.items():
        if is_lora_matrix(name) or name.rpartition(".")[0] in settings.saved.modules:
            shape = _get_stored_shape(model, lora_family, name, tensor)
            find_in_adapter(name, shape, weights=adapter_file, stored=stored, source=model.location)

    for name in settings.saved.tensors:
        if lora_family.upstream_name(name) not in tensors:
            raise InputError(f"{adapter_file} has {name}, but the job's model has no such tensor.")

    # A run that was started under checkpoint format 1 trains all the adapter's tensors, whatever its config targets.
    if not model.format_1:
        _check_adapter_targets(lora_family, read_peft_config(adapter_file))


def _check_adapter_targets(lora_family: LoraFamily, config: Mapping[str, object]) -> None:
    """Refuse an adapter with tensors for a layer that its PEFT `config` does not target, since PEFT would drop them."""
    if config.get("target_modules") in (None, "all-linear"):
        return

    layer_choice = peft.LoraConfig()
    for key in _PEFT_LAYER_KEYS:
        setattr(layer_choice, key, config.get(key))

    for layer in lora_family.targets:
        spellings = (layer, lora_family.base.stored_form.name_in_wrapper(layer))
        if not any(check_target_module_exists(layer_choice, name) for name in spellings):
            raise InputError(
                f"{lora_family.settings.adapter} has weights for {layer}, which its config does not target, so PEFT "
                "would leave them out. Give the adapter its own config, or remove those tensors."
            )
