"""Applies tensor parallelism to a transformers or diffusers ("stock") model that is still on the meta device.

The scheme is Megatron's. A column-parallel layer shards its output features, and a row-parallel layer shards its input
features and sums its output over the ranks. A region is a module, such as an attention or an MLP, that begins with
column-parallel layers and ends in row-parallel ones. The embedding and the head are sharded by vocabulary.

`family.plan` is a ShardingPlan, which names those modules by patterns such as `model.layers.*.mlp.up_proj`. The result
has a `ShardSpec` for each tensor, whose `Span`s map this rank's rows or columns to those of the unsharded tensor.
"""

import functools
import inspect
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from xbackend.engines.cross_entropy import LinearCrossEntropy, VocabularyShard
from xbackend.engines.sharded_norm import ShardedRmsNorm
from xbackend.engines.tensor_parallel import TensorParallel
from xbackend.family import Family, Linear, Region, names_matching
from xbackend.pieces import ShardSpec, Span

#: Each rank's vocabulary is padded to a multiple of this, which keeps the logits' rows aligned for the matrix units.
_VOCABULARY_MULTIPLE = 8

_Rule = TypeVar("_Rule", Linear, Region)


@dataclass(frozen=True)
class ModelSharding:
    """How tensor parallelism has sharded a model. Tensors are keyed as in `named_parameters` and `named_buffers`."""

    #: For each parameter and buffer, where this rank's tensor lies in the unsharded one.
    specs: dict[str, ShardSpec]
    #: The replicated parameters of which each rank computes only a part of the gradient.
    partial_gradients: set[str]


def shard_model(model: nn.Module, family: Family, tensor_parallel: TensorParallel | None) -> ModelSharding:
    """Replace the layers that the family's plan names with parallel ones, in place.

    Without tensor parallelism only the embedding and the head are replaced. Every pattern of the plan is matched all
    the same, so that a plan which no longer fits its model raises LookupError in any layout.
    """
    plan = family.plan
    tensors: dict[str, Tensor] = dict(model.named_parameters(remove_duplicate=False))
    tensors.update(model.named_buffers())
    modules = dict(model.named_modules())

    regions = _rules_by_module(plan.regions, modules)
    columns = _rules_by_module(plan.columns, modules)
    rows = _rules_by_module(plan.rows, modules)
    norms = _matching_any(plan.norms, modules)
    partial_gradients = _matching_any(plan.summed, tensors)
    divided_attributes: dict[str, tuple[str, ...]] = {}
    for pattern, attributes in plan.divided.items():
        for name in names_matching(pattern, modules):
            divided_attributes[name] = attributes

    specs = {}
    for name, tensor in tensors.items():
        specs[name] = ShardSpec(family.upstream_name(name), full_shape=tuple(tensor.shape))
    sharding = ModelSharding(specs, set(partial_gradients))

    with torch.device("meta"):
        _shard_vocabulary(model, family, specs, tensor_parallel)
        if tensor_parallel is None:
            return sharding

        sharder = _LayerSharder(model, specs, tensor_parallel)
        for name, rule in columns.items():
            _check_inside_region(name, regions)
            sharder.shard_linear(name, rule, is_column=True)
        for name, rule in rows.items():
            sharder.shard_linear(name, rule, is_column=False)
        for name in norms:
            sharder.shard_norm(name)

    for name, attributes in divided_attributes.items():
        _divide_attributes(modules[name], attributes, tensor_parallel.group.size())
    for name, region in regions.items():
        _add_region_hooks(modules, name, region, tensor_parallel)
    return sharding


def _rules_by_module(rules: Iterable[_Rule], modules: Mapping[str, nn.Module]) -> dict[str, _Rule]:
    """Return the rule of each module whose name matches some rule's pattern."""
    by_module = {}
    for rule in rules:
        for name in names_matching(rule.pattern, modules):
            by_module[name] = rule
    return by_module


def _matching_any(patterns: Iterable[str], names: Iterable[str]) -> list[str]:
    """Return the names that match any of the patterns. Raises LookupError for a pattern that matches none."""
    matched = []
    for pattern in patterns:
        matched.extend(names_matching(pattern, names))
    return matched


