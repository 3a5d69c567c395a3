"""`python -m xbackend.training.wandb_relay FOLDER METRICS EARLIER FIRST_STEP`: the process that talks to W&B.

The relay reads each update's metrics from standard input, as a line of JSON, and logs them to a W&B run.

`tracker_wandb.py` starts it from rank 0, which is called the worker here. FOLDER is the run's W&B folder, METRICS its
metrics.jsonl, EARLIER the folder of archived earlier runs, and FIRST_STEP the worker's first update.
A point is one step's metrics, as a dict.

A W&B run's history is append-only: rewinding is a beta feature that needs the server. So if training resumes from a
checkpoint and repeats updates that W&B already has, the relay opens a successor. That is a new W&B run with an id such
as `ID-again-3f9a1c`, which first gets the updates before FIRST_STEP from METRICS.
"""

import contextlib
import fcntl
import itertools
import json
import os
import select
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NoReturn, TextIO

import psutil

from xbackend.faults.stop_reasons import STOP_SIGNALS
from xbackend.messages import note
from xbackend.rundir.metrics import Metrics
from xbackend.rundir.redaction import collect_secrets, redact_text
from xbackend.training.tracker_points import read_tracker_points
from xbackend.training.wandb_ids import NO_STEP, WandbRunIds

if TYPE_CHECKING:
    import wandb

#: The relay ends at most this long after the worker has.
WANDB_CLOSING_SECONDS = 60
#: The worker's last line, if the run did not fail.
FINISHED_LINE = "null\n"
#: The file in the W&B folder that holds the job, as the W&B run's config.
CONFIG_FILE = "job.json"

_STDIN = 0
_STDOUT = 1
_STDERR = 2
_DISK_PROBE_SECONDS = 1
_DISK_PROBE_BYTES = 4096
_MAX_CAUSE_CHARACTERS = 300


class _Relay:
    """The relay program. On an error it gives its own warning and exits with 0, so that the worker adds no other."""

    def __init__(self, *, folder: Path, metrics_file: Path, earlier_folder: Path, first_step: int) -> None:
        """Take the run's W&B folder, its metrics.jsonl, its folder of earlier runs and the next update's number."""
        self._folder = folder
        self._metrics_file = metrics_file
        self._earlier_folder = earlier_folder
        self._first_step = first_step
        self._initial_environment = dict(os.environ)
        self._training_succeeded = False
        self._exiting = threading.Lock()

        # Only our own notes reach the run's log. W&B and its service print to standard output, which is discarded.
        self._run_log = os.fdopen(os.dup(_STDERR), "w", errors="backslashreplace")
        os.dup2(_STDOUT, _STDERR)

    def run(self, lines: TextIO) -> None:
        """Log the worker's `lines` to W&B, and end the process."""
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)  # Slurm signals every process. The relay must end after the worker.
        threading.Thread(target=self._exit_if_closing_takes_too_long, daemon=True).start()

        try:
            with (self._folder / "run-id").open("a+") as id_file:
                with contextlib.suppress(OSError):
                    fcntl.flock(id_file, fcntl.LOCK_EX)  # The relay of a worker that was killed may still be closing.
                self._relay(WandbRunIds(id_file, self._folder), lines)
        except BaseException as error:  # W&B raises SystemExit too.
            self._exit(f"W&B gets no more updates: {_describe_error(error)}. Training and metrics.jsonl go on")
        self._exit()

    def _relay(self, ids: WandbRunIds, lines: TextIO) -> None:
        """Open a W&B run, give it any history that it lacks and then the worker's updates, and close it."""
        import wandb

        wandb_run = self._open_run_without_later_updates(ids)
        if not (wandb_run.offline or wandb_run.disabled):
            self._note(f"W&B has this run at {wandb_run.url}")

        history = read_tracker_points(self._metrics_file, before_step=self._first_step)
        new_points = self._read_points(lines)
        _log_points(wandb_run, ids, itertools.chain(history, new_points))

        wandb_run.finish(exit_code=0 if self._training_succeeded else 1)
        wandb.teardown()

    def _open_run_without_later_updates(self, ids: WandbRunIds) -> "wandb.Run":
        """Open the current W&B run, or a successor if that run already has updates that are about to be made again."""
        if self._was_used_by_archived_run(ids) or ids.read_last_step() >= self._first_step:
            self._begin_successor(ids)
        wandb_run = self._open_run(ids)

        # Another folder may have logged to this id.
        if wandb_run.resumed and _read_last_step_on_server(wandb_run) >= self._first_step:
            wandb_run.finish()
            self._begin_successor(ids)
            wandb_run = self._open_run(ids)
        return wandb_run

    def _was_used_by_archived_run(self, ids: WandbRunIds) -> bool:
        """Return whether an earlier run, now archived in `earlier/`, logged to the current id.

        That happens when the user fixes WANDB_RUN_ID, and starts training afresh in the same folder.
        """
        earlier_wandb_folders = self._earlier_folder.glob(f"*/{self._folder.name}")
        return any((folder / ids.step_file.name).exists() for folder in earlier_wandb_folders)

    def _begin_successor(self, ids: WandbRunIds) -> None:
        """Switch to a new W&B run, and tell the user why."""
        superseded = ids.current
        ids.begin_successor()
        self._note(
            f"the W&B run {superseded} has outdated values from update {self._first_step} on, which W&B cannot delete. "
            f"Logging continues in the run {ids.current}, which also gets the earlier updates"
        )

    def _open_run(self, ids: WandbRunIds) -> "wandb.Run":
        """Open the W&B run with the current id. If W&B cannot go online, the relay starts again offline."""
        import wandb

        config = json.loads((self._folder / CONFIG_FILE).read_bytes())

        # A successor is new to the server, whatever WANDB_RESUME says of the user's own id.
        resume: Literal["allow"] | None = None
        if ids.current != ids.original:
            resume = "allow"

        try:
            settings = wandb.Settings(use_dot_wandb=False)
            return wandb.init(id=ids.current, resume=resume, config=config, settings=settings)
        except (wandb.errors.UsageError, wandb.errors.CommError) as error:
            if self._initial_environment.get("WANDB_MODE") == "offline":
                raise
            self._note(f"warning: W&B is offline, for `wandb sync` to upload later: {_describe_error(error)}")
            self._restart_offline()

    def _read_points(self, lines: TextIO) -> Iterator[Metrics]:
        """Yield the worker's points until it finishes or dies, and remember which of the two it did."""
        for line in lines:
            if line == FINISHED_LINE:
                self._training_succeeded = True
                return
            if not line.endswith("\n"):
                return
            yield json.loads(line)

    def _restart_offline(self) -> NoReturn:
        """Replace this process by an offline relay. No update has been read yet, so none is lost.

        A new process is needed because a W&B service that has timed out still holds the run's id.
        """
        _kill_wandb_services()
        os.dup2(self._run_log.fileno(), _STDERR)
        os.execve(sys.executable, sys.orig_argv, self._initial_environment | {"WANDB_MODE": "offline"})

    def _exit_if_closing_takes_too_long(self) -> None:
        """Wait until the worker has gone, give W&B its time to close, and then end the process."""
        # The pipe hangs up when the worker closes it or dies, however much is still unread.
        poll = select.poll()
        poll.register(_STDIN, select.POLLHUP)
        poll.poll()

        time.sleep(WANDB_CLOSING_SECONDS)
        self._exit(f"W&B has not finished in {WANDB_CLOSING_SECONDS} s. `wandb sync` uploads what is in {self._folder}")

    def _note(self, text: str) -> None:
        """Write a note, without secrets, to the run's log."""
        with contextlib.suppress(OSError), contextlib.redirect_stderr(self._run_log):
            note(redact_text(text, collect_secrets({})))

    def _exit(self, warning: str | None = None) -> None:
        """End the process and W&B's services. Of two threads that call this, only the first gives its warning."""
        with self._exiting:
            if warning:
                self._note(f"warning: {warning}")
            _kill_wandb_services()
            os._exit(0)


