"""Inspects and extracts the archives in a corpus.

A zip archive is extracted once into `<cache>/unpacked/<digest of its content>`, and its members are then treated like
the files of a folder. Other archive formats are not extracted.
"""

import shutil
import tempfile
import zipfile
from dataclasses import replace
from pathlib import Path, PurePath

from xbackend.data.corpus.compression import require_real_file, translate_read_errors
from xbackend.data.corpus.corpus_file import CorpusFile
from xbackend.data.corpus.file_names import (
    ARCHIVE_EXTENSIONS,
    DATA_EXTENSIONS,
    describe_side_file,
    format_extension,
    has_generic_extension,
    strip_extensions,
)
from xbackend.data.corpus.walk import SYSTEM_FOLDERS, list_files_under
from xbackend.errors import InputError
from xbackend.files.digests import file_digests

_FOLDER_NAME_LENGTH = 32


def is_data_archive(file: CorpusFile) -> bool:
    """Whether the file has the extension of an archive, and is not named like metadata, as `dummy_data.zip` is."""
    return format_extension(file.name) in ARCHIVE_EXTENSIONS and not describe_side_file(file.name)


def find_reason_to_skip(archive: Path) -> str | None:
    """Return why the archive need not be read, or None if it may contain data that is not available elsewhere."""
    member_names = _read_member_names(archive)
    if _is_already_unpacked(archive, member_names):
        return "an archive that lies unpacked beside it"
    if member_names and not any(_may_be_data(name) for name in member_names):
        return "an archive of files in no format that is read"
    return None


def unpack_zip(archive: CorpusFile, cache: Path) -> list[CorpusFile]:
    """Extract the archive into `cache` if needed, and return its members, with names such as `data.zip/a.txt`."""
    require_real_file(archive.path)
    (digest,) = file_digests([archive.path])
    folder = cache / "unpacked" / digest[:_FOLDER_NAME_LENGTH]
    if not folder.is_dir():
        with translate_read_errors(archive.path):
            _extract_atomically(archive.path, folder)

    # A member inherits whatever has been decided about its archive.
    return [replace(archive, path=member.path, name=archive.name / member.name) for member in list_files_under(folder)]


def _extract_atomically(archive: Path, folder: Path) -> None:
    """Extract the archive so that `folder` appears whole, also when several ranks do this at once."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".") as scratch:
        unfinished = Path(scratch, "files")
        unfinished.mkdir()
        try:
            with zipfile.ZipFile(archive) as opened:
                unpacked_bytes = sum(member.file_size for member in opened.infolist())
                if unpacked_bytes > shutil.disk_usage(scratch).free:
                    raise InputError(f"{archive} does not fit in {folder.parent}. Set data.cache to another disk.")
                opened.extractall(unfinished)
        except (zipfile.BadZipFile, RuntimeError) as error:
            raise InputError(f"{archive} cannot be read: {error}. Unpack it, or copy it again.") from None

        try:
            unfinished.rename(folder)
        except OSError:
            if not folder.is_dir():  # Otherwise another rank was first.
                raise


def _read_member_names(archive: Path) -> list[PurePath]:
    """Return the names of the files in a zip archive, or an empty list if `archive` is not a readable zip."""
    try:
        with zipfile.ZipFile(archive) as opened:
            names = [PurePath(member.filename) for member in opened.infolist() if not member.is_dir()]
    except (OSError, zipfile.BadZipFile):
        return []
    return [name for name in names if SYSTEM_FOLDERS.isdisjoint(name.parts)]


def _is_already_unpacked(archive: Path, member_names: list[PurePath]) -> bool:
    """Whether `data.zip` has a sibling named `data`, or all of its members exist in the archive's own folder."""
    if archive.with_name(strip_extensions(archive)).exists():
        return True
    return bool(member_names) and all((archive.parent / name).exists() for name in member_names)


def _may_be_data(name: PurePath) -> bool:
    """Whether the extension is that of a data format, or says nothing about the format, as in `part-00000`."""
    return format_extension(name) in DATA_EXTENSIONS or has_generic_extension(name)
