"""Recognizes the folders that other programs keep inside a corpus: installed packages, and Spark's bookkeeping."""

import functools
import os
from collections.abc import Sequence
from pathlib import Path

from xbackend.data.corpus.compression import translate_read_errors
from xbackend.data.corpus.corpus_file import CorpusFile
from xbackend.errors import InputError

#: These folders contain Spark's and Hadoop's unfinished output, and a Delta table's history.
_BOOKKEEPING_FOLDERS = {"_temporary", "_spark_metadata", "_delta_log", "_change_data"}
#: One of these is at the top of every environment that venv, virtualenv, uv or conda creates.
_ENVIRONMENT_MARKERS = ("pyvenv.cfg", "conda-meta")


def find_installed_packages(files: Sequence[CorpusFile]) -> dict[CorpusFile, str]:
    """Return the files inside a Python environment or `node_modules`, each with a phrase that says which.

    Only the folders in `file.name` count, so a corpus that is itself inside an environment can still be read.
    """

    @functools.cache
    def is_environment(folder: Path) -> bool:
        return any(os.path.exists(folder / marker) for marker in _ENVIRONMENT_MARKERS)

    location_by_file = {}
    for file in files:
        folder_names = file.name.parent.parts
        folders = file.path.parents[: len(folder_names)]
        if any(is_environment(folder) for folder in folders):
            location_by_file[file] = "in a virtual environment"
        elif "node_modules" in folder_names:
            location_by_file[file] = "in node_modules"
    return location_by_file


def is_in_bookkeeping_folder(file: CorpusFile) -> bool:
    """Whether the file is in a folder that Spark, Hadoop or Delta keep for themselves, such as `_temporary`."""
    return not _BOOKKEEPING_FOLDERS.isdisjoint(file.name.parent.parts)


def require_no_delta_deletions(files: Sequence[CorpusFile]) -> None:
    """Raise InputError if the files include the log of a Delta table from which rows may have been deleted.

    Deleted rows stay in the table's Parquet files, so reading those directly would train on them.
    """
    for file in files:
        if file.name.parent.name == "_delta_log" and _may_record_deletions(file.path):
            raise InputError(
                f"{file.path.parent.parent} is a Delta table whose files may hold rows that were deleted or replaced. "
                "Export its present rows as Parquet, or name the files to train on with a glob."
            )


def _may_record_deletions(log_file: Path) -> bool:
    """Whether a file of a Delta table's transaction log has, or may hide, a `remove` action."""
    if log_file.suffix == ".parquet":
        return True  # A log checkpoint summarizes older entries, which may no longer exist.
    if log_file.suffix != ".json":
        return False
    with translate_read_errors(log_file):
        return b'"remove"' in log_file.read_bytes()
