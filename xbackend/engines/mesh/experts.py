"""Expert parallelism in the mesh engine: a second view of the ranks, on which FSDP keeps the experts' weights."""

import functools
from collections.abc import Set

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import Shard

from xbackend.engines.experts.exchange import ExpertParallel
from xbackend.engines.mesh.fsdp import apply_fsdp, get_data_parallel_mesh, prepare_mesh
from xbackend.engines.mesh.process_mesh import ProcessMesh
from xbackend.job.schema import Job


class ExpertMesh:
    """The ranks as (stages, replicas of the experts, expert-parallel ranks). Every rank must construct this."""

    def __init__(self, job: Job, compute_dtype: torch.dtype) -> None:
        parallel = job.parallel
        ranks = torch.arange(job.world_size).view(parallel.pp, -1, parallel.ep)
        mesh = prepare_mesh(ProcessMesh(ranks, ["pp", "dp", "ep"]), parallel.zero)
        self._zero = parallel.zero
        self._compute_dtype = compute_dtype
        self._dp_mesh = get_data_parallel_mesh(mesh, parallel.zero)

        #: The number of ranks that have the same experts.
        self.replicas = ranks.shape[1]
        self.expert_parallel = ExpertParallel(mesh.get_group("ep"), replica=mesh.get_local_rank("dp"))
        #: Experts that one rank has alone, in fp32, need nothing of FSDP, which would keep a second copy of them.
        self.uses_fsdp = self.replicas > 1 or compute_dtype != torch.float32

    def apply_fsdp(self, experts: nn.Module) -> FSDPModule:
        """Put one layer's experts under FSDP over their replicas."""
        place_shards = functools.partial(place_expert_shards, set(experts.parameters()), self.replicas, self._zero)
        return apply_fsdp(
            experts, self._dp_mesh, self._zero, compute_dtype=self._compute_dtype, place_shards=place_shards
        )


def place_expert_shards(experts: Set[Tensor], replicas: int, zero: int, parameter: Tensor) -> Shard:
    """Return how FSDP is to shard a parameter over its replicas. `experts` are those that are stacked by expert.

    FSDP pads dimension 0 to a multiple of the ranks, so 2 experts over 16 replicas would take the memory of 16. Where
    the replicas do not divide the experts, each expert's rows are therefore sharded, if the replicas divide those.
    """
    if zero == 0 or parameter not in experts or parameter.ndim < 2:
        return Shard(0)
    stacked, rows, *_ = parameter.shape
    return Shard(1) if stacked % replicas and rows % replicas == 0 else Shard(0)
