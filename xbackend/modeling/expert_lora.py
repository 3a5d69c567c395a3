"""LoRA on stacks of experts, which transformers keeps in 3-D parameters and not in linear layers.

A stack `NAME` gets two more parameters in its own module, with the experts along dimension 0, so that expert
parallelism shards them as it does the stack: `NAME_lora_A`, (experts, rank, inputs), and `NAME_lora_B`, (experts,
outputs, rank). The module also gets `lora_scale`, and a `forward` that adds the adapters to its weights. A family
that replaces that `forward` must apply the adapters itself.

PEFT computes the same for its `target_parameters`, but wraps the module and keeps each matrix in two dimensions. That
form is used only in an adapter's file.

A router's weight is a bare parameter too, and PEFT's "all-linear" includes it. It is treated as a stack without the
dimension of the experts.
"""

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from xbackend.job.adapters import LORA_MATRIX_SUFFIXES
from xbackend.job.derivations import Computed
from xbackend.job.stored import StoredTensor

_DOWN_SUFFIX = LORA_MATRIX_SUFFIXES[0]
_MATRIX_ATTRIBUTE = re.compile(r"_lora_([AB])$")


@dataclass(frozen=True)
class ExpertStack:
    """One projection of all of a layer's experts, or its router's weight."""

    module: str
    attribute: str
    shape: tuple[int, ...]
    #: Whether the shape is (experts, inputs, outputs). As in PEFT, only the module's `is_transposed` says so.
    is_transposed: bool
    #: The rank of the stack's adapter, as a multiple of the LoRA's rank. The scale is the same for all.
    rank_factor: int = 1

    @property
    def is_router(self) -> bool:
        return len(self.shape) == 2

    @property
    def name(self) -> str:
        return f"{self.module}.{self.attribute}"

    @property
    def inputs(self) -> int:
        return self.shape[-2] if self.is_transposed else self.shape[-1]

    @property
    def outputs(self) -> int:
        return self.shape[-1] if self.is_transposed else self.shape[-2]


def find_expert_stacks(model: nn.Module) -> list[ExpertStack]:
    """Return the 3-D parameters of the modules that hold experts, in the model's order."""
    stacks = []
    for module_name, module in model.named_modules():
        if "expert" not in f"{type(module).__name__} {module_name}".lower():
            continue
        is_transposed = bool(getattr(module, "is_transposed", False))
        for attribute, parameter in module.named_parameters(recurse=False):
            if parameter.ndim == 3:
                stacks.append(ExpertStack(module_name, attribute, tuple(parameter.shape), is_transposed))
    return stacks


def find_router_weights(model: nn.Module, routers: Sequence[str]) -> list[ExpertStack]:
    """Return the weights of those `routers` that have theirs in a bare parameter, and not in a linear layer."""
    weights = []
    for name in routers:
        router = model.get_submodule(name)
        weight = dict(router.named_parameters(recurse=False)).get("weight")
        if weight is not None and weight.ndim == 2 and not isinstance(router, nn.Linear):
            weights.append(ExpertStack(name, "weight", tuple(weight.shape), is_transposed=False))
    return weights


def find_unstacked_experts(model: nn.Module) -> list[str]:
    """Return the modules that hold routed experts in neither stacks nor linear layers, and so can have no adapter.

    DBRX joins its experts into 2-D parameters, and Doge's are the rows of embeddings.
    """
    names = []
    for name, module in model.named_modules():
        class_name = type(module).__name__
        dimensions = {parameter.ndim for parameter in module.parameters(recurse=False)}
        if "Expert" in class_name and not class_name.endswith(("Router", "Gate")) and dimensions == {2}:
            names.append(name)
        elif class_name.endswith("MoE"):
            names += [f"{name}.{own}" for own, child in module.named_children() if isinstance(child, nn.Embedding)]
    return names


def to_checkpoint_name(name: str) -> str:
    """Return `experts.down_proj.lora_A.weight` for `experts.down_proj_lora_A`, and any other name as it is."""
    return _MATRIX_ATTRIBUTE.sub(r".lora_\1.weight", name)


