"""The deepspeed engine: one update through DeepSpeed's engine, or its pipeline engine."""

# First, so that DeepSpeed is imported without its warnings.
from xbackend.engines.deepspeed import compat  # isort: skip

import contextlib
import io
from typing import Any

import deepspeed

from xbackend.backend import Backend
from xbackend.engines.base import Engine, Share
from xbackend.engines.deepspeed.config import deepspeed_config
from xbackend.engines.deepspeed.pipeline import Pipeline, pipeline_module
from xbackend.engines.deepspeed.state import state_of
from xbackend.engines.gradients import accumulate_in_fp32, pipeline_ends, sum_over
from xbackend.engines.layout import Held, MeshCoordinates, RankLayout
from xbackend.engines.optimizers.adamw import AdamW, create_state
from xbackend.engines.optimizers.groups import weight_roles
from xbackend.engines.optimizers.unsharded import UnshardedOptimizer, make_optimizer
from xbackend.engines.stage import Step
from xbackend.family import Family
from xbackend.job.optimizer import has_masters
from xbackend.job.schema import Job
from xbackend.pieces import Kind


class DeepSpeedEngine(Engine):
    optimizer: AdamW | UnshardedOptimizer

    def __init__(self, job: Job, family: Family, backend: Backend) -> None:
        super().__init__(job, family, backend)
        compat.point_at(backend)
        self._gradient_divisor = job.dp
        self._config = deepspeed_config(job, backend)
        stage_index, dp_rank = divmod(backend.rank, job.dp)
        self.layout = RankLayout(job, family, backend, MeshCoordinates(dp_rank, stage_index), allocated=self._partition)
        (stage,) = self.layout.stages
        trained = {name: held for name, held in self.layout.held.items() if held.trained}
        weights = {name: held.tensor for name, held in trained.items()}
        dimensions = [len(held.shape) for held in trained.values()]
        self.optimizer = make_optimizer(weights, job, dimensions, weight_roles(self.layout, family.plan))
        # It prints its layers, and standard output is for results.
        with contextlib.redirect_stdout(io.StringIO()):
            model = pipeline_module(job, stage, stage_index) if job.parallel.pp > 1 else stage
            self._engine: Any = deepspeed.initialize(model=model, optimizer=self.optimizer, config=self._config)[0]
        self._state = state_of(self._engine.optimizer)
        if isinstance(self.optimizer, AdamW):
            create_state(self.optimizer, self._state.masters())
        elif has_masters(job):
            for weight in weights.values():
                accumulate_in_fp32(weight)
        backend.apply_timeout()
        self._pipeline = None
        if job.parallel.pp > 1:
            self._ends = pipeline_ends(job.parallel.pp, backend)
            self._pipeline = Pipeline(self._engine, self._sum_tied_gradients)

    def _partition(self, step: Step) -> None:
        if self._job.parallel.zero == 3:
            deepspeed.zero.Init(step, config_dict_or_path=self._config, dtype=self._family.dtype)

    def weights_changed(self) -> None:
        (self.optimizer if isinstance(self.optimizer, UnshardedOptimizer) else self._state).publish_masters()

    def _share(self, held: Held, kind: Kind) -> Share | None:
        if not held.trained:
            return self._state.frozen(held.tensor)
        if kind == "weight" and isinstance(self.optimizer, UnshardedOptimizer):
            return Share(self.optimizer.master(held.shard.name).detach().view(-1))
        if (fragment := self._state.fragment(held.tensor)) is None:
            return None
        if kind == "grad":
            return Share(self._state.gradient(held.tensor, fragment), fragment.start)
        whole = fragment.master if kind == "weight" else self.optimizer.state[fragment.master][kind]
        return Share(whole.detach().view(-1)[fragment.span], fragment.start)

    def _run_schedule(self, micro_batches: int, elements: int, training: bool) -> None:
        if self._pipeline:
            self._pipeline.run(micro_batches, elements, training)
        else:
            self._accumulate(micro_batches, training)
        if self._job.memory.offload_optimizer:
            # Gradients go to the host without waiting, and DeepSpeed waits for them only in its own step.
            self._backend.synchronize()

    def _accumulate(self, micro_batches: int, training: bool) -> None:
        for index in range(micro_batches):
            if training:
                self._engine.set_gradient_accumulation_boundary(index == micro_batches - 1)
                # DeepSpeed divides the loss by the micro-batches, and the stage has normalised it already.
                self._engine.backward(self._engine() * micro_batches)
            else:
                self._engine()

    def _sum_tied_gradients(self) -> None:
        tied = [held.tensor for held in self.layout.held.values() if held.tied_across_stages]
        sum_over(self._ends, [self._state.local_gradient(parameter) for parameter in tied], self._backend)

    def _update(self, gradient_factor: float | None) -> None:
        # DeepSpeed steps even to skip, since that is where it clears its gradients.
        self.optimizer.gradient_factor = gradient_factor
        (self._pipeline or self._engine).step()
