"""Keeps the documents of a pretraining sample apart, as Megatron's three flags for the end of a document do.

A document ends with the end-of-document token, EOD, which belongs to it. For the tokens `a b EOD c d`:

- `data.reset_attention_mask` gives documents of 3 and 2 tokens, which do not attend to each other.
- `data.reset_position_ids` gives the positions 0 1 2 0 1.
- `data.eod_mask_loss` removes the label of EOD, which is `c`. The model still learns to predict EOD after `b`.

Each key does only its own part, so attention may be reset while positions count on, and the other way round.
"""

from dataclasses import dataclass

import numpy as np

from xbackend.data.cache import cache_key
from xbackend.data.samples import IGNORED_LABEL, Dataset, Splits, Values
from xbackend.data.tokens import TokenData
from xbackend.job.schema import Data, Job

from .spec import find_boundary_keys


@dataclass(frozen=True)
class TokenDataWithBoundaries(TokenData):
    """The token files of a job that sets any of the three keys."""

    eod_token: int

    def splits(self, job: Job) -> Splits:
        plain = super().splits(job)

        def with_boundaries(dataset: Dataset) -> Dataset:
            return _SamplesWithBoundaries(dataset, job.data, self.eod_token)

        validation = with_boundaries(plain.validation) if plain.validation else None
        test = with_boundaries(plain.test) if plain.test else None
        return Splits(with_boundaries(plain.train), validation, test)

    def describe(self, job: Job) -> list[str]:
        keys = ", ".join(find_boundary_keys(job))
        return [*super().describe(job), f"Documents end with token {self.eod_token}, for {keys}"]

    def fingerprint(self, job: Job) -> str:
        """Return a digest of every training token, and of the settings that decide what is done at a boundary."""
        return cache_key(super().fingerprint(job), find_boundary_keys(job), self.eod_token)


@dataclass(frozen=True)
class _SamplesWithBoundaries:
    """A data set of `tokens` and `labels`, with `mark_boundaries` applied to each sample."""

    dataset: Dataset
    data: Data
    eod_token: int

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Values:
        return mark_boundaries(self.dataset[index], self.data, self.eod_token)

    def origin(self, index: int) -> str:
        return self.dataset.origin(index)


def mark_boundaries(sample: Values, data: Data, eod_token: int) -> Values:
    """Return the sample with the `labels`, `positions` and `document_lengths` that the keys of `data` ask for."""
    tokens = sample["tokens"]
    is_eod = tokens == eod_token
    # A sample's first token starts a document, even in the middle of a text.
    starts = np.flatnonzero(np.concatenate([[True], is_eod[:-1]]))
    lengths = np.diff(starts, append=len(tokens))

    marked = dict(sample)
    if data.eod_mask_loss:
        marked["labels"] = np.where(is_eod, IGNORED_LABEL, sample["labels"])
    if data.reset_attention_mask:
        marked["document_lengths"] = lengths
        # Without positions of its own, each document would count from 0.
        marked["positions"] = np.arange(len(tokens))
    if data.reset_position_ids:
        marked["positions"] = np.arange(len(tokens)) - np.repeat(starts, lengths)
    return marked
