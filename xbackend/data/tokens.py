"""Cutting token files into samples, and those into the training, validation and test parts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xbackend.data.cache import name_of
from xbackend.data.indexed import open_tokens, token_files
from xbackend.data.samples import Concatenation, Dataset, Epochs, First, Splits, Values, blend, digest, split_range
from xbackend.data.sources import Corpus, Source, prepare_sources
from xbackend.data.split_names import SPLITS, TEST, TRAIN, VALIDATION
from xbackend.data.summary import describe_source, source_in_short, source_warnings
from xbackend.errors import InputError
from xbackend.files.digests import file_digests
from xbackend.job.file import JobFile
from xbackend.job.model import ResolvedModel
from xbackend.job.schema import Data, Job
from xbackend.messages import note
from xbackend.seeds import derive_seed


@dataclass(frozen=True)
class TokenData:
    sources: Sequence[Source]
    vocabulary: int

    @property
    def corpora(self) -> list[Corpus]:
        """Those to train on."""
        return self._corpora_of(TRAIN)

    def _corpora_of(self, split: str) -> list[Corpus]:
        return [source.corpora[split] for source in self.sources if split in source.corpora]

    def _whole(self, job: Job) -> Splits:
        shares = open_splits(self.corpora, job.data, self.vocabulary, job.train.seed)
        validation = self._held_out(job, VALIDATION) or shares.validation
        return Splits(shares.train, validation, self._held_out(job, TEST) or shares.test)

    def _held_out(self, job: Job, split: str) -> Dataset | None:
        corpora = self._corpora_of(split)
        if not corpora:
            return None
        return open_splits(corpora, job.data.model_copy(update={"split": [1]}), self.vocabulary, 0).train

    def splits(self, job: Job) -> Splits:
        whole = self._whole(job)
        return Splits(whole.train, *(p and First(p, job.eval.max_samples) for p in (whole.validation, whole.test)))

    def describe(self, job: Job) -> list[str]:
        whole = self._whole(job)
        return [
            *(line for source in self.sources for line in describe_source(source)),
            f"Samples of {job.data.seq_len} tokens: {len(whole.train):,} training, "
            f"{len(whole.validation or ()):,} validation, {len(whole.test or ()):,} test",
        ]

    def warnings(self, job: Job) -> list[str]:
        warnings = [
            text
            for source in self.sources
            for text in source_warnings(source, holds_out_shares=any(job.data.split[1:]))
        ]
        if not self._corpora_of(VALIDATION) and not any(job.data.split[1:2]):
            warnings += [
                f"eval.{key} has no effect: data.split leaves nothing for validation, and there is no eval.path"
                for key in ("every_steps", "every_epochs", "at_start")
                if getattr(job.eval, key)
            ]
        return warnings

    def digest(self, job: Job, count: int) -> str:
        return digest(self.splits(job).train, count)

    def fingerprint(self, job: Job) -> str:
        prefixes = [prefix for corpus in self.corpora for prefix in corpus.prefixes]
        # The index only says how wide a token is, and where documents end, which training does not ask.
        widths = [open_tokens(prefix).dtype.str for prefix in prefixes]
        return name_of(widths, file_digests([token_files(prefix)[0] for prefix in prefixes]))

    def aligned(self, job: Job, position: int) -> int:
        return position


def prepare_tokens(file: JobFile, model: ResolvedModel) -> TokenData:
    """Says in short what is held out or left out."""
    data = TokenData(prepare_sources(file, model), model.sizes.vocabulary)
    for source in data.sources:
        for text in source_in_short(source):
            note(text)
    for text in data.warnings(file.job):
        note(f"warning: {text}")
    return data


@dataclass(frozen=True)
class TokenSamples:
    """Sample k starts at token k x seq_len, and its last label is the first token of sample k + 1."""

    prefix: Path
    tokens: NDArray[Any]
    seq_len: int
    vocabulary: int
    samples: range
    #: What `data.path` calls the text that the tokens were made from.
    text: str | None = None

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> Values:
        start = self.samples[index] * self.seq_len
        window = np.array(self.tokens[start : start + self.seq_len + 1], np.int64)
        # A split embedding would silently take an unknown token for another rank's.
        if (unknown := (window < 0) | (window >= self.vocabulary)).any():
            place = int(unknown.argmax())
            raise InputError(
                f"{self.prefix}.bin: token {start + place:,} is {window[place]}, but the model's vocabulary has only "
                f"{self.vocabulary}. Use data that was made with the model's tokenizer, or raise its vocab_size."
            )
        return {"tokens": window[:-1], "labels": window[1:]}

    def origin(self, index: int) -> str:
        return f"{self.text or f'{self.prefix}.bin'} at token {self.samples[index] * self.seq_len}"


def open_splits(corpora: Sequence[Corpus], data: Data, vocabulary: int, seed: int) -> Splits:
    by_corpus = [_cut(corpus, data, vocabulary) for corpus in corpora]
    weights = [corpus.weight for corpus in corpora if corpus.weight is not None]
    parts: list[Dataset | None] = []
    for number, (name, share) in enumerate(zip(SPLITS, data.split, strict=False)):
        sources: list[Dataset] = [parts_of_corpus[number] for parts_of_corpus in by_corpus]
        names = [corpus.name for corpus in corpora]
        if not weights:
            sources, names = [Concatenation(sources)], [", ".join(names)]
        for source, label in zip(sources, names, strict=True):
            if share and not len(source):
                raise InputError(
                    f"data.path: {label} is too short to give a {name} sample of {data.seq_len + 1} tokens. "
                    f"Use more text or a shorter data.seq_len{', or change data.split' * (number > 0)}."
                )
        # Held-out parts have one order for every seed, so that runs are evaluated on the same samples.
        order_seed = seed if number == 0 else 0
        ordered = [
            Epochs(source, derive_seed(order_seed, name, index) if data.shuffle else None)
            for index, source in enumerate(sources)
        ]
        parts.append(blend(ordered, weights) if share else None)
    assert parts[0] is not None
    return Splits(parts[0], *parts[1:])


def _cut(corpus: Corpus, data: Data, vocabulary: int) -> list[Concatenation]:
    parts: list[list[Dataset]] = [[] for _ in data.split]
    for prefix in corpus.prefixes:
        tokens = open_tokens(prefix)
        whole = TokenSamples(prefix, tokens, data.seq_len, vocabulary, range(max(len(tokens) - 1, 0) // data.seq_len))
        for part, samples in zip(parts, split_range(len(whole), data.split), strict=True):
            part.append(replace(whole, samples=samples, text=corpus.name if corpus.from_text else None))
    return [Concatenation(part) for part in parts]
