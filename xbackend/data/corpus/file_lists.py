"""Reads a text file of paths, which a job may name in place of the data files themselves."""

import os
from collections.abc import Sequence
from pathlib import Path, PurePath

from xbackend.data.corpus.corpus_file import CorpusFile
from xbackend.data.corpus.file_names import DATA_EXTENSIONS, Format, format_extension
from xbackend.data.corpus.plain_text import read_text
from xbackend.data.corpus.previews import read_first_lines
from xbackend.data.split_names import TRAIN
from xbackend.errors import InputError


def read_file_list(file: CorpusFile, encoding: str) -> list[CorpusFile]:
    """Return the files that `file` lists, assigned to training, or an empty list if `file` is not a list of paths.

    Paths are relative to the list's folder. Blank lines, repeats and lines that start with `#` are ignored. A listed
    file that does not exist raises InputError.
    """
    if file.format_by_name is not Format.TEXT or not file.size:
        return []
    folder = file.path.parent
    if not _are_mostly_data_paths(read_first_lines(file.path, encoding), folder):
        return []

    lines = "".join(read_text(file.path, encoding)).splitlines()
    names = [line.strip() for line in lines if line.strip() and not line.startswith("#")]
    for name in names:
        if not os.path.isfile(folder / name):
            raise InputError(f"{file.path} lists {name}, which is not there. Restore the file, or delete that line.")
    return [CorpusFile(folder / name, PurePath(name), split=TRAIN) for name in dict.fromkeys(names)]


def _are_mostly_data_paths(lines: Sequence[str], folder: Path) -> bool:
    """Whether more than half of the lines are paths of existing data files, relative to `folder`."""
    data_names = [line for line in lines if format_extension(PurePath(line)) in DATA_EXTENSIONS]
    existing_names = [name for name in data_names if os.path.isfile(folder / name)]
    return 2 * len(existing_names) > len(lines)
