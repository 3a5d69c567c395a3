"""Builds the training, validation and test sets of a chat or DPO job from its encoded rows.

`data.split` divides rows, before any are packed. Held-out rows are never packed, so that an evaluation takes the same
conversations with and without `data.packing`.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from xbackend.data.cache import cache_key
from xbackend.data.samples import (
    Concatenation,
    Dataset,
    Epochs,
    PreparedData,
    Splits,
    Truncated,
    blend,
    split_range,
)
from xbackend.data.split_names import SPLITS, TEST, TRAIN, VALIDATION
from xbackend.errors import InputError
from xbackend.files.digests import file_digests
from xbackend.job.schema import Job
from xbackend.seeds import derive_seed

from ..packing import PackedSamples, Packs
from .sources import RowSource
from .store import NumberedSamples, RowSamples, StoredRows, list_store_files

#: Held-out sets have one order whatever the job's seed, so that runs are evaluated on the same samples.
_HELD_OUT_SEED = 0


@dataclass(frozen=True)
class RowData(PreparedData):
    """A job's rows, encoded and checked, for the chat and DPO tasks."""

    #: One source for each entry of `data.path`, and one for `eval.path`.
    sources: Sequence[RowSource]
    #: With `data.packing`, the packs of each source that is trained on.
    packs: Sequence[Packs] = ()
    #: Whether each sample has an `index`, which is its number in its split.
    numbers_samples: bool = False

    @property
    def training_sources(self) -> list[RowSource]:
        return [source for source in self.sources if TRAIN in source.rows_by_split]

    def splits(self, job: Job) -> Splits:
        """Open the data sets of the run. The held-out ones are cut to `eval.max_samples`."""
        weights = [source.weight for source in self.training_sources]
        train = _combine(self._open_training_samples(job), weights, job, TRAIN)
        return Splits(train, self._open_evaluated(job, VALIDATION), self._open_evaluated(job, TEST))

    def splits_in_order(self, job: Job) -> Splits:
        """Open the data sets with each sample once, unshuffled and unblended. Sample i then has the `index` i."""
        train = Concatenation(self._open_training_samples(job))
        return Splits(train, self._open_evaluated(job, VALIDATION), self._open_evaluated(job, TEST))

    def open_held_out(self, job: Job, split: str) -> Dataset | None:
        """Return the whole validation or test set, or None. Held-out files take priority over `data.split`."""
        datasets: list[Dataset] = []
        for source in self.sources:
            stored = source.rows_by_split.get(split)
            if stored and stored.count_rows() > 0:
                datasets.append(RowSamples(stored, range(stored.count_rows())))
        if datasets:
            return _combine(datasets, [None], job, split)

        if not dict(zip(SPLITS, job.data.split, strict=False)).get(split):
            return None
        datasets = [_open_share(source, job, split) for source in self.training_sources]
        weights = [source.weight for source in self.training_sources]
        is_empty = [len(dataset) == 0 for dataset in datasets]
        if all(is_empty) or (any(is_empty) and any(weights)):
            entry = self.training_sources[is_empty.index(True)].report.entry
            raise InputError(f"data.split leaves {entry} no row for {split}. Use more rows, or change data.split.")
        return _combine(datasets, weights, job, split)

    def fingerprint(self, job: Job) -> str:
        """Return a digest of every training token and label, which does not depend on the files' places or formats."""
        return cache_key([_fingerprint_rows(source.rows_by_split[TRAIN]) for source in self.training_sources])

    def _open_training_samples(self, job: Job) -> list[Dataset]:
        """Return the training samples of each source."""
        datasets = []
        first_index = 0
        for number, source in enumerate(self.training_sources):
            dataset = _open_share(source, job, TRAIN)
            if self.packs:
                dataset = PackedSamples(dataset, self.packs[number])
            if self.numbers_samples:
                dataset = NumberedSamples(dataset, first_index)
            datasets.append(dataset)
            first_index += len(dataset)
        return datasets

    def _open_evaluated(self, job: Job, split: str) -> Dataset | None:
        dataset = self.open_held_out(job, split)
        if dataset is None:
            return None
        evaluated = Truncated(dataset, job.eval.max_samples)
        return NumberedSamples(evaluated) if self.numbers_samples else evaluated


def find_share(stored: StoredRows, job: Job, split: str) -> range:
    """Return the numbers of the rows that `data.split` gives to a split. Training has the first ones."""
    return split_range(stored.count_rows(), job.data.split)[SPLITS.index(split)]


def _open_share(source: RowSource, job: Job, split: str) -> Dataset:
    stored = source.rows_by_split[TRAIN]
    return RowSamples(stored, find_share(stored, job, split))


def _combine(datasets: Sequence[Dataset], weights: Sequence[float | None], job: Job, split: str) -> Dataset:
    """Return one data set that repeats forever: a blend if there are weights, and otherwise each sample once."""
    stated_weights = [weight for weight in weights if weight is not None]
    if not stated_weights:
        datasets = [Concatenation(datasets)]

    seed = job.train.seed if split == TRAIN else _HELD_OUT_SEED
    endless = []
    for number, dataset in enumerate(datasets):
        shuffle_seed = derive_seed(seed, split, number) if job.data.shuffle else None
        endless.append(Epochs(dataset, shuffle_seed))
    return blend(endless, stated_weights)


def _fingerprint_rows(stored: StoredRows) -> list[str]:
    """Return digests of the tokens, of the labels, and of where the rows begin and end, but not of their lines."""
    digest = hashlib.sha256()
    for records in stored.read_records():
        extents = np.stack([records["start"], records["first_length"], records["second_length"]], axis=1)
        digest.update(extents.astype("<i8").tobytes())
    files = list_store_files(stored.prefix)
    return [*file_digests([files.tokens, files.labels]), digest.hexdigest()]
