"""The public API for tensor and data parallelism on any torch model, named after PaddlePaddle's auto-parallel API.

Users call `ProcessMesh`, `shard_tensor` and `parallelize`. The mesh engine shares `ProcessMesh` and the FSDP helpers at
the end of this file. As in Paddle, `dp` is the data-parallel dimension of a mesh and `mp` the tensor-parallel one.
"""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Placement, distribute_tensor
from torch.distributed.tensor.parallel import ParallelStyle, parallelize_module

from xbackend.backend import Backend
from xbackend.errors import InputError
from xbackend.family import names_matching
from xbackend.libraries.torch_compat import can_unflatten, unflatten_mesh

_Model = TypeVar("_Model", bound=nn.Module)

#: Sharding stages are ZeRO's stages, under Paddle's name for them.
_SHARDING_STAGES = (0, 1, 2, 3)
#: The names that `parallelize` accepts for a mesh's dimensions: data parallelism, then model (tensor) parallelism.
_PARALLELIZE_DIMENSIONS = (("dp",), ("mp",), ("dp", "mp"))
#: FSDP replicates over the first dimension of a 2-D mesh and shards over the second. Sharding stage 0 therefore gets a
#: second dimension of size 1, which has this name.
_SINGLETON_DIMENSION = "one"


class ProcessMesh(DeviceMesh):
    """Ranks in a grid, on the open backend's devices: `ProcessMesh([[0, 1], [2, 3]], dim_names=["dp", "mp"])`."""

    def __init__(self, mesh: Any, dim_names: Sequence[str] | None = None) -> None:
        backend = Backend.active
        if backend is None:
            raise InputError("a ProcessMesh needs devices. Make it inside `with xbackend.open_backend():`.")

        ranks = torch.as_tensor(mesh, device="cpu")
        if not dim_names:
            dim_names = [f"d{index}" for index in range(ranks.ndim)]
        names = list(dim_names)
        if len(names) != ranks.ndim or len(set(names)) != ranks.ndim:
            raise InputError(f"the mesh has {ranks.ndim} dimensions, but dim_names is {names}. Name each once.")

        listed = ranks.flatten().tolist()
        running = list(range(dist.get_world_size()))
        has_duplicates = len(set(listed)) < len(listed)
        if has_duplicates or not set(listed).issubset(running):
            raise InputError(f"the mesh lists the ranks {listed}, but those that run are {running}. Use each once.")

        super().__init__(backend.device.type, ranks, mesh_dim_names=tuple(names))
        # The process groups that torch has just made do not have the backend's timeout yet.
        backend.apply_timeout()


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
    styles = _styles_by_module(plan, modules)
    if "dp" in dimensions:
        _check_no_scalar_parameters(model)
    tied_names = _tied_parameter_names(model)

    if mesh.device_type != "cpu":
        model.to(mesh.device_type)
    _broadcast_weights(model, mesh)

    for name, style in styles.items():
        parallelize_module(modules[name], mesh["mp"], style)
    for names in tied_names:
        _restore_tie(model, names)

    if "dp" in dimensions:
        dp_mesh = data_parallel_mesh(mesh, sharding_stage)
        # FSDP must be applied to inner modules before outer ones.
        for name in reversed(_block_names(modules, tied_names)):
            apply_fsdp(modules[name], dp_mesh, sharding_stage)
        apply_fsdp(model, dp_mesh, sharding_stage)
    return model


def _check_dimensions(dimensions: tuple[str, ...], *, needs_mp: bool, needs_dp: bool) -> None:
    """Raise InputError unless a mesh with these dimensions can carry the parallelism that was asked for."""
    is_unknown = bool(dimensions) and dimensions not in _PARALLELIZE_DIMENSIONS
    lacks_mp = needs_mp and "mp" not in dimensions
    lacks_dp = needs_dp and "dp" not in dimensions
    if is_unknown or lacks_mp or lacks_dp:
        raise InputError(
            f'the mesh\'s dimensions are {list(dimensions)}. Use ["dp", "mp"] or one of them: a plan needs "mp", '
            'and a sharding stage "dp".'
        )


def _styles_by_module(plan: Mapping[str, ParallelStyle], modules: Mapping[str, nn.Module]) -> dict[str, ParallelStyle]:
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


def _tied_parameter_names(model: nn.Module) -> list[list[str]]:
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


def _block_names(modules: Mapping[str, nn.Module], tied_names: list[list[str]]) -> list[str]:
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


def prepare_mesh(mesh: DeviceMesh, sharding_stage: int) -> DeviceMesh:
    """Return the mesh from which to take all sub-meshes. This is `mesh` itself, except for stage 0 on torch 2.9.

    That torch cannot add stage 0's dimension of size 1 to an existing mesh, so the mesh is made anew with it.
    """
    names = list(mesh.mesh_dim_names or ())
    if sharding_stage > 0 or "dp" not in names or can_unflatten(mesh):
        return mesh

    position = names.index("dp") + 1
    names.insert(position, _SINGLETON_DIMENSION)
    return ProcessMesh(mesh.mesh.unsqueeze(position), names)


def data_parallel_mesh(mesh: DeviceMesh, sharding_stage: int) -> DeviceMesh:
    """Return the sub-mesh for `apply_fsdp`, on which FSDP shards the state, or at stage 0 replicates it."""
    if sharding_stage > 0:
        return mesh["dp"]

    if _SINGLETON_DIMENSION not in (mesh.mesh_dim_names or ()):
        mesh = unflatten_mesh(mesh, "dp", {"dp": mesh["dp"].size(), _SINGLETON_DIMENSION: 1})
    return mesh["dp", _SINGLETON_DIMENSION]


def apply_fsdp(
    module: nn.Module, dp_mesh: DeviceMesh, sharding_stage: int, *, compute_dtype: torch.dtype | None = None
) -> FSDPModule:
    """Apply `fully_shard` to `module`, in place. Submodules that are under FSDP already keep their own parameters.

    Only sharding stage 3 frees the gathered parameters after the forward pass. With a `compute_dtype`, the parameters
    are gathered in that dtype, and their gradients are reduced in fp32.
    """
    reduce_dtype = None if compute_dtype is None else torch.float32
    precision = MixedPrecisionPolicy(param_dtype=compute_dtype, reduce_dtype=reduce_dtype, cast_forward_inputs=False)
    sharded: FSDPModule = fully_shard(
        module, mesh=dp_mesh, reshard_after_forward=sharding_stage == 3, mp_policy=precision
    )
    # Not every collective library has an averaging reduction.
    sharded.set_force_sum_reduction_for_comms(True)
    return sharded
