"""Looks up files by a name that a list or a table gives them, which may be only the end of their path."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from xbackend.data.media.formats import MEDIA_EXTENSIONS
from xbackend.data.media.paths import fold_case, without_extension
from xbackend.data.split_names import split_named_exactly

#: The last components of a path, case-folded, such as `("cats", "a.png")` for `/data/Cats/a.png`.
_PathSuffix = tuple[str, ...]


class MediaIndex:
    """An index of the files below `root` that have one of the lower-case extensions in `extensions`.

    The file `cats/a.png` can be found as `cats/a.png`, `cats/a`, `a.png` or `a`, in any letter case.
    """

    def __init__(self, root: Path, files: Iterable[Path], extensions: tuple[str, ...] = MEDIA_EXTENSIONS) -> None:
        self.extensions = extensions
        self._root = root
        self._files = [file for file in files if file.suffix.lower() in extensions]

    def find(self, name: str, *, near: Path, match_folders: bool = False) -> list[Path]:
        """Return the files that the path `name` refers to, or an empty list.

        The longest matching suffix of `name` wins, so `/old/disk/cats/a.png` finds `cats/a.png`.

        Args:
            name: A path as it is written in a table.
            near: The path of that table. If several files match, those closest to it are returned.
            match_folders: Whether `name` may also be a folder, which matches the files directly inside it.
        """
        components = split_written_path(name)

        # The table may have been written on another machine, so its leading folders need not exist here.
        for start in range(len(components)):
            suffix = components[start:]
            if suffix in self._by_file_path:
                return self._by_file_path.find_nearest(suffix, near)
            if match_folders and suffix in self._by_folder_path:
                return self._by_folder_path.find_nearest(suffix, near)
            if split_named_exactly(components[start]):
                break  # Never drop a folder that names a split: a missing `test/1.png` must not find `train/1.png`.
        return []

    def is_sidecar(self, path: Path) -> bool:
        """Return whether `path` describes a single indexed file, as `cat.txt` and `cat.info.json` do for `cat.mp4`."""
        stem = without_extension(path)
        for candidate in (stem, without_extension(stem)):
            if fold_case(candidate) in self._paths_without_extension:
                return True

        # `labels/cat.txt` describes `images/cat.jpg`, but `test.txt` is a split list even if `images/test.jpg` exists.
        name = without_extension(path.name)
        return (fold_case(name),) in self._by_file_path and split_named_exactly(name) is None

    def has_media_below(self, folder: Path) -> bool:
        return folder in self._ancestor_folders

    @functools.cached_property
    def _ancestor_folders(self) -> set[Path]:
        folders: set[Path] = set()
        for parent in {file.parent for file in self._files}:
            folders.update((parent, *parent.parents))
        return folders

    @functools.cached_property
    def _paths_without_extension(self) -> set[str]:
        return {fold_case(without_extension(file)) for file in self._files}

    @functools.cached_property
    def _by_file_path(self) -> "_SuffixTable":
        """Has `cats/a.png` under ("cats", "a.png"), ("cats", "a"), ("a.png",) and ("a",)."""
        table = _SuffixTable()
        for file in self._files:
            *folders, name = self._split_below_root(file)
            table.add((*folders, name), file)
            table.add((*folders, without_extension(name)), file)
        return table

    @functools.cached_property
    def _by_folder_path(self) -> "_SuffixTable":
        """Has `clips/bear/0.png` under ("clips", "bear") and ("bear",)."""
        table = _SuffixTable()
        for file in self._files:
            table.add(self._split_below_root(file)[:-1], file)
        return table

    def _split_below_root(self, file: Path) -> tuple[str, ...]:
        """Return the case-folded components of the path from the root to `file`."""
        return tuple(map(fold_case, file.parts[len(self._root.parts) :]))


class _SuffixTable:
    """Maps every suffix of some paths to the files that were added under those paths."""

    def __init__(self) -> None:
        self._files_by_suffix: dict[_PathSuffix, list[Path]] = defaultdict(list)
        #: Caches `_group_by_ancestor` for ambiguous suffixes. A name such as `0.png` may match thousands of files.
        self._groups_by_suffix: dict[_PathSuffix, dict[Path, list[Path]]] = {}

    def __contains__(self, suffix: _PathSuffix) -> bool:
        return suffix in self._files_by_suffix

    def add(self, components: tuple[str, ...], file: Path) -> None:
        for start in range(len(components)):
            self._files_by_suffix[components[start:]].append(file)

    def find_nearest(self, suffix: _PathSuffix, near: Path) -> list[Path]:
        """Return the files under `suffix` that share the most leading folders with the path `near`."""
        files = self._files_by_suffix[suffix]
        if len(files) == 1:
            return files

        if suffix not in self._groups_by_suffix:
            self._groups_by_suffix[suffix] = _group_by_ancestor(files)
        files_by_folder = self._groups_by_suffix[suffix]

        for folder in near.parents:
            if folder in files_by_folder:
                return files_by_folder[folder]
        return files


def split_written_path(path: str) -> tuple[str, ...]:
    """Split a POSIX or Windows path into case-folded components: `../Cats/a.png` gives `("cats", "a.png")`."""
    components = re.split(r"[\\/]", fold_case(path))
    return tuple(component for component in components if component not in ("", ".", ".."))


def _group_by_ancestor(files: Iterable[Path]) -> dict[Path, list[Path]]:
    """Map each folder to those of `files` that are below it, at any depth."""
    files_by_folder = defaultdict(list)
    for file in files:
        for folder in file.parents:
            files_by_folder[folder].append(file)
    return files_by_folder