def _check_inside_region(column_name: str, region_names: Iterable[str]) -> None:
    """Raise LookupError for a column-parallel layer outside every region: nothing would sum its input's gradient."""
    if not any(column_name.startswith(f"{region_name}.") for region_name in region_names):
        raise LookupError(f"the sharding plan's column layer {column_name} is in no region")


def _divide_attributes(module: nn.Module, attributes: Iterable[str], degree: int) -> None:
    """Divide attributes such as a count of heads by the tensor-parallel degree."""
    for attribute in attributes:
        setattr(module, attribute, getattr(module, attribute) // degree)


def _replace_layer(model: nn.Module, name: str, layer: nn.Module) -> None:
    """Put `layer` in the place of the stock layer `name`. Parameters that were frozen stay frozen."""
    for parameter_name, stock_parameter in model.get_submodule(name).named_parameters():
        layer.get_parameter(parameter_name).requires_grad_(stock_parameter.requires_grad)
    model.set_submodule(name, layer)


def _shard_vocabulary(
    model: nn.Module, family: Family, specs: dict[str, ShardSpec], tensor_parallel: TensorParallel | None
) -> None:
    """Replace the embedding and the head with layers over this rank's rows of the padded vocabulary.

    The head becomes a fused linear cross-entropy. `specs` is updated for both weights.
    """
    plan = family.plan
    group = tensor_parallel.group if tensor_parallel else None
    degree = 1 if group is None else group.size()
    rank = 0 if group is None else group.rank()

    for name in (plan.embedding, plan.head):
        if not name:
            continue
        stock_layer: Any = model.get_submodule(name)
        vocabulary_size, width = stock_layer.weight.shape

        rows_per_rank = math.ceil(vocabulary_size / (degree * _VOCABULARY_MULTIPLE)) * _VOCABULARY_MULTIPLE
        padded_size = rows_per_rank * degree
        first_row = rank * rows_per_rank
        # With a small vocabulary, the last ranks may have nothing but padding.
        real_rows = min(max(vocabulary_size - first_row, 0), rows_per_rank)
        shard = VocabularyShard(first_row, real_rows, group)

        layer: nn.Module
        if name == plan.head and tensor_parallel:
            layer = tensor_parallel.head(padded_size, width, shard)
        elif name == plan.head:
            layer = LinearCrossEntropy(padded_size, width, dtype=family.dtype, vocabulary=shard)
        elif tensor_parallel:
            layer = tensor_parallel.embedding(padded_size, width, stock_layer.padding_idx)
        else:
            layer = nn.Embedding(padded_size, width, stock_layer.padding_idx)
        _replace_layer(model, name, layer)

        span = Span(local_start=0, full_start=first_row, length=real_rows)
        specs[f"{name}.weight"] = replace(specs[f"{name}.weight"], spans=(span,))


class _LayerSharder:
    """Replaces a model's stock layers with tensor-parallel ones, and records their shards in `specs`."""

    def __init__(self, model: nn.Module, specs: dict[str, ShardSpec], tensor_parallel: TensorParallel) -> None:
        self._model = model
        self._specs = specs
        self._tensor_parallel = tensor_parallel
        self._group = tensor_parallel.group

    def shard_linear(self, name: str, rule: Linear, *, is_column: bool) -> None:
        """Replace a linear layer with a column- or row-parallel one, whose weight is (outputs, inputs)."""
        weight_name = f"{name}.weight"
        bias_name = f"{name}.bias"
        has_bias = bias_name in self._specs
        weight_spec = self._specs[weight_name]
        if rule.transposed:
            inputs, outputs = weight_spec.full_shape
        else:
            outputs, inputs = weight_spec.full_shape

        if is_column:
            layer = self._tensor_parallel.column(inputs, outputs, has_bias)
            spans = self._own_spans(outputs, rule.parts)
            sharded_dim = 0
        else:
            layer = self._tensor_parallel.row(inputs, outputs, has_bias)
            spans = self._own_spans(inputs, rule.parts)
            sharded_dim = 1
        _replace_layer(self._model, name, layer)

        self._specs[weight_name] = replace(weight_spec, dim=sharded_dim, spans=spans, transposed=rule.transposed)
        # A row-parallel layer adds its bias after the sum over the ranks, so that bias stays replicated.
        if is_column and has_bias:
            self._specs[bias_name] = replace(self._specs[bias_name], spans=spans)

    def shard_norm(self, name: str) -> None:
        """Replace an RMS norm over a column-parallel layer's output with one over this rank's features."""
        stock_norm: Any = self._model.get_submodule(name)
        features = len(stock_norm.weight)
        _replace_layer(self._model, name, ShardedRmsNorm(features, stock_norm.eps, self._group))

        weight_name = f"{name}.weight"
        self._specs[weight_name] = replace(self._specs[weight_name], spans=self._own_spans(features, parts=1))

    def _own_spans(self, features: int, parts: int) -> tuple[Span, ...]:
        """Return this rank's span of each of `parts` equal parts, such as the Q, K and V of a fused projection.

        With 12 features in 3 parts over 2 ranks, rank 1 gets the features 2-3, 6-7 and 10-11.
        """
        part_length = features // parts
        span_length = part_length // self._group.size()
        start_in_part = self._group.rank() * span_length

        spans = []
        for part in range(parts):
            full_start = part * part_length + start_in_part
            spans.append(Span(local_start=part * span_length, full_start=full_start, length=span_length))
        return tuple(spans)


def _add_region_hooks(
    modules: Mapping[str, nn.Module], name: str, region: Region, tensor_parallel: TensorParallel
) -> None:
    """Hook the module `name`, so that the inputs of its column-parallel layers pass through a collective first.

    `region.sequence` names the arguments of `forward` that sequence parallelism shards, and `region.whole` those that
    are always replicated, such as the text in cross-attention. `region.source` optionally names a submodule whose first
    output also feeds the column-parallel layers.

    Raises LookupError if `forward` lacks one of the named arguments.
    """
    module = modules[name]
    argument_names = list(inspect.signature(module.forward).parameters)
    missing = {*region.sequence, *region.whole} - set(argument_names)
    if missing:
        raise LookupError(f"the sharding plan's region {name} has no argument {', '.join(missing)}")

    # Under sequence parallelism, the gradient of an argument that is not sharded by sequence stays partial through
    # all the blocks. It is summed once, before the first block, and so needs no collective here.
    column_inputs = set(region.sequence)
    if tensor_parallel.sequence_parallel:
        column_inputs -= set(region.whole)
    else:
        column_inputs |= set(region.whole)

    def prepare(argument_name: str, value: Any) -> Any:
        if value is None or argument_name not in column_inputs:
            return value
        return _prepare_column_input(tensor_parallel, value)

    def prepare_arguments(
        module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        prepared_args = tuple(map(prepare, argument_names, args))
        prepared_kwargs = {key: prepare(key, value) for key, value in kwargs.items()}
        return prepared_args, prepared_kwargs

    module.register_forward_pre_hook(prepare_arguments, with_kwargs=True)
    if region.source:
        source = modules[f"{name}.{region.source}"]
        source.register_forward_hook(functools.partial(_prepare_first_result, tensor_parallel))


def _prepare_first_result(
    tensor_parallel: TensorParallel, module: nn.Module, args: object, results: tuple[Any, ...]
) -> tuple[Any, ...]:
    """The forward hook of a submodule whose first result feeds a region's column-parallel layers."""
    first, *others = results
    return (_prepare_column_input(tensor_parallel, first), *others)


def _prepare_column_input(tensor_parallel: TensorParallel, activations: Tensor) -> Tensor:
    """Give column-parallel layers all of the sequence, and sum the partial gradients that they send back."""
    if tensor_parallel.sequence_parallel:
        return tensor_parallel.join_sequence(activations, partial_gradients=True)
    return tensor_parallel.sum_gradient(activations)
