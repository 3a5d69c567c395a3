"""Which of a run's complete checkpoints are no longer needed. A finished model never is among them."""

import itertools
from collections.abc import Sequence
from pathlib import Path

from xbackend.rundir.checkpoints import readable_checkpoints
from xbackend.rundir.manifest import Checkpoint, Manifest

#: A checkpoint that serves only to resume stays while it is among this many of the newest, since one may be damaged.
TIMED_CHECKPOINTS = 2
_LENGTH_KEYS = ("steps", "epochs", "max_epochs")


def surplus_checkpoints(root: Path, *, keep: int | None, keep_timed: int) -> list[Path]:
    """`keep` counts the checkpoints that the job asked for, so those that only serve to resume never displace one."""
    checkpoints = readable_checkpoints(root)
    timed = [one for one in checkpoints[:-keep_timed] if is_only_for_resuming(one.manifest, keep=keep)]
    asked_for = [one for one in checkpoints if not is_only_for_resuming(one.manifest, keep=keep)]
    beyond_keep = asked_for[:-keep] if keep else []
    unfinished = [one for one in beyond_keep if not _may_have_finished_a_run(one.manifest, checkpoints)]
    # A run that was stopped by hand or by the clock, and went on with other data, has left a model too.
    pairs = itertools.pairwise(checkpoints)
    last_of_their_data = [one for one, after in pairs if not _have_same_data(one.manifest, after.manifest)]
    return [one.folder for one in (*timed, *unfinished) if one not in last_of_their_data]


def is_only_for_resuming(manifest: Manifest, *, keep: int | None) -> bool:
    """Whether later checkpoints supersede it: the default timer's, and a stop's where no `keep` bounds those."""
    return manifest.occasion == "timer" or (manifest.occasion == "stop" and keep is None)


def _have_same_data(first: Manifest, second: Manifest) -> bool:
    if first.data_fingerprint and second.data_fingerprint:
        return first.data_fingerprint == second.data_fingerprint
    return first.data == second.data


def _may_have_finished_a_run(manifest: Manifest, checkpoints: Sequence[Checkpoint]) -> bool:
    if manifest.occasion is not None:
        return manifest.occasion == "end"
    # Format 1 recorded no occasion, so such a checkpoint goes only if its run is known to have been longer.
    length = _length(manifest)
    steps = length["steps"]
    if isinstance(steps, int) and length["max_epochs"] is None:
        return manifest.step >= steps
    later = (checkpoint.manifest for checkpoint in checkpoints if checkpoint.manifest.step > manifest.step)
    return not any(other.data == manifest.data and _length(other) == length for other in later)


def _length(manifest: Manifest) -> dict[str, object]:
    train = manifest.job.get("train", {})
    return {key: train.get(key) for key in _LENGTH_KEYS}
