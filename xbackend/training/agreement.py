"""Checks, before training, that all ranks share the run folder, have the same data, and resume the same checkpoint.

Every rank must call these functions, because they use collectives. `backend.max_over_ranks` is an all-reduce of the
maximum. It also serves as a broadcast, when all ranks but one contribute 0.
"""

import errno
import functools
import os
import secrets
import time
from pathlib import Path

from xbackend.backend import Backend
from xbackend.errors import InputError
from xbackend.faults.long_work import LongWork
from xbackend.rundir.checksums import find_checksum_mismatch
from xbackend.rundir.manifest import Checkpoint, checksum_mismatch_error
from xbackend.runplan import RunPlan, plan_without_checkpoint
from xbackend.seeds import derive_seed

#: How long a network file system may take to show one node's file to the others.
_SHARING_SECONDS = 10
_POLL_SECONDS = 0.2
#: The numbers that ranks exchange here stay below this, so that every collective library carries them exactly.
_NUMBER_LIMIT = 2**31


def require_shared_folder(folder: Path, backend: Backend) -> None:
    """Raise InputError on every rank unless all of them see a file that the first rank writes into `folder`.

    Every rank writes its own part of a checkpoint, so a folder that is not shared could never hold a complete one.
    """
    own_number = 0
    own_errno = 0
    if backend.rank == 0:
        own_number = secrets.randbelow(_NUMBER_LIMIT)
        try:
            (folder / f".shared-{own_number}").touch()
        except OSError as error:
            own_errno = error.errno or errno.EIO
    number, write_errno = backend.max_over_ranks(own_number, own_errno)
    if write_errno:
        raise InputError(f"cannot write to {folder}: {os.strerror(write_errno)}. Use another --output.")
    marker = folder / f".shared-{number}"

    # Listing the folder refreshes what a network file system remembers of it.
    deadline = time.monotonic() + _SHARING_SECONDS
    while marker not in folder.glob(".shared-*") and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)

    # The result is 0 if every rank sees the marker. Rank 0 wrote the marker, and so cannot be the one that misses it.
    (rank_without_marker,) = backend.max_over_ranks(0 if marker.exists() else backend.rank)
    if backend.rank == 0:
        marker.unlink()
    if rank_without_marker:
        raise InputError(
            f"rank {rank_without_marker} does not see the files that rank 0 writes, so no checkpoint could be saved. "
            f"Put {folder} on storage that all nodes share."
        )


def agree_on_start(plan: RunPlan, backend: Backend, long_work: LongWork) -> RunPlan:
    """Verify the checkpoint that `plan` resumes, and return the plan that all ranks will follow.

    If a file fails its checksum, the plan is made again without that checkpoint, and is checked in turn. Raises
    InputError if the ranks disagree on the data or on the first update.
    """
    while True:
        _require_one_start(plan, backend)
        if plan.resume is None:
            return plan

        damaged_file = _find_damaged_file(plan.resume, backend, long_work)
        if damaged_file is None:
            return plan
        plan = plan_without_checkpoint(plan, checksum_mismatch_error(plan.resume.folder, damaged_file))


def _find_damaged_file(checkpoint: Checkpoint, backend: Backend, long_work: LongWork) -> str | None:
    """Return, on every rank, the name of a file that fails its checksum, or None. Each rank reads some of the files."""
    checksums = checkpoint.manifest.checksums
    names = sorted(checksums)
    own_names = names[backend.rank :: backend.world_size]
    # Reading can take longer than the collective timeout, which `long_work` waits out safely.
    own_damaged = long_work.run(functools.partial(find_checksum_mismatch, checkpoint.folder, checksums, own_names))

    (index,) = backend.max_over_ranks(names.index(own_damaged) if own_damaged else -1)
    if index < 0:
        return None
    return names[index]


def _require_one_start(plan: RunPlan, backend: Backend) -> None:
    """Raise InputError unless all ranks have found the same data and start after the same update.

    Under an external launcher such as torchrun, each worker looks for the data and the checkpoint on its own.
    """
    setup = plan.setup
    step = plan.start.step
    data = derive_seed(setup.data_digest, setup.data_fingerprint, setup.samples_per_epoch) % _NUMBER_LIMIT

    # The largest of the negated numbers is the smallest number, so one collective gives the minimum and maximum.
    latest_step, negated_step, largest_data, negated_data = backend.max_over_ranks(step, -step, data, -data)
    earliest_step = -negated_step
    if largest_data != -negated_data:
        raise InputError("the workers have found different data. Run `xb check` on each node, and compare.")
    if latest_step != earliest_step:
        raise InputError(
            f"some workers would start after update {earliest_step} and others after {latest_step}. "
            f"Put {plan.folder.path} on storage that all nodes share."
        )
