"""Formats the reports that say which files of a text corpus are read, and which are left out and why."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict

from xbackend.data.indexed import open_tokens
from xbackend.data.sources import Corpus, Source
from xbackend.data.split_names import TRAIN
from xbackend.data.tokenizing import FileCounts
from xbackend.job.check_records import CorpusRecord
from xbackend.job.findings import replace_control_characters

#: Longer lists are truncated. `xb check --json` prints them in full.
_MAX_LINES = 20
_MAX_NAMES_PER_LINE = 5


def describe_source(source: Source) -> list[str]:
    """Return the lines that `xb check` and `xb prepare` print about one path of the job. For example:

    corpus: 17 tokens in cache/tokens/3f2a.bin
      train.jsonl (JSON): 3 documents, 17 tokens
    corpus, left out:
      README.md: a card or licence
    """
    lines = []
    for split, corpus in source.corpus_by_split.items():
        label = source.entry
        if split != TRAIN:
            label += f", for {split}"
        for prefix in corpus.prefixes[:_MAX_LINES]:
            token_count = len(open_tokens(prefix))
            lines.append(f"{label}: {token_count:,} tokens in {prefix}.bin")
        lines += _describe_files(corpus)
    return lines + describe_left_out_files(source)


def _describe_files(corpus: Corpus) -> list[str]:
    """Return a line for each data file of the corpus, and a line with the total if there are several."""
    names = list(corpus.counts_by_file)
    lines = [_describe_file(name, corpus.counts_by_file[name]) for name in names[:_MAX_LINES]]
    if len(names) > _MAX_LINES:
        lines.append(f"  and {len(names) - _MAX_LINES:,} more, which `xb check --json` lists")
    if len(names) > 1:
        document_count = sum(counts.documents for counts in corpus.counts_by_file.values())
        lines.append(f"  {document_count:,} documents in {len(names):,} files")
    return lines


def _describe_file(name: str, counts: FileCounts) -> str:
    shown_name = replace_control_characters(name)
    line = f"  {shown_name} ({counts.format}): {counts.documents:,} documents, {counts.tokens:,} tokens"
    if counts.empty:
        line += f", {counts.empty:,} without text"
    if counts.held_out:
        line += f", {counts.held_out:,} left out as held-out documents"
    return line


def describe_left_out_files(source: Source) -> list[str]:
    """Return a heading and one line per reason, or no lines if no file is left out."""
    names_by_reason = _group_left_out_by_reason(source)
    if not names_by_reason:
        return []

    reasons = list(names_by_reason)
    lines = [f"{source.entry}, left out:"]
    for reason in reasons[:_MAX_LINES]:
        names = abbreviate_names(names_by_reason[reason], limit=_MAX_NAMES_PER_LINE)
        lines.append(replace_control_characters(f"  {names}: {reason}"))
    if len(reasons) > _MAX_LINES:
        lines.append("  and more, which `xb check --json` lists")
    return lines


def describe_untrained_files(source: Source) -> list[str]:
    """Return the short notes that a run prints about the files that it holds out or leaves out."""
    notes = []
    # The files of `eval.path` get no note, since the user asked for them to be held out.
    if source.job_key == "data.path":
        for split, corpus in source.corpus_by_split.items():
            if split != TRAIN:
                names = abbreviate_names(list(corpus.counts_by_file))
                notes.append(f"{source.entry}: holding out {names} as {split} data")

    if source.left_out_reasons:
        names_by_reason = _group_left_out_by_reason(source)
        examples = [f"{files[0]} ({reason})" for reason, files in names_by_reason.items()]
        shown_examples = ", ".join(examples[:_MAX_NAMES_PER_LINE])
        notes.append(
            f"{source.entry}: leaving out {len(source.left_out_reasons):,} other file(s), such as {shown_examples}. "
            "`xb check` lists them"
        )
    # File names may contain control characters, which `replace_control_characters` escapes.
    return [replace_control_characters(text) for text in notes]


def source_as_json(source: Source) -> CorpusRecord:
    """Return the source's entry under `corpora` in the output of `xb check --json`."""
    read = []
    for split, corpus in source.corpus_by_split.items():
        for name, counts in corpus.counts_by_file.items():
            read.append({"file": name, "split": split, **asdict(counts)})
    left_out = [{"file": name, "reason": reason} for name, reason in source.left_out_reasons.items()]
    return {"key": source.job_key, "path": source.entry, "read": read, "left_out": left_out}


def abbreviate_names(names: Sequence[str], *, limit: int = 1) -> str:
    """Join the first `limit` names, and count the rest: `a.txt, b.txt and 3 more`."""
    text = ", ".join(names[:limit])
    if len(names) > limit:
        text += f" and {len(names) - limit:,} more"
    return text


def _group_left_out_by_reason(source: Source) -> dict[str, list[str]]:
    names_by_reason = defaultdict(list)
    for name, reason in source.left_out_reasons.items():
        names_by_reason[reason].append(name)
    return names_by_reason
