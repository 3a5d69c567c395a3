"""The mesh engine: an update on a process mesh of pipeline stages, data-parallel replicas and tensor-parallel ranks.

The base class `Engine` normalises the loss and decides on clipping and loss scaling. This subclass applies FSDP to each
transformer block, and then to the stage around them. `parallel.zero` selects how much FSDP shards.
"""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Shard

from xbackend.backend import Backend
from xbackend.engines.allocation import LocalTensor
from xbackend.engines.base import Engine, FlatShard
from xbackend.engines.gradients import all_reduce_gradients, make_embedding_group
from xbackend.engines.layout import MeshCoordinates, RankLayout
from xbackend.engines.mesh.experts import ExpertMesh, place_expert_shards
from xbackend.engines.mesh.fsdp import apply_fsdp, get_data_parallel_mesh, prepare_mesh
from xbackend.engines.mesh.layers import MeshTensorParallel
from xbackend.engines.mesh.pipeline import Pipeline
from xbackend.engines.mesh.process_mesh import ProcessMesh
from xbackend.engines.optimizers.adamw import AdamW, allocate_adam_state, scale_gradients
from xbackend.engines.optimizers.factory import make_optimizer
from xbackend.engines.optimizers.unsharded import UnshardedOptimizer
from xbackend.engines.stage import UnitModule
from xbackend.family import Family
from xbackend.job.optimizer import has_master_weights
from xbackend.job.schema import Job
from xbackend.pieces import StateKind


