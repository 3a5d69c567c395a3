"""Lists the files of one entry of `data.path` or `eval.path`, and decides how each file is used.

The result is a `Listing`, in which each file has either a `split` or a `left_out_reason` that `xb check` shows.
"""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath

from xbackend.data.corpus import archives, downloads, metadata_files, side_files, split_lists, tool_folders
from xbackend.data.corpus.corpus_file import (
    CorpusFile,
    format_file_names,
    included_files,
    leave_out,
    leave_out_each,
    total_size,
    train_by_default,
)
from xbackend.data.corpus.credential_files import is_credential_file
from xbackend.data.corpus.declared_splits import apply_declarations
from xbackend.data.corpus.documents import Reader
from xbackend.data.corpus.file_lists import read_file_list
from xbackend.data.corpus.file_names import TOKEN_EXTENSIONS, describe_side_file
from xbackend.data.corpus.non_prose import find_non_prose
from xbackend.data.corpus.placeholders import parse_placeholder_name, require_downloaded
from xbackend.data.corpus.splits import assign_splits_by_name
from xbackend.data.corpus.unknown_formats import find_files_of_unknown_format
from xbackend.data.corpus.versions import find_originals_of_copies, require_one_version
from xbackend.data.corpus.walk import is_glob, list_files_matching, list_files_under, parts_from_first_wildcard
from xbackend.data.indexed import token_files
from xbackend.data.split_names import TRAIN, split_mentioned_in
from xbackend.errors import InputError

_MAX_EXAMPLES = 3


@dataclass
class Listing:
    """The files of one entry of `data.path`, or of `eval.path`."""

    #: `data.path` or `eval.path`.
    job_key: str
    #: The path, as written in the job.
    entry: str
    files: list[CorpusFile]
    #: Whether the entry names a single file, which is then read whatever it is called.
    is_single_file: bool = False
    warnings: list[str] = field(default_factory=list)

    @property
    def included(self) -> list[CorpusFile]:
        """The files that have not been left out so far."""
        return included_files(self.files)

    @property
    def has_token_files(self) -> bool:
        """Whether any included file belongs to a pre-tokenized Megatron `.bin`/`.idx` pair."""
        return any(file.is_token_file for file in self.included)

    def files_of_split(self, split: str) -> list[CorpusFile]:
        return [file for file in self.included if file.split == split]

    def keep_only_token_files(self) -> None:
        """List each .bin/.idx pair once and leave out all else.

        A pair is listed as its .bin even if that is missing, so that opening the pair fails.
        """
        for file in self.included:
            if file.is_token_file:
                file.path = file.path.with_suffix(".bin")
                file.name = file.name.with_suffix(".bin")
            else:
                file.left_out_reason = "beside token files"
        file_by_path = {file.path: file for file in self.files}
        self.files = sorted(file_by_path.values(), key=lambda file: file.path.with_suffix(""))

    def leave_out_files_reached_twice(self) -> None:
        """Leave out duplicate paths that arise from symlinks to a folder. A held-out path is kept in preference."""
        first_by_location: dict[Path, CorpusFile] = {}
        held_out_first = sorted(self.included, key=lambda file: file.split == TRAIN)
        for file in held_out_first:
            location = file.path.parent.resolve() / file.path.name
            first = first_by_location.setdefault(location, file)
            if first is not file:
                file.left_out_reason = f"the same file as {first.name}"

    def leave_out_training_copies(self) -> None:
        """Leave out each training file that is a byte-identical copy of another."""
        # Token files often have equal sizes, and are too large to hash at every launch.
        text_files = [file for file in self.files_of_split(TRAIN) if file.path.suffix != ".bin"]
        for copy, original in find_originals_of_copies(text_files).items():
            copy.left_out_reason = f"a copy of {original.name}"


