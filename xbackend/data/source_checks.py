"""Warns about a tokenized text corpus that was probably not read as the user intended, or that repeats itself."""

from collections.abc import Callable

from xbackend.data.sources import Corpus, Source
from xbackend.data.summary import abbreviate_names
from xbackend.data.tokenizing import FileCounts

#: There is a warning if a larger fraction of the tokens is in repeated documents.
_MAX_REPEATED_FRACTION = 0.1
#: The limit is lower if `data.split` holds samples out, since a copy of a training document may then be evaluated on.
_MAX_REPEATED_FRACTION_WITH_SPLIT = 0.01


def check_source(source: Source, *, split_holds_out_samples: bool) -> list[str]:
    """Return the warnings about one path of the job: those from listing its files, and those from tokenizing them.

    `split_holds_out_samples` says whether `data.split` gives a share to validation or test.
    """
    warnings = list(source.warnings)
    for corpus in source.corpus_by_split.values():
        warnings += _check_files(corpus)
        warnings += check_duplicates(corpus, "document", split_holds_out_samples=split_holds_out_samples)
    return warnings


def check_duplicates(corpus: Corpus, noun: str, *, split_holds_out_samples: bool) -> list[str]:
    """Return the warnings about documents that are also held out, or repeated. `noun` is what to call a document."""
    held_out = _check_held_out_documents(corpus, noun)
    return held_out + _check_repeats(corpus, noun, split_holds_out_samples=split_holds_out_samples)


def _has_inexact_cuts(counts: FileCounts) -> bool:
    return counts.seams > 0


def _looks_like_table(counts: FileCounts) -> bool:
    return counts.looks_like_table


def _is_mostly_empty(counts: FileCounts) -> bool:
    return counts.documents > 0 and counts.empty > counts.documents


def _has_no_text(counts: FileCounts) -> bool:
    return counts.documents == 0 and counts.held_out == 0


#: The warning for the files that satisfy each predicate. It is printed after their names.
_FILE_WARNINGS: dict[Callable[[FileCounts], bool], str] = {
    _has_inexact_cuts: (
        "a document is too long to tokenize whole, and the tokenizer depends on so much context that some tokens at "
        "the cuts may differ from the whole document's. No text is lost"
    ),
    _looks_like_table: (
        "this looks like a table, and is read as one text with all its columns. "
        "To read one column, name the columns in a first row, and set data.text_key"
    ),
    _is_mostly_empty: "most records have no text. Check data.text_key",
    _has_no_text: "there is no text at all. Check that the download or export has finished",
}


def _check_files(corpus: Corpus) -> list[str]:
    """Return each of the `_FILE_WARNINGS` that applies to some file of the corpus."""
    warnings = []
    for applies_to, warning in _FILE_WARNINGS.items():
        names = [name for name, counts in corpus.counts_by_file.items() if applies_to(counts)]
        if names:
            warnings.append(f"{abbreviate_names(names)}: {warning}")
    return warnings


def _check_held_out_documents(corpus: Corpus, noun: str) -> list[str]:
    """Return a warning if documents were removed from the corpus because the validation or test data has them too."""
    count_by_name = {name: counts.held_out for name, counts in corpus.counts_by_file.items() if counts.held_out}
    if not count_by_name:
        return []
    names = abbreviate_names(list(count_by_name))
    count = sum(count_by_name.values())
    return [f"{names}: leaving out {count:,} {noun}(s) that are also held out for validation or test"]


def _check_repeats(corpus: Corpus, noun: str, *, split_holds_out_samples: bool) -> list[str]:
    """Return a warning if too many of the corpus's tokens are in documents that repeat other documents."""
    counts_by_file = corpus.counts_by_file
    token_count = sum(counts.tokens for counts in counts_by_file.values())
    repeated_count = sum(counts.repeated_tokens for counts in counts_by_file.values())
    max_fraction = _MAX_REPEATED_FRACTION_WITH_SPLIT if split_holds_out_samples else _MAX_REPEATED_FRACTION
    if repeated_count <= max_fraction * token_count:
        return []

    worst_file = max(counts_by_file, key=lambda name: counts_by_file[name].repeated_tokens)
    warning = (
        f"{repeated_count / token_count:.0%} of the tokens of {corpus.name} are in {noun}s that repeat others, "
        f"and {worst_file} has the most. Each copy is trained on"
    )
    if split_holds_out_samples:
        warning += f", and data.split may hold out copies of training {noun}s"
    return [f"{warning}. Remove the repeats unless they are intended"]
