"""Data parallelism on FSDP2, for the mesh engine and for `parallelize`.

`sharding_stage` is the ZeRO stage, from 0 to 3. A mesh's data-parallel dimension is called `dp`.
"""

from collections.abc import Callable

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard

from xbackend.engines.mesh.process_mesh import ProcessMesh
from xbackend.libraries.torch_compat import can_unflatten, unflatten_mesh

#: FSDP replicates over the first dimension of a 2-D mesh and shards over the second. Sharding stage 0 therefore gets a
#: second dimension of size 1, which has this name.
_SINGLETON_DIMENSION = "one"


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


def get_data_parallel_mesh(mesh: DeviceMesh, sharding_stage: int) -> DeviceMesh:
    """Return the sub-mesh for `apply_fsdp`, on which FSDP shards the state, or at stage 0 replicates it."""
    if sharding_stage > 0:
        return mesh["dp"]

    if _SINGLETON_DIMENSION not in (mesh.mesh_dim_names or ()):
        mesh = unflatten_mesh(mesh, "dp", {"dp": mesh["dp"].size(), _SINGLETON_DIMENSION: 1})
    return mesh["dp", _SINGLETON_DIMENSION]


def apply_fsdp(
    module: nn.Module,
    dp_mesh: DeviceMesh,
    sharding_stage: int,
    *,
    compute_dtype: torch.dtype | None = None,
    place_shards: Callable[[nn.Parameter], Shard] | None = None,
    ignored: set[nn.Parameter] | None = None,
) -> FSDPModule:
    """Apply `fully_shard` to `module`, in place. Submodules that are under FSDP already keep their own parameters.

    Only sharding stage 3 frees the gathered parameters after the forward pass. With a `compute_dtype`, the parameters
    are gathered in that dtype, and their gradients are reduced in fp32. `place_shards` chooses the dimension along
    which a parameter is sharded, in place of the first. FSDP leaves the `ignored` parameters alone.
    """
    reduce_dtype = None if compute_dtype is None else torch.float32
    precision = MixedPrecisionPolicy(param_dtype=compute_dtype, reduce_dtype=reduce_dtype, cast_forward_inputs=False)
    sharded: FSDPModule = fully_shard(
        module,
        mesh=dp_mesh,
        reshard_after_forward=sharding_stage == 3,
        shard_placement_fn=place_shards,
        mp_policy=precision,
        ignored_params=ignored,
    )
    # Not every collective library has an averaging reduction.
    sharded.set_force_sum_reduction_for_comms(True)
    return sharded
