"""Turns each entry of `data.path`, and `eval.path`, into token files.

`tokens.py` calls `prepare_sources`, which works in four steps:

1. List each path. A `Listing` has a record per file, with its split or the reason why it is left out.
2. Resolve conflicts between the paths, so that no file is both trained on and held out for validation or test.
3. Tokenize the text files of each path and split into one cached `.bin`/`.idx` pair. The user's own token files are
   used in place. A "prefix" is the path of such a pair without the extension.
4. Remove held-out documents and redundant files from the training tokens.

`data.file_rules = 1` selects the legacy rules of `format_1`, which skip step 4 and only warn of conflicts.
"""

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath

from xbackend.data import builtin
from xbackend.data.cache import cache_folder
from xbackend.data.corpus import format_1
from xbackend.data.corpus.compression import require_real_file
from xbackend.data.corpus.corpus_file import CorpusFile, leave_out
from xbackend.data.corpus.documents import Reader
from xbackend.data.corpus.listing import Lister, Listing
from xbackend.data.corpus.selection import select_files
from xbackend.data.duplicates import remove_duplicates
from xbackend.data.indexed import count_documents, open_tokens, token_files
from xbackend.data.split_names import SPLITS, TRAIN
from xbackend.data.tokenizer import BYTES, Tokenizer, ensure_end_token, load_tokenizer
from xbackend.data.tokenizing import (
    FileCounts,
    TokenizedFiles,
    digest_documents,
    tokenize_files,
    translate_cache_errors,
)
from xbackend.errors import InputError
from xbackend.job.file import JobFile
from xbackend.job.model import ResolvedModel
from xbackend.messages import note


@dataclass(frozen=True)
class Corpus:
    """The token files of one split of one source."""

    #: The source's path, as the job spells it.
    name: str
    prefixes: tuple[Path, ...]
    #: The source's weight in a blend, or None if the job's sources are simply joined.
    weight: float | None
    #: Whether we made the token files from text. Otherwise they are the user's own.
    from_text: bool = False
    #: The document and token counts of each data file, by its name relative to the source's path.
    files: dict[str, FileCounts] = field(default_factory=dict)


@dataclass(frozen=True)
class Source:
    """One entry of `data.path`, or `eval.path`: its token files by split, and the files that were left out."""

    #: `data.path` or `eval.path`.
    job_key: str
    #: The path, as the job spells it.
    entry: str
    corpus_by_split: dict[str, Corpus]
    #: The reason why each unread file is left out, by the file's name under the path.
    left_out: dict[str, str]
    warnings: list[str]


def prepare_sources(file: JobFile, model: ResolvedModel) -> list[Source]:
    """Find, choose and tokenize the job's files. The result has each entry of `data.path`, and then `eval.path`."""
    data = file.job.data
    if data.path is None:
        raise InputError("the job has no data. Set data.path to a data file, a folder, a glob or a .bin/.idx prefix.")

    if data.file_rules == 1:
        builder = _SourceBuilder(file, model, reader_type=format_1.Format1Reader, lister_type=format_1.Format1Lister)
        format_1.select_files(builder.data_listings, builder.eval_listing)
        return builder.build_sources()

    builder = _SourceBuilder(file, model, reader_type=Reader, lister_type=Lister)
    select_files(builder.data_listings, builder.eval_listing, data.split)
    builder.leave_out_converted_files()
    return builder.without_duplicates(builder.build_sources())


def load_job_tokenizer(file: JobFile, model: ResolvedModel) -> Tokenizer:
    """Load `data.tokenizer`, or else the model's tokenizer, or else the byte tokenizer. It must fit the model."""
    stated = file.job.data.tokenizer
    location = stated or model.tokenizer_location or BYTES
    if stated and stated != BYTES and file.path(stated).exists():
        location = str(file.path(stated))
    if not stated and not model.location:
        note(f"the model has no tokenizer and data.tokenizer is not set: tokenizing as {BYTES}")

    tokenizer = load_tokenizer(location)
    if tokenizer.vocabulary <= model.sizes.vocabulary:
        return tokenizer

    if model.pretrained:
        advice = "give the model as many with transformers' resize_token_embeddings, and save it"
    else:
        advice = f"set model.config.vocab_size = {tokenizer.vocabulary}"
    raise InputError(
        f"the tokenizer {location} has {tokenizer.vocabulary} tokens, but the model only {model.sizes.vocabulary}. "
        f"Use the model's own tokenizer, or {advice}."
    )


