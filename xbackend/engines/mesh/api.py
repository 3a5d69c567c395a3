"""Auto-parallel in Paddle's terms, for any torch model. The mesh engine is built from the same calls."""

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
from xbackend.family import matching

M = TypeVar("M", bound=nn.Module)


class ProcessMesh(DeviceMesh):
    """Ranks in a grid, on the open backend's devices: `ProcessMesh([[0, 1], [2, 3]], dim_names=["dp", "mp"])`."""

    def __init__(self, mesh: Any, dim_names: Sequence[str] | None = None) -> None:
        if Backend.active is None:
            raise InputError("a ProcessMesh needs devices. Make it inside `with xbackend.open_backend():`.")
        ranks = torch.as_tensor(mesh, device="cpu")
        names = tuple(dim_names or (f"d{index}" for index in range(ranks.ndim)))
        if len(set(names)) != ranks.ndim or len(names) != ranks.ndim:
            raise InputError(f"the mesh has {ranks.ndim} dimensions, but dim_names is {list(names)}. Name each once.")
        listed, world = ranks.flatten().tolist(), range(dist.get_world_size())
        if len(set(listed)) < len(listed) or not set(listed) <= set(world):
            raise InputError(f"the mesh lists the ranks {listed}, but those that run are {list(world)}. Use each once.")
        super().__init__(Backend.active.device.type, ranks, mesh_dim_names=names)
        Backend.active.apply_timeout()


def shard_tensor(tensor: Tensor, mesh: DeviceMesh, placements: Sequence[Placement]) -> Tensor:
    """The first rank's `tensor` as a DTensor, with one placement per mesh dimension. A parameter stays one."""
    if len(placements) != mesh.ndim:
        raise InputError(f"the mesh has {mesh.ndim} dimensions, but {len(placements)} placements were given.")
    placed = distribute_tensor(tensor.detach(), mesh, placements)
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(placed, tensor.requires_grad)
    return placed.requires_grad_(tensor.requires_grad)


def parallelize(
    model: M, plan: Mapping[str, ParallelStyle], mesh: DeviceMesh | None = None, *, sharding_stage: int = 0
) -> M:
    """Split the modules that `plan`'s patterns name over the mesh's `mp`, and the batch over its `dp`. In place.

    With no mesh, all ranks are `mp` if there is a plan, and `dp` if there is none.
    """
    if sharding_stage not in range(4):
        raise InputError(f"sharding_stage is {sharding_stage!r}, but must be 0, 1, 2 or 3.")
    if mesh is None:
        mesh = ProcessMesh(range(dist.get_world_size() if dist.is_initialized() else 1), ["mp" if plan else "dp"])
    names = mesh.mesh_dim_names or ()
    needed = {*["mp"] * bool(plan), *["dp"] * bool(sharding_stage)}
    if not needed <= set(names) <= {"dp", "mp"} or list(names) != sorted(names):
        raise InputError(
            f'the mesh\'s dimensions are {list(names)}. Use ["dp", "mp"] or one of them: a plan needs "mp", '
            'and a sharding stage "dp".'
        )
    mesh = ready_for_stage(mesh, sharding_stage)
    modules = dict(model.named_modules())
    try:
        styles = {name: style for pattern, style in plan.items() for name in matching(pattern, modules)}
    except LookupError as error:
        raise InputError(f"{error}. Use names from model.named_modules(), with * for one part.") from None
    if "dp" in names and (scalars := [name for name, p in model.named_parameters() if p.ndim == 0]):
        raise InputError(f"FSDP cannot hold the scalar parameter {scalars[0]}. Give it the shape (1,).")
    ties = _ties(model)
    if mesh.device_type != "cpu":
        model.to(mesh.device_type)
    # Ranks that were seeded apart would otherwise train replicas that differ.
    for tensor in (*model.parameters(), *model.buffers()):
        for group in mesh.get_all_groups() if type(tensor.data) is Tensor and not tensor.is_meta else ():
            dist.broadcast(tensor.detach(), group=group, group_src=0)
    for name, style in styles.items():
        parallelize_module(modules[name], mesh["mp"], style)
    for tied in ties:
        _tie_again(model, tied)
    if "dp" in names:
        over = data_mesh(mesh, sharding_stage)
        for name in reversed(["", *_blocks(modules, [name for tied in ties for name in tied])]):
            shard_state(modules[name], over, sharding_stage)
    return model


def _ties(model: nn.Module) -> list[list[str]]:
    """The names of each parameter that has several."""
    names: dict[Tensor, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    return [tied for tied in names.values() if len(tied) > 1]


def _tie_again(model: nn.Module, tied: list[str]) -> None:
    """torch's styles give every module a parameter of its own."""
    first = model.get_parameter(tied[0])
    for name in tied[1:]:
        if getattr(model.get_parameter(name), "placements", None) != getattr(first, "placements", None):
            raise InputError(f"{tied[0]} and {name} are one parameter, but the plan splits them differently.")
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, first)


def _blocks(modules: Mapping[str, nn.Module], tied: list[str]) -> list[str]:
    """The modules that are gathered one at a time: the members of lists, unless they share a weight."""
    return [
        name
        for name, module in modules.items()
        if name
        and isinstance(modules[name.rpartition(".")[0]], nn.ModuleList)
        and not isinstance(module, nn.ModuleList | nn.ModuleDict)
        and not any(other.startswith(f"{name}.") for other in tied)
    ]


def ready_for_stage(mesh: DeviceMesh, stage: int) -> DeviceMesh:
    """The mesh to take every dimension from. torch 2.9 cannot add stage 0's to a mesh, so there it is made anew."""
    names = list(mesh.mesh_dim_names or ())
    if stage or "dp" not in names or hasattr(mesh, "_unflatten"):
        return mesh
    after = names.index("dp") + 1
    return ProcessMesh(mesh.mesh.unsqueeze(after), [*names[:after], "one", *names[after:]])


def data_mesh(mesh: DeviceMesh, stage: int) -> DeviceMesh:
    """What `shard_state` takes. FSDP replicates over a first dimension, so stage 0 shards over a second of size 1."""
    if stage:
        return mesh["dp"]
    if "one" not in (mesh.mesh_dim_names or ()):
        mesh = mesh._unflatten("dp", (mesh["dp"].size(), 1), ("dp", "one"))
    return mesh["dp", "one"]


def shard_state(module: nn.Module, mesh: DeviceMesh, stage: int, dtype: torch.dtype | None = None) -> FSDPModule:
    """Shard those of `module`'s parameters that no module inside it has sharded. They compute in `dtype`."""
    precision = MixedPrecisionPolicy(dtype, dtype and torch.float32, cast_forward_inputs=False)
    sharded: FSDPModule = fully_shard(module, mesh=mesh, reshard_after_forward=stage == 3, mp_policy=precision)
    # Not every collective library has an average.
    sharded.set_force_sum_reduction_for_comms(True)
    return sharded
