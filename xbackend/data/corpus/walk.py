"""Finds the files under a folder or matching a glob, in a deterministic order.

Hidden files are skipped, except for cloud placeholders such as `.a.txt.icloud`, so that the caller can report a file
that has not been downloaded.
"""

import glob
import itertools
import os
import re
from collections.abc import Iterator, Set
from pathlib import Path, PurePath

from xbackend.data.corpus.compression import translate_read_errors
from xbackend.data.corpus.corpus_file import CorpusFile
from xbackend.data.corpus.placeholders import parse_placeholder_name, placeholder_patterns

#: These folders are hidden like those whose names start with a dot.
SYSTEM_FOLDERS = frozenset({"__MACOSX", "__pycache__"})


def list_files_under(folder: Path, skipped_folders: Set[Path] = frozenset()) -> list[CorpusFile]:
    """Return the files under `folder` in the order of their names, following links and skipping hidden files.

    `skipped_folders` are not entered. They must be resolved paths.
    """
    return [CorpusFile(path, path.relative_to(folder)) for path in walk_folder(folder, skipped_folders)]


def walk_folder(folder: Path, skipped_folders: Set[Path]) -> Iterator[Path]:
    """Yield the files under `folder` depth first, sorted by name. Symlinks are followed, but never in a cycle."""
    # A link may lead back up to this folder.
    skipped_folders = skipped_folders | {folder.resolve()}
    with translate_read_errors(folder):
        paths = sorted(folder.iterdir())

    for path in paths:
        # Microsoft Office keeps a hidden lock file, named like `~$notes.txt`, beside a document that is open.
        is_hidden = path.name.startswith((".", "~$")) or path.name in SYSTEM_FOLDERS
        is_placeholder = parse_placeholder_name(path) is not None
        if is_hidden and not is_placeholder:
            continue
        if not os.path.isdir(path):
            yield path  # This includes a dangling link, which is reported when it is read.
        elif path.resolve() not in skipped_folders:
            yield from walk_folder(path, skipped_folders)


def is_glob(text: str) -> bool:
    return re.search(r"[*?[]", text) is not None


def parts_from_first_wildcard(pattern: str) -> list[str]:
    """Return `["*", "a.txt"]` for the glob `data/*/a.txt`."""
    parts = PurePath(pattern).parts
    return list(itertools.dropwhile(lambda part: not is_glob(part), parts))


def list_files_matching(pattern: str, root: Path, skipped_folders: Set[Path]) -> list[CorpusFile]:
    """Return the files that match the glob, and those in folders that match, named from the first wildcard on.

    A relative `pattern` starts at `root`. A skipped folder is searched only if the pattern leads into it by name.
    """
    glob_parts = parts_from_first_wildcard(pattern)
    fixed_parts = PurePath(pattern).parts[: -len(glob_parts)]
    base = root.joinpath(*fixed_parts)
    skipped_folders = {folder for folder in skipped_folders if not base.resolve().is_relative_to(folder)}

    relative_pattern = PurePath(*glob_parts)
    matches = []
    for search_pattern in (relative_pattern, *placeholder_patterns(relative_pattern)):
        names = glob.glob(str(search_pattern), root_dir=base, recursive=True)
        matches += [base / name for name in names]

    paths: list[Path] = []
    for match in sorted(matches):
        if _is_inside_any(match, skipped_folders):
            continue
        if os.path.isdir(match):
            paths += walk_folder(match, skipped_folders)
        else:
            paths.append(match)
    return [CorpusFile(path, path.relative_to(base)) for path in dict.fromkeys(paths)]


def _is_inside_any(path: Path, folders: Set[Path]) -> bool:
    """Whether `path` is one of the `folders`, or a link to one, or lies below one."""
    parent = path.parent.resolve()
    target = Path(os.path.realpath(path))
    return not folders.isdisjoint([target, parent, *parent.parents])
