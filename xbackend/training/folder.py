"""A run's folder. Starting a run in one never costs what an earlier run left there."""

import contextlib
import fcntl
import itertools
import json
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from xbackend.checkpoint.folders import CHECKPOINTS, prune, saved_folders
from xbackend.errors import InputError
from xbackend.job.file import dump_job
from xbackend.job.schema import Job
from xbackend.messages import note
from xbackend.whole_files import written_whole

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

    @property
    def wandb(self) -> Path:
        return self.path / "wandb"

    @property
    def visualdl(self) -> Path:
        return self.path / "visualdl"

    @property
    def events(self) -> Path:
        return self.path / "events.jsonl"

    @property
    def ranks(self) -> Path:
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
    def holds_a_rehearsal(self) -> bool:
        return self.job.exists() and self.job.read_bytes().startswith(_REHEARSAL_MARK.encode())

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Make the folder, and keep other runs out of it. The claim ends with the process, however that ends."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (self.path / ".lock").open("a")
        except OSError as error:
            raise InputError(f"cannot make the folder {self.path}: {error.strerror}. Use another --output.") from None
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"another run is using {self.path}. Wait for it, or use another --output.") from None
            except OSError:
                note(f"{self.path} cannot be locked on its file system: start no second run in it")
            yield

    def check(self, rehearsal: bool) -> None:
        """Refuse, before any work is done, a folder that this run may not write to."""
        if rehearsal and (self.job.exists() or saved_folders(self.checkpoints)) and not self.holds_a_rehearsal:
            raise InputError(f"{self.path} holds a real run, which a rehearsal leaves alone. Use another --output.")

    def begin(self, job: Job, rehearsal: bool, resumed_step: int | None = None, damaged: Iterable[Path] = ()) -> None:
        """`resumed_step` is that of this folder's own checkpoint, if the run goes on from one."""
        try:
            prune(self.checkpoints, keep=None)  # First, since a save that filled the disk has left it full.
            if resumed_step is None:
                # Checkpoints go one by one, since their folder may be a mount or hold the user's own files.
                saved = saved_folders(self.checkpoints)
                records = [self.job, self.metrics, self.tensorboard, self.wandb, self.visualdl]
                records += [self.events] if saved else []  # One that failed before a save keeps its history.
                self._shelve([*saved, *filter(Path.exists, records), *self._results_after(-1)])
            else:
                self._shelve([*damaged, *self._results_after(resumed_step)])
                if self.metrics.exists():
                    self._forget_after(resumed_step)
            with written_whole(self.job) as own:
                own.write_text(_REHEARSAL_MARK * rehearsal + dump_job(job, complete=True), encoding="utf-8")
        except OSError as error:
            raise InputError(
                f"cannot write to {self.path}: {error.strerror}. Make room, or use another --output."
            ) from None

    def _results_after(self, step: int) -> list[Path]:
        found = [path for root in (self.exports, self.samples, self.profiles) for path in root.glob("step-*")]
        return [path for path in found if path.name[5:].isdecimal() and int(path.name[5:]) > step]

    def _shelve(self, earlier: list[Path]) -> None:
        if earlier:
            shelves = (self.path / "earlier" / str(number) for number in itertools.count(1))
            shelf = next(shelf for shelf in shelves if not shelf.exists())
            for path in earlier:
                target = shelf / path.relative_to(self.path)
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.move(path, target)
            note(f"moved an earlier run's files to {shelf}")

    def _forget_after(self, step: int) -> None:
        """Cut the metrics where the updates begin that will be made again, or at a line that a crash left torn."""
        with self.metrics.open("r+b") as file:
            file.truncate(sum(map(len, itertools.takewhile(lambda line: _is_kept(line, step), file))))


def _is_kept(line: bytes, last_step: int) -> bool:
    try:
        return line.endswith(b"\n") and bool(json.loads(line)["step"] <= last_step)
    except (ValueError, KeyError, TypeError):
        return True
