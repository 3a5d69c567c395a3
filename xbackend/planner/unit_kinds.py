"""Sorts a model's blocks into kinds that cost the same, so that the planner traces one block of each kind.

A model may mix dense blocks with mixtures of experts, sliding windows with full attention, and attention with linear
attention or state-space layers.
"""

import re
from collections.abc import Hashable, Sequence

from torch import nn

from xbackend.engines.stage import UnitModule

#: The attributes in which stock modules keep their block's position. They differ between blocks of one kind.
_POSITION_ATTRIBUTE = re.compile(r"(layer|block)_?(idx|id|index|num|number)?|idx|index")


def find_representatives(units: Sequence[UnitModule]) -> list[int]:
    """Return, for each unit, the index of the first unit that costs the same."""
    first_index_by_kind: dict[object, int] = {}
    representatives = []
    follows_trained_unit = False
    for index, unit in enumerate(units):
        if unit.is_block:
            # Until a unit with trained weights has run, no block computes gradients for its inputs.
            kind = (follows_trained_unit, _describe_block(unit))
            representatives.append(first_index_by_kind.setdefault(kind, index))
        else:
            representatives.append(index)
        if any(weight.requires_grad for weight in unit.parameters()):
            follows_trained_unit = True
    return representatives


def _describe_block(block: UnitModule) -> tuple[object, ...]:
    """Return what decides a block's cost: its modules with their settings, and the shapes of its weights."""
    modules = tuple((type(module), _read_settings(module)) for module in block.modules())
    weights = tuple((weight.shape, weight.requires_grad) for weight in block.parameters())
    return modules, weights


def _read_settings(module: nn.Module) -> Hashable:
    """Return a module's attributes that are whole numbers, booleans or text, such as the size of a sliding window."""
    settings = []
    for name, value in vars(module).items():
        if isinstance(value, int | str) and not _POSITION_ATTRIBUTE.fullmatch(name):
            settings.append((name, value))
    return tuple(settings)
