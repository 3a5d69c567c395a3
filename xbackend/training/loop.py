"""The training loop, the same for every task, family, engine and platform.

`run_worker` builds one `Trainer` on each rank. An update is one optimizer step over one global batch.
"""

import functools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from xbackend.backend import Backend
from xbackend.data.samples import Dataset, Splits
from xbackend.engines.base import Engine, MicroBatch
from xbackend.family import Family
from xbackend.job.schema import Job
from xbackend.rundir.manifest import Position
from xbackend.rundir.metrics import Metrics
from xbackend.training.batches import build_micro_batches, prefetch
from xbackend.training.evaluation import Evaluator
from xbackend.training.finite import NonFiniteGuard
from xbackend.training.intervals import is_due
from xbackend.training.profile import Profiler
from xbackend.training.schedule import learning_rate, with_decay_in_steps


@dataclass(frozen=True, kw_only=True)
class Trainer:
    """One rank's part in training and evaluating. Every rank calls the same methods at the same points."""

    job: Job
    #: Collates samples into batches for this model architecture.
    family: Family
    #: Provides the device and its collectives.
    backend: Backend
    #: Runs the distributed model and its optimizer.
    engine: Engine
    splits: Splits
    #: One rank's peak floating-point operations per second, the denominator of the model FLOPs utilization (MFU).
    peak_flops: float
    profiler: Profiler
    #: Ends the run, or lets it skip the update, when a loss or a gradient is not finite.
    guard: NonFiniteGuard
    #: The watchdog's heartbeat. It is called with the last finished update, after each update or evaluation batch.
    report_progress: Callable[[int], None]
    #: What was measured while the worker started. It is reported with the first update that the worker makes.
    startup_metrics: Metrics

    def train(
        self, start: Position, steps: int, report: Callable[[Metrics], None], after_update: Callable[[Position], bool]
    ) -> Metrics:
        """Train from `start` through update `steps`, and return the last update's metrics, or `{}` if none was made.

        Args:
            report: Called with each update's metrics, including those of any evaluation that was due.
            after_update: Called after `report`, to save whatever is due. Training stops if it returns False.
        """
        job = self.job
        remaining_steps = range(start.step + 1, steps + 1)
        # A resume can change the global batch, so the samples so far need not be a multiple of the present one.
        sample_offset = start.samples - start.step * job.global_batch_size

        initial_metrics = dict(self.startup_metrics)
        if self.splits.validation and job.eval.at_start and start.step == 0:
            initial_metrics |= self._evaluate("initial_eval_loss", self.splits.validation, step=0)

        read_batch = functools.partial(
            build_micro_batches, job, self.family, self.splits.train, self.engine.dp_rank, sample_offset=sample_offset
        )
        updates = prefetch(read_batch, remaining_steps)
        metrics: Metrics = {}
        for step in remaining_steps:
            position = Position(step=step, samples=step * job.global_batch_size + sample_offset)
            with self.profiler.update(step):
                metrics = self._update(position, steps, updates)
            self.report_progress(step)

            if step == remaining_steps.start:
                metrics |= initial_metrics
            metrics |= self._evaluate_if_due(position, is_last=step == steps)
            report(metrics)

            if not after_update(position):
                break
        return metrics

    def _update(self, position: Position, steps: int, updates: Iterator[list[MicroBatch]]) -> Metrics:
        """Run one update on the next micro-batches of `updates`, and return its metrics.

        `position` counts the updates and samples including this update's. `steps` is the length of the run.
        """
        job = self.job
        started = time.perf_counter()

        steps_per_epoch = len(self.splits.train) / job.global_batch_size
        schedule = with_decay_in_steps(job.schedule, steps_per_epoch, steps)
        lr = learning_rate(schedule, job.optimizer.lr, position.step, steps)

        with self.profiler.phase("data"):
            batches = next(updates)
        with self.profiler.phase("compute"):
            loss_on_device = self.engine.backward(batches)
        with self.profiler.phase("optimizer"):
            result = self.engine.step(lr)

        # Reading these two waits for the device, so the time below covers the whole update.
        engine = self.engine
        totals = torch.stack([loss_on_device, engine.flops, engine.tokens])
        loss, flops, tokens, *named_values = torch.cat([totals, engine.metrics, engine.balancer.metrics]).tolist()
        (peak_memory_bytes,) = self.backend.max_over_ranks(self.backend.memory().peak_bytes)
        seconds = time.perf_counter() - started

        first_sample = position.samples - job.global_batch_size
        self.guard.check(position.step, first_sample, loss, result)

        metrics: Metrics = {
            "step": position.step,
            "loss": loss,
            "grad_norm": result.grad_norm,
            "lr": lr,
            "step_seconds": seconds,
            "samples_per_second": job.global_batch_size / seconds,
            "tokens_per_second": tokens / seconds,
            "mfu": flops / seconds / job.world_size / self.peak_flops,
            "peak_memory_bytes": peak_memory_bytes,
        }
        names = (*self.family.metric_names, *engine.balancer.metric_names)
        metrics.update(zip(names, named_values, strict=True))
        if result.loss_scale is not None:
            metrics["loss_scale"] = result.loss_scale
        return metrics

    def _evaluate_if_due(self, position: Position, *, is_last: bool) -> Metrics:
        """Evaluate the validation data at the job's interval and at the end, and the test data only at the end."""
        splits = self.splits
        metrics: Metrics = {}
        interval_has_passed = is_due(self.job.eval, position, self.job.global_batch_size, len(splits.train))
        if splits.validation and (is_last or interval_has_passed):
            metrics |= self._evaluate("eval_loss", splits.validation, position.step)
        if splits.test and is_last:
            metrics |= self._evaluate("test_loss", splits.test, position.step)
        return metrics

    def _evaluate(self, name: str, dataset: Dataset, step: int) -> Metrics:
        """Return the loss over `dataset` as the metric `name`, with the task's own. `step` is for the heartbeat."""
        evaluator = Evaluator(
            job=self.job, family=self.family, backend=self.backend, engine=self.engine, parts=self.splits.parts
        )
        return evaluator.evaluate(name, dataset, after_batch=functools.partial(self.report_progress, step))
