"""Weights & Biases, which gets a process of its own: this module, run as a program, and fed lines of JSON.

Importing wandb 0.32 patches the standard streams, and a run hooks the exit and may signal the main thread.
None of that reaches a worker this way. And when the worker is killed, this process still closes the W&B run.

A W&B run's history only grows, and rewinding is a beta feature that needs the server. So where updates are made again,
a new W&B run succeeds the old one, and is first given the history that still counts.
"""

import contextlib
import fcntl
import itertools
import json
import os
import secrets
import select
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NoReturn, TextIO

import psutil

from xbackend.faults.stopping import SIGNALS
from xbackend.messages import note
from xbackend.rundir.metrics import Metrics, Recorder, points_before
from xbackend.rundir.redaction import known_secrets, redacted_job, redacted_text

if TYPE_CHECKING:
    from xbackend.job.schema import Job
    from xbackend.rundir.folder import RunFolder

#: From the worker's end to this process's, at most.
CLOSING_SECONDS = 60
#: The last line of a run that did not fail.
_FINISHED = "null\n"
_CONFIG = "job.json"
#: The user's variables come before these.
_DEFAULTS = {
    "WANDB_PROJECT": "xbackend",
    "WANDB_RESUME": "allow",
    "WANDB_INIT_TIMEOUT": "30",
    "WANDB_ERROR_REPORTING": "false",
    # All of these would describe W&B's own process, or only the first machine.
    "WANDB_CONSOLE": "off",
    "WANDB_DISABLE_GIT": "true",
    "WANDB_X_DISABLE_META": "true",
    "WANDB_X_DISABLE_MACHINE_INFO": "true",
    "WANDB_X_DISABLE_STATS": "true",
    "WANDB_X_SAVE_REQUIREMENTS": "false",
}


@contextlib.contextmanager
def wandb(job: "Job", folder: "RunFolder", first_step: int = 1) -> Iterator[Recorder]:
    folder.wandb.mkdir(exist_ok=True)
    place = folder.path.absolute()
    own = {"WANDB_DIR": str(place), "WANDB_NAME": os.fsencode(place.name).decode(errors="replace")}
    variables = _DEFAULTS | own | {name: value for name, value in os.environ.items() if value or "WANDB_" not in name}
    if folder.holds_a_rehearsal:
        variables |= own | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
        variables.pop("WANDB_RUN_ID", None)  # Or syncing it would add to the real run.
    config = redacted_job(job.without_secrets().model_dump(mode="json", exclude_none=True), known_secrets(job.env))
    (folder.wandb / _CONFIG).write_text(json.dumps(config), encoding="ascii")
    # Without a terminal, nothing can prompt for a login. -P keeps a folder named wandb from being imported.
    command = [sys.executable, "-P", "-m", __name__, str(folder.wandb.absolute())]
    command += [str(folder.metrics.absolute()), str(folder.earlier.absolute()), str(first_step)]
    process = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, env=variables, text=True, start_new_session=True
    )
    assert process.stdin is not None
    pipe = process.stdin

    def send(line: Metrics) -> None:
        print(json.dumps(line), file=pipe, flush=True)

    try:
        with contextlib.suppress(BrokenPipeError), pipe:
            yield send
            pipe.write(_FINISHED)
    finally:
        status = process.wait()
    if status:
        raise ChildProcessError(f"its process ended with status {status}")


class _RunIds:
    """The W&B runs of a folder. `file` lists their ids, oldest first, and `ID.step` has the last update of each."""

    def __init__(self, file: TextIO, folder: Path) -> None:
        self._file = file
        self._folder = folder
        file.seek(0)
        listed = file.read().split()
        #: The id that the user has chosen, or that the folder was given. Its successors add an ending to it.
        self.first = os.environ.get("WANDB_RUN_ID") or next(iter(listed), secrets.token_hex(6))
        lineage = [name for name in listed if name == self.first or name.startswith(f"{self.first}-again-")]
        self.current = lineage[-1] if lineage else self._add(self.first)

    @property
    def mark(self) -> Path:
        return self._folder / f"{self.current}.step"

    def last_step(self) -> int:
        """That the current run has been given, or -1."""
        return int(self.mark.read_bytes() or -1) if self.mark.exists() else -1

    def begin_successor(self) -> None:
        self.current = self._add(f"{self.first}-again-{secrets.token_hex(3)}")

    def _add(self, name: str) -> str:
        print(name, file=self._file, flush=True)
        return name


