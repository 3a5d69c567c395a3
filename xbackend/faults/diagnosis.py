"""From the ranks' heartbeats to a message that names the rank at fault."""

import math
from collections.abc import Iterable, Mapping, Sequence

from xbackend.faults.heartbeat import Heartbeat, interval

_MOST_STACKS, _MOST_NAMED = 4, 8


def diagnose(before: Mapping[int, Heartbeat], after: Mapping[int, Heartbeat], symptom: str) -> str:
    """The heartbeats were read some intervals apart. `symptom` is what the rank that asks has met."""
    if failed := [heartbeat for heartbeat in after.values() if heartbeat.error]:
        return f"{_named(failed[:1])} failed {failed[0].when}: {failed[0].error}"
    if silent := [
        heartbeat for rank, heartbeat in after.items() if not heartbeat.has_ended and heartbeat == before.get(rank)
    ]:
        return with_last_words(f"{_named(silent)} died or froze: {symptom}.", silent, after)
    if stuck := [heartbeat for heartbeat in after.values() if not heartbeat.is_waiting]:
        return "\n".join([f"{_named(stuck)} stalled {stuck[0].when}: {symptom}.", *_stacks(stuck, "is")])
    cause = "Every rank waits for another or for its device, so suspect the network or a device"
    return "\n".join([f"{symptom}. {cause}.", *_stacks(after.values(), "waits")])


def silenced_first(heartbeats: Mapping[int, Heartbeat], times: Mapping[int, float]) -> str:
    """Once all are gone. `times` are those of the last heartbeats that were not meant to be the last."""
    first = min(times.values()) + 2 * interval(math.inf, len(heartbeats))
    lost = [heartbeats[rank] for rank, time in times.items() if time <= first]
    return with_last_words(f"{_named(lost)} fell silent, and the launcher has ended the job.", lost, heartbeats)


def with_last_words(headline: str, lost: Sequence[Heartbeat], heartbeats: Mapping[int, Heartbeat]) -> str:
    """A lost rank's last heartbeat may be some updates old. The others know how far the run had come."""
    if not lost:
        return headline
    latest = max(heartbeats.values(), key=lambda heartbeat: heartbeat.step)
    return "\n".join([f"{headline} That was {latest.when}.", *_stacks(lost, "was last seen")])


def _named(heartbeats: Sequence[Heartbeat]) -> str:
    if len(heartbeats) == 1:
        return f"rank {heartbeats[0].rank}"
    more = f" and {len(heartbeats) - _MOST_NAMED} more" * (len(heartbeats) > _MOST_NAMED)
    return f"ranks {', '.join(str(heartbeat.rank) for heartbeat in heartbeats[:_MOST_NAMED])}{more}"


def _stacks(heartbeats: Iterable[Heartbeat], verb: str) -> list[str]:
    """Each once, the rarest first."""
    groups: dict[str, list[Heartbeat]] = {}
    for heartbeat in heartbeats:
        groups.setdefault(heartbeat.stack, []).append(heartbeat)
    return [
        f"Rank {first.rank} (process {first.pid} on {first.host}){f', like {_named(others)},' if others else ''} "
        f"{verb} here, {first.when}:\n{first.stack}"
        for first, *others in sorted(groups.values(), key=len)[:_MOST_STACKS]
    ]
