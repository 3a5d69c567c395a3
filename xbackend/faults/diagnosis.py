"""From the ranks' pulses to a message that names the rank at fault."""

from collections.abc import Iterable, Mapping, Sequence

from xbackend.faults.pulse import Pulse

_MOST_STACKS, _MOST_NAMED = 4, 8


def diagnose(before: Mapping[int, Pulse], after: Mapping[int, Pulse], symptom: str) -> str:
    """The pulses were read some intervals apart. `symptom` is what the rank that asks has met."""
    if failed := [pulse for pulse in after.values() if pulse.error]:
        return f"{_named(failed[:1])} failed {_when(failed[0])}: {failed[0].error}"
    if silent := [pulse for rank, pulse in after.items() if not pulse.has_ended and pulse == before.get(rank)]:
        return with_last_words(f"{_named(silent)} died or froze: {symptom}.", silent, after)
    if stuck := [pulse for pulse in after.values() if not pulse.is_waiting]:
        return "\n".join([f"{_named(stuck)} stalled {_when(stuck[0])}: {symptom}.", *_stacks(stuck, "is")])
    cause = "Every rank waits for another or for its device, so suspect the network or a device"
    return "\n".join([f"{symptom}. {cause}.", *_stacks(after.values(), "waits")])


def with_last_words(headline: str, lost: Sequence[Pulse], pulses: Mapping[int, Pulse]) -> str:
    """A lost rank's last pulse may be some updates old. The others know how far the run had come."""
    if not lost:
        return headline
    latest = max(pulses.values(), key=lambda pulse: pulse.step)
    return "\n".join([f"{headline} That was {_when(latest)}.", *_stacks(lost, "was last seen")])


def _when(pulse: Pulse) -> str:
    return f"after update {pulse.step}" if pulse.is_training else "while starting"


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
        f"{verb} here, {_when(first)}:\n{first.stack}"
        for first, *others in sorted(groups.values(), key=len)[:_MOST_STACKS]
    ]
