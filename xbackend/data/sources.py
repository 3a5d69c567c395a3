"""Turns each entry of `data.path`, and `eval.path`, into token files.

`prepare_sources` works in four steps:

1. List the files of each path, and assign each file to a split or leave it out.
2. Resolve conflicts between the paths, so that no file is both trained on and held out for validation or test.
3. Tokenize the text files of each path and split into one cached `.bin`/`.idx` pair. The user's own token files are
   used in place.
4. Remove held-out documents and redundant files from the training tokens.

`data.file_rules = 1` selects the legacy rules of `format_1`, which skip step 4 and only warn of conflicts.
"""

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath

from xbackend.data import builtin
from xbackend.data.cache import cache_folder, list_generated_folders
from xbackend.data.corpus import format_1
from xbackend.data.corpus.compression import require_real_file
from xbackend.data.corpus.corpus_file import CorpusFile, leave_out, leave_out_each
from xbackend.data.corpus.documents import Reader
from xbackend.data.corpus.listing import Lister, Listing
from xbackend.data.corpus.selection import select_files
from xbackend.data.duplicates import remove_duplicates
from xbackend.data.indexed import count_documents, open_tokens, token_files
from xbackend.data.split_names import SPLITS, TRAIN
from xbackend.data.tokenizer import Tokenizer, ensure_end_token, load_job_tokenizer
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


@dataclass(frozen=True)
class Corpus:
    """The token files of one split of one source."""

    #: The source's path, as written in the job.
    name: str
    #: The path of each `.bin`/`.idx` pair, without the extension.
    prefixes: tuple[Path, ...]
    #: The source's weight in a blend, or None if the job's sources are simply joined.
    weight: float | None
    #: Whether xbackend made the token files from text. Otherwise they are the user's own.
    from_text: bool = False
    #: The document and token counts of each data file, by its name relative to the source's path.
    counts_by_file: dict[str, FileCounts] = field(default_factory=dict)


@dataclass(frozen=True)
class Source:
    """One entry of `data.path`, or `eval.path`: its token files by split, and the files that were left out."""

    #: `data.path` or `eval.path`.
    job_key: str
    #: The path, as written in the job.
    entry: str
    corpus_by_split: dict[str, Corpus]
    #: The reason why each unread file is left out, by the file's name under the path.
    left_out_reasons: dict[str, str]
    warnings: list[str]


def prepare_sources(file: JobFile, model: ResolvedModel) -> list[Source]:
    """Find, choose and tokenize the job's files. The result has each entry of `data.path`, and then `eval.path`."""
    data = file.job.data
    if data.path is None:
        raise InputError("the job has no data. Set data.path to a data file, a folder, a glob or a .bin/.idx prefix.")

    lister = _make_lister(file)
    data_listings = [_list_entry(lister, "data.path", entry.path) for entry in data.path]
    listings = list(data_listings)
    weights: list[float | None] = [entry.weight for entry in data.path]
    eval_listing: Listing | None = None
    if file.job.eval.path:
        eval_listing = _list_entry(lister, "eval.path", file.job.eval.path)
        listings.append(eval_listing)
        weights.append(None)

    uses_legacy_rules = data.file_rules == 1
    if uses_legacy_rules:
        format_1.select_files(data_listings, eval_listing)
    else:
        select_files(data_listings, eval_listing, data.split)
        for listing in listings:
            leave_out_each(_find_converted_files(listing, lister.reader, lister.cache))

    builder = _SourceBuilder(file, model, lister.reader)
    sources = [builder.build_source(listing, weight) for listing, weight in zip(listings, weights, strict=True)]
    if uses_legacy_rules:
        return sources
    held_out = _collect_held_out_prefixes(sources)
    return [builder.deduplicate(source, held_out) for source in sources]


def _make_lister(file: JobFile) -> Lister:
    """Create the lister, and its reader, for the job's `data.file_rules`."""
    data = file.job.data
    reader_type: type[Reader] = Reader
    lister_type: type[Lister] = Lister
    if data.file_rules == 1:
        reader_type = format_1.Format1Reader
        lister_type = format_1.Format1Lister

    reader = reader_type(
        text_key=data.text_key,
        encoding=data.encoding,
        text_part_characters=data.text_part_characters,
        named_splits=data.named_splits,
    )
    return lister_type(reader, root=file.root, cache=cache_folder(file), skipped_folders=list_generated_folders(file))


