"""Sorting a model's weights into the parameter groups that an optimizer's own conventions ask for."""

import inspect
from collections.abc import Mapping
from typing import Any, Literal

from torch import Tensor, nn

from xbackend.engines.layout import RankLayout
from xbackend.engines.optimizers.adamw import is_decayed
from xbackend.engines.optimizers.library import optimizer_class
from xbackend.family import ShardingPlan
from xbackend.job.schema import Optimizer

#: What a matrix is for. `embedding` is a lookup table or a language model's head. `outer` is any other that is no
#: layer of a block: a diffusion model's input and output projections, and its tables of gains and shifts.
Role = Literal["hidden", "embedding", "outer"]

#: The groups, in order. Checkpoints store a group's state under its name.
MATRICES = "matrices"
EMBEDDINGS = "embeddings"
VECTORS = "vectors"

_SCIONS = ("scion", "scionlight")
#: The radius of the head over that of the blocks, in pytorch-optimizer's recipe for Scion.
_SCION_HEAD_RADIUS = 60.0


def weight_roles(layout: RankLayout, plan: ShardingPlan) -> dict[str, Role]:
    """Of the tensors that a rank holds, by upstream name."""
    in_blocks: set[nn.Module] = set()
    for block in layout.units[1:-1]:
        for name in block.modules:
            in_blocks.update(layout.model.get_submodule(name).modules())
    roles: dict[str, Role] = {}
    for name, held in layout.held.items():
        if isinstance(held.module, nn.Embedding) or name.removesuffix(".weight") in (plan.embedding, plan.head):
            roles[name] = "embedding"
        elif held.module in in_blocks and held.attribute == "weight":
            roles[name] = "hidden"
        else:
            roles[name] = "outer"
    return roles


def parameter_groups(
    weights: Mapping[str, Tensor], roles: Mapping[str, Role], settings: Optimizer
) -> dict[str, dict[str, Any]]:
    """By name, the groups that are not empty. A weight that `roles` leaves out is hidden."""
    set_apart = _roles_set_apart(settings)
    members: dict[str, list[Tensor]] = {MATRICES: [], EMBEDDINGS: [], VECTORS: []}
    for name, weight in weights.items():
        if weight.ndim < 2:
            members[VECTORS].append(weight)
        elif roles.get(name) in set_apart:
            members[EMBEDDINGS].append(weight)
        else:
            members[MATRICES].append(weight)
    return {
        name: {"params": params} | _group_settings(name, params[0].ndim, settings)
        for name, params in members.items()
        if params
    }


def learning_rate_factor(group_name: str, settings: Optimizer) -> float:
    """Muon's AdamW groups may have a rate of their own, which follows the schedule in proportion."""
    if group_name == MATRICES or "adamw_lr" not in settings.options or settings.lr == 0:
        return 1.0
    return float(settings.options["adamw_lr"]) / settings.lr


def _roles_set_apart(settings: Optimizer) -> tuple[Role, ...]:
    if not settings.separate_embeddings:
        return ()
    # Muon and its kin have an AdamW inside, for all that is no hidden layer.
    if "adamw_lr" in inspect.signature(optimizer_class(settings.name)).parameters:
        return ("embedding", "outer")
    if settings.name in _SCIONS and "norm_type" not in settings.options:
        return ("embedding",)
    return ()


def _group_settings(name: str, dimensions: int, settings: Optimizer) -> dict[str, Any]:
    decay = settings.weight_decay
    if name != MATRICES:
        decay = settings.options.get("adamw_wd", decay)
    group: dict[str, Any] = {
        "weight_decay": decay if is_decayed(dimensions, settings) else 0.0,
        "use_muon": name == MATRICES,
    }
    if name == EMBEDDINGS and settings.name in _SCIONS:
        from pytorch_optimizer.optimizer.scion import LMONorm

        group["norm_type"] = LMONorm.SIGN
        group["scale"] = _SCION_HEAD_RADIUS * settings.options.get("scale", 1.0)
    return group
