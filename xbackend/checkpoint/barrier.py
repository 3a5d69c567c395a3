"""A barrier that works through the rendezvous store, so that a save can use it while training uses the collectives.

The checkpoint writer uses one barrier for each save. The store is torch.distributed's key-value store. The protocol is:

1. Every rank does its work, and puts the result or the error into the store.
2. Rank 0 collects all results, runs `finalize` on them, and publishes the outcome.
3. Every rank reads the outcome.

In a blocking save, steps 1 and 2 run under `LongWork`, which keeps the ranks in contact through short collectives so
that none times out. If the store dies during such a save, the results are exchanged by all-reduce instead.
"""

import contextlib
import pickle
import time
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar, cast

import torch
import torch.distributed as dist

from xbackend.backend import Backend
from xbackend.faults.long_work import LongWork
from xbackend.libraries.torch_compat import default_store

Result = TypeVar("Result")

#: The pause between two polls of the store starts short, and grows with the time already waited.
_MIN_POLL_SECONDS = 0.002
_MAX_POLL_SECONDS = 0.2
_POLL_SHARE_OF_WAIT = 1 / 20
#: After `enable_timeout`, a wait may last this much longer than this rank's own work took.
_TIMEOUT_MARGIN_SECONDS = 30.0
#: The key under which rank 0 publishes the outcome. Keys are worded to fit into the message of a timeout.
_OUTCOME_KEY = "the outcome"


@dataclass(frozen=True)
class _Outcome:
    """The result of the barrier, which rank 0 publishes to all ranks."""

    #: The message of the first failure, or None if all went well.
    failure: str | None


class StoreBarrier:
    """A single-use barrier at which every rank sends rank 0 a result, and receives rank 0's outcome.

    The store cannot distinguish a dead rank from a slow one, so only a failing collective reveals a dead rank. In a
    blocking save, the barrier is given `long_work`, whose polls are such collectives. In a background save `long_work`
    is None: a collective of the training thread fails instead, and that thread then calls `enable_timeout`.
    """

    def __init__(self, name: str, backend: Backend, long_work: LongWork | None = None) -> None:
        """`name` is the same on all ranks, and is the prefix of the barrier's keys in the store."""
        self._name = name
        self._backend = backend
        self._long_work = long_work
        self._store = default_store()
        self._has_timeout = False
        self._own_work_seconds = 0.0
        self._has_lost_store = False

    def enable_timeout(self) -> None:
        """Put a time limit on waiting for other ranks, since the run has failed and one of them may be dead."""
        self._has_timeout = True

    def run(self, work: Callable[[], Result], finalize: Callable[[list[Result]], None]) -> str | None:
        """Run `work` on every rank and, if none fails, `finalize` on rank 0 with the results in the order of ranks.

        Return the message of the first failure on every rank, or None if there was none.
        """
        is_first_rank = self._backend.rank == 0
        own_result = self._run_phase(lambda: self._work_and_send(work))

        # Only rank 0 sets this, so that `finalize` runs at most once, even if the store is lost right after it.
        finalized_outcome: _Outcome | None = None

        def finalize_and_publish() -> None:
            nonlocal finalized_outcome
            if is_first_rank:
                with self._tolerate_store_failure():
                    finalized_outcome = _collect_and_finalize(self._receive_results, finalize)
                    self._send(_OUTCOME_KEY, finalized_outcome)

        self._run_phase(finalize_and_publish)

        failure = None
        with self._tolerate_store_failure():
            try:
                failure = cast(_Outcome, self._receive(_OUTCOME_KEY)).failure
            except TimeoutError as error:
                return str(error)

        if self._has_any_rank_lost_store():
            return self._finalize_by_collectives(own_result, finalize, finalized_outcome)
        return failure

    def _run_phase(self, phase: Callable[[], Result]) -> Result:
        """Run this rank's part of a phase. In a blocking save, also wait until all ranks have done theirs."""
        if self._long_work is None:
            return phase()
        return self._long_work.run(phase)

    def _work_and_send(self, work: Callable[[], Result]) -> Result | OSError:
        """Do this rank's work, and put its result or its error into the store. Return the same."""
        started = time.monotonic()
        result: Result | OSError
        try:
            result = work()
        except Exception as error:  # torch reports a full disk as a RuntimeError.
            result = OSError(f"rank {self._backend.rank}: {error}")

        with self._tolerate_store_failure():
            self._send(_result_key(self._backend.rank), result)
        self._own_work_seconds = time.monotonic() - started
        return result

    def _receive_results(self) -> list[object]:
        """Wait for every rank's result, and then remove the results from the store."""
        keys = [_result_key(rank) for rank in range(self._backend.world_size)]
        results = [self._receive(key) for key in keys]
        for key in keys:
            self._store.delete_key(self._full_key(key))
        return results

    @contextlib.contextmanager
    def _tolerate_store_failure(self) -> Iterator[None]:
        """In a blocking save, record an error of the store and continue, since collectives can take its place.

        torchrun hosts the store, and is killed by some of the signals that ask a run to save and stop.
        """
        try:
            yield
        except dist.DistError:
            if self._long_work is None:
                raise
            self._has_lost_store = True

    def _has_any_rank_lost_store(self) -> bool:
        """Return whether this is a blocking save in which any rank has lost the store."""
        if self._long_work is None:
            return False
        (any_has_lost_store,) = self._backend.max_over_ranks(self._has_lost_store)
        return bool(any_has_lost_store)

    def _finalize_by_collectives(
        self, own_result: object, finalize: Callable[[list[Result]], None], finalized_outcome: _Outcome | None
    ) -> str | None:
        """Finish `run` through collectives after the store was lost, and return the failure message or None.

        `finalized_outcome` is set if rank 0 had already run `finalize`, which is then not run again. It is None
        otherwise, and on all other ranks.
        """
        results = _all_gather_objects(self._backend, own_result)

        def finalize_once() -> _Outcome | None:
            if self._backend.rank == 0 and finalized_outcome is None:
                return _collect_and_finalize(lambda: results, finalize)
            return finalized_outcome

        own_outcome = self._run_phase(finalize_once)
        first_ranks_outcome = _all_gather_objects(self._backend, own_outcome)[0]
        return cast(_Outcome, first_ranks_outcome).failure

    def _send(self, key: str, value: object) -> None:
        self._store.set(self._full_key(key), _serialize(value))  # type: ignore[arg-type]  # It takes bytes too.

    def _receive(self, key: str) -> object:
        """Wait for a key, and return its value. After `enable_timeout`, a long wait raises TimeoutError.

        `faults/stacks.py` recognizes this method by its name, and does not count its polling as progress.
        """
        started = time.monotonic()
        # The store's own `wait` would lock it against the thread that trains.
        while not self._store.check([self._full_key(key)]):
            waited = time.monotonic() - started
            if self._has_timeout and waited > _TIMEOUT_MARGIN_SECONDS + self._own_work_seconds:
                raise TimeoutError(f"gave up waiting for {key}")
            pause = _MIN_POLL_SECONDS + waited * _POLL_SHARE_OF_WAIT
            time.sleep(min(pause, _MAX_POLL_SECONDS))
        return _deserialize(self._store.get(self._full_key(key)))

    def _full_key(self, key: str) -> str:
        return f"{self._name}/{key}"


