"""Which of the listed files a job trains on, validates on and tests on. No file is in two of those parts."""

from collections.abc import Sequence
from pathlib import Path

from xbackend.data.corpus.formats import bare_name
from xbackend.data.corpus.listing import Listing
from xbackend.data.corpus.walk import Found, total_size
from xbackend.data.split_names import TEST, TRAIN, VALIDATION, split_named
from xbackend.errors import InputError
from xbackend.files.digests import file_digests

_HELD_OUT_BY_JOB = "held out by eval.path"


def select_files(listings: Sequence[Listing], evaluation: Listing | None, shares: Sequence[float]) -> None:
    """Leaves out the files that the job does not use. `evaluation` is of `eval.path`, and `shares` is `data.split`."""
    if evaluation:
        keep_validation(evaluation)
    _require_no_doubt(listings, evaluation)
    if evaluation:
        everything = [file for listing in listings for file in listing.read]
        for file in copies_among(everything, evaluation.read):
            file.left_out = _HELD_OUT_BY_JOB
        # `a.jsonl.gz` and `a.parquet` are, as a rule, other forms of the `a.jsonl` beside them.
        namesakes = {_without_endings(file) for file in evaluation.read}
        for file in everything:
            if _without_endings(file) in namesakes:
                file.left_out = _HELD_OUT_BY_JOB

    # A file that the job names by itself is trained on, also where another entry's folder would hold it out.
    named = [file for listing in listings if listing.is_one_file for file in listing.read]
    for file in copies_among(_held_out(listings), named):
        file.left_out = "named for training by data.path"
    for file in _held_out(listings):
        if file.doubt:  # Since it was not refused, a glob of data.path has it for training.
            file.left_out = "named for training by data.path"
    training = [file for listing in listings for file in listing.of_split(TRAIN)]
    for file in copies_among(training, _held_out(listings)):
        file.left_out = "the same as a held-out file"

    for listing in listings:
        if not listing.of_split(TRAIN):
            raise InputError(_nothing_to_train_on(listing))
        if len(listings) > 1 and listing.is_one_file and split_named(listing.files[0].name.name) in (VALIDATION, TEST):
            listing.warnings.append(f"data.path lists {listing.entry}, so it is trained on, in spite of its name")
        if evaluation or any(shares[1:2]):
            for file in listing.of_split(VALIDATION):
                file.left_out = "a validation split, and the job names other validation data"
        if any(shares[2:]):
            for file in listing.of_split(TEST):
                file.left_out = "a test split, and data.split gives other test data"


def _require_no_doubt(listings: Sequence[Listing], evaluation: Listing | None) -> None:
    """A doubt is settled where eval.path or another entry of data.path has the file."""
    named = [file for listing in listings for file in listing.of_split(TRAIN)]
    if evaluation:
        named += evaluation.read
    if not any(file.doubt for listing in listings for file in listing.files):
        return
    settled = {file.path.resolve() for file in named}
    for listing in listings:
        doubtful = [file for file in listing.files if file.doubt and file.path.resolve() not in settled]
        if not doubtful:
            continue
        others = [str(file.name) for file in doubtful[1:] if file.doubt == doubtful[0].doubt]
        more = f" So it is with {len(others):,} more, such as {', '.join(others[:3])}." if others else ""
        raise InputError(
            f"data.path: in {listing.entry}, {doubtful[0].name} {doubtful[0].doubt}.{more} "
            "To train on every file whatever its name, set data.named_splits = false. Otherwise add such a file to "
            "data.path to train on it, name it in eval.path to hold it out, or give a glob that passes it over."
        )


def _without_endings(file: Found) -> Path:
    return file.path.parent.resolve() / bare_name(file.path)


def _held_out(listings: Sequence[Listing]) -> list[Found]:
    return [file for listing in listings for file in listing.read if file.split != TRAIN]


def keep_validation(evaluation: Listing) -> None:
    """Of a data set that has a training split, `eval.path` means the validation split, or else the test split."""
    if all(file.is_unlabelled for file in evaluation.of_split(TRAIN)):
        for file in evaluation.read:
            file.split = VALIDATION
        return
    chosen = next(split for split in (VALIDATION, TEST, TRAIN) if evaluation.of_split(split))
    for file in evaluation.read:
        if file.split == chosen:
            file.split = VALIDATION
        else:
            file.left_out = f"not of the {chosen} split"


def copies_among(files: Sequence[Found], others: Sequence[Found]) -> list[Found]:
    """The `files` that are one of the `others`, by whatever link, or a copy of one."""
    if not others:
        return []
    common_sizes = ({_size(file) for file in files} & {_size(file) for file in others}) - {0}
    suspects = [file for file in files if _size(file) in common_sizes]
    digests = set(file_digests([file.path for file in others if _size(file) in common_sizes]))
    own_digests = file_digests([file.path for file in suspects])
    return [file for file, digest in zip(suspects, own_digests, strict=True) if digest in digests]


def _size(file: Found) -> int:
    return total_size([file])


def _nothing_to_train_on(listing: Listing) -> str:
    if any(file.left_out == _HELD_OUT_BY_JOB for file in listing.files):
        return (
            f"data.path: {listing.entry} has nothing to train on but what eval.path holds out. "
            "Give eval.path other files, or use data.split in its place."
        )
    example = (listing.read or listing.files)[0]
    return (
        f"data.path: {listing.entry} has only held-out data, such as {example.name}. "
        "Add its training split, or name the files that you do want to train on."
    )
