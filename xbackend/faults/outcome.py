"""How a run ends: its last words, its entry among the events, and its exit status."""

import os
import sys
from dataclasses import dataclass
from typing import NoReturn

from xbackend import messages
from xbackend.errors import InputError, RunError
from xbackend.faults.heartbeat import claim_verdict, read_heartbeats
from xbackend.faults.parent import tell_parent
from xbackend.faults.stopping import tell_script
from xbackend.ranks import RankInfo
from xbackend.rundir.events import record_event
from xbackend.rundir.folder import RunFolder

#: sysexits' EX_TEMPFAIL: the run is saved, and the same command goes on with it.
STOPPED = 75


@dataclass(frozen=True)
class Outcome:
    """Of a run that did not fail."""

    step: int
    summary: str
    #: What stopped it early.
    stopped_by: str | None = None
    is_event: bool = True


def conclude(folder: RunFolder, ending: Outcome, rank_info: RankInfo | None) -> int:
    """Returns this process's exit status."""
    if rank_info is None or rank_info.rank == 0:
        text = f"Stopped by {ending.stopped_by}. {ending.summary}" if ending.stopped_by else ending.summary
        if ending.is_event:
            record_event(folder.events, "stop" if ending.stopped_by else "finish", ending.step, text)
        messages.Forgiving(sys.stdout).write(f"{text}\n")
    # A launcher would take the status for a failure, and an elastic one would start again.
    return STOPPED if ending.stopped_by and not (rank_info and tell_script(f"exit {STOPPED}")) else 0


def verdict(folder: RunFolder, error: InputError | RunError) -> InputError | RunError:
    """Under a launcher every rank fails. The first records its error and says it whole, and the others a line."""
    if not (heartbeats := read_heartbeats(folder.ranks)):
        return error
    if not claim_verdict(folder.ranks):
        return (InputError if isinstance(error, InputError) else RunError)(str(error).splitlines()[0])
    steps = [heartbeat.step for heartbeat in heartbeats.values() if heartbeat.is_training]
    if steps or isinstance(error, RunError):
        record_event(folder.events, "failure", max(steps, default=None), str(error))
    return error


def abandon(folder: RunFolder, error: RunError) -> NoReturn:
    """End a worker whose main thread cannot."""
    try:
        if not tell_parent(error):
            messages.error(str(verdict(folder, error)))
        sys.stdout.flush()
    finally:
        os._exit(1)
