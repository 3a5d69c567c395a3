"""Words what `xb check`, `xb prepare` and `xb train` say about a job's rows: their counts, and warnings with lines."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from xbackend.data.corpus.file_names import Format
from xbackend.data.source_checks import check_duplicates
from xbackend.data.split_names import TEST, TRAIN, VALIDATION
from xbackend.data.summary import abbreviate_names, describe_left_out_files
from xbackend.job.findings import replace_control_characters
from xbackend.job.idle_keys import changed_keys, warn_no_effect
from xbackend.job.schema import Job

from .counts import (
    CUT,
    DROPPED,
    EMPTY_ANSWER,
    EMPTY_QUESTION,
    LOST_REASONING,
    NO_LABELS,
    OMITTED_PREFIX,
    SAME_ANSWERS,
    SPECIAL_TOKEN_PREFIX,
    TURNS_AS_TEXT,
    RowCounts,
)
from .data import RowData, find_share
from .sources import RowSource, list_all_counts
from .values import quote

#: Longer lists are cut. `xb check --json` has more.
_MAX_FILES = 20
_MAX_FILES_IN_WARNING = 3
_MAX_LINES_IN_WARNING = 10
_MAX_UNREAD_NAMES = 8

#: What a file's line in the summary says after the number of rows with each event.
_SUMMARY_BY_EVENT = {
    CUT: "cut",
    DROPPED: "dropped as too long",
    EMPTY_ANSWER: "dropped for an empty answer",
    NO_LABELS: "dropped for having no label",
}
_WARNING_BY_EVENT = {
    DROPPED: (
        "{rows:,} row(s) are dropped, because data.seq_len = {seq_len} cuts off all of an answer: {where}. "
        "The longest row needs {longest}"
    ),
    CUT: (
        "{rows:,} row(s) are cut to data.seq_len = {seq_len}, and lose part of their answers: {where}. "
        "The longest row needs {longest}"
    ),
    EMPTY_ANSWER: "{rows:,} row(s) are dropped, because an answer is empty: {where}",
    EMPTY_QUESTION: "{rows:,} row(s) have an empty user turn, which is left as it is: {where}",
    TURNS_AS_TEXT: (
        "in {rows:,} row(s), text that looks like turns in JSON is read as text, because most of its column is plain "
        "text: {where}. If it stands for turns, move those rows to a file of their own"
    ),
    NO_LABELS: "{rows:,} row(s) are dropped, because none of their answers is to be learned: {where}",
    SAME_ANSWERS: (
        "in {rows:,} pair(s), the chosen and the rejected answer have the same tokens within data.seq_len, and so "
        "teach no preference: {where}"
    ),
    LOST_REASONING: (
        "{turns:,} turn(s) lose their reasoning, which the chat template leaves out, in {rows:,} row(s): {where}. "
        "To learn it, write a row that ends with each such turn. If the template never writes reasoning, set "
        'data.chat_template to one that does, such as "chatml"'
    ),
}


def describe_sources(sources: Sequence[RowSource]) -> list[str]:
    """Return a line for each split of each path, and below it a line for each file. For example:

    chats: 9 rows, 412 tokens, 130 labels
      train.jsonl (JSON): 10 rows read, 9 kept, 412 tokens, 130 labels, 2 cut, 1 dropped as too long
    """
    lines = []
    for source in sources:
        for split in source.rows_by_split:
            lines += _describe_split(source, split)
        lines += describe_left_out_files(source.report)
    return [replace_control_characters(line) for line in lines]


def describe_unread_columns(source: RowSource) -> list[str]:
    """Return a note that names the path's columns that are not read, if it has any. One may be a system prompt."""
    names = _format_unread_names(list_all_counts([source]))
    if not names:
        return []
    text = f"{source.report.entry} has columns or keys that are not read: {names}. data.columns can give one a meaning"
    return [replace_control_characters(text)]


def describe_samples(data: RowData, job: Job, noun: str) -> str:
    """Return the line with the number of samples in each set. `noun` is what one row holds, such as "conversation"."""
    sample_count = len(data.splits(job).train)
    training = f"{sample_count:,} training"
    if data.packs:
        row_count = 0
        token_count = 0
        for source in data.training_sources:
            stored = source.rows_by_split[TRAIN]
            for records in stored.read_records(stop=find_share(stored, job, TRAIN).stop):
                row_count += len(records)
                token_count += int((records["first_length"] - 1).sum())
        fill = token_count / (sample_count * job.data.seq_len)
        training += f" (packs of {row_count:,} {noun}s, {fill:.0%} full)"

    validation_count = len(data.open_held_out(job, VALIDATION) or ())
    test_count = len(data.open_held_out(job, TEST) or ())
    return (
        f"Samples of up to {job.data.seq_len} tokens: {training}, {validation_count:,} validation, {test_count:,} test"
    )


