"""`python -m xbackend.faults.post_mortem RUN`: explain a failure that no worker survived to report.

A launch script from `xb render` runs this as a last resort. A launcher kills the other workers once one is dead, and on
an accelerator they may be blocked in a collective until then. The only evidence left is the heartbeats: the status
files that each rank rewrote regularly in the run's folder.
"""

import sys
from pathlib import Path

from xbackend import messages
from xbackend.errors import RankError
from xbackend.faults.diagnosis import diagnose_ended_job
from xbackend.faults.heartbeat import is_failure_reported, last_heartbeat_time, read_heartbeats
from xbackend.faults.outcome import record_failure
from xbackend.rundir.folder import RunFolder


def explain_failure(folder: RunFolder) -> None:
    """Print and record which ranks fell silent first, unless none did or the failure has been reported already."""
    heartbeats = read_heartbeats(folder.ranks)

    silent_since = {}
    for rank, heartbeat in heartbeats.items():
        if not heartbeat.has_ended:
            silent_since[rank] = last_heartbeat_time(folder.ranks, rank)
    if not silent_since or is_failure_reported(folder.ranks):
        return

    failure = RankError(diagnose_ended_job(heartbeats, silent_since))
    messages.error(str(record_failure(folder, failure)))


if __name__ == "__main__":
    explain_failure(RunFolder(Path(sys.argv[1])))
