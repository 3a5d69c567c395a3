"""Reads a list such as `videos.txt`, which has one path on each line.

The captions may be on the same lines (`cat.mp4<TAB>a cat`), in a parallel list such as `prompts.txt`, or in a sidecar
file such as `cat.txt`. Another parallel list may name a conditioning image for each file.
"""

import itertools
from collections.abc import Sequence
from pathlib import Path

from xbackend.data.media.caption_files import CaptionFiles
from xbackend.data.media.file_rules import uses_legacy_rules
from xbackend.data.media.keyed_captions import KeyedLine, read_keyed_lines, split_names_and_captions
from xbackend.data.media.paths import PathResolver
from xbackend.data.media.rows import MediaRow, parse_captions
from xbackend.data.media.tables import Line, read_lines
from xbackend.errors import InputError
from xbackend.job.schema import Data


class FileListReader:
    """Converts one list of files to rows.

    Relative paths in the lists start at `root`, the job's `data.folder`. If that is None, or with `data.file_rules =
    1`, they start at the folder of the list that contains them.
    """

    def __init__(
        self, path: Path, data: Data, *, root: Path | None, paths: PathResolver, caption_files: CaptionFiles
    ) -> None:
        self._path = path
        self._data = data
        self._root = root if not uses_legacy_rules(data) else None
        self._paths = paths
        self._caption_files = caption_files
        self._lines = read_lines(path, caption_files.encoding)

    def read_rows(self, caption_list: Path | None, image_list: Path | None) -> list[MediaRow]:
        """Return a row for each line. Without a `caption_list`, captions come from the lines or from other files."""
        if not caption_list and not image_list and not uses_legacy_rules(self._data):
            keyed_lines = split_names_and_captions(self._path, self._lines)
            if keyed_lines:
                return [self._make_keyed_row(line) for line in keyed_lines]

        files = [self._paths.resolve(self._get_base_folder(self._path), line.text) for line in self._lines]
        captions = self._read_captions(caption_list, files) if caption_list else None
        images = self._read_images(image_list) if image_list else None

        rows = []
        for index, line in enumerate(self._lines):
            row = MediaRow(
                file=files[index],
                captions=captions[index] if captions else (),
                location=f"{self._path}:{line.number}",
                conditioning_image=images[index] if images else None,
            )
            rows.append(self._complete_captions(row, caption_list))
        return rows

    def _get_base_folder(self, list_file: Path) -> Path:
        """Return the folder at which the relative paths in `list_file` start."""
        return self._root or list_file.parent

    def _make_keyed_row(self, line: KeyedLine) -> MediaRow:
        file = self._paths.resolve(self._get_base_folder(self._path), line.name)
        row = MediaRow(file, captions=parse_captions(line.caption), location=f"{self._path}:{line.number}")
        return self._complete_captions(row, self._path if row.captions else None)

    def _complete_captions(self, row: MediaRow, source: Path | None) -> MediaRow:
        """Return `row` with its final captions. `source` is the list that supplied them, or None if none did.

        A listed caption that is the path of a text file is replaced by that file's text. Without a `source`, the
        caption is read from the file's sidecar, such as `cat.txt`.
        """
        if source is None:
            return self._caption_files.add_captions(row)

        row = self._caption_files.follow_caption_paths(row, self._get_base_folder(source))
        return self._caption_files.accept_listed_captions(row, source)

    def _read_captions(self, caption_list: Path, files: Sequence[str]) -> list[tuple[str, ...]]:
        """Return the captions of each file: by name where the lines begin with names, and else by position."""
        lines = read_lines(caption_list, self._caption_files.encoding)
        if not uses_legacy_rules(self._data):
            captions_by_file = read_keyed_lines(caption_list, lines, files)
            if captions_by_file:
                return [parse_captions(captions_by_file[file]) for file in files]

        self._require_line_per_file(caption_list, lines)
        return [(line.text,) for line in lines]

    def _read_images(self, image_list: Path) -> list[str]:
        """Return the resolved path on each line of `image_list`, which must have one line per listed file."""
        lines = read_lines(image_list, self._caption_files.encoding)
        self._require_line_per_file(image_list, lines)
        return [self._paths.resolve(self._get_base_folder(image_list), line.text) for line in lines]

    def _require_line_per_file(self, other_list: Path, lines: Sequence[Line]) -> None:
        """Raise InputError unless the `lines` of `other_list` can be matched with the files by position."""
        if len(lines) != len(self._lines):
            raise InputError(
                f"{self._path} lists {len(self._lines)} files, but {other_list} has {len(lines)} lines that are not "
                "blank. They are matched by position, so each needs one line per file."
            )
        if uses_legacy_rules(self._data):
            return

        # A blank line may be spacing or a missing caption. It is spacing if both lists share it, or if it is regular.
        numbers = [line.number for line in lines]
        if numbers == [line.number for line in self._lines] or _are_evenly_spaced(numbers):
            return

        first_blank = min(set(range(1, numbers[-1] + 1)).difference(numbers))
        raise InputError(
            f"{other_list}:{first_blank}: this line is blank, so it is unclear which files the lines below it belong "
            "to. They are matched by position: give each file one line, and remove the blank ones."
        )


def _are_evenly_spaced(line_numbers: Sequence[int]) -> bool:
    """Return whether the numbers start at 1 and have a constant step, as 1, 3, 5 do in a double-spaced file."""
    gaps = {after - before for before, after in itertools.pairwise(line_numbers)}
    return line_numbers[0] == 1 and len(gaps) <= 1
