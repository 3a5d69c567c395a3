"""`python -m xbackend.faults.post_mortem RUN`: a rendered script's last resort, where no worker lived to say why.

A launcher kills the others once one is dead, and on an accelerator they may sit in a collective until then.
"""

import sys
from pathlib import Path

from xbackend.errors import RankError
from xbackend.faults.diagnosis import silenced_first
from xbackend.faults.heartbeat import VERDICT, read_heartbeats, written_at
from xbackend.faults.outcome import verdict
from xbackend.messages import error
from xbackend.rundir.folder import RunFolder


def explain(folder: RunFolder) -> None:
    heartbeats = read_heartbeats(folder.ranks)
    times = {rank: written_at(folder.ranks, rank) for rank, heartbeat in heartbeats.items() if not heartbeat.has_ended}
    if times and not (folder.ranks / VERDICT).exists():
        error(str(verdict(folder, RankError(silenced_first(heartbeats, times)))))


if __name__ == "__main__":
    explain(RunFolder(Path(sys.argv[1])))
