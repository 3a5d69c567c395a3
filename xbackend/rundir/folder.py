"""`RunFolder`, which names the files in a run's output folder and reads and writes its resolved job.

The resolved job is the job with every default filled in. A rehearsal is a trial run of a job at toy size. Its resolved
job is marked, so that a real run does not take the rehearsal's checkpoints for its own.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from xbackend.files.atomic import atomic_write
from xbackend.files.documents import parse_toml, read_document
from xbackend.job.schema import Job
from xbackend.job.toml_writing import dump_job
from xbackend.rundir.checkpoints import CHECKPOINTS, step_folder

#: A job as plain data, by table. A recorded job stays in this form, since another release may have written it.
JobTables: TypeAlias = dict[str, Any]

#: The file, beside an update's samples, that lists their prompts.
PROMPTS = "prompts.json"
#: The first line of a rehearsal's resolved job.
_REHEARSAL_MARK = "# A rehearsal: the job at toy size.\n"


@dataclass(frozen=True)
class RunFolder:
    """The paths in a run's output folder. None of them needs to exist."""

    path: Path

    @property
    def job(self) -> Path:
        """The resolved job: the job that was trained, with every default filled in."""
        return self.path / "job.resolved.toml"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def events(self) -> Path:
        return self.path / "events.jsonl"

    @property
    def tensorboard(self) -> Path:
        return self.path / "tensorboard"

    @property
    def wandb(self) -> Path:
        return self.path / "wandb"

    @property
    def visualdl(self) -> Path:
        return self.path / "visualdl"

    @property
    def ranks(self) -> Path:
        """The folder of the ranks' heartbeat files."""
        return self.path / "ranks"

    @property
    def checkpoints(self) -> Path:
        return self.path / CHECKPOINTS

    @property
    def exports(self) -> Path:
        return self.path / "exports"

    @property
    def samples(self) -> Path:
        return self.path / "samples"

    @property
    def profiles(self) -> Path:
        return self.path / "profiles"

    @property
    def earlier(self) -> Path:
        """The folder to which earlier runs' files are moved, in subfolders numbered from 1."""
        return self.path / "earlier"

    @property
    def is_rehearsal(self) -> bool:
        """Whether the resolved job is that of a rehearsal, which is a trial of a job at toy size."""
        return self.job.exists() and self.job.read_bytes().startswith(_REHEARSAL_MARK.encode())

    def read_job(self) -> JobTables:
        """Return the tables of the resolved job, without checking them against the schema.

        Raises OSError if the file cannot be read, InputError if it is not text or is beyond the limits on size and
        nesting, and ValueError if it is not TOML.
        """
        return parse_toml(read_document(self.job), self.job)

    def write_job(self, job: Job, *, rehearsal: bool) -> None:
        """Record `job`, with all its defaults, as the resolved job. The file is replaced atomically."""
        text = dump_job(job, complete=True)
        if rehearsal:
            text = _REHEARSAL_MARK + text
        with atomic_write(self.job) as draft:
            draft.write_text(text, encoding="utf-8")


def result_folder(root: Path, step: int, number: int) -> Path:
    """Return the folder under `root` for the export or the samples of update `step`.

    `number` is 1 unless an earlier run's result has kept the plain name. A higher number becomes a suffix, as in
    `step-00000003.2`.
    """
    folder = step_folder(root, step)
    if number == 1:
        return folder
    return folder.with_name(f"{folder.name}.{number}")
