"""The task in the workers. It inherits a language model's exports and `xb sample`."""

from collections.abc import Sequence

import numpy as np
from xbackend.tasks.language.task import LanguageTask

from xbackend.data.samples import Sample, Values
from xbackend.family import Batch, Family, FamilyWrapper
from xbackend.job.schema import Job

IGNORED_LABEL = -100


class AnswersOnly(FamilyWrapper):
    """A language family whose batches have labels only where the answers are."""

    def make_batch(self, samples: Sequence[Sample]) -> Batch:
        batch = self.inner.make_batch(samples)
        for labels, sample in zip(batch["labels"], samples, strict=True):
            first, end = sample.values["answer"]
            labels[:first] = IGNORED_LABEL
            labels[end:] = IGNORED_LABEL
        return batch


class AnswersTask(LanguageTask):
    def load_family(self, precision: str) -> Family:
        return AnswersOnly(super().load_family(precision))

    def largest_values(self, job: Job, family: Family) -> Values:
        return {**super().largest_values(job, family), "answer": np.array([0, job.data.seq_len])}