def _read_last_step_on_server(wandb_run: "wandb.Run") -> int:
    """Return the last update of a resumed W&B run. In wandb 0.32, `Run.step` is only right after the first `log`."""
    last_step: int = wandb_run.summary.get("_step", NO_STEP)  # type: ignore[no-untyped-call]
    return last_step


def _log_points(wandb_run: "wandb.Run", ids: WandbRunIds, points: Iterable[Metrics]) -> None:
    """Log the points that the W&B run has not had yet, and keep its step file up to date.

    No update may be logged twice: `wandb sync` (0.32) would renumber it, and all that follow.
    """
    last_step = ids.read_last_step()
    last_probe_time = time.monotonic()
    ids.step_file.touch()
    with ids.step_file.open("r+b", buffering=0) as step_file:
        for point in points:
            step = int(point.pop("step") or 0)
            if step <= last_step:
                continue

            last_step = step
            os.pwrite(step_file.fileno(), b"%d" % step, 0)
            wandb_run.log(point, step=step, commit=True)

            if wandb_run.offline and time.monotonic() - last_probe_time > _DISK_PROBE_SECONDS:
                _require_disk_space(wandb_run.dir)
                last_probe_time = time.monotonic()


def _kill_wandb_services() -> None:
    """Kill the processes that the wandb library has started, and give them a moment to go."""
    services = psutil.Process().children(recursive=True)
    for service in services:
        with contextlib.suppress(psutil.Error):
            service.kill()
    psutil.wait_procs(services, timeout=1)


def _require_disk_space(folder: str) -> None:
    """Raise OSError if `folder` is on a full disk, where wandb 0.32 would lose updates without saying so."""
    with tempfile.TemporaryFile(buffering=0, dir=folder) as probe:
        probe.write(bytes(_DISK_PROBE_BYTES))


def _describe_error(error: BaseException) -> str:
    """Return an error's message as one short line without a full stop, or its type if it has no message."""
    message = str(getattr(error, "strerror", None) or error)
    one_line = " ".join(message.split()).rstrip(".")
    return one_line[:_MAX_CAUSE_CHARACTERS] or type(error).__name__


def main() -> None:
    folder, metrics_file, earlier_folder, first_step = sys.argv[1:]
    relay = _Relay(
        folder=Path(folder),
        metrics_file=Path(metrics_file),
        earlier_folder=Path(earlier_folder),
        first_step=int(first_step),
    )
    relay.run(sys.stdin)


if __name__ == "__main__":
    main()
