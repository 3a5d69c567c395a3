"""Computes the loss over held-out data, for the training loop and for `xb eval`."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from xbackend.backend import Backend
from xbackend.data.samples import Dataset
from xbackend.engines.base import Engine
from xbackend.family import Family
from xbackend.job.schema import Job
from xbackend.rundir.metrics import Metrics
from xbackend.training.batches import build_micro_batches, prefetch


@dataclass(frozen=True, kw_only=True)
class Evaluator:
    """One rank's part in evaluating the engine's present weights. Every rank calls `evaluate` at the same points."""

    job: Job
    family: Family
    backend: Backend
    engine: Engine
    #: The names of the parts into which the task divides its held-out data, if it does: `Splits.parts`.
    parts: tuple[str, ...]

    def evaluate(self, name: str, dataset: Dataset, after_batch: Callable[[], None]) -> Metrics:
        """Return the weighted mean loss over `dataset` as the metric `name`. Padding in the last batch does not count.

        With `parts`, the dataset has the same number of consecutive global batches for each part, and each part also
        gets the metric `{name}_{part}`.

        The family's own metrics are named alike: beside `eval_loss`, `reward_margin` becomes `eval_reward_margin`.
        """
        parts = self.parts
        batch_count = self.count_batches(dataset)
        read_batch = functools.partial(
            build_micro_batches, self.job, self.family, dataset, self.engine.dp_rank, padding_start=len(dataset)
        )
        global_batches = prefetch(read_batch, range(1, batch_count + 1))

        # (parts, 2): the summed loss of each part, and its summed weight.
        totals = torch.zeros(len(parts) or 1, 2, device=self.backend.device)
        summed_metrics = torch.zeros(len(self.family.metric_names), device=self.backend.device)
        with self.engine.evaluation_weights():
            for index, batches in enumerate(global_batches):
                part_index = index * len(totals) // batch_count
                evaluation = self.engine.evaluate(batches)
                totals[part_index] += torch.stack([evaluation.summed_loss, evaluation.total_weight])
                summed_metrics += evaluation.summed_metrics
                after_batch()

        loss, weight = totals.sum(0)
        metrics: Metrics = {name: float(loss / weight)}
        prefix = name.removesuffix("loss")
        for metric_name, total in zip(self.family.metric_names, summed_metrics, strict=True):
            metrics[prefix + metric_name] = float(total / weight)
        for part_index, part in enumerate(parts):
            loss, weight = totals[part_index]
            metrics[f"{name}_{part}"] = float(loss / weight)
        return metrics

    def count_batches(self, dataset: Dataset) -> int:
        """Return the number of global batches that an evaluation of `dataset` takes."""
        return math.ceil(len(dataset) / self.job.global_batch_size)
