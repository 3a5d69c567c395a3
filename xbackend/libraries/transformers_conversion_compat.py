"""Runs transformers' conversions between the tensors in a file and those in memory, a few tensors at a time.

`from_pretrained` and `save_pretrained` convert a whole state dict at once. The functions here group the names by the
same rules, with transformers' own tables and operations, which are not a part of its public interface.
"""

import copy
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from torch import Tensor
from transformers import PreTrainedConfig, core_model_loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import Concatenate, MergeModulelist, PrefixChange, WeightConverter, WeightRenaming

#: A model of transformers, or one of its transforms. Neither has complete type hints.
_Stock: TypeAlias = Any


@dataclass(frozen=True)
class Join:
    """A conversion that only puts tensors side by side."""

    #: Whether the tensors that match one pattern are first stacked along a new dimension 0.
    is_stacked: bool
    #: The dimension of the result along which the patterns' tensors are concatenated.
    dim: int


@dataclass
class Conversion:
    """Some tensors that are converted together, or one tensor that at most gets another name."""

    #: The name of the result, or of the first of several.
    target: str
    model: _Stock
    converter: WeightConverter | None = None
    #: The renamings that apply to the results' names.
    renamings: Sequence[WeightRenaming] = ()
    names_by_pattern: dict[str, list[str]] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        """The names of all the tensors that are converted."""
        return [name for names in self.names_by_pattern.values() for name in names]

    def list_names_in_order(self) -> list[list[str]]:
        """Return the names that match each of the converter's patterns, in the order in which it joins them."""
        assert self.converter is not None
        return [self.names_by_pattern.get(pattern, []) for pattern in self.converter.source_patterns]

    def find_join(self) -> Join | None:
        """Return the conversion as a Join, or None if it does anything else."""
        assert self.converter is not None
        operations: list[_Stock] = list(self.converter.operations)
        is_stacked = type(operations[0]) is MergeModulelist and operations[0].dim == 0
        remaining = operations[1:] if is_stacked else operations
        if not remaining:
            return Join(is_stacked, dim=1)
        if len(remaining) == 1 and type(remaining[0]) is Concatenate and remaining[0].dim >= 0:
            return Join(is_stacked, dim=remaining[0].dim)
        return None

    def run(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the converted tensors by their new names."""
        if self.converter is None:
            return {self.target: tensors[self.names[0]]}

        converter: _Stock = copy.deepcopy(self.converter)
        for pattern, names in self.names_by_pattern.items():
            for name in names:
                converter.add_tensor(self.target, name, pattern, tensors[name])

        results = {}
        for name, result in converter.convert(self.target, model=self.model, config=self.model.config).items():
            renamed = core_model_loading.apply_renamings(name, list(self.renamings))
            results[renamed] = result[0] if isinstance(result, list) else result
        return results


class _Transforms:
    """A model's renamings, which all apply in turn, and its converters, of which at most one applies to a name."""

    def __init__(self, transforms: Sequence[_Stock]) -> None:
        self.renamings = [entry for entry in transforms if isinstance(entry, WeightRenaming)]
        self.converters = [entry for entry in transforms if isinstance(entry, WeightConverter)]
        self.converter_by_pattern = {pattern: entry for entry in self.converters for pattern in entry.source_patterns}


def plan_loading(model: _Stock, stored_names: Iterable[str]) -> list[Conversion]:
    """Return the conversions with which `from_pretrained` fills `model`. Names that it has no place for are in none."""
    transforms = _Transforms(get_model_conversion_mapping(model))
    state = model.state_dict()
    prefix = model.base_model_prefix
    rename = core_model_loading.rename_source_key

    conversions: dict[tuple[str, bool], Conversion] = {}
    for name in sorted(stored_names, key=core_model_loading.dot_natural_key):
        target, pattern = rename(name, transforms.renamings, transforms.converters, prefix, state)
        if target not in state and name in state:
            target, pattern = rename(name, [], [], prefix, state)
        if target not in state:
            continue

        converter = None if pattern is None else transforms.converter_by_pattern[pattern]
        conversion = conversions.setdefault((target, converter is None), Conversion(target, model, converter))
        conversion.names_by_pattern.setdefault(pattern or name, []).append(name)
    return list(conversions.values())


def plan_saving(model: _Stock, names: Iterable[str]) -> list[Conversion]:
    """Return the conversions with which `save_pretrained` writes the tensors `names` of a newly built `model`."""
    for_loading = get_model_conversion_mapping(model, add_legacy=False)
    reversible = [entry for entry in for_loading if not isinstance(entry, PrefixChange)]
    transforms = _Transforms([entry.reverse_transform() for entry in reversed(reversible)])

    conversions: dict[str, Conversion] = {}
    for name in sorted(names, key=core_model_loading.dot_natural_key):
        target, pattern = core_model_loading.apply_converters(name, transforms.converters)
        if pattern is None:
            conversion = Conversion(core_model_loading.apply_renamings(name, transforms.renamings), model)
        else:
            conversion = Conversion(target, model, transforms.converter_by_pattern[pattern], transforms.renamings)
        conversion = conversions.setdefault(conversion.target, conversion)
        conversion.names_by_pattern.setdefault(pattern or name, []).append(name)
    return list(conversions.values())


def is_kept_in_fp32(model: _Stock, name: str, dtype: torch.dtype) -> bool:
    """Return whether `from_pretrained` keeps the tensor `name` in fp32 when it loads the model in `dtype`."""
    return any(re.search(pattern.replace("*", ".*"), name) for pattern in model._get_dtype_plan(dtype))


def build_without_values(model_class: _Stock, config: _Stock, dtype: torch.dtype) -> _Stock:
    """Return a model of transformers on the meta device."""
    with torch.device("meta"):
        return model_class._from_config(copy.deepcopy(config), dtype=dtype, attn_implementation="eager")


def get_attention_implementation(model: _Stock) -> str:
    """Return the `attn_implementation` with which `from_pretrained` gives a model the same attention as `model`."""
    return str(model.config._attn_implementation)


def dequantize_mxfp4(codes: Tensor, scales: Tensor) -> Tensor:
    """Return a stack of experts in fp32, as (experts, inputs, outputs). `scales` is (experts, outputs, blocks)."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    return convert_moe_packed_tensors(codes, scales, dtype=torch.float32)


def encode_special_floats(values: Any) -> Any:
    """Return a config's values with each infinity as `{"__float__": "Infinity"}`, as transformers saves it."""
    return PreTrainedConfig._encode_special_floats(values)


def decode_special_floats(values: Any) -> Any:
    """Undo `encode_special_floats`. transformers does so only as it reads a file."""
    return PreTrainedConfig._decode_special_floats(values)
