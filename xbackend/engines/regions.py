"""Inserts tensor parallelism's collectives at the inputs of an attention or MLP module.

Such a module, a `Region` of the sharding plan, begins with column-parallel layers that share their input. One
collective at the region's input serves all of them: an all-reduce of the gradient, or under sequence parallelism an
all-gather of the sequence whose backward pass is a reduce-scatter.
"""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from xbackend.engines.tensor_parallel import TensorParallel
from xbackend.family import Region


def add_region_hooks(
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

    if tensor_parallel.sequence_parallel:
        _accept_flat_tokens(module)
    module.register_forward_pre_hook(prepare_arguments, with_kwargs=True)
    if region.source:
        source = modules[f"{name}.{region.source}"]
        source.register_forward_hook(functools.partial(_prepare_first_result, tensor_parallel))


def _accept_flat_tokens(module: nn.Module) -> None:
    """Let a region take (tokens, width), as a shared expert does. The collectives need the tokens in dimension 1."""
    is_flat = False

    def add_batch_dimension(module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        nonlocal is_flat
        is_flat = len(args) == 1 and args[0].ndim == 2
        return (args[0].unsqueeze(0),) if is_flat else args

    def drop_batch_dimension(module: nn.Module, args: object, output: Any) -> Any:
        return output.squeeze(0) if is_flat else output

    module.register_forward_pre_hook(add_batch_dimension)
    module.register_forward_hook(drop_batch_dimension)


def add_output_gathering(column_layer: nn.Module, tensor_parallel: TensorParallel) -> None:
    """Hook a column-parallel layer outside any region, so that it behaves like a replicated one."""

    def gather_features(module: nn.Module, args: object, output: Tensor) -> Tensor:
        # The collectives for the sequence work on dimension 1, whatever it is.
        features_second = output.flatten(0, -2).unsqueeze(-1)
        gathered = tensor_parallel.join_sequence(features_second, partial_gradients=False)
        return gathered.reshape(*output.shape[:-1], -1)

    # The collective takes a plain tensor, and so comes before any hook with which a library wraps the input.
    column_layer.register_forward_pre_hook(lambda module, args: tensor_parallel.sum_gradient(args[0]), prepend=True)
    column_layer.register_forward_hook(gather_features)


def add_input_splitting(row_layer: nn.Module, tensor_parallel: TensorParallel) -> None:
    """Hook a row-parallel layer outside any region, so that it takes its own features of a replicated input."""

    def split_features(module: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
        features_second = args[0].flatten(0, -2).unsqueeze(-1)
        return tensor_parallel.split_sequence(features_second).reshape(*args[0].shape[:-1], -1)

    row_layer.register_forward_pre_hook(split_features, prepend=True)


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
