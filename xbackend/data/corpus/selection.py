"""Resolves conflicts between a job's data paths, so that no file is both trained on and held out for evaluation.

Each entry of `data.path`, and `eval.path`, is first listed on its own. `select_files` then updates those listings.
"""

from collections.abc import Sequence
from pathlib import Path

from xbackend.data.corpus.containment import check_for_contained_files
from xbackend.data.corpus.corpus_file import CorpusFile, leave_out
from xbackend.data.corpus.file_names import strip_extensions
from xbackend.data.corpus.listing import Listing
from xbackend.data.split_names import SPLITS, TEST, TRAIN, VALIDATION, split_mentioned_in
from xbackend.errors import InputError
from xbackend.files.digests import file_digests

_HELD_OUT_BY_EVAL_PATH = "held out by eval.path"
_NAMED_FOR_TRAINING = "named for training by data.path"
_MAX_EXAMPLES = 3


def select_files(listings: Sequence[Listing], evaluation: Listing | None, shares: Sequence[float]) -> None:
    """Mark the files that the job must not use as left out.

    Validation or test data that the job states explicitly replaces the split of that kind found in `data.path`.

    Args:
        listings: One listing for each entry of `data.path`.
        evaluation: The listing of `eval.path`, or None if the job has none.
        shares: `data.split`, the relative sizes of the training, validation and test sets. The last two may be absent.

    Raises:
        InputError: If a file stays ambiguous, or an entry has nothing left to train on.
    """
    if evaluation:
        choose_validation_files(evaluation)
    _require_no_ambiguous_files(listings, evaluation)
    if evaluation:
        _leave_out_evaluation_files(listings, evaluation)
    _resolve_training_and_held_out_overlap(listings)

    share_by_split = dict(zip(SPLITS, shares, strict=False))
    job_has_validation = evaluation is not None or share_by_split.get(VALIDATION, 0) > 0
    job_has_test = share_by_split.get(TEST, 0) > 0
    for listing in listings:
        _require_training_files(listing)
        if len(listings) > 1:
            listing.warnings += _check_for_held_out_name(listing)
        if job_has_validation:
            reason = "a validation split, and the job names other validation data"
            leave_out(listing.files_of_split(VALIDATION), reason)
        if job_has_test:
            leave_out(listing.files_of_split(TEST), "a test split, and data.split gives other test data")

    held_out = _collect_held_out_files(listings)
    if evaluation:
        held_out += evaluation.included
    for listing in listings:
        listing.warnings += check_for_contained_files(listing.files_of_split(TRAIN), held_out)


def choose_validation_files(evaluation: Listing) -> None:
    """Assign the files of `eval.path` to the validation split.

    If `eval.path` is a whole data set with a training split of its own, only one of its splits is used: validation, or
    else test, or else training. The others are left out.
    """
    has_training_split = any(not file.is_training_by_default for file in evaluation.files_of_split(TRAIN))
    if not has_training_split:
        for file in evaluation.included:
            file.split = VALIDATION
        return

    present_splits = [split for split in (VALIDATION, TEST, TRAIN) if evaluation.files_of_split(split)]
    chosen_split = present_splits[0]
    for file in evaluation.included:
        if file.split == chosen_split:
            file.split = VALIDATION
        else:
            file.left_out_reason = f"not of the {chosen_split} split"


def find_copies(files: Sequence[CorpusFile], originals: Sequence[CorpusFile]) -> list[CorpusFile]:
    """Return those of `files` that have the same bytes as one of the `originals`. Empty files do not count."""
    if not originals:
        return []

    # Only files of equal size can be equal, so most are never read.
    common_sizes = {file.size for file in files} & {file.size for file in originals}
    common_sizes.discard(0)
    candidates = [file for file in files if file.size in common_sizes]
    original_paths = [file.path for file in originals if file.size in common_sizes]

    original_digests = set(file_digests(original_paths))
    candidate_digests = file_digests([file.path for file in candidates])
    return [file for file, digest in zip(candidates, candidate_digests, strict=True) if digest in original_digests]


def _require_no_ambiguous_files(listings: Sequence[Listing], evaluation: Listing | None) -> None:
    """Raise InputError for a file whose use is ambiguous, unless `eval.path` or another entry has the file too."""
    if not any(_find_ambiguous_files(listing) for listing in listings):
        return

    explicit_files = _collect_training_files(listings)
    if evaluation:
        explicit_files += evaluation.included
    explicit_paths = {file.path.resolve() for file in explicit_files}

    for listing in listings:
        unresolved = [file for file in _find_ambiguous_files(listing) if file.path.resolve() not in explicit_paths]
        if unresolved:
            raise _ambiguity_error(listing.entry, unresolved)


