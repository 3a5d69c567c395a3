"""From `data.path` and `eval.path` to token files, tokenizing what is still text."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath

from xbackend.data import builtin
from xbackend.data.cache import cache_folder
from xbackend.data.corpus import format_1
from xbackend.data.corpus.compression import codec_of
from xbackend.data.corpus.documents import Reader
from xbackend.data.corpus.formats import bare_name
from xbackend.data.corpus.listing import Lister, Listing
from xbackend.data.corpus.selection import select_files
from xbackend.data.corpus.walk import Found
from xbackend.data.duplicates import remove_duplicates
from xbackend.data.indexed import count_documents, open_tokens, token_files
from xbackend.data.split_names import SPLITS, TRAIN
from xbackend.data.tokenizer import BYTES, Tokenizer, load_tokenizer, with_end_token
from xbackend.data.tokenizing import Counts, Tokenized, cache_error, text_digest, tokenized
from xbackend.errors import InputError
from xbackend.job.file import JobFile
from xbackend.job.model import ResolvedModel
from xbackend.messages import note


@dataclass(frozen=True)
class Corpus:
    """One split of one entry of `data.path`, as token files."""

    name: str
    prefixes: tuple[Path, ...]
    weight: float | None
    from_text: bool = False
    #: What each file gave, by its name under the entry.
    files: dict[str, Counts] = field(default_factory=dict)


@dataclass(frozen=True)
class Source:
    """What became of one entry of `data.path`, or of `eval.path`."""

    key: str
    entry: str
    #: By split.
    corpora: dict[str, Corpus]
    #: The reason for each file, by its name under the entry.
    left_out: dict[str, str]
    warnings: list[str]


def prepare_sources(file: JobFile, model: ResolvedModel) -> list[Source]:
    """Find, choose and tokenize the job's files. The result has each entry of `data.path`, and then `eval.path`."""
    if file.job.data.path is None:
        raise InputError("the job has no data. Set data.path to a data file, a folder, a glob or a .bin/.idx prefix.")
    if file.job.data.file_rules == 1:
        preparation = _Preparation(file, model, format_1.Format1Reader, format_1.Format1Lister)
        format_1.select_files(preparation.listings, preparation.evaluation)
        return preparation.sources()

    preparation = _Preparation(file, model, Reader, Lister)
    select_files(preparation.listings, preparation.evaluation, file.job.data.split)
    preparation.leave_out_other_forms()
    return preparation.without_duplicates(preparation.sources())


