"""Shares the work of filling the encoding cache among ranks, with a file lock for each batch of cache entries.

Every rank iterates over the same list, and encodes the batches that no other rank has locked. This needs no collective,
balances the load, and also works for nodes that do not share a cache.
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
class _LockedBatch(Generic[Input]):
    """The missing entries of a batch that this rank has locked, and their inputs."""

    lock: BaseFileLock
    paths: list[Path]
    inputs: list[Input]


def find_incomplete_batches(requests: Mapping[Path, Request], batch_size: int) -> list[dict[Path, Request]]:
    """Split `requests`, keyed by entry path, into batches, and return the batches in which some entry is missing."""
    # Splitting comes before filtering, so that ranks agree on the batches even if they check at different times.
    items = list(requests.items())
    batches = []
    for start in range(0, len(items), batch_size):
        batch = dict(items[start : start + batch_size])
        if _find_missing_paths(batch):
            batches.append(batch)
    return batches


def fill_cache(
    label: str,
    batches: Sequence[Mapping[Path, Request]],
    *,
    read_input: Callable[[Request], Input],
    load_encoder: Callable[[], Encode[Input]],
) -> None:
    """Encode and write the missing entries of `batches`. Return once all exist, whichever rank wrote them.

    Args:
        label: The name of this work in the progress bar and in errors.
        batches: The requests of each batch, keyed by entry path. The order must be the same on all ranks.
        read_input: Loads the encoder's input for one request. It may run on a background thread.
        load_encoder: Loads the model, and returns a function that encodes a list of inputs. It is called at most once,
            and only if this rank gets a batch to encode.
    """
    if not batches:
        return

    total = sum(map(len, batches))
    note(f"{label}: {total:,} to do")
    get_encoder = functools.cache(load_encoder)

    with progress_bar(label, total) as advance, ThreadPoolExecutor(max_workers=1) as reader:
        # In the first pass, the next batch is decoded while this one is encoded.
        locked_batches = _lock_and_read_batches(batches, read_input, blocking=False, advance=advance)
        upcoming = reader.submit(next, locked_batches, None)
        while True:
            locked = upcoming.result()
            if locked is None:
                break
            upcoming = reader.submit(next, locked_batches, None)
            _encode_and_release(locked, get_encoder, label)

        # The second pass waits for the batches that other ranks locked, and encodes them if those ranks have died.
        # It does not read ahead, since waiting for one lock while holding another could deadlock.
        for locked in _lock_and_read_batches(batches, read_input, blocking=True, advance=lambda count: None):
            _encode_and_release(locked, get_encoder, label)

    # The next encoder may need this one's memory.
    get_encoder.cache_clear()
    gc.collect()


def _find_missing_paths(batch: Mapping[Path, Request]) -> list[Path]:
    return [path for path in batch if not path.exists()]


def _lock_and_read_batches(
    batches: Sequence[Mapping[Path, Request]],
    read_input: Callable[[Request], Input],
    *,
    blocking: bool,
    advance: Callable[[int], None],
) -> Iterator[_LockedBatch[Input]]:
    """Lock each incomplete batch, read its inputs, and yield it. The caller must release each batch's lock.

    Without `blocking`, batches that another rank has locked are skipped. `advance` is called with the size of every
    batch, skipped or not.
    """
    for batch in batches:
        lock = _lock_batch(batch, blocking=blocking) if _find_missing_paths(batch) else None
        if lock:
            # Another rank may have finished the batch in the meantime.
            paths = _find_missing_paths(batch)
            if paths:
                yield _LockedBatch(lock, paths, inputs=[read_input(batch[path]) for path in paths])
            else:
                lock.release()
        advance(len(batch))


def _lock_batch(batch: Mapping[Path, Request], *, blocking: bool) -> BaseFileLock | None:
    """Acquire and return the batch's lock. Without `blocking`, return None if another rank has it."""
    first_entry = next(iter(batch))
    # The reading thread takes the lock, and the encoding thread releases it.
    lock = FileLock(first_entry.with_suffix(".lock"), thread_local=False)
    try:
        lock.acquire(blocking=blocking)
    except Timeout:
        return None
    except PermissionError as error:
        raise InputError(
            f"cannot write {lock.lock_file}: {error.strerror}. Set data.cache to another folder."
        ) from None
    return lock


def _encode_and_release(locked: _LockedBatch[Input], get_encoder: Callable[[], Encode[Input]], label: str) -> None:
    """Encode and write the locked entries, and always release the lock. A NaN or infinity raises InputError."""
    try:
        encode = get_encoder()
        for path, values in zip(locked.paths, encode(locked.inputs), strict=True):
            if not values.isfinite().all():
                raise InputError(f"{label} gave values that are not finite. Use bf16 or fp32, and check its weights.")
            write_entry(path, values)
        Path(locked.lock.lock_file).unlink(missing_ok=True)
    finally:
        locked.lock.release()
