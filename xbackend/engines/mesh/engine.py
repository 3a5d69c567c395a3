"""The mesh engine: one update on a process mesh of pipeline stages, replicas and tensor-parallel ranks."""

import math

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from xbackend.backend import Backend
from xbackend.engines.base import Engine, Share
from xbackend.engines.gradients import pipeline_ends, sum_over
from xbackend.engines.layout import Held, MeshCoordinates, RankLayout
from xbackend.engines.mesh.api import ProcessMesh, data_mesh, ready_for_stage, shard_state
from xbackend.engines.mesh.layers import MeshSplit
from xbackend.engines.mesh.pipeline import Pipeline
from xbackend.engines.optimizers.adamw import AdamW, create_state
from xbackend.engines.optimizers.groups import weight_roles
from xbackend.engines.optimizers.unsharded import UnshardedOptimizer, make_optimizer
from xbackend.family import Family
from xbackend.job.optimizer import has_masters
from xbackend.job.schema import Job
from xbackend.pieces import Kind


def _local(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


class MeshEngine(Engine):
    optimizer: AdamW | UnshardedOptimizer

    def __init__(self, job: Job, family: Family, backend: Backend) -> None:
        super().__init__(job, family, backend)
        self._gradient_divisor = job.dp
        parallel = job.parallel
        ranks = torch.arange(backend.world_size).view(parallel.pp, job.dp, parallel.tp)
        self._mesh = mesh = ready_for_stage(ProcessMesh(ranks, ["pp", "dp", "mp"]), parallel.zero)
        # FSDP is also what computes in half precision from fp32 masters. One replica in fp32 needs none of it.
        self._data_mesh = data_mesh(mesh, parallel.zero) if job.dp > 1 or family.dtype != torch.float32 else None
        self._sharded: list[FSDPModule] = []
        self.layout = RankLayout(
            job,
            family,
            backend,
            MeshCoordinates(dp=mesh.get_local_rank("dp"), pp=mesh.get_local_rank("pp"), tp=mesh.get_local_rank("mp")),
            MeshSplit(mesh["mp"], parallel.sequence_parallel, family.dtype) if parallel.tp > 1 else None,
            trained_dtype=torch.float32 if has_masters(job) else None,
            allocated=lambda step: self._shard(step) if step.is_block else None,
        )
        (self._stage,) = self.layout.stages
        # The input and the output are sharded together, since they may share a weight.
        self._shard(self._stage)
        # The optimizer sees plain tensors, since fused AdamW takes no mix of meshes.
        self._masters = {name: _local(held.tensor) for name, held in self.layout.held.items() if held.trained}
        dimensions = [master.ndim for master in self._masters.values()]
        self.optimizer = make_optimizer(self._masters, job, dimensions, weight_roles(self.layout, family.plan))
        if isinstance(self.optimizer, AdamW):
            create_state(self.optimizer, self._masters.values())
        self._pipeline = None
        if parallel.pp > 1:
            self._ends = pipeline_ends(parallel.pp, backend)
            self._pipeline = Pipeline(self._stage, mesh.get_group("pp"), backend.device, family.dtype)

    def _shard(self, module: torch.nn.Module) -> None:
        if self._data_mesh is not None:
            self._sharded.append(shard_state(module, self._data_mesh, self._job.parallel.zero, self._family.dtype))

    def weights_changed(self) -> None:
        """The masters are the only weights that last between updates."""

    def _share(self, held: Held, kind: Kind) -> Share | None:
        if kind in ("weight", "grad"):
            flat = _local(held.tensor if kind == "weight" else held.tensor.grad).view(-1)
        else:
            flat = self.optimizer.state[self._masters[held.shard.name]][kind].view(-1)
        if self._data_mesh is None or self._job.parallel.zero == 0 or not isinstance(held.tensor, DTensor):
            return Share(flat)
        # FSDP deals out whole rows, as torch.chunk does.
        start = self.dp_rank * math.ceil(held.shape[0] / self._job.dp) * math.prod(held.shape[1:])
        return Share(flat, start) if len(flat) else None

    def _run_schedule(self, micro_batches: int, elements: int, training: bool) -> None:
        if self._pipeline:
            self._pipeline.run(micro_batches, elements, training)
        else:
            for index in range(micro_batches):
                self._run_micro_batch(training, is_last=index == micro_batches - 1)
        for module in self._sharded:
            module.reshard()
        if training:
            self._finish_gradients()

    def _run_micro_batch(self, training: bool, is_last: bool) -> None:
        zero = self._job.parallel.zero
        if isinstance(self._stage, FSDPModule):
            self._stage.set_requires_gradient_sync(is_last or zero >= 2)
            self._stage.set_reshard_after_backward(is_last or zero == 3)
        # Up to torch 2.12, FSDP fails on a device if its root is called with no argument at all.
        loss = self._stage(None)
        if training:
            loss.backward()

    def _finish_gradients(self) -> None:
        trained = [self.layout.held[name] for name in self._masters]
        for held, master in zip(trained, self._masters.values(), strict=True):
            if held.tensor.grad is None:
                # As under the other engines, a weight that saw no sample still decays, and its moments fade.
                held.tensor.grad = torch.zeros_like(held.tensor)
            master.data, master.grad = _local(held.tensor), _local(held.tensor.grad)
        partial = [_local(held.tensor.grad) for held in trained if held.summed_over_tp]
        sum_over(self._mesh.get_group("mp"), partial, self._backend)
        if tied := [_local(held.tensor.grad) for held in trained if held.tied_across_stages]:
            sum_over(self._ends, tied, self._backend)

    def _update(self, gradient_factor: float | None) -> None:
        self.optimizer.gradient_factor = gradient_factor
        self.optimizer.step()
        self.optimizer.zero_grad()
        self._stage.zero_grad()