def add_adapters(model: nn.Module, stacks: Sequence[ExpertStack], *, rank: int, scale: float) -> None:
    """Give each of the model's `stacks` its two matrices, as zeros."""
    for module_name, own_stacks in _group_by_module(stacks).items():
        module = model.get_submodule(module_name)
        for stack in own_stacks:
            weight = module.get_parameter(stack.attribute)
            own_rank = rank * stack.rank_factor
            down = weight.new_zeros(*weight.shape[:-2], own_rank, stack.inputs)
            up = weight.new_zeros(*weight.shape[:-2], stack.outputs, own_rank)
            module.register_parameter(f"{stack.attribute}_lora_A", nn.Parameter(down))
            module.register_parameter(f"{stack.attribute}_lora_B", nn.Parameter(up))
        vars(module)["lora_scale"] = scale

        # This is no hook, because the engines' own hooks, which make the weights ready, would run after it.
        module.forward = functools.partial(_run_with_merged_weights, module, own_stacks, scale)


def _group_by_module(stacks: Sequence[ExpertStack]) -> dict[str, list[ExpertStack]]:
    by_module: dict[str, list[ExpertStack]] = {}
    for stack in stacks:
        by_module.setdefault(stack.module, []).append(stack)
    return by_module


def _run_with_merged_weights(
    module: nn.Module, stacks: Sequence[ExpertStack], scale: float, /, *arguments: object, **options: object
) -> object:
    """Run the stock `forward` of a module of experts, on its weights with their adapters added."""
    merged = {}
    for stack in stacks:
        product = getattr(module, f"{stack.attribute}_lora_B") @ getattr(module, f"{stack.attribute}_lora_A")
        update = product.mT if stack.is_transposed else product
        merged[stack.attribute] = getattr(module, stack.attribute).add(update, alpha=scale)

    # An entry of `__dict__` hides a parameter of its name. A quantized or swapped weight is such an entry itself.
    entries = vars(module)
    replaced = {name: entries[name] for name in merged if name in entries}
    entries.update(merged)
    try:
        return type(module).forward(module, *arguments, **options)
    finally:
        for name in merged:
            del entries[name]
        entries.update(replaced)


def name_layers_as_peft(stacks: Sequence[ExpertStack]) -> dict[str, str]:
    """Return, by each adapted stack's name, that of its layer in PEFT, which wraps a module once for each stack."""
    names = {}
    for module_name, own_stacks in _group_by_module(stacks).items():
        for depth, stack in enumerate(reversed(own_stacks)):
            names[stack.name] = module_name + ".base_layer" * depth
    return names


def to_peft_layout(suffix: str, matrices: Tensor) -> Tensor:
    """Return a stack's A as (experts * rank, inputs), or its B as (outputs, rank * experts)."""
    if matrices.ndim == 2:
        return matrices
    if suffix == _DOWN_SUFFIX:
        return matrices.flatten(0, 1)
    return matrices.permute(1, 2, 0).flatten(1, 2).contiguous()


def read_peft_layout(
    stored: Mapping[str, StoredTensor], stacks: Sequence[ExpertStack], rank: int
) -> dict[str, StoredTensor]:
    """Return an adapter's tensors, with the matrices of `stacks` under our names and in three dimensions.

    A matrix of another shape than PEFT's is only renamed, so that the check of its shape refuses it.
    """
    layer_names = name_layers_as_peft(stacks)
    tensors = dict(stored)
    for stack in stacks:
        for suffix in LORA_MATRIX_SUFFIXES:
            matrix = tensors.pop(layer_names[stack.name] + suffix, None)
            if matrix is None:
                continue
            if not stack.is_router:
                matrix = _unflatten(matrix, suffix, experts=stack.shape[0], rank=rank * stack.rank_factor)
            tensors[stack.name + suffix] = matrix
    return tensors


def _unflatten(matrix: StoredTensor, suffix: str, *, experts: int, rank: int) -> StoredTensor:
    is_down = suffix == _DOWN_SUFFIX
    joined_dim = 0 if is_down else 1
    if len(matrix.shape) != 2 or matrix.shape[joined_dim] != experts * rank:
        return matrix

    def compute(values: list[Tensor]) -> Tensor:
        if is_down:
            return torch.unflatten(values[0], 0, (experts, rank))
        return torch.unflatten(values[0], 1, (rank, experts)).permute(2, 0, 1)

    shape = compute([torch.empty(matrix.shape, device="meta")]).shape
    return replace(matrix, shape=tuple(shape), derivation=Computed((matrix,), compute))
