"""Report how a run ended: its closing message, its entry in `events.jsonl`, and its exit status.

Workers are started either by `xb train` itself, their parent, or by a launcher such as torchrun. The launcher may in
turn be wrapped by a launch script from `xb render`, which reads a status file that the workers append to.
"""

import os
import sys
from dataclasses import dataclass
from typing import NoReturn

from xbackend import messages
from xbackend.errors import InputError, RunError
from xbackend.faults.heartbeat import claim_failure_report, read_heartbeats
from xbackend.faults.parent import send_error_to_parent
from xbackend.faults.status_file import append_to_status_file
from xbackend.ranks import RankInfo
from xbackend.rundir.events import EventKind, record_event
from xbackend.rundir.folder import RunFolder

#: The exit status of a run that has stopped early and saved. It is EX_TEMPFAIL: rerunning the command resumes.
STOPPED_EXIT_STATUS = 75


@dataclass(frozen=True)
class Outcome:
    """How a run ended, if it did not fail."""

    #: The last update that has been made.
    step: int
    #: The closing message for the user.
    summary: str
    #: The signal or the setting that stopped the run early, if any did.
    stopped_by: str | None = None
    #: Whether the outcome is recorded in `events.jsonl`. False if the run had already finished before.
    should_record_event: bool = True


def report_outcome(folder: RunFolder, outcome: Outcome, rank_info: RankInfo | None) -> int:
    """Record and print the outcome, once for the whole job, and return this process's exit status.

    `rank_info` is that of a worker under a launcher, and None in a command that has started its own workers.
    """
    if rank_info is None or rank_info.rank == 0:
        _record_and_print(folder, outcome)

    if not outcome.stopped_by:
        return 0
    # A launcher would take the status for a failure, and an elastic one would start again. So if a launch script
    # has started the launcher, the script exits with the status instead.
    if rank_info and append_to_status_file(f"exit {STOPPED_EXIT_STATUS}"):
        return 0
    return STOPPED_EXIT_STATUS


def _record_and_print(folder: RunFolder, outcome: Outcome) -> None:
    kind: EventKind = "finish"
    text = outcome.summary
    if outcome.stopped_by:
        kind = "stop"
        text = f"Stopped by {outcome.stopped_by}. {outcome.summary}"

    if outcome.should_record_event:
        record_event(folder.events, kind, outcome.step, text)
    messages.FailSafeStream(sys.stdout).write(f"{text}\n")


def record_failure(folder: RunFolder, error: InputError | RunError) -> InputError | RunError:
    """Record a failure in `events.jsonl`, once for the whole job, and return the error that this process should show.

    Under a launcher every rank fails. The first to get here shows its whole error, and the others only a first line.
    """
    heartbeats = read_heartbeats(folder.ranks)
    if not heartbeats:
        return error  # No worker has started, so there is no run to record a failure of.

    if not claim_failure_report(folder.ranks):
        first_line = str(error).splitlines()[0]
        if isinstance(error, InputError):
            return InputError(first_line)
        return RunError(first_line)

    # Bad input that is found before training begins is not an event in the run's history.
    steps = [heartbeat.step for heartbeat in heartbeats.values() if heartbeat.is_training]
    if steps or isinstance(error, RunError):
        record_event(folder.events, "failure", max(steps, default=None), str(error))
    return error


def abort_worker(folder: RunFolder, error: RunError) -> NoReturn:
    """Report `error` and end this worker at once. Another thread calls this when the main thread is stuck."""
    try:
        if not send_error_to_parent(error):
            messages.error(str(record_failure(folder, error)))
        sys.stdout.flush()
    finally:
        os._exit(1)
