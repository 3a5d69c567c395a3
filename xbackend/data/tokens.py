"""Builds a language model's training, validation and test sets from token files.

`prepare_tokens` runs once in the launcher, and returns a `TokenData`. Each worker then calls its `splits` to open the
data sets. `data.split` gives their relative sizes, or shares, such as `[98, 1, 1]`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from xbackend.data.cache import cache_key
from xbackend.data.indexed import Tokens, open_tokens, token_files
from xbackend.data.samples import (
    Concatenation,
    Dataset,
    Epochs,
    PreparedData,
    Splits,
    Truncated,
    Values,
    blend,
    split_range,
)
from xbackend.data.source_checks import check_source
from xbackend.data.sources import Corpus, Source, prepare_sources
from xbackend.data.split_names import SPLITS, TEST, TRAIN, VALIDATION
from xbackend.data.summary import describe_source, describe_untrained_files
from xbackend.errors import InputError
from xbackend.files.digests import file_digests
from xbackend.job.file import JobFile
from xbackend.job.model import ResolvedModel
from xbackend.job.schema import Data, Job
from xbackend.messages import note
from xbackend.seeds import derive_seed

#: Held-out sets have one order whatever the job's seed, so that runs are evaluated on the same samples.
_HELD_OUT_SEED = 0
_KEYS_THAT_NEED_VALIDATION_DATA = ("every_steps", "every_epochs", "at_start")


@dataclass(frozen=True)
class TokenData(PreparedData):
    """A job's token files, found and checked. This is the `PreparedData` of a language model."""

    #: One source for each entry of `data.path`, and one for `eval.path`.
    sources: Sequence[Source]
    #: The size of the model's vocabulary, which every token must be below.
    vocabulary: int

    @property
    def training_corpora(self) -> list[Corpus]:
        """The corpora that are trained on."""
        return self._corpora_of(TRAIN)

    def splits(self, job: Job) -> Splits:
        """Open the data sets of the run. The held-out ones are cut to `eval.max_samples`."""
        full = self._open_full_splits(job)
        max_samples = job.eval.max_samples
        validation = Truncated(full.validation, max_samples) if full.validation else None
        test = Truncated(full.test, max_samples) if full.test else None
        return Splits(full.train, validation, test)

    def describe(self, job: Job) -> list[str]:
        """Return the lines that list each source's files, and a last line with the number of samples in each set."""
        full = self._open_full_splits(job)
        lines: list[str] = []
        for source in self.sources:
            lines += describe_source(source)

        validation_count = len(full.validation) if full.validation else 0
        test_count = len(full.test) if full.test else 0
        lines.append(
            f"Samples of {job.data.seq_len} tokens: {len(full.train):,} training, "
            f"{validation_count:,} validation, {test_count:,} test"
        )
        return lines

    def find_warnings(self, job: Job) -> list[str]:
        """Return the warnings about the sources, and about evaluation settings that have no data to work on."""
        share_by_split = dict(zip(SPLITS, job.data.split, strict=False))
        has_validation_share = share_by_split.get(VALIDATION, 0) > 0
        has_test_share = share_by_split.get(TEST, 0) > 0

        warnings: list[str] = []
        for source in self.sources:
            warnings += check_source(source, split_holds_out_samples=has_validation_share or has_test_share)

        if has_validation_share or self._corpora_of(VALIDATION):
            return warnings
        for key in _KEYS_THAT_NEED_VALIDATION_DATA:
            if getattr(job.eval, key):
                warnings.append(
                    f"eval.{key} has no effect: data.split leaves nothing for validation, and there is no eval.path"
                )
        return warnings

    def fingerprint(self, job: Job) -> str:
        """Return a digest of every training token, which does not depend on where the files are."""
        prefixes: list[Path] = []
        for corpus in self.training_corpora:
            prefixes += corpus.prefixes

        # The .idx files contribute only their token dtype, since training ignores document boundaries.
        dtypes = [open_tokens(prefix).dtype.str for prefix in prefixes]
        bin_files = [token_files(prefix).tokens for prefix in prefixes]
        return cache_key(dtypes, file_digests(bin_files))

    def _corpora_of(self, split: str) -> list[Corpus]:
        return [source.corpus_by_split[split] for source in self.sources if split in source.corpus_by_split]

    def _open_full_splits(self, job: Job) -> Splits:
        """Open the data sets at full length. Held-out files take priority over the shares of `data.split`."""
        by_share = open_splits(self.training_corpora, job.data, vocabulary=self.vocabulary, seed=job.train.seed)
        validation = self._open_held_out_files(job, VALIDATION) or by_share.validation
        test = self._open_held_out_files(job, TEST) or by_share.test
        return Splits(by_share.train, validation, test)

    def _open_held_out_files(self, job: Job, split: str) -> Dataset | None:
        """Return the samples of all the files that are assigned to `split`, or None if there are no such files."""
        corpora = self._corpora_of(split)
        if not corpora:
            return None
        # With a single share, all the samples land in the first set.
        undivided = job.data.model_copy(update={"split": [1]})
        return open_splits(corpora, undivided, vocabulary=self.vocabulary, seed=_HELD_OUT_SEED).train


