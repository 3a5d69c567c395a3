"""What a path of the job holds: the files of each split, and every file that is left out, with the reason."""

import itertools
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath

from xbackend.data.corpus import formats
from xbackend.data.corpus.credential_files import leave_out_credential_files
from xbackend.data.corpus.declared import apply_declarations
from xbackend.data.corpus.documents import Reader
from xbackend.data.corpus.side_files import leave_out_notes, leave_out_slight_text, leave_out_writers_folders
from xbackend.data.corpus.sifting import (
    leave_out_descriptions,
    leave_out_other_formats,
    leave_out_placeholders,
    outweighing_files,
    unpacked,
)
from xbackend.data.corpus.splits import SHARD, assign_splits
from xbackend.data.corpus.versions import leave_out_copies, require_one_version
from xbackend.data.corpus.walk import (
    Found,
    current_snapshot,
    files_in,
    files_matching,
    is_glob,
    members_of,
    require_finished_download,
)
from xbackend.data.indexed import token_files
from xbackend.data.split_names import TRAIN, split_named
from xbackend.errors import InputError


@dataclass
class Listing:
    """One entry of `data.path`, or `eval.path`."""

    #: The key and the entry, as the job has them.
    key: str
    entry: str
    files: list[Found]
    #: Whether the entry names its one file, which is then read whatever it is called.
    is_one_file: bool = False
    warnings: list[str] = field(default_factory=list)

    def of_split(self, split: str) -> list[Found]:
        return [file for file in self.files if file.split == split and file.left_out is None]

    @property
    def read(self) -> list[Found]:
        return [file for file in self.files if file.left_out is None]


@dataclass(frozen=True)
class Lister:
    reader: Reader
    #: Where relative paths start.
    root: Path
    cache: Path
    #: Folders that hold no data of the user's.
    ours: set[Path]

    def listing(self, key: str, entry: str) -> Listing:
        pattern = os.path.expanduser(entry)
        path = self.root / pattern
        if any(os.path.lexists(file) for file in token_files(path)):
            path = token_files(path)[0]
        elif os.path.isdir(path):
            return self.list_folder(key, entry, current_snapshot(path))
        elif not os.path.lexists(path):
            return self._glob(key, entry, pattern)
        if path.suffix in formats.TOKEN_ENDINGS:
            path = path.with_suffix(".bin")
        file = Found(path, PurePath(path.name))
        if path.suffix.lower() == ".zip":
            members = members_of(file, self.cache)
            return self._sorted(Listing(key, entry, members, warnings=apply_declarations(members)))
        _require_finished(file)
        file.split = TRAIN
        return Listing(key, entry, [file], is_one_file=True)

    def list_folder(self, key: str, entry: str, folder: Path) -> Listing:
        files = files_in(folder, self.ours)
        require_finished_download(folder)
        warnings = apply_declarations(files)
        has_declared_splits = any(file.split for file in files)
        listing = self._sorted(Listing(key, entry, files, warnings=warnings))
        if key == "data.path" and not has_declared_splits:
            require_one_version(entry, listing.of_split(TRAIN))
        listing.warnings += _missing_shards(listing)
        return listing

    def _glob(self, key: str, entry: str, pattern: str) -> Listing:
        if not is_glob(pattern):
            raise InputError(
                f"{key}: there is no {self.root / pattern}, nor a .bin/.idx pair of that name. "
                "Paths start at the job file, or a script's working folder."
            )
        files = files_matching(pattern, self.root, self.ours)
        if not files:
            raise InputError(f"{key}: no file matches {self.root / pattern}. Paths start at the job file.")
        last = PurePath(pattern).name
        asks_for_ending = bool(PurePath(last).suffix) and not is_glob(PurePath(last).suffix)
        listing = self._sorted(Listing(key, entry, files), any_ending=asks_for_ending)
        # A pattern such as `test-*.parquet` asks for those files, as naming one does.
        wild_parts = itertools.dropwhile(lambda part: not is_glob(part), PurePath(pattern).parts)
        asked_for = split_named(re.sub(r"[*?]", " ", " ".join(wild_parts)))
        if {file.split for file in listing.read} == {asked_for}:
            for file in listing.read:
                file.split = TRAIN
                file.doubt = None
        return listing

    def _sorted(self, listing: Listing, *, any_ending: bool = False) -> Listing:
        """Decides about every file. With `any_ending`, a file of an unknown ending is data."""
        listing.files = [member for file in listing.files for member in unpacked(file, self.cache)]
        for file in listing.files:
            file.left_out = formats.why_no_data(file.name) or file.left_out
        leave_out_writers_folders(listing.read)
        leave_out_placeholders(listing.read, any_ending=any_ending)
        for file in listing.read:
            _require_finished(file)
        if any(file.path.suffix in formats.TOKEN_ENDINGS for file in listing.read):
            keep_token_files(listing)
        else:
            if not any_ending:
                leave_out_other_formats(listing.read, self.reader)
            leave_out_credential_files(listing.read, self.reader.encoding)
            leave_out_notes(listing.read)
            leave_out_descriptions(listing.read, self.reader)
            listing.warnings += leave_out_slight_text(listing.read)
        if not listing.read:
            raise InputError(_no_data(listing))
        undecided = [file for file in listing.files if file.is_undecided]
        if self.reader.named_splits:
            warnings = assign_splits(undecided)
            if listing.key == "data.path":
                listing.warnings += warnings
        else:
            for file in undecided:
                file.split = TRAIN
                file.is_unlabelled = True
        leave_out_second_routes(listing.read)
        # Token files often have one size, and must open without being read.
        leave_out_copies([file for file in listing.of_split(TRAIN) if file.path.suffix != ".bin"])
        unread = outweighing_files(listing.files)
        if unread:
            listing.warnings.append(
                f"most of {listing.entry} is in formats that are not read, such as {unread[0].name}. "
                "If those files are text to train on, name them by a glob with their ending"
            )
        return listing