class _SourceBuilder:
    """Lists a job's files when it is created, and later tokenizes those that the rules have kept."""

    def __init__(
        self, file: JobFile, model: ResolvedModel, *, reader_type: type[Reader], lister_type: type[Lister]
    ) -> None:
        self._file = file
        self._model = model
        self._data = file.job.data
        self._entries = self._data.path or []
        self._cache = cache_folder(file)
        self._reader = reader_type(
            text_key=self._data.text_key,
            encoding=self._data.encoding,
            text_part_characters=self._data.text_part_characters,
            named_splits=self._data.named_splits,
        )

        own_folders = (self._cache / "tokens", self._cache / "unpacked", file.path(file.output))
        skipped_folders = {folder.resolve() for folder in own_folders}
        self._lister = lister_type(self._reader, root=file.root, cache=self._cache, skipped_folders=skipped_folders)

        self.data_listings = [self._list_entry("data.path", entry.path) for entry in self._entries]
        self.eval_listing: Listing | None = None
        if file.job.eval.path:
            self.eval_listing = self._list_entry("eval.path", file.job.eval.path)

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer:
        """The job's tokenizer, loaded on first use, since a job that has only token files may have none."""
        tokenizer = load_job_tokenizer(self._file, self._model)
        ensure_end_token(tokenizer, self._model)
        return tokenizer

    def _list_entry(self, job_key: str, entry: str) -> Listing:
        """List one path of the job. A `builtin:` corpus is first written to the cache."""
        if not entry.startswith(builtin.PREFIX):
            return self._lister.list_entry(job_key, entry)
        path = builtin.write_builtin(entry, self._data.text_key, self._cache)
        return Listing(job_key, entry, [CorpusFile(path, PurePath(entry), split=TRAIN)], is_single_file=True)

    def leave_out_converted_files(self) -> None:
        """Leave out `a.parquet` or `a.jsonl.gz` beside an `a.jsonl` with the same documents, to tokenize them once."""
        listings = list(self.data_listings)
        if self.eval_listing:
            listings.append(self.eval_listing)
        for listing in listings:
            for split in SPLITS:
                for same_stem in _group_by_stem(listing.files_of_split(split)):
                    self._leave_out_files_with_same_documents(same_stem)

    def _leave_out_files_with_same_documents(self, files: Sequence[CorpusFile]) -> None:
        """Mark each file as left out if an earlier one in `files` contains exactly the same documents."""
        first_by_digest: dict[str, CorpusFile] = {}
        for file in files:
            digest = digest_documents(file.path, self._reader, self._cache)
            first = first_by_digest.setdefault(digest, file)
            if first is not file:
                file.left_out_reason = f"the same documents as {first.name}"

    def build_sources(self) -> list[Source]:
        """Tokenize or open the files of each listing."""
        sources = []
        for listing, entry in zip(self.data_listings, self._entries, strict=True):
            sources.append(self._build_source(listing, entry.weight))
        if self.eval_listing:
            sources.append(self._build_source(self.eval_listing, weight=None))
        return sources

    def _build_source(self, listing: Listing, weight: float | None) -> Source:
        """Build a corpus for each split. A data set's held-out split that cannot fill one sample is left out."""
        too_short = f"too short to give a sample of {self._data.seq_len + 1} tokens"
        corpus_by_split = {}
        for split in SPLITS:
            files = listing.files_of_split(split)
            if not files:
                continue

            corpus = self._build_corpus(listing.entry, files, weight)
            if split == TRAIN or self._has_a_sample(corpus):
                corpus_by_split[split] = corpus
            elif listing.job_key == "eval.path":
                raise InputError(f"eval.path: {listing.entry} is {too_short}. Use more text or a shorter data.seq_len.")
            else:
                leave_out(files, f"a {split} split that is {too_short}")

        left_out = {str(file.name): file.left_out_reason for file in listing.files if file.left_out_reason}
        return Source(listing.job_key, listing.entry, corpus_by_split, left_out=left_out, warnings=listing.warnings)

    def _has_a_sample(self, corpus: Corpus) -> bool:
        """Whether any token file is long enough for one sample, which takes `seq_len + 1` tokens."""
        token_counts = [len(open_tokens(prefix)) for prefix in corpus.prefixes]
        return max(token_counts) > self._data.seq_len

    def _build_corpus(self, name: str, files: Sequence[CorpusFile], weight: float | None) -> Corpus:
        """Use the user's token files where they lie, or tokenize all the text files into one pair."""
        is_text = files[0].path.suffix != ".bin"
        if is_text:
            paths = [file.path for file in files]
            tokenized = tokenize_files(paths, tokenizer=self._tokenizer, reader=self._reader, cache=self._cache)
            prefixes = [tokenized.prefix]
            counts = tokenized.counts
        else:
            prefixes = [file.path.with_suffix("") for file in files]
            counts = [_count_token_files(prefix) for prefix in prefixes]

        file_names = [str(file.name) for file in files]
        counts_by_name = dict(zip(file_names, counts, strict=True))
        return Corpus(name, tuple(prefixes), weight, from_text=is_text, files=counts_by_name)

    def without_duplicates(self, sources: Sequence[Source]) -> list[Source]:
        """Remove from each source's training text the held-out documents of all sources, and redundant files."""
        held_out: list[Path] = []
        for source in sources:
            for split, corpus in source.corpus_by_split.items():
                if split != TRAIN and corpus.from_text:
                    held_out += corpus.prefixes
        return [self._source_without_duplicates(source, held_out) for source in sources]

    def _source_without_duplicates(self, source: Source, held_out: Sequence[Path]) -> Source:
        """Return the source with filtered training tokens. `held_out` has the prefixes of all held-out text.

        The user's own token files are never filtered. Raises InputError if every training document is held out.
        """
        corpus = source.corpus_by_split.get(TRAIN)
        if corpus is None or not corpus.from_text:
            return source

        tokenized = TokenizedFiles(corpus.prefixes[0], list(corpus.files.values()))
        with translate_cache_errors(self._cache):
            filtered = remove_duplicates(tokenized, held_out, self._tokenizer.vocabulary)

        kept_files = {}
        left_out = dict(source.left_out)
        for name, counts in zip(corpus.files, filtered.counts, strict=True):
            if counts.is_redundant:
                left_out[name] = "its documents are all in other files"
            else:
                kept_files[name] = counts

        has_documents = any(counts.documents for counts in kept_files.values())
        if not has_documents and any(counts.held_out for counts in kept_files.values()):
            raise InputError(
                f"data.path: every document of {source.entry} is also held out, so none is left to train on. "
                "Hold out other documents, or use data.split."
            )

        training = replace(corpus, prefixes=(filtered.prefix,), files=kept_files)
        return replace(source, corpus_by_split={**source.corpus_by_split, TRAIN: training}, left_out=left_out)


def _group_by_stem(files: Sequence[CorpusFile]) -> list[list[CorpusFile]]:
    """Return the groups of two or more text files whose names differ only in their extensions."""
    files_by_stem = defaultdict(list)
    for file in files:
        if file.path.suffix != ".bin":
            files_by_stem[file.name.parent / file.stem].append(file)
    return [group for group in files_by_stem.values() if len(group) > 1]


def _count_token_files(prefix: Path) -> FileCounts:
    """Check a user's pair of token files, and count its documents and tokens."""
    for path in token_files(prefix):
        # A file that is simply missing gets a better message when the pair is opened.
        if path.is_symlink() or path.exists():
            require_real_file(path)
    token_count = len(open_tokens(prefix))
    return FileCounts(format="tokens", documents=count_documents(prefix), tokens=token_count)
