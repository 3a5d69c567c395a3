"""What the ranks must agree on before they train: the folder, the data, and a checkpoint that is whole."""

import functools
import secrets
import time
from pathlib import Path

from xbackend.backend import Backend
from xbackend.errors import InputError
from xbackend.faults.long_work import LongWork
from xbackend.rundir.checksums import first_mismatch
from xbackend.rundir.manifest import altered
from xbackend.runplan import RunPlan, plan_without_checkpoint
from xbackend.seeds import derive_seed

_SHARING_SECONDS = 10


def require_one_folder(folder: Path, backend: Backend) -> None:
    """Every rank writes its own part of a checkpoint, so all must see what the first one writes."""
    number = secrets.randbelow(2**31) if backend.rank == 0 else 0
    if backend.rank == 0:
        try:
            (folder / f".shared-{number}").touch()
        except OSError as error:
            raise InputError(f"cannot write to {folder}: {error.strerror}. Use another --output.") from None
    mark, deadline = folder / f".shared-{backend.max_over_ranks(number)[0]}", time.monotonic() + _SHARING_SECONDS
    # A network file system may take a moment. Listing the folder refreshes what it remembers.
    while mark not in folder.glob(".shared-*") and time.monotonic() < deadline:
        time.sleep(0.2)
    (blind,) = backend.max_over_ranks(0 if mark.exists() else backend.rank)
    if backend.rank == 0:
        mark.unlink()
    if blind:
        raise InputError(
            f"rank {blind} does not see the files that rank 0 writes, so no checkpoint could be saved. "
            f"Put {folder} on storage that all nodes share."
        )


def agreed_start(plan: RunPlan, backend: Backend, long_work: LongWork) -> RunPlan:
    """The plan, or one from an earlier checkpoint if its own is damaged. The ranks share out the reading."""
    while True:
        _require_one_start(plan, backend)
        if plan.resume is None:
            return plan
        folder, checksums = plan.resume.folder, plan.resume.manifest.checksums
        names = sorted(checksums)
        share = names[backend.rank :: backend.world_size]
        own = long_work.run(functools.partial(first_mismatch, folder, checksums, share))
        (found,) = backend.max_over_ranks(names.index(own) if own else -1)
        if found < 0:
            return plan
        plan = plan_without_checkpoint(plan, altered(folder, names[found]))


def _require_one_start(plan: RunPlan, backend: Backend) -> None:
    """Under a launcher, every worker has looked for the data and for a checkpoint on its own."""
    step = plan.start.step
    data = derive_seed(plan.setup.data_digest, plan.setup.data_fingerprint, plan.setup.samples_per_epoch) % 2**31
    latest, earliest, *digests = map(abs, backend.max_over_ranks(step, -step, data, -data))
    if digests[0] != digests[1]:
        raise InputError("the workers have found different data. Run `xb check` on each node, and compare.")
    if latest != earliest:
        raise InputError(
            f"some workers would start after update {earliest} and others after {latest}. "
            f"Put {plan.folder.path} on storage that all nodes share."
        )