@dataclass(frozen=True)
class Lister:
    """Lists the entries of one job, and decides what each of their files is for."""

    reader: Reader
    #: The folder against which relative paths are resolved.
    root: Path
    cache: Path
    #: The resolved folders of our own cache and output, which may lie inside a corpus.
    skipped_folders: set[Path]

    def list_entry(self, job_key: str, entry: str) -> Listing:
        """List one path of the job, which is tried as a token file prefix, a folder, a file and a glob, in that order.

        Args:
            job_key: The job key that the path came from, `data.path` or `eval.path`.
            entry: The path as written in the job.
        """
        expanded = os.path.expanduser(entry)
        path = self.root / expanded
        pair = token_files(path)
        if any(os.path.lexists(file) for file in pair):
            return self._list_file(job_key, entry, pair.tokens)
        if os.path.isdir(path):
            return self.list_folder(job_key, entry, downloads.resolve_hub_snapshot(path))
        if os.path.lexists(path):
            return self._list_file(job_key, entry, path)
        if is_glob(expanded):
            return self._list_glob(job_key, entry, expanded)
        raise InputError(
            f"{job_key}: there is no {path}, nor a .bin/.idx pair of that name. "
            "Paths start at the job file, or a script's working folder."
        )

    def list_folder(self, job_key: str, entry: str, folder: Path) -> Listing:
        """List a folder. Splits declared by a data set card or `save_to_disk` take priority over file names."""
        files = list_files_under(folder, self.skipped_folders)
        downloads.require_finished_hub_download(folder)
        listing = Listing(job_key, entry, files, warnings=apply_declarations(files))
        has_declared_splits = any(file.split for file in files)
        self._classify_files(listing)

        if job_key == "data.path" and not has_declared_splits:
            require_one_version(entry, listing.files_of_split(TRAIN))
        listing.warnings += downloads.check_for_missing_shards(entry, listing.included)
        return listing

    def _list_file(self, job_key: str, entry: str, path: Path) -> Listing:
        """List an entry that names one file.

        A zip archive is listed like a folder, and a text file of paths stands for those paths. Any other file is used
        whatever its name suggests.
        """
        if path.suffix in TOKEN_EXTENSIONS:
            path = path.with_suffix(".bin")
        file = CorpusFile(path, PurePath(path.name))

        if path.suffix.lower() == ".zip":
            members = archives.unpack_zip(file, self.cache)
            listing = Listing(job_key, entry, members, warnings=apply_declarations(members))
            self._classify_files(listing)
            return listing

        downloads.require_finished_files([file])
        listed_files = self.read_file_list(file)
        if listed_files:
            return Listing(job_key, entry, listed_files)

        file.split = TRAIN
        return Listing(job_key, entry, [file], is_single_file=True)

    def read_file_list(self, file: CorpusFile) -> list[CorpusFile]:
        """Return the files that `file` lists, one path per line, or an empty list if it is an ordinary data file."""
        return read_file_list(file, self.reader.encoding)

    def _list_glob(self, job_key: str, entry: str, pattern: str) -> Listing:
        """List the files that match a glob. A literal extension, as in `*.log`, makes such files count as data."""
        files = list_files_matching(pattern, self.root, self.skipped_folders)
        if not files:
            raise InputError(f"{job_key}: no file matches {self.root / pattern}. Paths start at the job file.")

        listing = Listing(job_key, entry, files)
        extension = PurePath(pattern).suffix
        has_literal_extension = bool(extension) and not is_glob(extension)
        self._classify_files(listing, any_extension_is_data=has_literal_extension)

        # A pattern such as `test-*.parquet` asks for those files to be trained on, as naming one file does.
        wildcard_parts = " ".join(parts_from_first_wildcard(pattern))
        split_in_pattern = split_mentioned_in(re.sub(r"[*?]", " ", wildcard_parts))
        if all(file.split == split_in_pattern for file in listing.included):
            for file in listing.included:
                file.split = TRAIN
                file.ambiguity = None
        return listing

    def _classify_files(self, listing: Listing, *, any_extension_is_data: bool = False) -> None:
        """Give each file of the listing a split, or leave it out. Raises InputError if no data is left.

        `any_extension_is_data` turns off the rule that leaves out files with unknown extensions.
        """
        leave_out_each(tool_folders.find_installed_packages(listing.files))
        listing.files = self._expand_archives(listing.files)
        _leave_out_by_path(listing, any_extension_is_data=any_extension_is_data)

        unread_files: list[CorpusFile] = []
        listed_splits = split_lists.ListedSplits()
        if listing.has_token_files:
            listing.keep_only_token_files()
        else:
            # Split lists are searched among these too, since a list may be in a format such as YAML.
            files_of_any_format = listing.included
            if not any_extension_is_data:
                unread_files = find_files_of_unknown_format(files_of_any_format, self.reader)
                leave_out(unread_files, "not a format that is read")
            listed_splits = split_lists.read_split_lists(files_of_any_format, listing.included, self.reader)
            leave_out(listed_splits.list_files, "a list of the corpus's files")
            unread_files = [file for file in unread_files if file not in listed_splits.list_files]
            self._leave_out_by_content(listing)

        if not listing.included:
            raise _no_data_error(listing)
        self._assign_splits(listing, listed_splits)
        listing.leave_out_files_reached_twice()
        listing.leave_out_training_copies()
        listing.warnings += _check_for_unread_majority(listing, unread_files)

    def _expand_archives(self, files: Sequence[CorpusFile]) -> list[CorpusFile]:
        """Return `files` with each zip archive replaced by its members, and leave out archives that are not needed.

        An archive of any other format stays included, so that reading it raises an error.
        """
        expanded: list[CorpusFile] = []
        for file in files:
            if file.is_included and archives.is_data_archive(file):
                file.left_out_reason = archives.find_reason_to_skip(file.path)
                if file.is_included and file.path.suffix.lower() == ".zip":
                    expanded += archives.unpack_zip(file, self.cache)
                    continue
            expanded.append(file)
        return expanded

    def _leave_out_by_content(self, listing: Listing) -> None:
        """Leave out secrets, notes, metadata and labels. Each rule sees only the files that earlier rules have kept."""
        reader = self.reader
        secrets = [file for file in listing.included if is_credential_file(file, reader.encoding)]
        leave_out(secrets, "it holds a secret")
        leave_out_each(side_files.find_notes_and_tokenizer_files(listing.included))
        leave_out(metadata_files.find_metadata(listing.included, reader), "metadata")
        leave_out_each(find_non_prose(listing.included, reader.encoding))
        leave_out(side_files.find_markdown_beside_shards(listing.included), "a card or licence")
        tables = metadata_files.find_tables_without_text(listing.included, reader)
        leave_out(tables, f"a table with no column {reader.text_key!r}")

        texts = side_files.find_texts_beside_records(listing.included)
        if not texts:
            return
        if side_files.are_small_enough_for_notes(texts, listing.included):
            leave_out(texts, "a short text beside the records")
        else:
            listing.warnings.append(
                f"{format_file_names(texts)}: plain text beside records is data too. "
                "To read the records alone, give a glob"
            )

    def _assign_splits(self, listing: Listing, listed_splits: split_lists.ListedSplits) -> None:
        """Give a split to each included file that has no declared one: by a split list, or else by its name."""
        undecided = [file for file in listing.included if file.split is None]
        if not self.reader.named_splits:
            train_by_default(undecided)
            return

        for file in undecided:
            file.split = listed_splits.split_of(file)
        warnings = assign_splits_by_name([file for file in undecided if file.split is None])
        warnings += split_lists.check_for_unlisted_files(listing.included, listed_splits)
        if listing.job_key == "data.path":
            listing.warnings += warnings


