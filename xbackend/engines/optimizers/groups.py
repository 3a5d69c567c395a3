"""Sorting a model's weights into the parameter groups that an optimizer's own conventions ask for.

`UnshardedOptimizer` uses these groups. Muon, for example, orthogonalises the updates of hidden matrices only, and
trains everything else with an AdamW whose rate and decay are the options `adamw_lr` and `adamw_wd`.
"""

import inspect
from collections.abc import Mapping
from typing import Any, Literal

from torch import Tensor, nn

from xbackend.engines.layout import RankLayout
from xbackend.engines.optimizers.adamw import is_decayed
from xbackend.engines.optimizers.library import find_optimizer_class
from xbackend.family import ShardingPlan
from xbackend.job.schema import Optimizer

#: What a matrix is for. `hidden` is the weight of a layer in a block. `embedding` is a lookup table or a language
#: model's head. `other` covers the rest, such as a diffusion model's input and output projections.
Role = Literal["hidden", "embedding", "other"]
#: A parameter group as torch's optimizers take it: the weights under `params`, and the settings for them.
ParameterGroup = dict[str, Any]

#: The names of the groups, in order. Checkpoints store each group's state under its name.
MATRICES = "matrices"
EMBEDDINGS = "embeddings"
VECTORS = "vectors"

_SCION_NAMES = ("scion", "scionlight")
#: The ratio of the head's radius to that of the blocks, in pytorch-optimizer's recipe for Scion.
_SCION_HEAD_RADIUS = 60.0


def classify_weights(layout: RankLayout, plan: ShardingPlan) -> dict[str, Role]:
    """Return the role of each of a rank's tensors, under the same names as in `layout.tensors`."""
    modules_in_blocks: set[nn.Module] = set()
    for block in layout.units[1:-1]:
        for module_name in block.modules:
            modules_in_blocks.update(layout.model.get_submodule(module_name).modules())

    roles: dict[str, Role] = {}
    for name, local in layout.tensors.items():
        is_vocabulary_layer = name.removesuffix(".weight") in (plan.embedding, plan.head)
        if is_vocabulary_layer or isinstance(local.module, nn.Embedding):
            roles[name] = "embedding"
        elif local.module in modules_in_blocks and local.attribute == "weight":
            roles[name] = "hidden"
        else:
            roles[name] = "other"
    return roles


def build_parameter_groups(
    weights: Mapping[str, Tensor], roles: Mapping[str, Role], settings: Optimizer
) -> dict[str, ParameterGroup]:
    """Return the non-empty parameter groups, by name.

    VECTORS gets the weights with fewer than two dimensions. EMBEDDINGS gets the matrices whose role the optimizer
    treats separately, if any. MATRICES gets the rest, including any matrix that is missing from `roles`.
    """
    separate_roles = _roles_in_embedding_group(settings)
    members: dict[str, list[Tensor]] = {MATRICES: [], EMBEDDINGS: [], VECTORS: []}
    for name, weight in weights.items():
        if weight.ndim < 2:
            members[VECTORS].append(weight)
        elif roles.get(name) in separate_roles:
            members[EMBEDDINGS].append(weight)
        else:
            members[MATRICES].append(weight)

    groups = {}
    for group_name, group_weights in members.items():
        if group_weights:
            group_settings = _group_settings(group_name, group_weights[0].ndim, settings)
            groups[group_name] = {"params": group_weights, **group_settings}
    return groups


def learning_rate_factor(group_name: str, settings: Optimizer) -> float:
    """Return the ratio of a group's learning rate to the job's.

    The groups that Muon updates with AdamW may have a rate of their own, which follows the schedule in proportion.
    """
    if group_name == MATRICES or "adamw_lr" not in settings.options or settings.lr == 0:
        return 1.0
    return float(settings.options["adamw_lr"]) / settings.lr


def _roles_in_embedding_group(settings: Optimizer) -> tuple[Role, ...]:
    """Return the roles of the matrices to which the optimizer's main rule must not be applied."""
    if not settings.separate_embeddings:
        return ()

    # Muon and its relatives have an AdamW inside, for everything but the hidden layers.
    accepted_options = inspect.signature(find_optimizer_class(settings.name)).parameters
    if "adamw_lr" in accepted_options:
        return ("embedding", "other")
    if settings.name in _SCION_NAMES and "norm_type" not in settings.options:
        return ("embedding",)
    return ()


def _group_settings(group_name: str, dimensions: int, settings: Optimizer) -> dict[str, Any]:
    """Return the optimizer settings of one group, whose weights have `dimensions` dimensions.

    Every group gets `weight_decay`, and `use_muon`, which Muon's relatives read. Scion's embedding group also gets the
    sign norm and a larger radius.
    """
    decay = settings.weight_decay
    if group_name != MATRICES:
        decay = settings.options.get("adamw_wd", decay)
    if not is_decayed(dimensions, settings):
        decay = 0.0

    group_settings: dict[str, Any] = {"weight_decay": decay, "use_muon": group_name == MATRICES}
    if group_name == EMBEDDINGS and settings.name in _SCION_NAMES:
        from pytorch_optimizer.optimizer.scion import LMONorm

        group_settings["norm_type"] = LMONorm.SIGN
        group_settings["scale"] = _SCION_HEAD_RADIUS * settings.options.get("scale", 1.0)
    return group_settings
