"""Describes a source's tensors as `from_pretrained` would convert them, without reading any values."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from xbackend.errors import InputError
from xbackend.family import StockModel
from xbackend.job.derivations import Computed, Joined
from xbackend.job.stored import StoredTensor
from xbackend.libraries.transformers_conversion_compat import Conversion, Join, plan_loading


def convert_stored(model: StockModel, stored: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Return those of the `stored` tensors that `model` has a place for, by their names in it.

    Raises InputError if a part of a tensor, such as one expert, is missing or does not fit the others.
    """
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    converted = {}
    for conversion in plan_loading(model, stored):
        if conversion.converter is None:
            converted[conversion.target] = stored[conversion.names[0]]
            continue

        join = conversion.find_join()
        if join is None:
            converted.update(_describe_computed(conversion, stored))
            continue
        _require_every_part(conversion, stored, count=shapes[conversion.target][0] if join.is_stacked else None)
        groups = [[stored[name] for name in names] for names in conversion.list_names_in_order()]
        converted[conversion.target] = _describe_joined(groups, join)
    return converted


def _require_every_part(conversion: Conversion, stored: Mapping[str, StoredTensor], *, count: int | None) -> None:
    """Raise InputError unless each of the conversion's patterns has its tensors, and each stack all `count` of them."""
    folder = stored[conversion.names[0]].file.parent
    advice = "Download or copy the model again, or make model.config match the files."
    for names in conversion.list_names_in_order():
        if not names:
            raise InputError(
                f"{folder} has {conversion.names[0]}, but not the other weights of {conversion.target}. {advice}"
            )
        if count is None:
            continue
        present = set(names)
        for index in range(count):
            expected = _with_last_index(names[0], index)
            if expected not in present:
                raise InputError(f"{folder} has no {expected}, which is one of {count} experts. {advice}")


def _with_last_index(name: str, index: int) -> str:
    """Return a dotted name with `index` in place of its last part that is a number."""
    parts = name.split(".")
    last_number = max(position for position, part in enumerate(parts) if part.isdigit())
    parts[last_number] = str(index)
    return ".".join(parts)


def _describe_joined(groups: Sequence[Sequence[StoredTensor]], join: Join) -> StoredTensor:
    """Return the concatenation of the groups' tensors, or with `join.is_stacked` that of a stack for each group."""
    if not join.is_stacked:
        groups = [[part] for group in groups for part in group]

    first = groups[0][0]
    shape = _get_group_shape(groups[0], join)
    shape[join.dim] = 0
    corners = []
    for group in groups:
        group_shape = _get_group_shape(group, join)
        for index, part in enumerate(group):
            if part.shape != group[0].shape or _without(group_shape, join.dim) != _without(shape, join.dim):
                raise InputError(
                    f"{part.file}: {part.key} has the shape {part.shape}, and cannot be joined with {first.key}, "
                    f"which has {first.shape}. Download or copy the model again."
                )
            corner = [0] * len(shape)
            corner[0] = index
            corner[join.dim] += shape[join.dim]
            corners.append(tuple(corner))
        shape[join.dim] += group_shape[join.dim]

    parts = tuple(part for group in groups for part in group)
    return replace(first, shape=tuple(shape), derivation=Joined(parts, tuple(corners)))


def _get_group_shape(group: Sequence[StoredTensor], join: Join) -> list[int]:
    """Return the shape of a stack of tensors, or of a group's only tensor. Missing dimensions have the size 0."""
    shape = [len(group), *group[0].shape] if join.is_stacked else list(group[0].shape)
    return shape + [0] * (join.dim + 1 - len(shape))


def _without(shape: list[int], dim: int) -> list[int]:
    return shape[:dim] + shape[dim + 1 :]


def _describe_computed(conversion: Conversion, stored: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Return the results of any conversion. Their shapes come from running it on the meta device."""
    parts = tuple(stored[name] for name in conversion.names)
    try:
        results = conversion.run({name: torch.empty(stored[name].shape, device="meta") for name in conversion.names})
    except Exception as error:  # transformers' operations check nothing, so a tensor that does not fit raises anything.
        raise InputError(
            f"{parts[0].file}: transformers cannot convert {parts[0].key} into {conversion.target} ({error!r}). "
            "Make model.config match the files."
        ) from None

    described = {}
    for name, result in results.items():
        derivation = Computed(parts, compute=functools.partial(_compute_result, conversion, name))
        described[name] = replace(parts[0], shape=tuple(result.shape), derivation=derivation)
    return described


def _compute_result(conversion: Conversion, name: str, values: list[Tensor]) -> Tensor:
    return conversion.run(dict(zip(conversion.names, values, strict=True)))[name]
