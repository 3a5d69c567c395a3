"""A run's folder. Starting a run in one never costs what an earlier run left there."""

import contextlib
import fcntl
import itertools
import json
import os
import re
import shutil
import socket
import tomllib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xbackend.errors import InputError
from xbackend.files.atomic import atomic_write
from xbackend.job.file import dump_job
from xbackend.job.schema import Job
from xbackend.messages import note
from xbackend.rundir.checkpoints import CHECKPOINTS, delete_unfinished, folder_for, readable_checkpoints, saved_folders
from xbackend.rundir.inputs import Inputs
from xbackend.rundir.manifest import ASSETS, MANIFEST, read_checkpoint
from xbackend.rundir.readers import readers_of, register_reader

#: Beside an update's samples: the list of their prompts.
PROMPTS = "prompts.json"
_REHEARSAL_MARK = "# A rehearsal: the job at toy size.\n"
_RESULT_NAME = re.compile(r"step-([0-9]+)(\.[0-9]+)?")
#: What the process that has claimed a folder writes into its lock.
_HOLDER = re.compile(rb"process [0-9]+ on [!-~]+")


def result_folder(root: Path, step: int, number: int) -> Path:
    """Of an update's export or samples. `number` is `RunFolder.result_number`."""
    folder = folder_for(root, step)
    return folder if number == 1 else folder.with_name(f"{folder.name}.{number}")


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
    def earlier(self) -> Path:
        return self.path / "earlier"

    @property
    def _left_in_place(self) -> Path:
        """Lists an earlier run's exports and samples that were not moved, since something reads them."""
        return self.earlier / "left-in-place.json"

    @property
    def holds_a_rehearsal(self) -> bool:
        return self.job.exists() and self.job.read_bytes().startswith(_REHEARSAL_MARK.encode())

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Make the folder, and keep other runs out of it. The claim ends with the process, however that ends."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (self.path / ".lock").open("a+b", buffering=0)
        except OSError as error:
            raise InputError(f"cannot make the folder {self.path}: {error.strerror}. Use another --output.") from None
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                lock.seek(0)
                holder = _HOLDER.match(lock.read(1000))
                named = f": {holder[0].decode()}" if holder else ""
                raise InputError(
                    f"another run is using {self.path}{named}. Wait for it, end it, or use another --output."
                ) from None
            except OSError:
                note(f"{self.path} cannot be locked on its file system: start no second run in it")
            with contextlib.suppress(OSError):  # On a full disk, the claim holds without a name.
                lock.truncate(0)
                lock.write(f"process {os.getpid()} on {socket.gethostname()}\n".encode())
            yield

    def check(self, rehearsal: bool) -> None:
        """Refuse, before any work is done, a folder that this run may not write to."""
        holds_a_run = self.job.exists() or saved_folders(self.checkpoints) or self._results_after(-1)
        if rehearsal and holds_a_run and not self.holds_a_rehearsal:
            raise InputError(f"{self.path} holds a real run, which a rehearsal leaves alone. Use another --output.")
        other = self._run_sharing_checkpoints()
        if other:
            raise InputError(
                f"{self.checkpoints} is the same folder as {other.checkpoints}, and holds that run's checkpoints. "
                "Link each run's to a folder of its own. To go on from the other run, use checkpoint.start_from."
            )

    def _run_sharing_checkpoints(self) -> "RunFolder | None":
        """The one that wrote the newest checkpoint here, through a link. A run that was moved or copied is none."""
        for folder in saved_folders(self.checkpoints)[-1:]:
            with contextlib.suppress(InputError, OSError, KeyError, TypeError):
                writer = RunFolder(Path(read_checkpoint(folder).manifest.job["output"]["dir"]))
                if writer.checkpoints.samefile(self.checkpoints) and not writer.path.samefile(self.path):
                    return writer
        return None

    def note_renamed_checkpoints(self, *, after_step: int) -> None:
        """A renamed one may be an earlier run's, so it is never resumed unasked."""
        saved = {folder.resolve() for folder in saved_folders(self.checkpoints)}
        for manifest in sorted(self.checkpoints.glob(f"*/{MANIFEST}")):
            if manifest.parent.resolve() in saved:
                continue
            with contextlib.suppress(InputError):
                step = read_checkpoint(manifest.parent).manifest.step
                if step > after_step:
                    note(
                        f"warning: {manifest.parent} has update {step}, but is passed over for its name. "
                        f"To go on from it, link or rename it to {folder_for(self.checkpoints, step)}"
                    )

    def require_movable_checkpoints(self, job: Job, resumed_step: int | None, damaged: Sequence[Path]) -> None:
        """Refuse a job that reads a checkpoint which `begin` must move, since the run will write its own there."""
        inputs = Inputs.of([job.model_dump(mode="json")], self.path)
        for checkpoint in saved_folders(self.checkpoints) if resumed_step is None else damaged:
            if inputs.has(checkpoint) or inputs.lie_in(checkpoint / ASSETS):
                raise InputError(
                    f"the job reads {checkpoint}, which this run would have to set aside for its own checkpoints. "
                    "Use another --output, or copy what the job reads to another place."
                )

    def begin(
        self,
        job: Job,
        rehearsal: bool,
        resumed_step: int | None = None,
        damaged: Iterable[Path] = (),
        *,
        has_updates: bool = True,
    ) -> None:
        """`resumed_step` is that of this folder's own checkpoint, if the run goes on from one.

        A start that only makes up an export or samples has no updates, and the record of what was trained stays.
        """
        try:
            delete_unfinished(self.checkpoints)  # First, since a save that filled the disk has left it full.
            if resumed_step is None:
                # Checkpoints go one by one, since their folder may be a mount or hold the user's own files.
                saved = saved_folders(self.checkpoints)
                records = [self.job, self.metrics, self.tensorboard, self.wandb, self.visualdl]
                records += [self.events] if saved else []  # One that failed before a save keeps its history.
                records = [path for path in records if path.exists()]
                self._set_aside(job, checkpoints=saved, records=records, results=self._results_after(-1))
            else:
                self._set_aside(job, checkpoints=list(damaged), records=[], results=self._results_after(resumed_step))
                if self.metrics.exists():
                    self._forget_after(resumed_step)
            if has_updates or not self.job.exists():
                with atomic_write(self.job) as own:
                    own.write_text(_REHEARSAL_MARK * rehearsal + dump_job(job, complete=True), encoding="utf-8")
        except OSError as error:
            raise InputError(
                f"cannot write to {self.path}: {error.strerror}. Make room, or use another --output."
            ) from None
        if not rehearsal:
            register_reader(self.path, runs=self._other_runs_read_by(job))

    def _other_runs_read_by(self, job: Job) -> set[Path]:
        """The folders of those whose exports the job reads."""
        inputs = Inputs.of([job.model_dump(mode="json")], self.path)
        above = {parent for path in inputs.paths for parent in path.parents}
        runs = [RunFolder(folder.parent.resolve()) for folder in above if folder.name == self.exports.name]
        return {run.path for run in runs if os.path.isfile(run.job)} - {self.path.resolve()}

    def _saved_jobs(self) -> list[dict[str, Any]]:
        """Of its checkpoints, and of those that were set aside."""
        roots = [self.checkpoints, *self.earlier.glob(f"*/{CHECKPOINTS}")]
        return [checkpoint.manifest.job for root in roots for checkpoint in readable_checkpoints(root)]

    def _jobs_of_readers(self) -> list[dict[str, Any]]:
        """Of the runs in other folders that have read this one's exports, whether or not they have saved yet."""
        jobs = []
        for reader in map(RunFolder, readers_of(self.path)):
            with contextlib.suppress(OSError, ValueError):
                jobs += reader._saved_jobs()
                with reader.job.open("rb") as file:
                    jobs.append(tomllib.load(file))
        return jobs

    def result_number(self, root: Path, step: int) -> int:
        """1, unless an earlier run's export or samples of this update have been left in `root`."""
        taken = self._results_left()
        return next(number for number in itertools.count(1) if result_folder(root, step, number) not in taken)

    def _results_left(self) -> set[Path]:
        try:
            listed = [self.path / name for name in json.loads(self._left_in_place.read_bytes())]
        except (OSError, ValueError, TypeError):
            return set()
        return {path for path in listed if path.exists()}

    def _results_after(self, step: int) -> list[Path]:
        found = [path for root in (self.exports, self.samples, self.profiles) for path in root.glob("step-*")]
        names = {path: _RESULT_NAME.fullmatch(path.name) for path in found}
        return [path for path, name in names.items() if name and int(name[1]) > step]

    def _set_aside(self, job: Job, *, checkpoints: list[Path], records: list[Path], results: list[Path]) -> None:
        """Move them to `earlier/N`, but for what the job, a checkpoint in this folder or another run reads."""
        if not (checkpoints or records or results):
            return
        inputs = Inputs.of([job.model_dump(mode="json"), *self._saved_jobs()], self.path)
        inputs_of_others = Inputs.of(self._jobs_of_readers(), self.path)
        staying = [path for path in results if inputs.overlap(path) or inputs_of_others.overlap(path)]
        left_before = self._results_left()

        moving = [path for checkpoint in checkpoints for path in _parts_to_move(checkpoint, inputs)]
        moving += records
        moving += [path for path in results if path not in staying]
        self._shelve(moving)

        for path in staying:
            if path not in left_before:
                note(f"{path} stays where it is, since this job or another run reads it")
        left = self._results_left().union(staying)
        if left or left_before:
            with atomic_write(self._left_in_place) as own:
                own.write_text(json.dumps(sorted(str(path.relative_to(self.path)) for path in left)), encoding="ascii")

    def _shelve(self, earlier: list[Path]) -> None:
        if earlier:
            shelves = (self.earlier / str(number) for number in itertools.count(1))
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


def _parts_to_move(checkpoint: Path, inputs: Inputs) -> list[Path]:
    """The whole folder, unless the user has put something into it that is read, such as an export."""
    entries = sorted(checkpoint.iterdir())
    movable = [entry for entry in entries if entry.name == ASSETS or not inputs.lie_in(entry)]
    return [checkpoint] if movable == entries or checkpoint.is_symlink() else movable


def _is_kept(line: bytes, last_step: int) -> bool:
    try:
        return line.endswith(b"\n") and bool(json.loads(line)["step"] <= last_step)
    except (ValueError, KeyError, TypeError):
        return True
