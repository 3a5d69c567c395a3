"""Expert parallelism in the mesh engine: a second view of the ranks, on which FSDP keeps the experts' weights."""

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
        return apply_fsdp(
            experts,
            self._dp_mesh,
            self._zero,
            compute_dtype=self._compute_dtype,
            place_shards=lambda parameter: Shard(self.choose_sharded_dimension(parameter)),
        )

    def choose_sharded_dimension(self, parameter: Tensor) -> int:
        """Shard whole experts if the replicas divide them, and else each expert's rows if the replicas divide those.

        FSDP pads dimension 0 to a multiple of the ranks, so 2 experts over 16 replicas would take the memory of 16.
        """
        experts, *expert_shape = parameter.shape
        if self._zero > 0 and experts % self.replicas and expert_shape and expert_shape[0] % self.replicas == 0:
            return 1
        return 0
