"""Finding every file that a folder, a glob or a zip archive holds."""

import glob
import os
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path, PurePath

from xbackend.data.corpus.compression import codec_of, reading
from xbackend.data.corpus.placeholders import name_stood_for, placeholder_patterns
from xbackend.errors import InputError
from xbackend.files.digests import file_digests

#: Beside those that start with a dot.
_HIDDEN = ("__MACOSX", "__pycache__")


@dataclass
class Found:
    """A file under a path that the job names, and what has been decided about it so far."""

    path: Path
    #: Its place under that path.
    name: PurePath
    split: str | None = None
    #: Whether it is for training only because nothing gives it a split.
    is_unlabelled: bool = False
    #: Why it is not read.
    left_out: str | None = None
    #: Why the job must say what this file is for, as the rest of a sentence about it.
    doubt: str | None = None

    @property
    def is_undecided(self) -> bool:
        return self.split is None and self.left_out is None


def total_size(files: Iterable[Found]) -> int:
    """A file that cannot be read has none. It is refused when it is read."""
    return sum(file.path.stat().st_size for file in files if os.path.isfile(file.path))


def files_in(folder: Path, ours: set[Path]) -> list[Found]:
    """In the order of their names, through links too. The folders in `ours` hold no data of the user's."""
    return [Found(path, path.relative_to(folder)) for path in _walk(folder, ours)]


def _walk(folder: Path, skipped: set[Path]) -> Iterator[Path]:
    skipped = skipped | {folder.resolve()}
    with reading(folder):
        paths = sorted(folder.iterdir())
    for path in paths:
        is_hidden = path.name.startswith(".") or path.name in _HIDDEN
        if is_hidden and not name_stood_for(path):
            continue
        if not os.path.isdir(path):
            yield path  # A dangling link too, which must not go unseen.
        elif path.resolve() not in skipped:
            yield from _walk(path, skipped)


def is_glob(text: str) -> bool:
    return re.search(r"[*?[]", text) is not None


def files_matching(pattern: str, root: Path, ours: set[Path]) -> list[Found]:
    """The files that match, and those in the folders that match. They are named from where the wildcards begin."""
    parts = PurePath(pattern).parts
    fixed = next(number for number, part in enumerate(parts) if is_glob(part))
    base = root.joinpath(*parts[:fixed])
    wild_part = PurePath(*parts[fixed:])
    matches = []
    for one in (wild_part, *placeholder_patterns(wild_part)):
        matches += [base / name for name in glob.glob(str(one), root_dir=base, recursive=True)]
    matches.sort()
    skipped = {folder for folder in ours if not base.resolve().is_relative_to(folder)}
    paths: list[Path] = []
    for match in matches:
        if skipped & {Path(os.path.realpath(match)), *match.parent.resolve().parents, match.parent.resolve()}:
            continue
        paths += _walk(match, skipped) if os.path.isdir(match) else [match]
    return [Found(path, path.relative_to(base)) for path in dict.fromkeys(paths)]


def current_snapshot(folder: Path) -> Path:
    """A repository in the hub's cache keeps its files in a folder for each revision. Any other folder is itself."""
    if not (folder.name.startswith("datasets--") and (folder / "snapshots").is_dir()):
        return folder
    snapshots = sorted((folder / "snapshots").iterdir())
    main = folder / "refs" / "main"
    if main.is_file():
        snapshots = [one for one in snapshots if os.fsencode(one.name) == main.read_bytes().strip()]
    if len(snapshots) != 1:
        raise InputError(f"{folder} has no single current revision. Name one of the folders in its snapshots/.")
    return snapshots[0]


def require_finished_download(folder: Path) -> None:
    """The hub's client keeps unfinished files out of sight, under names that do not tell which files they will be."""
    unfinished = list(folder.glob(".cache/huggingface/download/**/*.incomplete"))
    if folder.absolute().parent.name == "snapshots":
        unfinished += folder.absolute().parent.parent.glob("blobs/*.incomplete")
    if unfinished:
        raise InputError(
            f"the download of {folder} has not finished. Run it again, or, to train on what has arrived, "
            f"delete the .incomplete files, such as {unfinished[0]}."
        )


def zipped_names(archive: Path) -> list[PurePath]:
    """The names of a zip archive's files. There are none if it is no such archive."""
    try:
        with zipfile.ZipFile(archive) as opened:
            names = [PurePath(member.filename) for member in opened.infolist() if not member.is_dir()]
    except (OSError, zipfile.BadZipFile):
        return []
    return [name for name in names if not set(name.parts) & set(_HIDDEN)]


def members_of(archive: Found, cache: Path) -> list[Found]:
    """The files of a zip archive, which is unpacked once into the cache."""
    codec_of(archive.path)  # It refuses a dangling link or a Git LFS pointer.
    folder = cache / "unpacked" / file_digests([archive.path])[0][:32]
    if not folder.is_dir():
        _unpack(archive.path, folder)
    return [replace(archive, path=one.path, name=archive.name / one.name) for one in files_in(folder, set())]


def _unpack(archive: Path, folder: Path) -> None:
    with reading(archive):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".") as scratch:
            try:
                with zipfile.ZipFile(archive) as opened:
                    if sum(member.file_size for member in opened.infolist()) > shutil.disk_usage(scratch).free:
                        raise InputError(f"{archive} does not fit in {folder.parent}. Set data.cache to another disk.")
                    Path(scratch, "files").mkdir()
                    opened.extractall(Path(scratch, "files"))
            except (zipfile.BadZipFile, RuntimeError) as error:
                raise InputError(f"{archive} cannot be read: {error}. Unpack it, or copy it again.") from None
            try:
                Path(scratch, "files").rename(folder)
            except OSError:
                if not folder.is_dir():  # Otherwise another rank was first.
                    raise
