"""Weights & Biases, which gets a process of its own: this module, run as a program, and fed lines of JSON.

Importing wandb 0.32 patches the standard streams, and a run hooks the exit and may signal the main thread.
None of that reaches a worker this way. And when the worker is killed, this process still closes the W&B run.
"""

import contextlib
import fcntl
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
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, TextIO

import psutil

from xbackend.faults.stopping import SIGNALS
from xbackend.messages import note
from xbackend.report.redaction import known_secrets, redacted_job, redacted_text
from xbackend.training.metrics import Metrics, Recorder

if TYPE_CHECKING:
    from xbackend.job.schema import Job
    from xbackend.training.folder import RunFolder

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
def wandb(job: "Job", folder: "RunFolder") -> Iterator[Recorder]:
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


class _Relay:
    """The program. It gives its own warning and then exits with 0, so that the worker adds none."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._variables = folder, dict(os.environ)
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
                file.seek(0)
                if not (own := file.read().strip()):
                    print(own := os.environ.get("WANDB_RUN_ID") or secrets.token_hex(6), file=file, flush=True)
                os.environ.setdefault("WANDB_RUN_ID", own)
                self._relay(lines)
        except BaseException as error:  # W&B raises SystemExit too.
            self._leave(f"W&B gets no more updates: {_cause(error)}. Training and metrics.jsonl go on")
        self._leave()

    def _relay(self, lines: TextIO) -> None:
        import wandb as library

        config = json.loads((self._folder / _CONFIG).read_bytes())
        try:
            run = library.init(config=config, settings=library.Settings(use_dot_wandb=False))
        except (library.errors.UsageError, library.errors.CommError) as error:
            if self._variables.get("WANDB_MODE") == "offline":
                raise
            self._say(f"warning: W&B is offline, for `wandb sync` to upload later: {_cause(error)}")
            self._begin_again_offline()
        if not (run.offline or run.disabled):
            self._say(f"W&B has this run at {run.url}")
        run.finish(exit_code=0 if self._log_all(run, lines) else 1)
        library.teardown()

    def _log_all(self, run: Any, lines: TextIO) -> bool:
        """Whether the training ended well.

        W&B's history only grows. Online it drops an update that it has had before, but `wandb sync` (0.32) would
        renumber it and all that follow. So an offline run leaves out what the earlier ones have logged.
        """
        mark = self._folder / f"{run.id}.step"
        mark.touch()
        highest, probed = int(mark.read_text() or -1), time.monotonic()
        with mark.open("r+b", buffering=0) as file:
            for line in lines:
                if line == _FINISHED or not line.endswith("\n"):
                    return line == _FINISHED
                figures = json.loads(line)
                if (step := figures.pop("step")) > highest:
                    os.pwrite(file.fileno(), b"%d" % (highest := step), 0)
                elif run.offline:
                    continue
                run.log(figures, step=step, commit=True)
                if run.offline and time.monotonic() - probed > 1:
                    _require_room(run.dir)
                    probed = time.monotonic()
        return False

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
    _Relay(Path(sys.argv[1])).run(sys.stdin)
