"""Applying a ShardingPlan to a stock model that has no weights yet."""

import functools
import inspect
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from megatron.core import ModelParallelConfig
from torch import nn
from torch.distributed import ProcessGroup

from xbackend.engines.cross_entropy import VocabularySlice
from xbackend.engines.megatron import layers
from xbackend.family import Linear, Region, ShardingPlan, matching
from xbackend.pieces import Shard, Span

#: Each rank's vocabulary is padded to this, which keeps the logits' rows aligned for the matrix units.
_VOCABULARY_MULTIPLE = 8


@dataclass
class Sharding:
    """What became of each parameter and buffer, by upstream name."""

    shards: dict[str, Shard]
    #: Parameters of which each TP rank computes only a part of the gradient.
    summed: set[str] = field(default_factory=set)


def shard_model(
    model: nn.Module, plan: ShardingPlan, tp: ProcessGroup, sequence_parallel: bool, dtype: torch.dtype
) -> Sharding:
    """Swap the plan's layers for parallel ones, in place and on the meta device."""
    tensors = dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers())
    sharding = Sharding({name: Shard(plan.tied.get(name, name), tuple(t.shape)) for name, t in tensors.items()})
    modules = dict(model.named_modules())
    regions = {name: region for region in plan.regions for name in matching(region.pattern, modules)}
    columns = {name: linear for linear in plan.columns for name in matching(linear.pattern, modules)}
    rows = {name: linear for linear in plan.rows for name in matching(linear.pattern, modules)}
    divided = {name: keys for pattern, keys in plan.divided.items() for name in matching(pattern, modules)}
    sharding.summed = {name for pattern in plan.summed for name in matching(pattern, tensors)}

    # With CPU initialisation megatron names no device, so the weights land on the meta device.
    config = ModelParallelConfig(
        tensor_model_parallel_size=tp.size(),
        params_dtype=dtype,
        use_cpu_initialization=True,
        perform_initialization=False,
    )
    with torch.device("meta"):
        _shard_vocabulary(model, plan, sharding, tp, config)
        if tp.size() == 1:
            return sharding
        for name, linear in columns.items():
            if not any(parent in regions for parent in _parents(name)):
                raise LookupError(f"the sharding plan's column layer {name} is in no region")
            _shard_linear(model, name, linear, 0, sharding, tp, config)
        row_config = replace(config, sequence_parallel=sequence_parallel)
        for name, linear in rows.items():
            _shard_linear(model, name, linear, 1, sharding, tp, row_config)
    for name, keys in divided.items():
        for key in keys:
            setattr(modules[name], key, getattr(modules[name], key) // tp.size())
    for name, region in regions.items():
        arguments = list(inspect.signature(modules[name].forward).parameters)
        if missing := {*region.sequence, *region.whole} - {*arguments}:
            raise LookupError(f"the sharding plan's region {name} has no argument {', '.join(missing)}")
        hook = functools.partial(_enter_region, region, arguments, tp, sequence_parallel)
        modules[name].register_forward_pre_hook(hook, with_kwargs=True)
    return sharding


def _parents(name: str) -> list[str]:
    return [name[:position] for position, character in enumerate(name) if character == "."]


def _swap(model: nn.Module, name: str, layer: nn.Module) -> None:
    for key, stock in model.get_submodule(name).named_parameters():
        layer.get_parameter(key).requires_grad_(stock.requires_grad)
    model.set_submodule(name, layer)


def _shard_linear(
    model: nn.Module, name: str, linear: Linear, dim: int, sharding: Sharding, tp: ProcessGroup, config: Any
) -> None:
    weight, bias = f"{name}.weight", f"{name}.bias"
    shape = sharding.shards[weight].full_shape
    outputs, inputs = shape[::-1] if linear.transposed else shape
    part = (outputs, inputs)[dim] // linear.parts
    length = part // tp.size()
    spans = tuple(Span(index * length, index * part + tp.rank() * length, length) for index in range(linear.parts))
    layer = layers.ColumnLinear if dim == 0 else layers.RowLinear
    _swap(model, name, layer(inputs, outputs, bias in sharding.shards, config))
    sharding.shards[weight] = replace(sharding.shards[weight], dim=dim, spans=spans, transposed=linear.transposed)
    if dim == 0 and bias in sharding.shards:
        sharding.shards[bias] = replace(sharding.shards[bias], spans=spans)


def _shard_vocabulary(model: nn.Module, plan: ShardingPlan, sharding: Sharding, tp: ProcessGroup, config: Any) -> None:
    for name in filter(None, (plan.embedding, plan.head)):
        stock: Any = model.get_submodule(name)
        size, width = stock.weight.shape
        rows = -(-size // (tp.size() * _VOCABULARY_MULTIPLE)) * _VOCABULARY_MULTIPLE
        start = tp.rank() * rows
        own = VocabularySlice(start, min(max(size - start, 0), rows), tp if tp.size() > 1 else None)
        if name == plan.embedding:
            _swap(model, name, layers.Embedding(rows * tp.size(), width, stock.padding_idx, config))
        else:
            _swap(model, name, layers.Head(rows, width, config.params_dtype, own))
        sharding.shards[f"{name}.weight"] = replace(
            sharding.shards[f"{name}.weight"], spans=(Span(0, start, own.size),)
        )


def _enter_region(
    region: Region,
    arguments: list[str],
    tp: ProcessGroup,
    sequence_parallel: bool,
    module: nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    def enter(name: str, value: Any) -> Any:
        if value is None or name not in (*region.sequence, *region.whole):
            return value
        if not sequence_parallel:
            return layers.sum_gradient(value, tp)
        # A whole stream's gradient stays partial through all the blocks, and is summed once before the first.
        return layers.join_sequence(value, tp, partial_gradients=True) if name in region.sequence else value

    return tuple(map(enter, arguments, args)), {name: enter(name, value) for name, value in kwargs.items()}
