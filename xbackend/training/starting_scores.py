"""Gives each sample the scores that the run's starting model has for it, for objectives such as DPO.

A family with a `score_count` compares the trained model with the model that the run began with. In place of holding a
second model, the run scores its samples once before the first update. Such a family's samples have an `index`, which is
the same in every epoch, and get their scores as `starting_scores`.

Samples are scored in the micro-batches in which they are first trained. The first update thus finds the two models
equal to the bit, even in half precision.
"""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from xbackend.data.samples import Dataset, Values
from xbackend.engines.base import MicroBatch
from xbackend.family import Family
from xbackend.job.schema import Job
from xbackend.training.batches import build_micro_batches

#: Takes one replica's micro-batches of an update, and returns (global batch, score count) for all replicas.
ScoreFunction = Callable[[Sequence[MicroBatch]], Tensor]
#: The `updates` of a table that has every sample of its data set.
_ALL_UPDATES = sys.maxsize


@dataclass
class ScoreTable:
    """The starting model's scores for one data set, as far as they are known."""

    #: (samples, score count), by a sample's `index`. NaN marks a sample that has not been scored.
    scores: NDArray[np.float32]
    #: The samples of this many first updates are all scored.
    updates: int = 0

    @classmethod
    def make_empty(cls, score_count: int) -> "ScoreTable":
        return cls(np.empty((0, score_count), np.float32))

    def look_up(self, index: int) -> NDArray[np.float32]:
        """Return a sample's scores, which are NaN if it has not been scored."""
        if index >= len(self.scores):
            return np.full(self.scores.shape[1], np.nan, np.float32)
        row: NDArray[np.float32] = self.scores[index]
        return row

    def has(self, index: int) -> bool:
        return not np.isnan(self.look_up(index)).any()

    def count_scored(self) -> int:
        return int(np.count_nonzero(~np.isnan(self.scores[:, 0])))

    def add(self, index: int, scores: NDArray[np.float32]) -> None:
        """Store a sample's scores, unless it has some already."""
        if index >= len(self.scores):
            new_rows = max(index + 1 - len(self.scores), len(self.scores))
            self.scores = np.pad(self.scores, ((0, new_rows), (0, 0)), constant_values=np.nan)
        if not self.has(index):
            self.scores[index] = scores


@dataclass(frozen=True)
class ScoredDataset:
    """A data set whose samples also have their `starting_scores`."""

    dataset: Dataset
    table: ScoreTable

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, position: int) -> Values:
        values = self.dataset[position]
        return {**values, "starting_scores": self.table.look_up(int(values["index"]))}

    def origin(self, position: int) -> str:
        return self.dataset.origin(position)


@dataclass(frozen=True, kw_only=True)
class ScoringPass:
    """The work of scoring one data set's first `sample_count` positions. Every rank does the same steps."""

    job: Job
    dataset: Dataset
    table: ScoreTable
    sample_count: int
    #: Whether the last batch is filled up with padding, as an evaluation's is.
    is_held_out: bool = False

    @property
    def total_updates(self) -> int:
        return math.ceil(self.sample_count / self.job.global_batch_size)

    @property
    def scored_dataset(self) -> ScoredDataset:
        return ScoredDataset(self.dataset, self.table)

    def run(
        self, family: Family, score: ScoreFunction, *, dp_rank: int, after_update: Callable[[], None] = lambda: None
    ) -> None:
        """Fill the table. `score` is called only for updates that have a sample without scores."""
        padding_start = self.sample_count if self.is_held_out else None
        for step in range(self.table.updates + 1, self.total_updates + 1):
            indices = self._list_indices(step)
            if not all(self.table.has(index) for index in indices):
                batches = build_micro_batches(
                    self.job, family, self.dataset, dp_rank, step, padding_start=padding_start
                )
                scores = score(batches).float().cpu().numpy()
                for index, sample_scores in zip(indices, scores, strict=False):
                    self.table.add(index, sample_scores)
            self.table.updates = step
            after_update()

            samples_drawn = step * self.job.global_batch_size
            has_ended_an_epoch = samples_drawn % len(self.dataset) < self.job.global_batch_size
            if has_ended_an_epoch and self.table.count_scored() >= len(self.dataset):
                self.table.updates = _ALL_UPDATES
                return

    def _list_indices(self, step: int) -> list[int]:
        """Return the `index` of each sample of an update, in order, leaving out padding."""
        end = step * self.job.global_batch_size
        start = end - self.job.global_batch_size
        if self.is_held_out:
            end = min(end, self.sample_count)
        return [int(self.dataset[position]["index"]) for position in range(start, end)]


def with_starting_scores(
    dataset: Dataset, job: Job, family: Family, *, score: ScoreFunction, dp_rank: int, steps: int
) -> Dataset:
    """Return a training set whose first `steps` updates are scored, without a cache, if the family has scores."""
    if not family.score_count:
        return dataset
    table = ScoreTable.make_empty(family.score_count)
    scoring_pass = ScoringPass(job=job, dataset=dataset, table=table, sample_count=steps * job.global_batch_size)
    scoring_pass.run(family, score, dp_rank=dp_rank)
    return scoring_pass.scored_dataset