def _find_ambiguous_files(listing: Listing) -> list[CorpusFile]:
    return [file for file in listing.files if file.ambiguity]


def _ambiguity_error(entry: str, files: Sequence[CorpusFile]) -> InputError:
    """Return an error about the first ambiguous file, which also counts the files with the same ambiguity."""
    first = files[0]
    problem = f"data.path: in {entry}, {first.name} {first.ambiguity}."
    alike = [str(file.name) for file in files[1:] if file.ambiguity == first.ambiguity]
    if alike:
        problem += f" The same applies to {len(alike):,} more, such as {', '.join(alike[:_MAX_EXAMPLES])}."
    return InputError(
        f"{problem} Add such a file to data.path to train on it, name it in eval.path to hold it out, or move it away "
        "or give a glob that excludes it. If nothing here is held out, set data.named_splits = false, which trains "
        "on every file, including those named like test data."
    )


def _leave_out_evaluation_files(listings: Sequence[Listing], evaluation: Listing) -> None:
    """Leave out of `data.path` the files of `eval.path`, their copies, and their other formats."""
    files = _collect_included_files(listings)
    leave_out(find_copies(files, evaluation.included), _HELD_OUT_BY_EVAL_PATH)

    # `a.jsonl.gz` and `a.parquet` usually contain the same data as an `a.jsonl` in the same folder.
    held_out_stems = {_path_without_extensions(file) for file in evaluation.included}
    other_forms = [file for file in files if _path_without_extensions(file) in held_out_stems]
    leave_out(other_forms, _HELD_OUT_BY_EVAL_PATH)


def _path_without_extensions(file: CorpusFile) -> Path:
    return file.path.parent.resolve() / strip_extensions(file.path)


def _resolve_training_and_held_out_overlap(listings: Sequence[Listing]) -> None:
    """Resolve files with identical content of which one is for training and another is held out.

    The training copy is left out, unless `data.path` names it as a single file. Then the held-out copy is.
    """
    single_files = _collect_included_files([listing for listing in listings if listing.is_single_file])
    leave_out(find_copies(_collect_held_out_files(listings), single_files), _NAMED_FOR_TRAINING)

    # An ambiguous file that is still included at this point is also matched by a training glob in data.path.
    ambiguous = [file for file in _collect_held_out_files(listings) if file.ambiguity]
    leave_out(ambiguous, _NAMED_FOR_TRAINING)

    held_out_copies = find_copies(_collect_training_files(listings), _collect_held_out_files(listings))
    leave_out(held_out_copies, "the same as a held-out file")


def _collect_included_files(listings: Sequence[Listing]) -> list[CorpusFile]:
    files = []
    for listing in listings:
        files += listing.included
    return files


def _collect_training_files(listings: Sequence[Listing]) -> list[CorpusFile]:
    return [file for file in _collect_included_files(listings) if file.split == TRAIN]


def _collect_held_out_files(listings: Sequence[Listing]) -> list[CorpusFile]:
    return [file for file in _collect_included_files(listings) if file.split != TRAIN]


def _require_training_files(listing: Listing) -> None:
    """Raise InputError if an entry of `data.path` has no training files left."""
    if listing.files_of_split(TRAIN):
        return
    if any(file.left_out_reason == _HELD_OUT_BY_EVAL_PATH for file in listing.files):
        raise InputError(
            f"data.path: {listing.entry} has nothing to train on but what eval.path holds out. "
            "Give eval.path other files, or use data.split in its place."
        )
    example = (listing.included or listing.files)[0]
    raise InputError(
        f"data.path: {listing.entry} has only held-out data, such as {example.name}. "
        "Add its training split, or name the files that you do want to train on."
    )


def _check_for_held_out_name(listing: Listing) -> list[str]:
    """Return a warning if the entry is a single file, and so is trained on, but has a name like `test.jsonl`."""
    if listing.is_single_file and split_mentioned_in(listing.files[0].name.name) in (VALIDATION, TEST):
        return [f"data.path lists {listing.entry}, so it is trained on, in spite of its name"]
    return []
