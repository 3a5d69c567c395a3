"""Applying a ShardingPlan to a stock model that has no weights yet."""

import functools
import inspect
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from xbackend.engines.cross_entropy import Head, VocabularySlice
from xbackend.engines.split_norm import SplitRmsNorm
from xbackend.engines.tensor_split import TensorSplit
from xbackend.family import Family, Linear, Region, matching
from xbackend.pieces import Shard, Span

#: Each rank's vocabulary is padded to this, which keeps the logits' rows aligned for the matrix units.
_VOCABULARY_MULTIPLE = 8


@dataclass
class Sharding:
    """What became of each parameter and buffer, by its name in the model."""

    shards: dict[str, Shard]
    #: Parameters of which each TP rank computes only a part of the gradient.
    summed: set[str] = field(default_factory=set)


def shard_model(model: nn.Module, family: Family, split: TensorSplit | None) -> Sharding:
    """Swap the plan's layers for parallel ones, in place and on the meta device. `split` is None without TP."""
    plan = family.plan
    tensors = dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers())
    sharding = Sharding({name: Shard(family.upstream_name(name), tuple(t.shape)) for name, t in tensors.items()})
    modules = dict(model.named_modules())
    regions = {name: region for region in plan.regions for name in matching(region.pattern, modules)}
    columns = {name: linear for linear in plan.columns for name in matching(linear.pattern, modules)}
    rows = {name: linear for linear in plan.rows for name in matching(linear.pattern, modules)}
    divided = {name: keys for pattern, keys in plan.divided.items() for name in matching(pattern, modules)}
    norms = [name for pattern in plan.norms for name in matching(pattern, modules)]
    sharding.summed = {name for pattern in plan.summed for name in matching(pattern, tensors)}

    with torch.device("meta"):
        _shard_vocabulary(model, family, sharding, split)
        if split is None:
            return sharding
        for name, linear in columns.items():
            if not any(parent in regions for parent in _parents(name)):
                raise LookupError(f"the sharding plan's column layer {name} is in no region")
            _shard_linear(model, name, linear, 0, sharding, split)
        for name, linear in rows.items():
            _shard_linear(model, name, linear, 1, sharding, split)
        for name in norms:
            _shard_norm(model, name, sharding, split)
    for name, keys in divided.items():
        for key in keys:
            setattr(modules[name], key, getattr(modules[name], key) // split.group.size())
    for name, region in regions.items():
        arguments = list(inspect.signature(modules[name].forward).parameters)
        if missing := {*region.sequence, *region.whole} - {*arguments}:
            raise LookupError(f"the sharding plan's region {name} has no argument {', '.join(missing)}")
        hook = functools.partial(_enter_region, region, arguments, split)
        modules[name].register_forward_pre_hook(hook, with_kwargs=True)
        if region.source:
            modules[f"{name}.{region.source}"].register_forward_hook(functools.partial(_leave_source, split))
    return sharding


def _parents(name: str) -> list[str]:
    return [name[:position] for position, character in enumerate(name) if character == "."]


def _swap(model: nn.Module, name: str, layer: nn.Module) -> None:
    for key, stock in model.get_submodule(name).named_parameters():
        layer.get_parameter(key).requires_grad_(stock.requires_grad)
    model.set_submodule(name, layer)


def _shard_linear(
    model: nn.Module, name: str, linear: Linear, dim: int, sharding: Sharding, split: TensorSplit
) -> None:
    weight, bias, tp = f"{name}.weight", f"{name}.bias", split.group
    shape = sharding.shards[weight].full_shape
    outputs, inputs = shape[::-1] if linear.transposed else shape
    part = (outputs, inputs)[dim] // linear.parts
    length = part // tp.size()
    spans = tuple(Span(index * length, index * part + tp.rank() * length, length) for index in range(linear.parts))
    _swap(model, name, (split.column, split.row)[dim](inputs, outputs, bias in sharding.shards))
    sharding.shards[weight] = replace(sharding.shards[weight], dim=dim, spans=spans, transposed=linear.transposed)
    if dim == 0 and bias in sharding.shards:
        sharding.shards[bias] = replace(sharding.shards[bias], spans=spans)


def _shard_norm(model: nn.Module, name: str, sharding: Sharding, split: TensorSplit) -> None:
    stock: Any = model.get_submodule(name)
    shard, length = sharding.shards[f"{name}.weight"], len(stock.weight) // split.group.size()
    _swap(model, name, SplitRmsNorm(len(stock.weight), stock.eps, split.group))
    sharding.shards[f"{name}.weight"] = replace(shard, spans=(Span(0, split.group.rank() * length, length),))


def _shard_vocabulary(model: nn.Module, family: Family, sharding: Sharding, split: TensorSplit | None) -> None:
    plan = family.plan
    ranks, rank = (split.group.size(), split.group.rank()) if split else (1, 0)
    for name in filter(None, (plan.embedding, plan.head)):
        stock: Any = model.get_submodule(name)
        size, width = stock.weight.shape
        rows = -(-size // (ranks * _VOCABULARY_MULTIPLE)) * _VOCABULARY_MULTIPLE
        own = VocabularySlice(rank * rows, min(max(size - rank * rows, 0), rows), split.group if split else None)
        if name == plan.head:
            layer = split.head(rows * ranks, width, own) if split else Head(rows, width, family.dtype, own)
        else:
            layer = (split.embedding if split else nn.Embedding)(rows * ranks, width, stock.padding_idx)
        _swap(model, name, layer)
        weight = f"{name}.weight"
        sharding.shards[weight] = replace(sharding.shards[weight], spans=(Span(0, own.start, own.size),))


def _for_columns(split: TensorSplit, x: Tensor) -> Tensor:
    return split.join_sequence(x, partial_gradients=True) if split.sequence_parallel else split.sum_gradient(x)


def _leave_source(split: TensorSplit, module: nn.Module, args: object, results: tuple[Any, ...]) -> tuple[Any, ...]:
    return _for_columns(split, results[0]), *results[1:]


def _enter_region(
    region: Region,
    arguments: list[str],
    split: TensorSplit,
    module: nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    def enter(name: str, value: Any) -> Any:
        if value is None or name not in (*region.sequence, *region.whole):
            return value
        # Under sequence parallelism, a whole stream's gradient stays partial through all the blocks, and is summed once
        # before the first.
        return value if split.sequence_parallel and name in region.whole else _for_columns(split, value)

    return tuple(map(enter, arguments, args)), {name: enter(name, value) for name, value in kwargs.items()}
