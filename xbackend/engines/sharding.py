"""Applies tensor parallelism to a transformers or diffusers model that is still on the meta device.

The scheme is Megatron's. A column-parallel layer shards its output features, and a row-parallel layer shards its input
features and sums its output over the ranks. The embedding and the head are sharded by vocabulary.

The model family's `ShardingPlan` names those layers by patterns such as `model.layers.*.mlp.up_proj`. The result has a
`ShardSpec` for each tensor, which maps this rank's rows or columns to those of the unsharded tensor.
"""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from xbackend.engines.cross_entropy import LinearCrossEntropy, VocabularyShard
from xbackend.engines.regions import add_input_splitting, add_output_gathering, add_region_hooks
from xbackend.engines.sharded_norm import ShardedRmsNorm
from xbackend.engines.tensor_parallel import TensorParallel
from xbackend.family import Family, Linear, Region, ShardingPlan
from xbackend.pieces import ShardSpec, Span
from xbackend.sharding_plan import names_matching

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


@dataclass(frozen=True, kw_only=True)
class _MatchedPlan:
    """A sharding plan whose patterns have been expanded into the names of one model's modules and parameters."""

    #: The attention and MLP modules, which begin with column-parallel layers and end in row-parallel ones.
    regions: dict[str, Region]
    columns: dict[str, Linear]
    rows: dict[str, Linear]
    #: The layers outside any region that gather their own output, and those that split their own input.
    gathered_outputs: list[str]
    split_inputs: list[str]
    split_vectors: list[str]
    norms: list[str]
    #: The replicated parameters of which each rank computes only a part of the gradient.
    partial_gradients: set[str]
    #: By module, the attributes (such as a number of heads) that are divided by the tensor-parallel degree.
    divided_attributes: dict[str, tuple[str, ...]]


def shard_model(model: nn.Module, family: Family, tensor_parallel: TensorParallel | None) -> ModelSharding:
    """Replace the layers that the family's plan names with parallel ones, in place.

    Without tensor parallelism only the embedding and the head are replaced. Every pattern of the plan is still matched,
    so a plan that no longer fits its model raises LookupError in any layout.
    """
    tensors: dict[str, Tensor] = dict(model.named_parameters(remove_duplicate=False))
    tensors.update(model.named_buffers())
    modules = dict(model.named_modules())
    plan = _match_plan(family.plan, module_names=modules.keys(), tensor_names=tensors.keys())

    specs = {}
    for name, tensor in tensors.items():
        specs[name] = ShardSpec(family.upstream_name(name), full_shape=tuple(tensor.shape))

    with torch.device("meta"):
        specs |= _shard_vocabulary(model, family, specs, tensor_parallel)
        if tensor_parallel is None:
            return ModelSharding(specs, plan.partial_gradients)
        specs |= _LayerSharder(model, specs, tensor_parallel).shard_layers(plan)

    for name, attributes in plan.divided_attributes.items():
        _divide_attributes(modules[name], attributes, tensor_parallel.group.size())
    for name, region in plan.regions.items():
        add_region_hooks(modules, name, region, tensor_parallel)
    for name in plan.gathered_outputs:
        add_output_gathering(model.get_submodule(name), tensor_parallel)
    for name in plan.split_inputs:
        add_input_splitting(model.get_submodule(name), tensor_parallel)
    return ModelSharding(specs, plan.partial_gradients)


def _match_plan(plan: ShardingPlan, *, module_names: Collection[str], tensor_names: Collection[str]) -> _MatchedPlan:
    """Expand the plan's patterns. Raises LookupError for a pattern that matches nothing."""
    divided_attributes = {}
    for pattern, attributes in plan.divided.items():
        for name in names_matching(pattern, module_names):
            divided_attributes[name] = attributes

    return _MatchedPlan(
        regions=_match_rules(plan.regions, module_names),
        columns=_match_rules(plan.columns, module_names),
        rows=_match_rules(plan.rows, module_names),
        gathered_outputs=_match_patterns(plan.gathered_outputs, module_names),
        split_inputs=_match_patterns(plan.split_inputs, module_names),
        split_vectors=_match_patterns(plan.split_vectors, tensor_names),
        norms=_match_patterns(plan.norms, module_names),
        partial_gradients=set(_match_patterns(plan.summed, tensor_names)),
        divided_attributes=divided_attributes,
    )


def _match_rules(rules: Iterable[_Rule], module_names: Collection[str]) -> dict[str, _Rule]:
    """Return the rule of each module whose name matches some rule's pattern."""
    by_module = {}
    for rule in rules:
        for name in names_matching(rule.pattern, module_names):
            by_module[name] = rule
    return by_module


def _match_patterns(patterns: Iterable[str], names: Collection[str]) -> list[str]:
    """Return the names that match any of the patterns. Raises LookupError for a pattern that matches none."""
    matched = []
    for pattern in patterns:
        matched.extend(names_matching(pattern, names))
    return matched


def _check_inside_region(column_name: str, region_names: Iterable[str]) -> None:
    """Raise LookupError for a column-parallel layer outside every region: nothing would sum its input's gradient."""
    if not any(f"{column_name}.".startswith(f"{region_name}.") for region_name in region_names):
        raise LookupError(f"the sharding plan's column layer {column_name} is in no region")