def prepare_tokens(file: JobFile, model: ResolvedModel) -> TokenData:
    """Find and tokenize the job's data, and print notes on held-out and left-out files, and any warnings."""
    data = TokenData(prepare_sources(file, model), model.sizes.vocabulary)
    for source in data.sources:
        for text in describe_untrained_files(source):
            note(text)
    for text in data.find_warnings(file.job):
        note(f"warning: {text}")
    return data


@dataclass(frozen=True)
class TokenSamples:
    """A range of the samples of one token file.

    Sample k starts at token k x `seq_len`, and its last label is the first token of sample k + 1.
    """

    prefix: Path
    tokens: Tokens
    seq_len: int
    vocabulary: int
    #: The numbers of the file's samples that this data set has.
    sample_numbers: range
    #: What `data.path` calls the text that the tokens were made from. It is None for a user's own token files.
    text_name: str | None = None

    def __len__(self) -> int:
        return len(self.sample_numbers)

    def __getitem__(self, index: int) -> Values:
        """Return the sample's `tokens` and its `labels`, which are one token ahead. Both have shape (seq_len,)."""
        start = self.sample_numbers[index] * self.seq_len
        window = np.array(self.tokens[start : start + self.seq_len + 1], np.int64)

        # A vocabulary-parallel embedding would not fail on such a token: each rank would assume that another has it.
        is_unknown = (window < 0) | (window >= self.vocabulary)
        if is_unknown.any():
            offset = int(is_unknown.argmax())
            raise InputError(
                f"{self.prefix}.bin: token {start + offset:,} is {window[offset]}, but the model's vocabulary has only "
                f"{self.vocabulary}. Use data that was made with the model's tokenizer, or raise its vocab_size."
            )
        return {"tokens": window[:-1], "labels": window[1:]}

    def origin(self, index: int) -> str:
        name = self.text_name or f"{self.prefix}.bin"
        start = self.sample_numbers[index] * self.seq_len
        return f"{name} at token {start}"


def open_splits(corpora: Sequence[Corpus], data: Data, *, vocabulary: int, seed: int) -> Splits:
    """Divide each corpus by the shares of `data.split`, and join or blend the corpora within each share."""
    shares_by_corpus = [_divide_corpus(corpus, data, vocabulary) for corpus in corpora]

    dataset_by_split = {}
    for share_number, share in enumerate(data.split):
        split = SPLITS[share_number]
        if not share:
            continue
        datasets = [shares[share_number] for shares in shares_by_corpus]
        order_seed = seed if split == TRAIN else _HELD_OUT_SEED
        dataset_by_split[split] = _combine_corpora(corpora, datasets, data, split=split, seed=order_seed)
    return Splits(dataset_by_split[TRAIN], dataset_by_split.get(VALIDATION), dataset_by_split.get(TEST))


def _divide_corpus(corpus: Corpus, data: Data, vocabulary: int) -> list[Dataset]:
    """Return one data set for each share of `data.split`, with that share of each of the corpus's token files."""
    text_name = corpus.name if corpus.from_text else None
    datasets_by_share: list[list[Dataset]] = [[] for _ in data.split]
    for prefix in corpus.prefixes:
        tokens = open_tokens(prefix)
        # The last token can only be a label.
        sample_count = max(len(tokens) - 1, 0) // data.seq_len
        for datasets, numbers in zip(datasets_by_share, split_range(sample_count, data.split), strict=True):
            samples = TokenSamples(
                prefix, tokens, seq_len=data.seq_len, vocabulary=vocabulary, sample_numbers=numbers, text_name=text_name
            )
            datasets.append(samples)
    return [Concatenation(datasets) for datasets in datasets_by_share]


def _combine_corpora(
    corpora: Sequence[Corpus], datasets: Sequence[Dataset], data: Data, *, split: str, seed: int
) -> Dataset:
    """Combine `datasets`, which are the samples of each corpus for `split`, into one data set that repeats forever.

    Corpora with weights are blended. Corpora without are joined, so that an epoch has every sample once.
    """
    names = [corpus.name for corpus in corpora]
    weights = [corpus.weight for corpus in corpora if corpus.weight is not None]
    if not weights:
        datasets = [Concatenation(datasets)]
        names = [", ".join(names)]

    endless = []
    for number, dataset in enumerate(datasets):
        if len(dataset) == 0:
            raise _too_short_error(names[number], split, data.seq_len)
        shuffle_seed = derive_seed(seed, split, number) if data.shuffle else None
        endless.append(Epochs(dataset, shuffle_seed))
    return blend(endless, weights)


def _too_short_error(name: str, split: str, seq_len: int) -> InputError:
    advice = "Use more text or a shorter data.seq_len"
    if split != TRAIN:
        advice += ", or change data.split"
    return InputError(f"data.path: {name} is too short to give a {split} sample of {seq_len + 1} tokens. {advice}.")