def _require_finished(file: Found) -> None:
    if file.path.suffix.lower() in formats.UNFINISHED_ENDINGS:
        raise InputError(f"{file.path} belongs to a download that has not finished. Finish it, or delete this file.")


def keep_token_files(listing: Listing) -> None:
    """A pair is listed as its .bin, also where that is missing, so that opening it fails."""
    files = {}
    for file in listing.files:
        if file.left_out is None and file.path.suffix in formats.TOKEN_ENDINGS:
            file.path = file.path.with_suffix(".bin")
            file.name = file.name.with_suffix(".bin")
        elif file.left_out is None:
            file.left_out = "beside token files"
        files[file.path] = file
    listing.files = sorted(files.values(), key=lambda file: file.path.with_suffix(""))


def leave_out_second_routes(files: Sequence[Found]) -> None:
    """Links can lead into a folder twice. A route that holds a file out comes before one that would train on it."""
    first_routes: dict[Path, Found] = {}
    for file in sorted(files, key=lambda file: file.split == TRAIN):
        first = first_routes.setdefault(file.path.parent.resolve() / file.path.name, file)
        if first is not file:
            file.left_out = f"the same file as {first.name}"


def _missing_shards(listing: Listing) -> list[str]:
    """People do download a few shards of a large data set on purpose, so this is no error."""
    series: dict[tuple[PurePath, int], set[int]] = {}
    for file in listing.read:
        shard = SHARD.match(file.name.name)
        if shard:
            name = file.name.parent / f"{shard['series']}*"
            series.setdefault((name, int(shard["count"])), set()).add(int(shard["number"]))
    return [
        f"{listing.entry} has only {len(numbers):,} of the {count:,} shards {name}: its download may be unfinished"
        for (name, count), numbers in series.items()
        if len(numbers) < count
    ]


def _no_data(listing: Listing) -> str:
    problem = f"{listing.key}: {listing.entry} has no text, JSON, CSV, Parquet or Arrow file and no .bin/.idx pair"
    if listing.files:
        examples = ", ".join(f"{file.name} ({file.left_out})" for file in listing.files[:3])
        problem += f". It has {len(listing.files):,} other file(s), such as {examples}"
    return f"{problem}."