def _divide_attributes(module: nn.Module, attributes: Iterable[str], degree: int) -> None:
    """Divide attributes such as a count of heads by the tensor-parallel degree."""
    for attribute in attributes:
        setattr(module, attribute, getattr(module, attribute) // degree)


def _replace_layer(model: nn.Module, name: str, layer: nn.Module) -> None:
    """Put `layer` in place of the submodule `name`. Parameters that were frozen stay frozen."""
    for parameter_name, original_parameter in model.get_submodule(name).named_parameters():
        layer.get_parameter(parameter_name).requires_grad_(original_parameter.requires_grad)
    model.set_submodule(name, layer)


def _shard_vocabulary(
    model: nn.Module, family: Family, specs: Mapping[str, ShardSpec], tensor_parallel: TensorParallel | None
) -> dict[str, ShardSpec]:
    """Replace the embedding and the head with layers over this rank's rows of the padded vocabulary.

    The head becomes a fused linear cross-entropy. Returns the new specs of the weights that were replaced.
    """
    plan = family.plan
    if not plan.shards_vocabulary:
        return {}
    group = tensor_parallel.group if tensor_parallel else None
    degree = 1 if group is None else group.size()
    rank = 0 if group is None else group.rank()

    new_specs = {}
    for name in (plan.embedding, plan.head):
        if not name:
            continue
        original_layer: Any = model.get_submodule(name)
        vocabulary_size, width = original_layer.weight.shape

        rows_per_rank = math.ceil(vocabulary_size / (degree * _VOCABULARY_MULTIPLE)) * _VOCABULARY_MULTIPLE
        padded_size = rows_per_rank * degree
        first_row = rank * rows_per_rank
        # With a small vocabulary, the last ranks may have nothing but padding.
        real_rows = min(max(vocabulary_size - first_row, 0), rows_per_rank)
        shard = VocabularyShard(first_row, real_rows, group, plan.logits)

        layer: nn.Module
        if name == plan.head and tensor_parallel:
            layer = tensor_parallel.make_head(padded_size, width, shard)
        elif name == plan.head:
            layer = LinearCrossEntropy(padded_size, width, dtype=family.dtype, vocabulary=shard)
        elif tensor_parallel:
            layer = tensor_parallel.make_embedding(padded_size, width, original_layer.padding_idx)
        else:
            layer = nn.Embedding(padded_size, width, original_layer.padding_idx)
        if name == plan.embedding and plan.embedding_scale != 1:
            layer.register_forward_hook(lambda module, args, embedded: embedded * plan.embedding_scale)
        _replace_layer(model, name, layer)

        span = Span(local_start=0, full_start=first_row, length=real_rows)
        new_specs[f"{name}.weight"] = replace(specs[f"{name}.weight"], spans=(span,))
    return new_specs


class _LayerSharder:
    """Replaces a model's layers with tensor-parallel ones. Each method returns the new specs of what it sharded."""

    def __init__(self, model: nn.Module, specs: Mapping[str, ShardSpec], tensor_parallel: TensorParallel) -> None:
        self._model = model
        self._specs = specs
        self._tensor_parallel = tensor_parallel
        self._group = tensor_parallel.group

    def shard_layers(self, plan: _MatchedPlan) -> dict[str, ShardSpec]:
        """Replace all the linear layers and norms that the plan names."""
        new_specs: dict[str, ShardSpec] = {}
        for name, rule in plan.columns.items():
            _check_inside_region(name, [*plan.regions, *plan.gathered_outputs])
            new_specs |= self.shard_linear(name, rule, is_column=True)
        for name, rule in plan.rows.items():
            new_specs |= self.shard_linear(name, rule, is_column=False)
        for name in plan.split_vectors:
            new_specs |= self.shard_vector(name)
        for name in plan.norms:
            new_specs |= self.shard_norm(name)
        return new_specs

    def shard_linear(self, name: str, rule: Linear, *, is_column: bool) -> dict[str, ShardSpec]:
        """Replace a linear layer with a column- or row-parallel one, whose weight is (out_features, in_features)."""
        weight_name = f"{name}.weight"
        bias_name = f"{name}.bias"
        has_bias = bias_name in self._specs
        weight_spec = self._specs[weight_name]
        if rule.transposed:
            in_features, out_features = weight_spec.full_shape
        else:
            out_features, in_features = weight_spec.full_shape

        if is_column:
            layer = self._tensor_parallel.make_column_linear(in_features, out_features, bias=has_bias)
            spans = self._compute_local_spans(out_features, rule.parts)
            sharded_dim = 0
        else:
            layer = self._tensor_parallel.make_row_linear(in_features, out_features, bias=has_bias)
            spans = self._compute_local_spans(in_features, rule.parts)
            sharded_dim = 1
        _replace_layer(self._model, name, layer)

        new_specs = {weight_name: replace(weight_spec, dim=sharded_dim, spans=spans, transposed=rule.transposed)}
        # A row-parallel layer adds its bias after the sum over the ranks, so that bias stays replicated.
        if is_column and has_bias:
            new_specs[bias_name] = replace(self._specs[bias_name], spans=spans)
        return new_specs

    def shard_vector(self, name: str) -> dict[str, ShardSpec]:
        """Replace a parameter that has a value for each head with one for this rank's heads."""
        owner, _, attribute = name.rpartition(".")
        original = self._model.get_parameter(name)
        local = nn.Parameter(original.new_empty(len(original) // self._group.size()), original.requires_grad)
        setattr(self._model.get_submodule(owner), attribute, local)
        return {name: replace(self._specs[name], spans=self._compute_local_spans(len(original), parts=1))}

    def shard_norm(self, name: str) -> dict[str, ShardSpec]:
        """Replace an RMS norm over a column-parallel layer's output with one over this rank's features."""
        original_norm: Any = self._model.get_submodule(name)
        features = len(original_norm.weight)
        _replace_layer(self._model, name, ShardedRmsNorm(features, original_norm.eps, self._group))

        weight_name = f"{name}.weight"
        return {weight_name: replace(self._specs[weight_name], spans=self._compute_local_spans(features, parts=1))}

    def _compute_local_spans(self, features: int, parts: int) -> tuple[Span, ...]:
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
