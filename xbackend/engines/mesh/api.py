"""The public API for tensor and data parallelism on any torch model, named after PaddlePaddle's auto-parallel API.

As in Paddle, `dp` is the data-parallel dimension of a mesh and `mp` the tensor-parallel one.
"""

from collections.abc import Mapping, Sequence
from typing import TypeVar

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement, distribute_tensor
from torch.distributed.tensor.parallel import ParallelStyle, parallelize_module

from xbackend.engines.mesh.fsdp import apply_fsdp, get_data_parallel_mesh, prepare_mesh
from xbackend.engines.mesh.process_mesh import ProcessMesh
from xbackend.errors import InputError
from xbackend.sharding_plan import names_matching

__all__ = ["ProcessMesh", "parallelize", "shard_tensor"]

_Model = TypeVar("_Model", bound=nn.Module)

#: Sharding stages are ZeRO's stages, under Paddle's name for them.
_SHARDING_STAGES = (0, 1, 2, 3)
#: The names that `parallelize` accepts for a mesh's dimensions: data parallelism, then model (tensor) parallelism.
_PARALLELIZE_DIMENSIONS = (("dp",), ("mp",), ("dp", "mp"))


def shard_tensor(tensor: Tensor, mesh: DeviceMesh, placements: Sequence[Placement]) -> Tensor:
    """Distribute the first rank's `tensor` as a DTensor, with one placement for each dimension of the mesh.

    The result is a parameter if `tensor` is one.
    """
    if len(placements) != mesh.ndim:
        raise InputError(f"the mesh has {mesh.ndim} dimensions, but {len(placements)} placements were given.")

    distributed = distribute_tensor(tensor.detach(), mesh, placements)
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(distributed, tensor.requires_grad)
    return distributed.requires_grad_(tensor.requires_grad)


def parallelize(
    model: _Model, plan: Mapping[str, ParallelStyle], mesh: DeviceMesh | None = None, *, sharding_stage: int = 0
) -> _Model:
    """Apply tensor and data parallelism to `model`, in place, and return it.

    Args:
        plan: How to shard modules over the mesh's `mp` dimension, by patterns over the modules' names. In a pattern,
            `*` stands for one part of a dotted name.
        mesh: A mesh with the dimensions `dp` and `mp`, or with one of them. By default all ranks are `mp` if there is
            a plan, and `dp` if there is none.
        sharding_stage: How much of the state is sharded over `dp`, from 0 to 3 as in ZeRO.
    """
    if sharding_stage not in _SHARDING_STAGES:
        raise InputError(f"sharding_stage is {sharding_stage!r}, but must be 0, 1, 2 or 3.")
    if mesh is None:
        world_size = dist.get_world_size() if dist.is_initialized() else 1
        mesh = ProcessMesh(range(world_size), ["mp" if plan else "dp"])

    dimensions = tuple(mesh.mesh_dim_names or ())
    _check_dimensions(dimensions, needs_mp=bool(plan), needs_dp=sharding_stage > 0)
    mesh = prepare_mesh(mesh, sharding_stage)

    modules = dict(model.named_modules())
    styles = _match_styles(plan, modules)
    if "dp" in dimensions:
        _check_no_scalar_parameters(model)
    tied_names = _find_tied_parameters(model)

    if mesh.device_type != "cpu":
        model.to(mesh.device_type)
    _broadcast_weights(model, mesh)

    for name, style in styles.items():
        parallelize_module(modules[name], mesh["mp"], style)
    for names in tied_names:
        _restore_tie(model, names)

    if "dp" in dimensions:
        dp_mesh = get_data_parallel_mesh(mesh, sharding_stage)
        # FSDP must be applied to inner modules before outer ones.
        for name in reversed(_find_fsdp_blocks(modules, tied_names)):
            apply_fsdp(modules[name], dp_mesh, sharding_stage)
        apply_fsdp(model, dp_mesh, sharding_stage)
    return model


def _check_dimensions(dimensions: tuple[str, ...], *, needs_mp: bool, needs_dp: bool) -> None:
    """Raise InputError unless a mesh with these dimensions supports the requested parallelism."""
    is_unknown = bool(dimensions) and dimensions not in _PARALLELIZE_DIMENSIONS
    is_mp_missing = needs_mp and "mp" not in dimensions
    is_dp_missing = needs_dp and "dp" not in dimensions
    if is_unknown or is_mp_missing or is_dp_missing:
        raise InputError(
            f'the mesh\'s dimensions are {list(dimensions)}. Use ["dp", "mp"] or one of them: a plan needs "mp", '
            'and a sharding stage needs "dp".'
        )


def _match_styles(plan: Mapping[str, ParallelStyle], modules: Mapping[str, nn.Module]) -> dict[str, ParallelStyle]:
    """Return the style of each module that the plan names. Raises InputError for a pattern that matches nothing."""
    styles = {}
    for pattern, style in plan.items():
        try:
            names = names_matching(pattern, modules)
        except LookupError as error:
            raise InputError(f"{error}. Use names from model.named_modules(), with * for one part.") from None
        styles.update(dict.fromkeys(names, style))
    return styles


def _check_no_scalar_parameters(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if parameter.ndim == 0:
            raise InputError(f"FSDP cannot hold the scalar parameter {name}. Give it the shape (1,).")


def _broadcast_weights(model: nn.Module, mesh: DeviceMesh) -> None:
    """Give every rank the first rank's weights. Ranks that were seeded differently would otherwise stay different."""
    for tensor in (*model.parameters(), *model.buffers()):
        # A DTensor has been distributed already, and a meta tensor has no values.
        is_plain = type(tensor.data) is Tensor and not tensor.is_meta
        if not is_plain:
            continue
        for group in mesh.get_all_groups():
            dist.broadcast(tensor.detach(), group=group, group_src=0)


def _find_tied_parameters(model: nn.Module) -> list[list[str]]:
    """Return all the names of each parameter that has more than one."""
    names_by_parameter: dict[Tensor, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names_by_parameter.setdefault(parameter, []).append(name)
    return [names for names in names_by_parameter.values() if len(names) > 1]


def _restore_tie(model: nn.Module, names: list[str]) -> None:
    """Make `names` one parameter again, after torch's parallel styles have given each module its own."""
    first_name, *other_names = names
    parameter = model.get_parameter(first_name)
    placements = getattr(parameter, "placements", None)

    for name in other_names:
        other_placements = getattr(model.get_parameter(name), "placements", None)
        if other_placements != placements:
            raise InputError(f"{first_name} and {name} are one parameter, but the plan splits them differently.")
        module_name, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(module_name), attribute, parameter)


def _find_fsdp_blocks(modules: Mapping[str, nn.Module], tied_names: list[list[str]]) -> list[str]:
    """Return the names of the modules that FSDP gathers one at a time: the members of a ModuleList.

    A member that has a tied parameter is left out, because all users of a parameter must be gathered together.
    """
    all_tied_names = []
    for names in tied_names:
        all_tied_names.extend(names)

    block_names = []
    for name, module in modules.items():
        is_root = name == ""
        if is_root or isinstance(module, nn.ModuleList | nn.ModuleDict):
            continue
        parent = modules[name.rpartition(".")[0]]
        has_tied_parameter = any(tied_name.startswith(f"{name}.") for tied_name in all_tied_names)
        if isinstance(parent, nn.ModuleList) and not has_tied_parameter:
            block_names.append(name)
    return block_names