def _result_key(rank: int) -> str:
    return f"rank {rank}"


def _collect_and_finalize(
    collect_results: Callable[[], list[object]], finalize: Callable[[list[Result]], None]
) -> _Outcome:
    """Collect the ranks' results, and call `finalize` on them unless one is an error.

    A rank's error, a timeout, and an OSError or ValueError from `finalize` are returned as a failed outcome.
    """
    try:
        results = collect_results()
        for result in results:
            if isinstance(result, OSError):
                raise result
        finalize(cast(list[Result], results))
    except (OSError, ValueError) as error:
        return _Outcome(failure=str(error))
    return _Outcome(failure=None)


def _all_gather_objects(backend: Backend, value: object) -> list[object]:
    """Return every rank's value, through an all-reduce, which is the one collective that every platform has.

    Each rank writes its serialized value into its own row of a matrix of zeros, and the matrices are summed.
    """
    content = _serialize(value)
    (longest,) = backend.max_over_ranks(len(content))
    words_per_row = longest // torch.int32.itemsize + 1

    rows = torch.zeros(backend.world_size, words_per_row, dtype=torch.int32)
    own_row = rows[backend.rank].view(torch.uint8)
    own_row[: len(content)] = torch.frombuffer(bytearray(content), dtype=torch.uint8)
    rows = backend.all_reduce(backend.to_device(rows)).cpu()

    # zlib ignores the zeros that pad a row.
    return [_deserialize(row.numpy().tobytes()) for row in rows]


def _serialize(value: object) -> bytes:
    return zlib.compress(pickle.dumps(value), level=1)


def _deserialize(content: bytes) -> object:
    return pickle.loads(zlib.decompress(content))
