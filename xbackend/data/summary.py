"""Telling the user which files of a corpus are read, and which are left out and why."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict

from xbackend.data.indexed import open_tokens
from xbackend.data.sources import Corpus, Source
from xbackend.data.split_names import TRAIN
from xbackend.job.findings import printable

#: A longer list is cut short. `--json` has all of it.
_LISTED = 20
_NAMED = 5
#: A larger share of repeated tokens is warned of. Repeats matter sooner where `data.split` may hold a copy out.
_TOLERATED_REPEATS = 0.1
_TOLERATED_REPEATS_WITH_SHARES = 0.01


def describe_source(source: Source) -> Iterator[str]:
    for split, corpus in source.corpora.items():
        label = source.entry if split == TRAIN else f"{source.entry}, for {split}"
        for prefix in corpus.prefixes[:_LISTED]:
            yield f"{label}: {len(open_tokens(prefix)):,} tokens in {prefix}.bin"
        yield from _describe_files(corpus)
    groups = _by_reason(source)
    if groups:
        yield f"{source.entry}, left out:"
    for reason, names in list(groups.items())[:_LISTED]:
        yield printable(f"  {_some(names, _NAMED)}: {reason}")
    if len(groups) > _LISTED:
        yield "  and more, which `xb check --json` lists"


def _describe_files(corpus: Corpus) -> Iterator[str]:
    for name, counts in list(corpus.files.items())[:_LISTED]:
        line = f"  {printable(name)} ({counts.format}): {counts.documents:,} documents, {counts.tokens:,} tokens"
        if counts.empty:
            line += f", {counts.empty:,} without text"
        if counts.held_out:
            line += f", {counts.held_out:,} left out as held-out documents"
        yield line
    if len(corpus.files) > _LISTED:
        yield f"  and {len(corpus.files) - _LISTED:,} more, which `xb check --json` lists"
    if len(corpus.files) > 1:
        documents = sum(counts.documents for counts in corpus.files.values())
        yield f"  {documents:,} documents in {len(corpus.files):,} files"


def source_in_short(source: Source) -> Iterator[str]:
    """Nothing, where all of its files are trained on."""
    for split, corpus in source.corpora.items():
        if split != TRAIN and source.key == "data.path":
            yield printable(f"{source.entry}: holding out {_some(list(corpus.files), 1)} as {split} data")
    if source.left_out:
        examples = [f"{names[0]} ({reason})" for reason, names in _by_reason(source).items()]
        yield printable(
            f"{source.entry}: leaving out {len(source.left_out):,} other file(s), such as "
            f"{', '.join(examples[:_NAMED])}. `xb check` lists them"
        )


def source_warnings(source: Source, *, holds_out_shares: bool) -> Iterator[str]:
    yield from source.warnings
    for corpus in source.corpora.values():
        seamed = [name for name, counts in corpus.files.items() if counts.seams]
        if seamed:
            yield (
                f"{_some(seamed, 1)}: a document is too long to tokenize whole, and the tokenizer looks so far around "
                "that some tokens at the cuts may differ from the whole document's. No text is lost"
            )
        tables = [name for name, counts in corpus.files.items() if counts.looks_like_table]
        if tables:
            yield (
                f"{_some(tables, 1)}: this looks like a table, and is read as one text with all its columns. "
                "To read one column, name the columns in a first row, and set data.text_key"
            )
        yield from _duplicate_warnings(corpus, holds_out_shares=holds_out_shares)
        hollow = [name for name, counts in corpus.files.items() if counts.empty > counts.documents > 0]
        if hollow:
            yield f"{_some(hollow, 1)}: most records have no text. Check data.text_key"
        empty = [name for name, counts in corpus.files.items() if not counts.documents and not counts.held_out]
        if empty:
            yield f"{_some(empty, 1)}: there is no text at all. Check that the download or export has finished"


def _duplicate_warnings(corpus: Corpus, *, holds_out_shares: bool) -> Iterator[str]:
    held_out = sum(counts.held_out for counts in corpus.files.values())
    if held_out:
        names = [name for name, counts in corpus.files.items() if counts.held_out]
        yield f"{_some(names, 1)}: leaving out {held_out:,} document(s) that are also held out for validation or test"

    tokens = sum(counts.tokens for counts in corpus.files.values())
    repeated_tokens = sum(counts.repeated_tokens for counts in corpus.files.values())
    tolerated = _TOLERATED_REPEATS_WITH_SHARES if holds_out_shares else _TOLERATED_REPEATS
    if repeated_tokens > tolerated * tokens:
        worst = max(corpus.files, key=lambda name: corpus.files[name].repeated_tokens)
        warning = (
            f"{repeated_tokens / tokens:.0%} of the tokens of {corpus.name} are in documents that repeat others, "
            f"most of all in {worst}. Each copy is trained on"
        )
        if holds_out_shares:
            warning += ", and data.split may hold out copies of training documents"
        yield f"{warning}. Remove the repeats unless they are meant"


def source_as_json(source: Source) -> dict[str, object]:
    read = [
        {"file": name, "split": split, **asdict(counts)}
        for split, corpus in source.corpora.items()
        for name, counts in corpus.files.items()
    ]
    left_out = [{"file": name, "reason": reason} for name, reason in source.left_out.items()]
    return {"key": source.key, "path": source.entry, "read": read, "left_out": left_out}


def _by_reason(source: Source) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for name, reason in source.left_out.items():
        groups[reason].append(name)
    return groups


def _some(names: list[str], count: int) -> str:
    listed = ", ".join(names[:count])
    if len(names) > count:
        listed += f" and {len(names) - count:,} more"
    return listed