def _leave_out_by_path(listing: Listing, *, any_extension_is_data: bool) -> None:
    """Leave out READMEs, bookkeeping files and cloud placeholders. Raises InputError if the data is incomplete."""
    for file in listing.files:
        file.left_out_reason = describe_side_file(file.name) or file.left_out_reason

    bookkeeping = [file for file in listing.included if tool_folders.is_in_bookkeeping_folder(file)]
    tool_folders.require_no_delta_deletions(bookkeeping)
    leave_out(bookkeeping, "in a folder of the program that wrote the data")

    placeholders = [file for file in listing.included if parse_placeholder_name(file.path)]
    for placeholder in placeholders:
        require_downloaded(placeholder, any_extension_is_data=any_extension_is_data)
    leave_out(placeholders, "a placeholder")

    downloads.require_finished_files(listing.included)


def _check_for_unread_majority(listing: Listing, unread_files: Sequence[CorpusFile]) -> list[str]:
    """Return a warning if the files in unsupported formats are larger in total than the files that are read."""
    if not unread_files or total_size(unread_files) <= total_size(listing.included):
        return []
    return [
        f"most of {listing.entry} is in formats that are not read, such as {unread_files[0].name}. "
        "If those files are text to train on, name them by a glob with their extension"
    ]


def _no_data_error(listing: Listing) -> InputError:
    """Return the error for an entry without data files, with examples of what was left out and why."""
    problem = f"{listing.job_key}: {listing.entry} has no text, JSON, CSV, Parquet or Arrow file and no .bin/.idx pair."
    if listing.files:
        examples = [f"{file.name} ({file.left_out_reason})" for file in listing.files[:_MAX_EXAMPLES]]
        problem += f" It has {len(listing.files):,} other file(s), such as {', '.join(examples)}."
    return InputError(problem)
