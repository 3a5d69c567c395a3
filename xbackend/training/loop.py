"""The training loop, the same for every family, engine and platform."""

import functools
import math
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
from xbackend.training.batches import micro_batches, prefetched
from xbackend.training.finite import FiniteGuard
from xbackend.training.intervals import is_due
from xbackend.training.profile import Profiler
from xbackend.training.schedule import learning_rate, with_decay_in_steps


@dataclass(frozen=True)
class Trainer:
    job: Job
    family: Family
    backend: Backend
    engine: Engine
    splits: Splits
    #: Of one rank.
    peak_flops: float
    profiler: Profiler
    guard: FiniteGuard
    #: Told the last finished update whenever there is progress.
    alive: Callable[[int], None]

    def train(
        self, start: Position, steps: int, report: Callable[[Metrics], None], after: Callable[[Position], bool]
    ) -> Metrics:
        """From `start` to update `steps`, or until `after` an update says no more. Returns the last one's metrics."""
        job, splits = self.job, self.splits
        shift = start.samples - start.step * job.global_batch_size
        remaining = range(start.step + 1, steps + 1)
        initial: Metrics = {}
        metrics: Metrics = {}
        if splits.validation and job.eval.at_start and start.step == 0:
            initial = self.evaluate("initial_eval_loss", splits.validation, 0)
        updates = prefetched(self._reader(splits.train, shift=shift), remaining)
        for step in remaining:
            position = Position(step, step * job.global_batch_size + shift)
            with self.profiler.update(step):
                metrics = self._update(position, steps, updates) | (initial if step == 1 else {})
            self.alive(step)
            if splits.validation and (
                step == steps or is_due(job.eval, position, job.global_batch_size, len(splits.train))
            ):
                metrics |= self.evaluate("eval_loss", splits.validation, step)
            if splits.test and step == steps:
                metrics |= self.evaluate("test_loss", splits.test, step)
            report(metrics)
            if not after(position):
                break
        return metrics

    def _update(self, end: Position, steps: int, updates: Iterator[list[MicroBatch]]) -> Metrics:
        job, step, phase, started = self.job, end.step, self.profiler.phase, time.perf_counter()
        schedule = with_decay_in_steps(job.schedule, len(self.splits.train) / job.global_batch_size, steps)
        lr = learning_rate(schedule, job.optimizer.lr, step, steps)
        with phase("data"):
            batches = next(updates)
        with phase("compute"):
            queued_loss = self.engine.backward(batches)
        with phase("optimizer"):
            result = self.engine.step(lr)
        # Reading these waits for the device, so the time below covers the whole update.
        loss, peak = float(queued_loss), self.backend.max_over_ranks(self.backend.memory().peak_bytes)[0]
        seconds = time.perf_counter() - started
        self.guard.check(step, end.samples - job.global_batch_size, loss, result)
        tokens = next(iter(self.family.stream_shapes(batches[0].batch).values()))[1]
        metrics: Metrics = {
            "step": step,
            "loss": loss,
            "grad_norm": result.grad_norm,
            "lr": lr,
            "step_seconds": seconds,
            "samples_per_second": job.global_batch_size / seconds,
            "tokens_per_second": job.global_batch_size * tokens / seconds,
            "mfu": float(self.engine.flops) / seconds / job.world_size / self.peak_flops,
            "peak_memory_bytes": peak,
        }
        if result.loss_scale is not None:
            metrics["loss_scale"] = result.loss_scale
        return metrics

    def evaluate(self, name: str, dataset: Dataset, step: int) -> Metrics:
        """The mean loss over the dataset, whatever the batch size, and that of each of its parts."""
        count, parts = len(dataset), self.splits.parts
        rounds = math.ceil(count / self.job.global_batch_size)
        totals = torch.zeros(len(parts) or 1, 2, device=self.backend.device)
        with self.engine.evaluation_weights():
            for index, batches in enumerate(prefetched(self._reader(dataset, limit=count), range(1, rounds + 1))):
                totals[index * len(totals) // rounds] += torch.stack(self.engine.evaluate(batches))
                self.alive(step)
        sums = {name: totals.sum(0)} | {f"{name}_{part}": own for part, own in zip(parts, totals, strict=False)}
        return {key: float(loss / weight) for key, (loss, weight) in sums.items()}

    def _reader(self, dataset: Dataset, **options: int) -> Callable[[int], list[MicroBatch]]:
        return functools.partial(micro_batches, self.job, self.family, dataset, self.engine.dp_rank, **options)