def _list_entry(lister: Lister, job_key: str, entry: str) -> Listing:
    """List one path of the job. A `builtin:` corpus is first written to the cache."""
    if not entry.startswith(builtin.PREFIX):
        return lister.list_entry(job_key, entry)
    path = builtin.write_builtin(entry, lister.reader.text_key, lister.cache)
    return Listing(job_key, entry, [CorpusFile(path, PurePath(entry), split=TRAIN)], is_single_file=True)


def _find_converted_files(listing: Listing, reader: Reader, cache: Path) -> dict[CorpusFile, str]:
    """Return the files that repeat another in a different format, each with the reason to leave it out.

    For example, `a.parquet` is returned if an `a.jsonl` of the same folder and split has exactly the same documents.
    """
    reason_by_file = {}
    for split in SPLITS:
        for same_stem in _group_by_stem(listing.files_of_split(split)):
            first_by_digest: dict[str, CorpusFile] = {}
            for file in same_stem:
                first = first_by_digest.setdefault(digest_documents(file.path, reader, cache), file)
                if first is not file:
                    reason_by_file[file] = f"the same documents as {first.name}"
    return reason_by_file


def _collect_held_out_prefixes(sources: Sequence[Source]) -> list[Path]:
    """Return the prefixes of all validation and test data that was tokenized from text."""
    prefixes: list[Path] = []
    for source in sources:
        for split, corpus in source.corpus_by_split.items():
            if split != TRAIN and corpus.from_text:
                prefixes += corpus.prefixes
    return prefixes


class _SourceBuilder:
    """Tokenizes and deduplicates the files of listings, with the job's tokenizer and cache."""

    def __init__(self, file: JobFile, model: ResolvedModel, reader: Reader) -> None:
        self._file = file
        self._model = model
        self._reader = reader
        self._seq_len = file.job.data.seq_len
        self._cache = cache_folder(file)

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer:
        """The job's tokenizer, loaded on first use, since a job that has only token files may have none."""
        tokenizer = load_job_tokenizer(self._file, self._model)
        ensure_end_token(tokenizer, self._model)
        return tokenizer

    def build_source(self, listing: Listing, weight: float | None) -> Source:
        """Build a corpus for each split. A data set's held-out split that cannot fill one sample is left out."""
        too_short = f"too short to give a sample of {self._seq_len + 1} tokens"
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

        left_out_reasons = {str(file.name): file.left_out_reason for file in listing.files if file.left_out_reason}
        return Source(
            listing.job_key,
            listing.entry,
            corpus_by_split,
            left_out_reasons=left_out_reasons,
            warnings=listing.warnings,
        )

    def _has_a_sample(self, corpus: Corpus) -> bool:
        """Whether any token file is long enough for one sample, which takes `seq_len + 1` tokens."""
        token_counts = [len(open_tokens(prefix)) for prefix in corpus.prefixes]
        return max(token_counts) > self._seq_len

    def _build_corpus(self, name: str, files: Sequence[CorpusFile], weight: float | None) -> Corpus:
        """Use the user's token files in place, or tokenize all the text files into one pair."""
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
        return Corpus(name, tuple(prefixes), weight, from_text=is_text, counts_by_file=counts_by_name)

    def deduplicate(self, source: Source, held_out: Sequence[Path]) -> Source:
        """Return the source without redundant training files, and without training documents that are held out.

        `held_out` has the prefixes of the job's tokenized validation and test text. The user's own token files are
        never filtered. Raises InputError if every training document is held out.
        """
        corpus = source.corpus_by_split.get(TRAIN)
        if corpus is None or not corpus.from_text:
            return source

        tokenized = TokenizedFiles(corpus.prefixes[0], list(corpus.counts_by_file.values()))
        with translate_cache_errors(self._cache):
            filtered = remove_duplicates(tokenized, held_out, self._tokenizer.vocabulary)

        kept_files = {}
        left_out_reasons = dict(source.left_out_reasons)
        for name, counts in zip(corpus.counts_by_file, filtered.counts, strict=True):
            if counts.is_redundant:
                left_out_reasons[name] = "its documents are all in other files"
            else:
                kept_files[name] = counts

        has_documents = any(counts.documents for counts in kept_files.values())
        if not has_documents and any(counts.held_out for counts in kept_files.values()):
            raise InputError(
                f"data.path: every document of {source.entry} is also held out, so none is left to train on. "
                "Hold out other documents, or use data.split."
            )

        training = replace(corpus, prefixes=(filtered.prefix,), counts_by_file=kept_files)
        return replace(
            source, corpus_by_split={**source.corpus_by_split, TRAIN: training}, left_out_reasons=left_out_reasons
        )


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
