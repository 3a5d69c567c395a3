"""Formats the reports on a text corpus: which files are read, which are left out and why, and what looks wrong.

A `Source` is one path of the job. It has a `Corpus` for each split, whose `files` map each file's name to its document
and token counts. `printable` makes file names safe to print.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict

from xbackend.data.indexed import open_tokens
from xbackend.data.sources import Corpus, Source
from xbackend.data.split_names import TRAIN
from xbackend.job.check_records import CorpusRecord
from xbackend.job.findings import printable

#: A list of more lines is cut short. `xb check --json` has all of it.
_MAX_LINES = 20
_MAX_NAMES_PER_LINE = 5
#: The fraction of tokens in repeated documents above which there is a warning. The limit is lower if `data.split`
#: holds samples out, since a copy of a training document may then end up in the validation or test set.
_TOLERATED_REPEATS = 0.1
_TOLERATED_REPEATS_WITH_SHARES = 0.01


def describe_source(source: Source) -> Iterator[str]:
    """Yield the lines that `xb check` and `xb prepare` print: each split's files, and then those left out."""
    for split, corpus in source.corpus_by_split.items():
        label = source.entry if split == TRAIN else f"{source.entry}, for {split}"
        for prefix in corpus.prefixes[:_MAX_LINES]:
            yield f"{label}: {len(open_tokens(prefix)):,} tokens in {prefix}.bin"
        yield from _describe_files(corpus)

    names_by_reason = _left_out_by_reason(source)
    if names_by_reason:
        yield f"{source.entry}, left out:"
    for reason in list(names_by_reason)[:_MAX_LINES]:
        names = _join_names(names_by_reason[reason], limit=_MAX_NAMES_PER_LINE)
        yield printable(f"  {names}: {reason}")
    if len(names_by_reason) > _MAX_LINES:
        yield "  and more, which `xb check --json` lists"


def _describe_files(corpus: Corpus) -> Iterator[str]:
    for name in list(corpus.files)[:_MAX_LINES]:
        counts = corpus.files[name]
        line = f"  {printable(name)} ({counts.format}): {counts.documents:,} documents, {counts.tokens:,} tokens"
        if counts.empty:
            line += f", {counts.empty:,} without text"
        if counts.held_out:
            line += f", {counts.held_out:,} left out as held-out documents"
        yield line

    file_count = len(corpus.files)
    if file_count > _MAX_LINES:
        yield f"  and {file_count - _MAX_LINES:,} more, which `xb check --json` lists"
    if file_count > 1:
        document_count = sum(counts.documents for counts in corpus.files.values())
        yield f"  {document_count:,} documents in {file_count:,} files"


def source_notes(source: Source) -> Iterator[str]:
    """Yield a short note on what the source holds out, and one on what it leaves out, if there is any."""
    for split, corpus in source.corpus_by_split.items():
        if split != TRAIN and source.job_key == "data.path":
            names = _join_names(list(corpus.files))
            yield printable(f"{source.entry}: holding out {names} as {split} data")

    if source.left_out:
        examples = [f"{names[0]} ({reason})" for reason, names in _left_out_by_reason(source).items()]
        yield printable(
            f"{source.entry}: leaving out {len(source.left_out):,} other file(s), such as "
            f"{', '.join(examples[:_MAX_NAMES_PER_LINE])}. `xb check` lists them"
        )


def source_warnings(source: Source, *, holds_out_shares: bool) -> Iterator[str]:
    """Yield the warnings about a source. `holds_out_shares` says whether `data.split` holds any samples out."""
    yield from source.warnings
    for corpus in source.corpus_by_split.values():
        yield from _reading_warnings(corpus)
        yield from _duplicate_warnings(corpus, holds_out_shares=holds_out_shares)


def _reading_warnings(corpus: Corpus) -> Iterator[str]:
    """Yield a warning for each sign that some of the files were not read as the user meant."""
    files = corpus.files.items()

    with_seams = [name for name, counts in files if counts.seams]
    if with_seams:
        yield (
            f"{_join_names(with_seams)}: a document is too long to tokenize whole, and the tokenizer looks so far "
            "around that some tokens at the cuts may differ from the whole document's. No text is lost"
        )

    tables = [name for name, counts in files if counts.looks_like_table]
    if tables:
        yield (
            f"{_join_names(tables)}: this looks like a table, and is read as one text with all its columns. "
            "To read one column, name the columns in a first row, and set data.text_key"
        )

    mostly_empty = [name for name, counts in files if counts.empty > counts.documents > 0]
    if mostly_empty:
        yield f"{_join_names(mostly_empty)}: most records have no text. Check data.text_key"

    empty = [name for name, counts in files if not counts.documents and not counts.held_out]
    if empty:
        yield f"{_join_names(empty)}: there is no text at all. Check that the download or export has finished"


def _duplicate_warnings(corpus: Corpus, *, holds_out_shares: bool) -> Iterator[str]:
    """Yield a warning if held-out documents were removed, and one if much of what remains is repeated."""
    held_out_count = sum(counts.held_out for counts in corpus.files.values())
    if held_out_count:
        names = _join_names([name for name, counts in corpus.files.items() if counts.held_out])
        yield f"{names}: leaving out {held_out_count:,} document(s) that are also held out for validation or test"

    token_count = sum(counts.tokens for counts in corpus.files.values())
    repeated_count = sum(counts.repeated_tokens for counts in corpus.files.values())
    tolerated_share = _TOLERATED_REPEATS_WITH_SHARES if holds_out_shares else _TOLERATED_REPEATS
    if repeated_count <= tolerated_share * token_count:
        return

    worst_file = max(corpus.files, key=lambda name: corpus.files[name].repeated_tokens)
    warning = (
        f"{repeated_count / token_count:.0%} of the tokens of {corpus.name} are in documents that repeat others, "
        f"most of all in {worst_file}. Each copy is trained on"
    )
    if holds_out_shares:
        warning += ", and data.split may hold out copies of training documents"
    yield f"{warning}. Remove the repeats unless they are meant"


def source_as_json(source: Source) -> CorpusRecord:
    """Return the source's entry under `corpora` in the output of `xb check --json`."""
    read = []
    for split, corpus in source.corpus_by_split.items():
        for name, counts in corpus.files.items():
            read.append({"file": name, "split": split, **asdict(counts)})
    left_out = [{"file": name, "reason": reason} for name, reason in source.left_out.items()]
    return {"key": source.job_key, "path": source.entry, "read": read, "left_out": left_out}


def _left_out_by_reason(source: Source) -> dict[str, list[str]]:
    names_by_reason = defaultdict(list)
    for name, reason in source.left_out.items():
        names_by_reason[reason].append(name)
    return names_by_reason


def _join_names(names: Sequence[str], *, limit: int = 1) -> str:
    """Return the first `limit` names, and how many more there are."""
    text = ", ".join(names[:limit])
    if len(names) > limit:
        text += f" and {len(names) - limit:,} more"
    return text