class _Preparation:
    def __init__(
        self, file: JobFile, model: ResolvedModel, reader_type: type[Reader], lister_type: type[Lister]
    ) -> None:
        self._file = file
        self._model = model
        self._data = file.job.data
        self._cache = cache_folder(file)
        self._reader = reader_type(
            text_key=self._data.text_key,
            encoding=self._data.encoding,
            text_part_characters=self._data.text_part_characters,
            named_splits=self._data.named_splits,
        )
        ours = (self._cache / "tokens", self._cache / "unpacked", file.path(file.output))
        self._lister = lister_type(self._reader, file.root, self._cache, {folder.resolve() for folder in ours})
        self.listings = [self.listing("data.path", entry.path) for entry in self._data.path or ()]
        self.evaluation = self.listing("eval.path", file.job.eval.path) if file.job.eval.path else None

    def sources(self) -> list[Source]:
        weights = [entry.weight for entry in self._data.path or ()]
        sources = [self.source(listing, weight) for listing, weight in zip(self.listings, weights, strict=True)]
        if self.evaluation:
            sources.append(self.source(self.evaluation, weight=None))
        return sources

    def leave_out_other_forms(self) -> None:
        for listing in filter(None, [*self.listings, self.evaluation]):
            for split in SPLITS:
                self._leave_out_other_forms(listing.of_split(split))

    def without_duplicates(self, sources: Sequence[Source]) -> list[Source]:
        """Remove from each source's training text the held-out documents of all sources, and redundant files."""
        held_out: list[Path] = []
        for source in sources:
            for split, corpus in source.corpora.items():
                if split != TRAIN and corpus.from_text:
                    held_out += corpus.prefixes
        return [self._without_duplicates(source, held_out) for source in sources]

    def _without_duplicates(self, source: Source, held_out: Sequence[Path]) -> Source:
        corpus = source.corpora.get(TRAIN)
        if corpus is None or not corpus.from_text:
            return source
        training = Tokenized(corpus.prefixes[0], list(corpus.files.values()))
        try:
            filtered = remove_duplicates(training, held_out, self._tokenizer.vocabulary)
        except OSError as error:
            raise cache_error(self._cache, error) from None

        files = {}
        left_out = dict(source.left_out)
        for name, counts in zip(corpus.files, filtered.counts, strict=True):
            if counts.is_redundant:
                left_out[name] = "its documents are all in other files"
            else:
                files[name] = counts
        has_documents = any(counts.documents for counts in files.values())
        if not has_documents and any(counts.held_out for counts in files.values()):
            raise InputError(
                f"data.path: every document of {source.entry} is also held out, so none is left to train on. "
                "Hold out other documents, or use data.split."
            )
        corpus = replace(corpus, prefixes=(filtered.prefix,), files=files)
        return replace(source, corpora={**source.corpora, TRAIN: corpus}, left_out=left_out)

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer:
        """Token files need none."""
        return with_end_token(job_tokenizer(self._file, self._model), self._model)

    def listing(self, key: str, entry: str) -> Listing:
        if entry.startswith(builtin.PREFIX):
            path = builtin.write_builtin(entry, self._data.text_key, self._cache)
            return Listing(key, entry, [Found(path, PurePath(entry), TRAIN)], is_one_file=True)
        return self._lister.listing(key, entry)

    def source(self, listing: Listing, weight: float | None) -> Source:
        corpora = {}
        for split in SPLITS:
            files = listing.of_split(split)
            if not files:
                continue
            corpus = self._corpus(listing.entry, files, weight)
            is_long_enough = any(len(open_tokens(prefix)) > self._data.seq_len for prefix in corpus.prefixes)
            too_short = f"too short to give a sample of {self._data.seq_len + 1} tokens"
            if is_long_enough or split == TRAIN:
                corpora[split] = corpus
            elif listing.key == "eval.path":
                raise InputError(f"eval.path: {listing.entry} is {too_short}. Use more text or a shorter data.seq_len.")
            else:
                for one in files:
                    one.left_out = f"a {split} split that is {too_short}"
        left_out = {str(one.name): one.left_out for one in listing.files if one.left_out}
        return Source(listing.key, listing.entry, corpora, left_out, listing.warnings)

    def _corpus(self, name: str, files: Sequence[Found], weight: float | None) -> Corpus:
        names = [str(one.name) for one in files]
        if files[0].path.suffix == ".bin":
            prefixes = tuple(one.path.with_suffix("") for one in files)
            return Corpus(name, prefixes, weight, files=dict(zip(names, map(_counts_of, prefixes), strict=True)))
        made = tokenized([one.path for one in files], self._tokenizer, self._reader, self._cache)
        return Corpus(name, (made.prefix,), weight, from_text=True, files=dict(zip(names, made.counts, strict=True)))

    def _leave_out_other_forms(self, files: Sequence[Found]) -> None:
        """Data often lies beside itself, unpacked or converted: `a.jsonl` and `a.jsonl.gz`, or `a.parquet`."""
        namesakes = defaultdict(list)
        for one in files:
            if one.path.suffix != ".bin":
                namesakes[one.name.parent, bare_name(one.name)].append(one)
        for group in namesakes.values():
            if len(group) == 1:
                continue
            by_text: dict[str, Found] = {}
            for one in group:
                first = by_text.setdefault(text_digest(one.path, self._reader, self._cache), one)
                if first is not one:
                    one.left_out = f"the same documents as {first.name}"


def _counts_of(prefix: Path) -> Counts:
    for file in token_files(prefix):
        if file.is_symlink() or file.exists():
            codec_of(file)  # It names a dangling link or a Git LFS pointer for what it is.
    tokens = len(open_tokens(prefix))
    return Counts("tokens", documents=count_documents(prefix), tokens=tokens)


def job_tokenizer(file: JobFile, model: ResolvedModel) -> Tokenizer:
    stated = file.job.data.tokenizer
    if stated and stated != BYTES and file.path(stated).exists():
        location = str(file.path(stated))
    else:
        location = stated or model.tokenizer_location or BYTES
    if not stated and not model.location:
        note(f"the model has no tokenizer and data.tokenizer is not set: tokenizing as {BYTES}")
    tokenizer = load_tokenizer(location)
    if tokenizer.vocabulary > model.sizes.vocabulary:
        fix = f"set model.config.vocab_size = {tokenizer.vocabulary}"
        if model.pretrained:
            fix = "give the model as many with transformers' resize_token_embeddings, and save it"
        raise InputError(
            f"the tokenizer {location} has {tokenizer.vocabulary} tokens, but the model only {model.sizes.vocabulary}. "
            f"Use the model's own tokenizer, or {fix}."
        )
    return tokenizer