def find_row_warnings(sources: Sequence[RowSource], job: Job) -> list[str]:
    """Return the warnings about the files, about rows that are cut, dropped or repeated, and about idle keys."""
    split_holds_out_samples = any(job.data.split[1:])
    warnings = []
    for source in sources:
        warnings += source.report.warnings
        for split, corpus in source.report.corpus_by_split.items():
            warnings += _warn_of_events(source.list_counts(split), job.data.seq_len)
            warnings += check_duplicates(corpus, "row", split_holds_out_samples=split_holds_out_samples)

    has_validation_files = any(VALIDATION in source.rows_by_split for source in sources)
    if not has_validation_files and not any(job.data.split[1:2]):
        keys = changed_keys(job, "eval", ("every_steps", "every_epochs", "at_start"))
        warnings += warn_no_effect(keys, "data.split leaves nothing for validation, and there is no eval.path")
    return [replace_control_characters(warning) for warning in warnings]


def explain_lack_of_rows(source: RowSource, split: str, seq_len: int) -> str:
    """Return the error message for a path that has no row left in the split."""
    counts_by_file = source.list_counts(split)
    start = f"{source.report.job_key}: {source.report.entry}"
    if not any(counts.rows for counts in counts_by_file.values()):
        return f"{start} has no rows. Check that the download or export has finished."
    reasons = ". ".join(_warn_of_events(counts_by_file, seq_len))
    return replace_control_characters(f"{start} has no row left. {reasons}.")


def _describe_split(source: RowSource, split: str) -> list[str]:
    counts_by_file = source.list_counts(split)
    all_counts = counts_by_file.values()
    label = source.report.entry
    if split != TRAIN:
        label += f", for {split}"
    rows = sum(counts.documents for counts in all_counts)
    tokens = sum(counts.tokens for counts in all_counts)
    labels = sum(counts.labels for counts in all_counts)

    lines = [f"{label}: {rows:,} rows, {tokens:,} tokens, {labels:,} labels"]
    lines += [_describe_file(name, counts) for name, counts in list(counts_by_file.items())[:_MAX_FILES]]
    if len(counts_by_file) > _MAX_FILES:
        lines.append(f"  and {len(counts_by_file) - _MAX_FILES:,} more, which `xb check --json` lists")

    unread_names = _format_unread_names(all_counts)
    if unread_names:
        lines.append(f"  not read: {unread_names}")
    return lines


def _format_unread_names(all_counts: Iterable[RowCounts]) -> str:
    """Return the names of the columns and keys that are not read, such as `'id', 'source'`, or else no text."""
    names = dict.fromkeys(quote(name) for counts in all_counts for name in counts.unread)
    return abbreviate_names(list(names), limit=_MAX_UNREAD_NAMES)


def _describe_file(name: str, counts: RowCounts) -> str:
    line = f"  {name} ({counts.format}): {counts.rows:,} rows read, {counts.documents:,} kept"
    line += f", {counts.tokens:,} tokens, {counts.labels:,} labels"
    for event, summary in _SUMMARY_BY_EVENT.items():
        if event in counts.events:
            line += f", {counts.events[event].rows:,} {summary}"
    if counts.held_out:
        line += f", {counts.held_out:,} left out as held-out rows"
    return line


def _warn_of_events(counts_by_file: Mapping[str, RowCounts], seq_len: int) -> Iterator[str]:
    """Yield one warning for each thing that has happened to some rows of the files."""
    all_counts = counts_by_file.values()
    for event in dict.fromkeys(event for counts in all_counts for event in counts.events):
        rows = sum(counts.events[event].rows for counts in all_counts if event in counts.events)
        where = _format_lines(counts_by_file, event)
        if event.startswith(OMITTED_PREFIX):
            omitted = event.removeprefix(OMITTED_PREFIX)
            yield f"the chat template leaves out {omitted} in {rows:,} row(s): {where}"
            continue
        if event.startswith(SPECIAL_TOKEN_PREFIX):
            token = event.removeprefix(SPECIAL_TOKEN_PREFIX)
            yield (
                f"in {rows:,} row(s), a message's own text has {token}, which the model cannot tell from the chat "
                f"template's: {where}. The template writes every header and end token, so remove it"
            )
            continue
        yield _WARNING_BY_EVENT[event].format(
            rows=rows,
            where=where,
            seq_len=seq_len,
            longest=max(counts.longest for counts in all_counts),
            turns=sum(counts.turns_without_reasoning for counts in all_counts),
        )

    empty_files = [name for name, counts in counts_by_file.items() if counts.rows == 0]
    if empty_files:
        yield f"{abbreviate_names(empty_files)}: there are no rows. Check that the download or export has finished"


def _format_lines(counts_by_file: Mapping[str, RowCounts], event: str) -> str:
    """Return where the event has happened, such as `a.jsonl, lines 3, 8; b.parquet, row 2`."""
    places = []
    for name, counts in counts_by_file.items():
        if event not in counts.events:
            continue
        rows = counts.events[event].rows
        lines = counts.events[event].lines[:_MAX_LINES_IN_WARNING]
        unit = "row" if counts.format in (Format.PARQUET, Format.ARROW) else "line"
        if rows > 1:
            unit += "s"
        place = f"{name}, {unit} {', '.join(map(str, lines))}"
        if rows > len(lines):
            place += f" and {rows - len(lines):,} more"
        places.append(place)

    text = "; ".join(places[:_MAX_FILES_IN_WARNING])
    if len(places) > _MAX_FILES_IN_WARNING:
        text += f"; and {len(places) - _MAX_FILES_IN_WARNING:,} more file(s)"
    return text
