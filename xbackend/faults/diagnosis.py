"""Work out from the ranks' heartbeats which rank caused a hang or a failure, and describe it with its stack.

A `Heartbeat` is the status that each rank rewrites about once a second. A live rank's heartbeat changes every time, so
an unchanged one means that the rank is dead or frozen. The watchdog and the post-mortem command call this module.
"""

import math
from collections.abc import Iterable, Mapping, Sequence

from xbackend.faults.heartbeat import Heartbeat, heartbeat_interval

_MAX_STACKS_SHOWN = 4
_MAX_RANKS_NAMED = 8
#: Ranks whose last heartbeats are at most this many intervals apart count as having fallen silent together.
_SIMULTANEOUS_INTERVALS = 2


def diagnose(before: Mapping[int, Heartbeat], after: Mapping[int, Heartbeat], symptom: str) -> str:
    """Return a message that says which rank has caused a running job to hang or fail.

    The suspects are, in this order: a rank that has reported an error, ranks whose heartbeats have stopped, ranks that
    are alive and not waiting for any other, and lastly the network or a device.

    Args:
        before: The ranks' heartbeats, by rank.
        after: The same, read a few intervals later.
        symptom: What the caller has observed, such as a timeout.
    """
    for heartbeat in after.values():
        if heartbeat.error:
            return f"rank {heartbeat.rank} failed {heartbeat.progress_phrase}: {heartbeat.error}"

    silent = []
    for rank, heartbeat in after.items():
        if heartbeat == before.get(rank) and not heartbeat.has_ended:
            silent.append(heartbeat)
    if silent:
        return describe_lost_ranks(f"{_format_ranks(silent)} died or froze: {symptom}.", silent, after)

    stalled = [heartbeat for heartbeat in after.values() if not heartbeat.is_waiting]
    if stalled:
        headline = f"{_format_ranks(stalled)} stalled {stalled[0].progress_phrase}: {symptom}."
        return _append_stacks(headline, stalled, verb="is")

    headline = f"{symptom}. Every rank waits for another or for its device, so suspect the network or a device."
    return _append_stacks(headline, after.values(), verb="waits")


def diagnose_ended_job(heartbeats: Mapping[int, Heartbeat], silent_since: Mapping[int, float]) -> str:
    """Return a message that blames the ranks that fell silent first, in a job whose workers are all gone.

    `silent_since` has, for each rank that never sent a final heartbeat, the time of the last one that it did send.
    """
    longest_interval = heartbeat_interval(timeout_seconds=math.inf, world_size=len(heartbeats))
    cutoff = min(silent_since.values()) + _SIMULTANEOUS_INTERVALS * longest_interval
    lost = [heartbeats[rank] for rank, time in silent_since.items() if time <= cutoff]

    headline = f"{_format_ranks(lost)} fell silent, and the launcher has ended the job."
    return describe_lost_ranks(headline, lost, heartbeats)


def describe_lost_ranks(headline: str, lost: Sequence[Heartbeat], heartbeats: Mapping[int, Heartbeat]) -> str:
    """Return `headline`, followed by how far the run had come and by the last known stacks of the `lost` ranks."""
    if not lost:
        return headline

    # A lost rank's last heartbeat may be some updates old. The other ranks know how far the run had come.
    furthest = max(heartbeats.values(), key=lambda heartbeat: heartbeat.step)
    return _append_stacks(f"{headline} That was {furthest.progress_phrase}.", lost, verb="was last seen")


def _append_stacks(headline: str, heartbeats: Iterable[Heartbeat], *, verb: str) -> str:
    """Return `headline`, followed by a few of the ranks' distinct stacks. Each begins "Rank N ... VERB here".

    The rarest stack comes first, since the odd one out is the likeliest culprit.
    """
    by_stack: dict[str, list[Heartbeat]] = {}
    for heartbeat in heartbeats:
        by_stack.setdefault(heartbeat.stack, []).append(heartbeat)
    rarest_first = sorted(by_stack.values(), key=len)

    paragraphs = [headline]
    for first, *others in rarest_first[:_MAX_STACKS_SHOWN]:
        subject = f"Rank {first.rank} (process {first.pid} on {first.host})"
        if others:
            subject += f", like {_format_ranks(others)},"
        paragraphs.append(f"{subject} {verb} here, {first.progress_phrase}:\n{first.stack}")
    return "\n".join(paragraphs)


def _format_ranks(heartbeats: Sequence[Heartbeat]) -> str:
    """Return a phrase such as "rank 3" or "ranks 0, 1, 2". A long list ends in a count of the rest."""
    ranks = [str(heartbeat.rank) for heartbeat in heartbeats]
    if len(ranks) == 1:
        return f"rank {ranks[0]}"

    phrase = "ranks " + ", ".join(ranks[:_MAX_RANKS_NAMED])
    if len(ranks) > _MAX_RANKS_NAMED:
        phrase += f" and {len(ranks) - _MAX_RANKS_NAMED} more"
    return phrase
