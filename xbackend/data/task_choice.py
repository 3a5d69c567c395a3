"""Chooses the task of a job that sets no `train.objective`, from the columns of its data.

Only the first rows of a few files are read, and each task's spec says whether such rows are its own. Nothing here
raises an error about the data: a job whose rows are not recognized gets its model's default task, whose reader reports
what is wrong with them.
"""

import contextlib
import itertools
import os
import tempfile
import zipfile
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path, PurePath

from xbackend.data.cache import cache_folder, list_generated_folders
from xbackend.data.corpus import archives, downloads
from xbackend.data.corpus.corpus_file import CorpusFile, total_size
from xbackend.data.corpus.file_lists import read_file_list
from xbackend.data.corpus.file_names import (
    FORMAT_BY_EXTENSION,
    Format,
    describe_side_file,
    format_extension,
    has_generic_extension,
)
from xbackend.data.corpus.rows import RowReader
from xbackend.data.corpus.walk import is_glob, list_files_matching, walk_folder
from xbackend.errors import InputError
from xbackend.job.file import JobFile
from xbackend.job.model import resolve_model_offline
from xbackend.job.schema import InferredTask, Job
from xbackend.job.task_spec import TaskSpec, list_task_specs, task_spec
from xbackend.messages import collected_notes
from xbackend.spec.family import FamilySpec
from xbackend.spec.registry import family_spec

#: A folder is judged by the largest few of its first files, so that a huge one costs no more than a small one.
_MAX_FILES_LISTED = 2000
_MAX_FILES_OPENED = 8


def with_inferred_task(file: JobFile) -> JobFile:
    """Return the job with the task that its rows are for. It is unchanged if it names a task, or has no such rows."""
    job = file.job
    if job.train.objective:
        return file
    tasks = [task for task in list_task_specs() if task.reads_rows]
    if not _may_train_model(tasks, file):
        return file

    def is_row(columns: Collection[str]) -> bool:
        return job.data.text_key in columns or any(task.recognizes_columns(job, columns) for task in tasks)

    reader = RowReader(job.data.text_key, job.data.encoding, None, is_row=is_row)
    files = _list_first_files(file)
    for columns in _read_columns(files, reader):
        if is_row(columns):
            return replace(file, job=job.with_inferred_task(_choose_task(job, columns, tasks)))

    # The data may be on another machine. If it is here and `data.columns` does not fit it, the task's reader says so.
    if not files or job.data.columns:
        for task in tasks:
            if task.recognizes_keys(job):
                return replace(file, job=job.with_inferred_task(InferredTask(task.name)))
    return file


def _choose_task(job: Job, columns: Sequence[str], tasks: Sequence[TaskSpec]) -> InferredTask:
    """Return the task for rows with these columns. Rows that have `data.text_key` are text, whatever else they have."""
    task = next((task for task in tasks if task.recognizes_columns(job, columns)), None)
    if task is None:
        return InferredTask(name=None)
    text_key = job.data.text_key
    if text_key not in columns or job.data.columns:
        return InferredTask(task.name)
    return InferredTask(
        name=None,
        warning=(
            f"the rows have the column {text_key!r}, so every token of that text is learned. They also suit another "
            f'task: for that, set train.objective = "{task.name}". To go on without this warning, set it to '
            f'"{FamilySpec.default_task}"'
        ),
    )


def _may_train_model(tasks: Sequence[TaskSpec], file: JobFile) -> bool:
    """Whether one of the tasks is for the job's kind of model. It is true if the model is not known yet."""
    # The command reports a wrong model itself, and prints the notes about it.
    with contextlib.suppress(InputError), collected_notes():
        if file.job.model.family:
            family = family_spec(file.job.model.family)
        else:
            model = resolve_model_offline(file)
            if model is None:
                return True
            family = model.family
        return any(task.model_kind == task_spec(family.default_task).model_kind for task in tasks)
    return True


def _read_columns(files: Sequence[CorpusFile], reader: RowReader) -> Iterator[list[str]]:
    """Yield the columns of the largest files of rows. Token files, and a corpus of mostly plain text, have none."""
    if any(found.is_token_file for found in files):
        return

    candidates = files
    if len(files) > 1:
        candidates = [found for found in files if _is_table(found.name) or has_generic_extension(found.name)]
        texts = [found for found in files if found.format_by_name is Format.TEXT]
        if total_size(texts) > total_size(candidates):
            return

    for candidate in sorted(candidates, key=lambda found: -found.size)[:_MAX_FILES_OPENED]:
        try:
            with tempfile.TemporaryDirectory() as scratch:
                columns = reader.read_columns(candidate.path, Path(scratch))
        except (InputError, OSError):
            continue
        yield columns


def _list_first_files(file: JobFile) -> list[CorpusFile]:
    """Return some data files of the first entry of `data.path`, or none if it cannot be listed on this machine."""
    if not file.job.data.path:
        return []
    try:
        files = _list_entry(file, file.job.data.path[0].path)
    except (InputError, OSError, zipfile.BadZipFile):
        return []
    return [found for found in files if not describe_side_file(found.name)]


def _list_entry(file: JobFile, entry: str) -> list[CorpusFile]:
    """Return the files of a path, with the members of archives of tables in place of those archives."""
    path = file.path(entry)
    token_file = Path(f"{path}.bin")
    if os.path.lexists(token_file):
        return [CorpusFile(token_file, PurePath(token_file.name))]
    if os.path.isdir(path):
        folder = downloads.resolve_hub_snapshot(path)
        paths = itertools.islice(walk_folder(folder, list_generated_folders(file)), _MAX_FILES_LISTED)
        files = [CorpusFile(found, found.relative_to(folder)) for found in paths]
    elif os.path.isfile(path):
        # A file that the job names is used whatever it is called.
        named_file = CorpusFile(path, PurePath(f"rows{''.join(path.suffixes)}"))
        files = read_file_list(named_file, file.job.data.encoding) or [named_file]
    elif is_glob(entry):
        files = list_files_matching(os.path.expanduser(entry), file.root, list_generated_folders(file))
    else:
        return []

    files = files[:_MAX_FILES_LISTED]
    if any(_is_table(found.name) for found in files):
        return files
    for found in files:
        if _is_archive_of_tables(found.path):
            return archives.unpack_zip(found, cache_folder(file))[:_MAX_FILES_LISTED]
    return files


def _is_table(name: PurePath) -> bool:
    return FORMAT_BY_EXTENSION.get(format_extension(name), Format.TEXT) is not Format.TEXT


def _is_archive_of_tables(path: Path) -> bool:
    """Whether the file is a zip archive, most of whose bytes are in files of rows."""
    if path.suffix.lower() != ".zip":
        return False
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
    table_bytes = sum(member.file_size for member in members if _is_table(PurePath(member.filename)))
    return 2 * table_bytes > sum(member.file_size for member in members)
