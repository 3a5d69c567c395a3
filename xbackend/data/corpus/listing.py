"""What a path of the job holds: the files of each split, and every file that is left out, with the reason."""

import os
import re
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath

from xbackend.data.corpus import formats
from xbackend.data.corpus.compression import codec_of
from xbackend.data.corpus.declared import apply_declarations
from xbackend.data.corpus.documents import Reader
from xbackend.data.corpus.formats import FORMAT_ENDINGS, Format, bare_name, ending
from xbackend.data.corpus.splits import SHARD, TRAIN, assign_splits, split_named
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
from xbackend.errors import InputError

#: Endings that say nothing of a format, as in `part-00000`, `data.jsonl.001` or `wiki.train.raw`.
_VAGUE_ENDING = re.compile(r"|\.(raw|tokens|data|dat|[-_a-z]*\d\d+|\d+|(jsonl?|parquet|csv|txt|part)[-_\d]\w*)")
_NAMES_OF_METADATA = re.compile(r"meta(data)?|manifest|index|stat(istic)?s|summary|file_?list|files|urls", re.I)
_NO_DATA_FORMAT = "not a format that is read"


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
            return self._folder(key, entry, current_snapshot(path))
        elif not os.path.lexists(path):
            return self._glob(key, entry, pattern)
        if path.suffix in formats.TOKEN_ENDINGS:
            path = path.with_suffix(".bin")
        file = Found(path, PurePath(path.name))
        if path.suffix.lower() == ".zip":
            return self._sorted(Listing(key, entry, members_of(file, self.cache)))
        _require_finished(file)
        file.split = TRAIN
        return Listing(key, entry, [file], is_one_file=True)

    def _folder(self, key: str, entry: str, folder: Path) -> Listing:
        require_finished_download(folder)
        files = files_in(folder, self.ours)
        listing = self._sorted(Listing(key, entry, files, warnings=apply_declarations(files)))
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
        asked_for = split_named(" ".join(re.split(r"[*?/]", pattern[len(re.split(r"[^/]*[*?[]", pattern)[0]) :])))
        if {file.split for file in listing.read} == {asked_for}:
            for file in listing.read:
                file.split = TRAIN
        return listing

    def _sorted(self, listing: Listing, *, any_ending: bool = False) -> Listing:
        """Decides about every file. With `any_ending`, a file of an unknown ending is data."""
        listing.files = [member for file in listing.files for member in self._unpacked(file)]
        for file in listing.files:
            file.left_out = formats.why_no_data(file.name) or file.left_out
        for file in listing.read:
            _require_finished(file)
        if any(file.path.suffix in formats.TOKEN_ENDINGS for file in listing.read):
            _keep_token_files(listing)
        else:
            if not any_ending:
                self._leave_out_other_formats(listing.read)
            self._leave_out_descriptions(listing.read)
        if not listing.read:
            raise InputError(_no_data(listing))
        assign_splits([file for file in listing.files if file.is_undecided])
        _leave_out_second_routes(listing.read)
        return listing

    def _unpacked(self, file: Found) -> list[Found]:
        if file.left_out or ending(file.name) not in formats.ARCHIVE_ENDINGS or formats.why_no_data(file.name):
            return [file]
        if _lies_unpacked(file.path):
            file.left_out = "an archive that lies unpacked beside it"
        elif file.path.suffix.lower() == ".zip":
            return members_of(file, self.cache)
        return [file]

    def _leave_out_other_formats(self, files: Sequence[Found]) -> None:
        known = (*FORMAT_ENDINGS, *formats.ARCHIVE_ENDINGS, *formats.UNREAD_ENDINGS)
        unknown = [file for file in files if ending(file.name) not in known]
        for file in unknown:
            if not (_VAGUE_ENDING.fullmatch(ending(file.name)) or split_named(ending(file.name))):
                file.left_out = _NO_DATA_FORMAT
                continue
            is_named_like_data = re.search(r"\d", file.name.name) or split_named(file.name.name) or file.name.suffix
            if not is_named_like_data and len(unknown) < len(files) and not self._holds_records(file):
                file.left_out = _NO_DATA_FORMAT

    def _holds_records(self, file: Found) -> bool:
        codec_of(file.path)  # A dangling link may have led to a folder of shards.
        try:
            return self.reader.format_of(file.path) is not Format.TEXT
        except InputError:
            return False

    def _leave_out_descriptions(self, files: Sequence[Found]) -> None:
        """Files in a format of data that describe the rest. Where there is no rest, they are the data."""
        has_records = any(_format_by_name(file) is not Format.TEXT and not _is_named_metadata(file) for file in files)
        descriptions = [file for file in files if self._is_description(file, has_records=has_records)]
        if len(descriptions) < len(files):
            for file in descriptions:
                file.left_out = "metadata"

        remaining = [file for file in files if file.left_out is None]
        tables = [file for file in remaining if _format_by_name(file) is Format.CSV]
        # Small tables beside other data list or label it. Large ones are the data, and data.text_key is wrong.
        if not tables or 2 * _size(tables) >= _size(remaining):
            return
        if not any(_is_named_like_a_shard(file) or self.reader.has_text_column(file.path) for file in tables):
            for file in tables:
                file.left_out = f"a table with no column {self.reader.text_key!r}"

    def _is_description(self, file: Found, *, has_records: bool) -> bool:
        if _is_named_metadata(file) and (has_records or _format_by_name(file) is not Format.TEXT):
            return True
        if file.path.suffix.lower() != ".json" or _is_named_like_a_shard(file):
            return False
        return self.reader.is_description(file.path)


def _format_by_name(file: Found) -> Format | None:
    return FORMAT_ENDINGS.get(ending(file.name))


def _is_named_metadata(file: Found) -> bool:
    return _NAMES_OF_METADATA.fullmatch(bare_name(file.name)) is not None


def _is_named_like_a_shard(file: Found) -> bool:
    name = bare_name(file.name)
    return (split_named(name) is not None and name.isalpha()) or re.search(r"\d$", name) is not None


def _size(files: Sequence[Found]) -> int:
    return sum(file.path.stat().st_size for file in files if file.path.is_file())


def _require_finished(file: Found) -> None:
    if file.path.suffix.lower() in formats.UNFINISHED_ENDINGS:
        raise InputError(f"{file.path} belongs to a download that has not finished. Finish it, or delete this file.")


def _lies_unpacked(archive: Path) -> bool:
    """Whether the archive's content stands beside it, in a folder of its name or as the archive has it."""
    if archive.with_name(bare_name(archive)).exists():
        return True
    if not archive.is_file() or not zipfile.is_zipfile(archive):
        return False
    try:
        with zipfile.ZipFile(archive) as opened:
            names = [name for name in opened.namelist() if not name.startswith("__MACOSX")]
    except zipfile.BadZipFile:
        return False
    return all((archive.parent / name).exists() for name in names)


def _keep_token_files(listing: Listing) -> None:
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


def _leave_out_second_routes(files: Sequence[Found]) -> None:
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
