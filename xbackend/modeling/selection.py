"""Chooses a model's modules and parameters by the patterns of `lora.targets`, `lora.train_modules` and `model.freeze`.

A pattern is the end of a dotted name, in which `*` stands for anything and `[0-3]` for one of those characters.
"""

import fnmatch
from collections.abc import Iterable, Sequence

import torch
from torch import nn

from xbackend.errors import InputError, suggest
from xbackend.family import Family
from xbackend.job.lora import EMBEDDING, HEAD


def find_matching_layers(target: str, layers: Iterable[str]) -> list[str]:
    """Return the layers whose dotted names end in `target`, in which `*` stands for anything."""
    return [name for name in layers if fnmatch.fnmatchcase(f".{name}", f"*.{target}")]


def list_parameters(family: Family) -> list[str]:
    """Return the names of the parameters of the family's model. A tied weight is listed under each of its names."""
    with torch.device("meta"):
        model = family.build()
    return [name for name, _ in model.named_parameters(remove_duplicate=False)]


def find_matching_parameters(pattern: str, family: Family, parameter_names: Iterable[str]) -> list[str]:
    """Return the parameters that `pattern` names, or that are inside a module which it names."""
    named_by_role = {EMBEDDING: family.plan.embedding, HEAD: family.plan.head}
    pattern = named_by_role.get(pattern) or pattern
    return [name for name in parameter_names if fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")]


def choose_parameters(job_key: str, patterns: Sequence[str], family: Family) -> list[str]:
    """Return the parameters that any of `patterns` matches, with every other name of a tied one.

    Raises InputError for a pattern that matches nothing. `job_key` is the key that has the patterns.
    """
    names = list_parameters(family)
    chosen: set[str] = set()
    for pattern in patterns:
        found = find_matching_parameters(pattern, family, names)
        if not found:
            hint = suggest(pattern, _list_name_parts(names))
            raise InputError(f"{job_key}: {pattern!r} matches no module or parameter of the model. {hint}")
        chosen.update(family.upstream_name(name) for name in found)
    return [name for name in names if family.upstream_name(name) in chosen]


def set_trained(model: nn.Module, parameter_names: Iterable[str], *, is_trained: bool) -> None:
    """Make the named parameters of `model` train, or freeze them."""
    for name in parameter_names:
        model.get_parameter(name).requires_grad_(is_trained)


def _list_name_parts(names: Iterable[str]) -> set[str]:
    """Return the words that dotted names consist of, without layer numbers."""
    parts: set[str] = set()
    for name in names:
        parts.update(part for part in name.split(".") if not part.isdigit())
    return parts
