"""Shares the work of filling the cache among ranks, through a file lock for each batch of entries.

Every rank goes down the same list and takes the batches that no other has locked. That needs no collective, balances
the work by itself, and also serves nodes that do not share a cache.
"""

import functools
import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from filelock import BaseFileLock, FileLock, Timeout
from torch import Tensor

from xbackend.data.media.cache import write_entry
from xbackend.errors import InputError
from xbackend.messages import note, progress_bar

#: What an entry is made from, such as a clip or a caption.
Request = TypeVar("Request")
#: A request as its encoder takes it, such as a clip's pixels.
Input = TypeVar("Input")

#: Returns one tensor for each input.
Encode = Callable[[list[Input]], Sequence[Tensor]]


@dataclass(frozen=True)
class _Claim(Generic[Input]):
    """The missing entries of a batch that this rank has locked, and their inputs."""

    lock: BaseFileLock
    paths: list[Path]
    inputs: list[Input]


def incomplete_batches(requests: Mapping[Path, Request], batch_size: int) -> list[dict[Path, Request]]:
    """Cut `requests`, which are by their entries' paths, into batches, and return those that lack an entry."""
    # Batches are cut before they are sifted, so that ranks which look at different times agree on them.
    items = list(requests.items())
    batches = []
    for start in range(0, len(items), batch_size):
        batch = dict(items[start : start + batch_size])
        if _missing_paths(batch):
            batches.append(batch)
    return batches


def fill_cache(
    label: str,
    batches: Sequence[Mapping[Path, Request]],
    *,
    read_input: Callable[[Request], Input],
    load_encoder: Callable[[], Encode[Input]],
) -> None:
    """Return once every entry of `batches` exists. A rank calls `load_encoder` only if it gets a batch to encode."""
    if not batches:
        return

    total = sum(map(len, batches))
    note(f"{label}: {total:,} to do")
    get_encoder = functools.cache(load_encoder)

    with progress_bar(label, total) as advance, ThreadPoolExecutor(max_workers=1) as reader:
        # In the first round, the next batch is decoded while this one is encoded.
        claims = _claim_batches(batches, read_input, waits=False, advance=advance)
        upcoming = reader.submit(next, claims, None)
        while True:
            claim = upcoming.result()
            if claim is None:
                break
            upcoming = reader.submit(next, claims, None)
            _encode_and_release(claim, get_encoder, label)

        # The second round waits for the batches that other ranks had taken, and does them if those ranks were stopped.
        # It does not read ahead, since waiting for one lock while holding another could deadlock.
        for claim in _claim_batches(batches, read_input, waits=True, advance=lambda count: None):
            _encode_and_release(claim, get_encoder, label)

    # The next encoder may need this one's memory.
    get_encoder.cache_clear()
    gc.collect()


def _missing_paths(batch: Mapping[Path, Request]) -> list[Path]:
    return [path for path in batch if not path.exists()]


def _claim_batches(
    batches: Sequence[Mapping[Path, Request]],
    read_input: Callable[[Request], Input],
    *,
    waits: bool,
    advance: Callable[[int], None],
) -> Iterator[_Claim[Input]]:
    """Lock and read each batch that lacks an entry. Unless it `waits`, it passes over those that others have locked."""
    for batch in batches:
        lock = _lock_batch(batch, waits=waits) if _missing_paths(batch) else None
        if lock:
            # Another rank may have finished the batch in the meantime.
            paths = _missing_paths(batch)
            if paths:
                yield _Claim(lock, paths, inputs=[read_input(batch[path]) for path in paths])
            else:
                lock.release()
        advance(len(batch))


def _lock_batch(batch: Mapping[Path, Request], *, waits: bool) -> BaseFileLock | None:
    """Return the batch's lock, held, or None if another rank has it and this one does not wait."""
    first_entry = next(iter(batch))
    # The reading thread takes the lock, and the encoding thread releases it.
    lock = FileLock(first_entry.with_suffix(".lock"), thread_local=False)
    try:
        lock.acquire(blocking=waits)
    except Timeout:
        return None
    except PermissionError as error:
        raise InputError(
            f"cannot write {lock.lock_file}: {error.strerror}. Set data.cache to another folder."
        ) from None
    return lock


def _encode_and_release(claim: _Claim[Input], get_encoder: Callable[[], Encode[Input]], label: str) -> None:
    try:
        encode = get_encoder()
        for path, values in zip(claim.paths, encode(claim.inputs), strict=True):
            if not values.isfinite().all():
                raise InputError(f"{label} gave values that are not finite. Use bf16 or fp32, and check its weights.")
            write_entry(path, values)
        Path(claim.lock.lock_file).unlink(missing_ok=True)
    finally:
        claim.lock.release()
