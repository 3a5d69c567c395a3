"""The deepspeed engine: an update through DeepSpeed's own engine, or through its pipeline engine.

The base class `Engine` normalises the loss and decides on clipping and loss scaling. This subclass runs the schedule,
steps the optimizer, and locates each tensor's state.
"""

# This comes first, so that DeepSpeed is imported without its warnings.
from xbackend.engines.deepspeed import compat  # isort: skip

import contextlib
import io

import deepspeed

from xbackend.backend import Backend
from xbackend.engines.allocation import LocalTensor
from xbackend.engines.base import Engine, FlatShard
from xbackend.engines.deepspeed.config import build_deepspeed_config
from xbackend.engines.deepspeed.pipeline import Pipeline, build_pipeline_module
from xbackend.engines.deepspeed.state import make_zero_state
from xbackend.engines.gradients import accumulate_in_fp32, all_reduce_gradients, make_embedding_group
from xbackend.engines.layout import MeshCoordinates, RankLayout
from xbackend.engines.optimizers.adamw import AdamW, allocate_adam_state
from xbackend.engines.optimizers.factory import make_optimizer
from xbackend.engines.optimizers.unsharded import UnshardedOptimizer
from xbackend.engines.stage import UnitModule
from xbackend.family import Family
from xbackend.job.optimizer import has_master_weights
from xbackend.job.schema import Job
from xbackend.pieces import StateKind


class DeepSpeedEngine(Engine):
    """Data parallelism with ZeRO 0 to 3 and offloading, and pipeline parallelism."""

    optimizer: AdamW | UnshardedOptimizer

    def __init__(self, job: Job, family: Family, backend: Backend) -> None:
        super().__init__(job, family, backend)
        compat.patch_deepspeed(backend)
        self._gradient_divisor = job.dp
        self._config = build_deepspeed_config(job, backend)

        # DeepSpeed numbers the ranks stage by stage.
        pp_rank, dp_rank = divmod(backend.rank, job.dp)
        coordinates = MeshCoordinates(dp=dp_rank, pp=pp_rank)
        self.layout = RankLayout(job, family, backend, coordinates=coordinates, on_unit_allocated=self._shard_unit)

        weights = {name: local.tensor for name, local in self.layout.tensors.items() if local.is_trained}
        self.optimizer = make_optimizer(job, weights, layout=self.layout, plan=family.plan)
        self._engine = self._initialize_deepspeed()
        self._zero_state = make_zero_state(self._engine.optimizer)

        if isinstance(self.optimizer, AdamW):
            allocate_adam_state(self.optimizer, self._zero_state.masters())
        elif has_master_weights(job):
            for weight in weights.values():
                accumulate_in_fp32(weight)

        # The process groups that DeepSpeed has just made do not have the job's timeout yet.
        backend.apply_timeout()

        self._pipeline = None
        if job.parallel.pp > 1:
            self._embedding_group = make_embedding_group(job.parallel.pp, backend)
            self._pipeline = Pipeline(self._engine, self._sum_tied_gradients)

    def _shard_unit(self, unit: UnitModule) -> None:
        """Under ZeRO 3, shard the parameters of a block, or of the input or output layers, as soon as they exist."""
        if self._job.parallel.zero == 3:
            deepspeed.zero.Init(unit, config_dict_or_path=self._config, dtype=self._family.dtype)

    def _initialize_deepspeed(self) -> compat.LibraryEngine:
        """Hand this rank's stage and the optimizer to DeepSpeed, and return its engine."""
        (stage,) = self.layout.stages

        # DeepSpeed prints its layers, but standard output is for results.
        with contextlib.redirect_stdout(io.StringIO()):
            model = stage
            if self._job.parallel.pp > 1:
                model = build_pipeline_module(self._job, stage, self.layout.coordinates.pp)
            engine, *_ = deepspeed.initialize(model=model, optimizer=self.optimizer, config=self._config)
        return engine

    def weights_changed(self) -> None:
        if isinstance(self.optimizer, UnshardedOptimizer):
            self.optimizer.copy_masters_to_model()
        else:
            self._zero_state.copy_masters_to_model()

    def _find_library_shard(self, local: LocalTensor, kind: StateKind) -> FlatShard | None:
        """Return a flat view of this rank's part of a weight, gradient or Adam moment, or None if it has no part.

        For a trained tensor, "weight" means the master weight that the optimizer updates.
        """
        if not local.is_trained:
            return self._zero_state.frozen_shard(local.tensor)
        if kind == "weight" and isinstance(self.optimizer, UnshardedOptimizer):
            master = self.optimizer.master(local.spec.name)
            return FlatShard(master.detach().view(-1))

        fragment = self._zero_state.fragment(local.tensor)
        if fragment is None:
            return None
        if kind == "grad":
            return FlatShard(self._zero_state.reduced_gradient(local.tensor, fragment), fragment.start)

        # A moment is laid out as the master is.
        state = fragment.master if kind == "weight" else self.optimizer.state[fragment.master][kind]
        return FlatShard(state.detach().view(-1)[fragment.in_master], fragment.start)

    def _run_schedule(self, micro_batches: int, packed_elements: int, *, training: bool) -> None:
        if self._pipeline:
            self._pipeline.run(micro_batches, packed_elements, training=training)
        elif training:
            self._accumulate_gradients(micro_batches)
        else:
            for _ in range(micro_batches):
                self._engine()

        if self._job.memory.offload_optimizer:
            # Gradients are copied to the host asynchronously, and DeepSpeed waits for them only in its own step.
            self._backend.synchronize()

    def _accumulate_gradients(self, micro_batches: int) -> None:
        """Run the forward and backward pass of each queued micro-batch, without a pipeline."""
        for index in range(micro_batches):
            is_last = index == micro_batches - 1
            self._engine.set_gradient_accumulation_boundary(is_last)
            # The stage has normalised the loss already, so this undoes DeepSpeed's division by the micro-batches.
            self._engine.backward(self._engine() * micro_batches)

    def _sum_tied_gradients(self) -> None:
        """Sum the gradient of a tied embedding over the first and the last stage, before data parallelism does."""
        gradients = []
        for local in self.layout.tensors.values():
            if local.tied_across_stages:
                gradients.append(self._zero_state.local_gradient(local.tensor))
        all_reduce_gradients(gradients, self._embedding_group, self._backend)

    def _apply_gradients(self, gradient_factor: float | None) -> None:
        # DeepSpeed steps even when the update is skipped, because that is where it clears its gradients.
        self.optimizer.gradient_factor = gradient_factor
        if self._pipeline:
            self._pipeline.step()
        else:
            self._engine.step()
