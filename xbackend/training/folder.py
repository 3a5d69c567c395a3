"""A run's folder. Starting a run in one never costs what an earlier run left there."""

import itertools
from dataclasses import dataclass
from pathlib import Path

from xbackend.errors import InputError
from xbackend.job.file import dump_job
from xbackend.job.schema import Job
from xbackend.messages import note

_REHEARSAL_MARK = "# A rehearsal: the job at toy size.\n"


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def job(self) -> Path:
        return self.path / "job.resolved.toml"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def tensorboard(self) -> Path:
        return self.path / "tensorboard"

    def check(self, rehearsal: bool) -> None:
        """Refuse, before any work is done, a folder that this run may not write to."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot make the folder {self.path}: {error.strerror}. Use another --output.") from None
        if rehearsal and self.job.exists() and not self.job.read_bytes().startswith(_REHEARSAL_MARK.encode()):
            raise InputError(f"{self.path} holds a real run, which a rehearsal leaves alone. Use another --output.")

    def begin(self, job: Job, rehearsal: bool) -> None:
        try:
            if earlier := [path for path in (self.job, self.metrics, self.tensorboard) if path.exists()]:
                shelves = (self.path / "earlier" / str(number) for number in itertools.count(1))
                shelf = next(shelf for shelf in shelves if not shelf.exists())
                shelf.mkdir(parents=True)
                for path in earlier:
                    path.rename(shelf / path.name)
                note(f"moved an earlier run's files to {shelf}")
            self.job.write_text(_REHEARSAL_MARK * rehearsal + dump_job(job, complete=True), encoding="utf-8")
        except OSError as error:
            raise InputError(f"cannot write to {self.path}: {error.strerror}. Use another --output.") from None