class _Relay:
    """The program. It gives its own warning and then exits with 0, so that the worker adds none."""

    def __init__(self, *, folder: Path, metrics: Path, earlier: Path, first_step: int) -> None:
        self._folder = folder
        self._metrics = metrics
        self._earlier = earlier
        self._first_step = first_step
        self._variables = dict(os.environ)
        self._has_ended_well = False
        # Of what W&B and its service print, nothing reaches the run's log.
        self._log = os.fdopen(os.dup(2), "w", errors="backslashreplace")
        os.dup2(1, 2)
        self._leaving = threading.Lock()

    def run(self, lines: TextIO) -> None:
        for number in SIGNALS:
            signal.signal(number, signal.SIG_IGN)  # Slurm signals every process. This one ends after the worker.
        threading.Thread(target=self._end_in_time, daemon=True).start()
        try:
            with (self._folder / "run-id").open("a+") as file:
                with contextlib.suppress(OSError):
                    fcntl.flock(file, fcntl.LOCK_EX)  # The process of a worker that was killed may still be closing.
                self._relay(_RunIds(file, self._folder), lines)
        except BaseException as error:  # W&B raises SystemExit too.
            self._leave(f"W&B gets no more updates: {_cause(error)}. Training and metrics.jsonl go on")
        self._leave()

    def _relay(self, ids: _RunIds, lines: TextIO) -> None:
        import wandb as library

        # An id that the user has chosen outlives a run that was set aside.
        was_set_aside = any((path / ids.mark.name).exists() for path in self._earlier.glob(f"*/{self._folder.name}"))
        if was_set_aside or ids.last_step() >= self._first_step:
            self._succeed(ids)
        run = self._open(ids)
        # Another folder may have logged to it. In wandb 0.32, `run.step` does not tell before the first update.
        if run.resumed and run.summary.get("_step", -1) >= self._first_step:
            run.finish()
            self._succeed(ids)
            run = self._open(ids)
        if not (run.offline or run.disabled):
            self._say(f"W&B has this run at {run.url}")
        self._log_all(run, ids, itertools.chain(points_before(self._metrics, self._first_step), self._received(lines)))
        run.finish(exit_code=0 if self._has_ended_well else 1)
        library.teardown()

    def _succeed(self, ids: _RunIds) -> None:
        superseded = ids.current
        ids.begin_successor()
        self._say(
            f"the W&B run {superseded} has values from update {self._first_step} on that no longer count, and cannot "
            f"take them back. The run {ids.current} succeeds it, with all the history that counts"
        )

    def _open(self, ids: _RunIds) -> Any:
        import wandb as library

        config = json.loads((self._folder / _CONFIG).read_bytes())
        # A successor is new to the server, whatever WANDB_RESUME says of the user's own id.
        resume: Literal["allow"] | None = None if ids.current == ids.first else "allow"
        try:
            settings = library.Settings(use_dot_wandb=False)
            return library.init(id=ids.current, resume=resume, config=config, settings=settings)
        except (library.errors.UsageError, library.errors.CommError) as error:
            if self._variables.get("WANDB_MODE") == "offline":
                raise
            self._say(f"warning: W&B is offline, for `wandb sync` to upload later: {_cause(error)}")
            self._begin_again_offline()

    def _received(self, lines: TextIO) -> Iterator[Metrics]:
        for line in lines:
            if line == _FINISHED or not line.endswith("\n"):
                self._has_ended_well = line == _FINISHED
                return
            yield json.loads(line)

    def _log_all(self, run: Any, ids: _RunIds, points: Iterable[Metrics]) -> None:
        """Each update once: `wandb sync` (0.32) would renumber one that the run has had, and all that follow."""
        last_step = ids.last_step()
        probed = time.monotonic()
        ids.mark.touch()
        with ids.mark.open("r+b", buffering=0) as mark:
            for point in points:
                step = int(point.pop("step") or 0)
                if step <= last_step:
                    continue
                last_step = step
                os.pwrite(mark.fileno(), b"%d" % step, 0)
                run.log(point, step=step, commit=True)
                if run.offline and time.monotonic() - probed > 1:
                    _require_room(run.dir)
                    probed = time.monotonic()

    def _begin_again_offline(self) -> NoReturn:
        """In a new process, since a service that has timed out still holds the run's id. No update has been read."""
        _end_services()
        os.dup2(self._log.fileno(), 2)
        os.execve(sys.executable, sys.orig_argv, self._variables | {"WANDB_MODE": "offline"})

    def _end_in_time(self) -> None:
        """The pipe hangs up when the worker closes it or dies, however much is still unread."""
        poll = select.poll()
        poll.register(0, select.POLLHUP)
        poll.poll()
        time.sleep(CLOSING_SECONDS)
        self._leave(f"W&B has not finished in {CLOSING_SECONDS} s. `wandb sync` uploads what is in {self._folder}")

    def _say(self, text: str) -> None:
        with contextlib.suppress(OSError), contextlib.redirect_stderr(self._log):
            note(redacted_text(text, known_secrets({})))

    def _leave(self, warning: str = "") -> None:
        with self._leaving:
            if warning:
                self._say(f"warning: {warning}")
            _end_services()
            os._exit(0)


def _end_services() -> None:
    services = psutil.Process().children(recursive=True)
    for service in services:
        with contextlib.suppress(psutil.Error):
            service.kill()
    psutil.wait_procs(services, timeout=1)


def _require_room(folder: str) -> None:
    """On a full disk, wandb 0.32 loses updates and tells no one."""
    with tempfile.TemporaryFile(buffering=0, dir=folder) as probe:
        probe.write(bytes(4096))


def _cause(error: BaseException) -> str:
    return " ".join(str(getattr(error, "strerror", None) or error).split()).rstrip(".")[:300] or type(error).__name__


if __name__ == "__main__":
    _Relay(
        folder=Path(sys.argv[1]), metrics=Path(sys.argv[2]), earlier=Path(sys.argv[3]), first_step=int(sys.argv[4])
    ).run(sys.stdin)
