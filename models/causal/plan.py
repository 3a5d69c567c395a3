"""Translates the tensor-parallel plan that a transformers config ships into the layers of a `ShardingPlan`.

transformers sums the gradient of each column-parallel layer's input. The engines sum it once, at the input of the
module around such layers. So every replicated weight inside that module, such as a norm over one head or the down
projections of latent attention, gets only a part of its gradient on each rank.
"""

import inspect
import re
from collections.abc import Mapping

from torch import nn

from xbackend.errors import InputError
from xbackend.family import Linear, Region, ShardingPlan, StockModel

from .structure import list_ancestors

_COLUMN = "colwise"
_ROW = "rowwise"
_GATHERED_COLUMN = "colwise_gather_output"
_ROW_WITH_WHOLE_INPUT = "rowwise_split_input"
#: Styles whose modules stay replicated. The region around them sums their gradients.
_REPLICATED_STYLES = ("replicated_with_grad_allreduce", "mla_kv_a_proj", "replicate", "local_params")


class UnusablePlan(InputError):
    """The model cannot be split by tensor parallelism. The message is a clause that says why."""


def translate_plan(model: StockModel, blocks: str) -> ShardingPlan:
    """Return a plan that has the model's regions and split layers, and nothing else. Raises UnusablePlan."""
    styles = _match_styles(model, blocks)
    by_style: dict[str, list[str]] = {_COLUMN: [], _ROW: [], _GATHERED_COLUMN: [], _ROW_WITH_WHOLE_INPUT: []}
    vectors = []
    for name, style in styles.items():
        if style in _REPLICATED_STYLES:
            continue
        if style == _COLUMN and _is_vector(model, name):
            vectors.append(name)
            continue
        if style not in by_style:
            raise UnusablePlan(f"its plan gives {name} the style {style}, which xbackend does not model")
        if type(_find_module(model, name)) is not nn.Linear:
            raise UnusablePlan(f"its plan splits {name}, which is not a plain linear layer")
        by_style[style].append(name)

    columns = by_style[_COLUMN] + by_style[_GATHERED_COLUMN]
    rows = by_style[_ROW] + by_style[_ROW_WITH_WHOLE_INPUT]
    if not columns:
        raise UnusablePlan("transformers has no tensor-parallel plan for its blocks")

    regions = list(dict.fromkeys(name.rpartition(".")[0] for name in by_style[_ROW]))
    for name in by_style[_COLUMN]:
        if not _is_inside(name, regions):
            raise UnusablePlan(f"its plan splits the output of {name}, and no row-parallel layer joins it")
    for name in (*by_style[_GATHERED_COLUMN], *by_style[_ROW_WITH_WHOLE_INPUT], *regions):
        if _is_inside(name, regions):
            raise UnusablePlan(f"its plan joins the ranks' results at {name}, inside a module that is split itself")

    return ShardingPlan(
        regions=tuple(_make_region(model, name) for name in regions),
        columns=tuple(map(Linear, columns)),
        rows=tuple(map(Linear, rows)),
        gathered_outputs=tuple(by_style[_GATHERED_COLUMN]),
        split_inputs=tuple(by_style[_ROW_WITH_WHOLE_INPUT]),
        splits_heads=_splits_every_attention(model, blocks, regions),
        split_vectors=tuple(vectors),
        summed=_list_replicated_weights(model, regions, split={*columns, *rows, *vectors}),
    )


def _match_styles(model: StockModel, blocks: str) -> dict[str, str]:
    """Return the style of each module or parameter in a block that the config's plan names, except routed experts."""
    body_name = list_ancestors(blocks)[-1]
    body = model.get_submodule(body_name)
    plan: Mapping[str, str] = getattr(getattr(body, "config", None), "base_model_tp_plan", None) or {}
    expressions = {re.compile(pattern.replace("*", r"\d+")): style for pattern, style in plan.items()}

    block_list = model.get_submodule(blocks)
    names = [name for name, _ in (*block_list.named_modules(prefix=blocks), *block_list.named_parameters(blocks))]
    styles = {}
    for name in names:
        # The engines shard routed experts by expert, and not by their features.
        if "experts" in name.split("."):
            continue
        for expression, style in expressions.items():
            if expression.fullmatch(name.removeprefix(f"{body_name}.")):
                styles[name] = style
    return styles


def _find_module(model: nn.Module, name: str) -> nn.Module | None:
    try:
        return model.get_submodule(name)
    except AttributeError:  # The name is a parameter's.
        return None


def _is_vector(model: nn.Module, name: str) -> bool:
    return _find_module(model, name) is None and model.get_parameter(name).ndim == 1


def _is_inside(name: str, regions: list[str]) -> bool:
    return not set(regions).isdisjoint(list_ancestors(name))


def _splits_every_attention(model: nn.Module, blocks: str, regions: list[str]) -> bool:
    modules = model.get_submodule(blocks).named_modules(prefix=blocks)
    # transformers' attention modules, and no others, say whether they are causal.
    attentions = [name for name, module in modules if hasattr(module, "is_causal")]
    return bool(attentions) and all(name in regions or _is_inside(name, regions) for name in attentions)


def _make_region(model: nn.Module, name: str) -> Region:
    """Return the region of a module, whose first argument is the hidden states."""
    first_argument, *_ = inspect.signature(model.get_submodule(name).forward).parameters
    return Region(name, sequence=(first_argument,))


def _list_replicated_weights(model: nn.Module, regions: list[str], split: set[str]) -> tuple[str, ...]:
    names = []
    for region in regions:
        for name, _ in model.get_submodule(region).named_parameters(region):
            if split.isdisjoint((name, name.rpartition(".")[0])):
                names.append(name)
    return tuple(names)