class MeshEngine(Engine):
    """Tensor and sequence parallelism on DTensor, data parallelism on FSDP2, and torch's pipeline schedules.

    The model's parameters are the master weights. FSDP makes half-precision copies of them as it gathers them.
    """

    optimizer: AdamW | UnshardedOptimizer

    def __init__(self, job: Job, family: Family, backend: Backend) -> None:
        super().__init__(job, family, backend)
        self._gradient_divisor = job.dp
        parallel = job.parallel

        # `mp` is Paddle's name for the tensor-parallel dimension.
        ranks = torch.arange(backend.world_size).view(parallel.pp, job.dp, parallel.tp)
        self._mesh = prepare_mesh(ProcessMesh(ranks, ["pp", "dp", "mp"]), parallel.zero)

        self._expert_mesh = None
        if family.plan.experts and parallel.has_expert_groups:
            self._expert_mesh = ExpertMesh(job, family.dtype)

        # Only a single replica in fp32 can do without FSDP, which also provides the mixed precision. Under tensor
        # parallelism, even that replica has several copies of its experts.
        uses_fsdp = job.dp > 1 or family.dtype != torch.float32 or self._expert_mesh is not None
        self._dp_mesh = get_data_parallel_mesh(self._mesh, parallel.zero) if uses_fsdp else None
        self._fsdp_modules: list[FSDPModule] = []
        self._parameters_without_fsdp: set[nn.Parameter] = set()

        self.layout = self._build_layout()
        (self._stage,) = self.layout.stages
        # The blocks are under FSDP already. This adds the input and the output together, as they may share a weight.
        self._apply_fsdp(self._stage)

        # The optimizer gets plain tensors, because fused AdamW refuses DTensors of different meshes.
        self._trained = {name: local for name, local in self.layout.tensors.items() if local.is_trained}
        self._masters = {name: _plain_tensor(local.tensor) for name, local in self._trained.items()}
        self.optimizer = make_optimizer(job, self._masters, layout=self.layout, plan=family.plan)
        if isinstance(self.optimizer, AdamW):
            allocate_adam_state(self.optimizer, self._masters.values())

        self._pipeline = None
        if parallel.pp > 1:
            self._embedding_group = make_embedding_group(parallel.pp, backend)
            pp_group = self._mesh.get_group("pp")
            self._pipeline = Pipeline(self._stage, pp_group, device=backend.device, dtype=family.dtype)

    def _build_layout(self) -> RankLayout:
        """Build this rank's stage, and put each block under FSDP as soon as it has been allocated."""
        job = self._job
        coordinates = MeshCoordinates(
            dp=self._mesh.get_local_rank("dp"),
            pp=self._mesh.get_local_rank("pp"),
            tp=self._mesh.get_local_rank("mp"),
        )
        tensor_parallel = None
        if job.parallel.tp > 1:
            tensor_parallel = MeshTensorParallel(
                self._mesh["mp"], sequence_parallel=job.parallel.sequence_parallel, dtype=self._family.dtype
            )

        def shard_if_block(unit: UnitModule) -> None:
            for experts in unit.experts:
                self._apply_fsdp_to_experts(experts)
            if unit.is_block and not self._family.plan.ties_blocks:
                self._apply_fsdp(unit, unit.experts)

        return RankLayout(
            job,
            self._family,
            self._backend,
            coordinates=coordinates,
            tensor_parallel=tensor_parallel,
            expert_parallel=self._expert_mesh.expert_parallel if self._expert_mesh else None,
            trained_dtype=torch.float32 if has_master_weights(job) else None,
            on_unit_allocated=shard_if_block,
        )

    def _apply_fsdp(self, module: nn.Module, experts: Sequence[nn.Module] = ()) -> None:
        """Put a block or the stage under FSDP. `experts` are the modules of routed experts within it."""
        if self._dp_mesh is None:
            return
        zero = self._job.parallel.zero
        expert_parameters = set(nn.ModuleList(experts).parameters())
        sharded = apply_fsdp(
            module,
            self._dp_mesh,
            zero,
            compute_dtype=self._family.dtype,
            place_shards=functools.partial(place_expert_shards, expert_parameters, self._job.dp, zero),
            ignored=self._parameters_without_fsdp,
        )
        self._fsdp_modules.append(sharded)

    def _apply_fsdp_to_experts(self, experts: nn.Module) -> None:
        """Keep experts that have replicas of their own out of their block's FSDP."""
        if self._expert_mesh is None:
            return
        if self._expert_mesh.uses_fsdp:
            self._fsdp_modules.append(self._expert_mesh.apply_fsdp(experts))
        else:
            self._parameters_without_fsdp.update(experts.parameters())

    def weights_changed(self) -> None:
        """Do nothing, because the masters are the only weights that last between updates."""

    def _find_library_shard(self, local: LocalTensor, kind: StateKind) -> FlatShard | None:
        """Return a flat view of this rank's part of a weight, gradient or Adam moment, or None if that is empty."""
        if kind == "weight":
            state = _plain_tensor(local.tensor)
        elif kind == "grad":
            state = _plain_gradient(local.tensor)
        else:
            master = self._masters[local.spec.name]
            state = self.optimizer.state[master][kind]
        flat = state.view(-1)

        # FSDP turns the parameters that it shards into DTensors, and leaves the buffers as they are.
        is_sharded = self._dp_mesh is not None and self._job.parallel.zero > 0 and isinstance(local.tensor, DTensor)
        if not is_sharded:
            return FlatShard(flat)
        if len(flat) == 0:
            return None

        replica = self.dp_rank
        replicas = self._job.dp
        if local.is_expert and self._expert_mesh:
            replica = self._expert_mesh.expert_parallel.replica
            replicas = self._expert_mesh.replicas
        dimension = _find_expert_shard_dimension(local.tensor) if local.is_expert else 0

        # FSDP shards by complete rows, as torch.chunk does.
        rows_per_rank = math.ceil(local.shape[dimension] / replicas)
        row_elements = math.prod(local.shape[dimension + 1 :])
        return FlatShard(flat, start=replica * rows_per_rank * row_elements, runs=math.prod(local.shape[:dimension]))

    def _run_schedule(self, micro_batches: int, packed_elements: int, *, training: bool) -> None:
        if self._pipeline:
            self._pipeline.run(micro_batches, packed_elements, training=training)
        else:
            for index in range(micro_batches):
                self._run_micro_batch(training=training, is_last=index == micro_batches - 1)

        for module in self._fsdp_modules:
            module.reshard()
        if training:
            self._point_masters_at_parameters()
            self._sum_model_parallel_gradients()
            self._rescale_expert_gradients()

    def _run_micro_batch(self, *, training: bool, is_last: bool) -> None:
        """Run the next queued micro-batch, without a pipeline."""
        zero = self._job.parallel.zero
        if isinstance(self._stage, FSDPModule):
            # Between micro-batches, only ZeRO 2 and 3 reduce the gradients, and only ZeRO 3 frees the gathered weights.
            self._stage.set_requires_gradient_sync(is_last or zero >= 2)
            self._stage.set_reshard_after_backward(is_last or zero == 3)

        # Up to torch 2.12, FSDP fails on a device if its root module is called with no argument at all.
        loss = self._stage(None)
        if training:
            loss.backward()

    def _point_masters_at_parameters(self) -> None:
        """Point the optimizer's plain tensors at the parameters' present memory and gradients."""
        for name, master in self._masters.items():
            parameter = self._trained[name].tensor
            if parameter.grad is None:
                # As under the other engines, a weight that no sample has used still gets weight and moment decay.
                parameter.grad = torch.zeros_like(parameter)
            master.data = _plain_tensor(parameter)
            master.grad = _plain_gradient(parameter)

    def _sum_model_parallel_gradients(self) -> None:
        """Sum the partial gradients over the tensor-parallel ranks, and a tied embedding's over its two stages."""
        trained = self._trained.values()
        partial_gradients = [_plain_gradient(local.tensor) for local in trained if local.summed_over_tp]
        all_reduce_gradients(partial_gradients, self._mesh.get_group("mp"), self._backend)

        tied_gradients = [_plain_gradient(local.tensor) for local in trained if local.tied_across_stages]
        if tied_gradients:
            all_reduce_gradients(tied_gradients, self._embedding_group, self._backend)

    def _rescale_expert_gradients(self) -> None:
        """Give the experts' gradients the divisor of all the others. FSDP has divided them by their own replicas."""
        if self._expert_mesh:
            masters = [master for name, master in self._masters.items() if self._trained[name].is_expert]
            scale_gradients(masters, self._expert_mesh.replicas / self._gradient_divisor)

    def _apply_gradients(self, gradient_factor: float | None) -> None:
        self.optimizer.gradient_factor = gradient_factor
        self.optimizer.step()
        self.optimizer.zero_grad()
        self._stage.zero_grad()


def _find_expert_shard_dimension(parameter: Tensor) -> int:
    """Return the dimension along which FSDP has sharded a parameter of experts, which nothing else shards."""
    assert isinstance(parameter, DTensor)
    (placement,) = parameter.placements
    assert isinstance(placement, Shard)
    return placement.dim


def _plain_tensor(tensor: Tensor) -> Tensor:
    """Return this rank's memory of a tensor or a DTensor, detached from autograd."""
    tensor = tensor.detach()
    if isinstance(tensor, DTensor):
        return tensor.to_local()
    return tensor


def _plain_gradient(parameter: Tensor) -> Tensor:
    """Return this rank's memory of a parameter's gradient."""
    assert parameter.grad is not None
    return _plain_tensor(parameter.grad)
