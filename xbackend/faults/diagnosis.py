"""From the ranks' pulses to a message that names the rank at fault."""

import math
from collections.abc import Iterable, Mapping, Sequence

from xbackend.faults.pulse import Pulse, interval

_MOST_STACKS, _MOST_NAMED = 4, 8


def diagnose(before: Mapping[int, Pulse], after: Mapping[int, Pulse], symptom: str) -> str:
    """The pulses were read some intervals apart. `symptom` is what the rank that asks has met."""
    if failed := [pulse for pulse in after.values() if pulse.error]:
        return f"{_named(failed[:1])} failed {failed[0].when}: {failed[0].error}"
    if silent := [pulse for rank, pulse in after.items() if not pulse.has_ended and pulse == before.get(rank)]:
        return with_last_words(f"{_named(silent)} died or froze: {symptom}.", silent, after)
    if stuck := [pulse for pulse in after.values() if not pulse.is_waiting]:
        return "\n".join([f"{_named(stuck)} stalled {stuck[0].when}: {symptom}.", *_stacks(stuck, "is")])
    cause = "Every rank waits for another or for its device, so suspect the network or a device"
    return "\n".join([f"{symptom}. {cause}.", *_stacks(after.values(), "waits")])


def silenced_first(pulses: Mapping[int, Pulse], times: Mapping[int, float]) -> str:
    """Once all are gone. `times` are those of the last pulses that were not meant to be the last."""
    first = min(times.values()) + 2 * interval(math.inf, len(pulses))
    lost = [pulses[rank] for rank, time in times.items() if time <= first]
    return with_last_words(f"{_named(lost)} fell silent, and the launcher has ended the job.", lost, pulses)


def with_last_words(headline: str, lost: Sequence[Pulse], pulses: Mapping[int, Pulse]) -> str:
    """A lost rank's last pulse may be some updates old. The others know how far the run had come."""
    if not lost:
        return headline
    latest = max(pulses.values(), key=lambda pulse: pulse.step)
    return "\n".join([f"{headline} That was {latest.when}.", *_stacks(lost, "was last seen")])


def _named(pulses: Sequence[Pulse]) -> str:
    if len(pulses) == 1:
        return f"rank {pulses[0].rank}"
    more = f" and {len(pulses) - _MOST_NAMED} more" * (len(pulses) > _MOST_NAMED)
    return f"ranks {', '.join(str(pulse.rank) for pulse in pulses[:_MOST_NAMED])}{more}"


def _stacks(pulses: Iterable[Pulse], verb: str) -> list[str]:
    """Each once, the rarest first."""
    groups: dict[str, list[Pulse]] = {}
    for pulse in pulses:
        groups.setdefault(pulse.stack, []).append(pulse)
    return [
        f"Rank {first.rank} (process {first.pid} on {first.host}){f', like {_named(others)},' if others else ''} "
        f"{verb} here, {first.when}:\n{first.stack}"
        for first, *others in sorted(groups.values(), key=len)[:_MOST_STACKS]
    ]
