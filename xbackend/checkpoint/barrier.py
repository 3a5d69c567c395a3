"""Ranks finishing a piece of work together through the rendezvous store, while training has the collectives."""

import contextlib
import pickle
import time
import zlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from xbackend.backend import Backend

T = TypeVar("T")
#: Runs each rank's own work, and returns once all ranks have done theirs.
Together = Callable[[Callable[[], None]], None]
_LONGEST_NAP, _HURRIED_SECONDS = 0.2, 30.0


def _alone(work: Callable[[], None]) -> None:
    work()


def _outcome(collect: Callable[[], list[Any]], conclude: Callable[[list[T]], None]) -> str | None:
    """The first failure, of a rank's work or of concluding from all their results."""
    try:
        results = collect()
        for result in results:
            if isinstance(result, OSError):
                raise result
        conclude(results)
    except (OSError, ValueError) as error:
        return str(error)
    return None


class StoreBarrier:
    """The store cannot tell a dead rank from a slow one, so it is waited for until a collective fails.

    In the background, that is one of training's, and `hurry` is then called. Where training waits, `together` has them.
    """

    def __init__(self, name: str, backend: Backend, together: Together = _alone) -> None:
        self._name = name
        self._backend = backend
        self._together = together
        self._store: Any = dist.distributed_c10d._get_default_store()
        self._is_hurried, self._own_seconds = False, 0.0
        self._has_lost_store = False

    def hurry(self) -> None:
        """The run has failed, perhaps by a rank's death. The others get about as long again as this one took."""
        self._is_hurried = True

    def hold(self, work: Callable[[], T], conclude: Callable[[list[T]], None]) -> str | None:
        """Every rank does its `work`, and the first concludes from all results. Each returns the first failure."""
        is_first = self._backend.rank == 0
        result: T | OSError | None = None
        outcomes: list[str | None] = []

        def send_result() -> None:
            nonlocal result
            started = time.monotonic()
            try:
                result = work()
            except Exception as error:  # torch reports a full disk as a RuntimeError.
                result = OSError(f"rank {self._backend.rank}: {error}")
            with self._store_may_be_lost():
                self._send(f"rank {self._backend.rank}", result)
            self._own_seconds = time.monotonic() - started

        def send_outcome() -> None:
            if is_first:
                with self._store_may_be_lost():
                    outcomes.append(_outcome(self._received_results, conclude))
                    self._send("the outcome", outcomes[0])

        self._together(send_result)
        self._together(send_outcome)
        outcome = None
        with self._store_may_be_lost():
            try:
                outcome = cast("str | None", self._receive("the outcome"))
            except TimeoutError as error:
                return str(error)
        if self._together is _alone or not self._backend.max_over_ranks(self._has_lost_store)[0]:
            return outcome

        results = self._gathered(result)

        def conclude_once() -> None:
            if is_first and not outcomes:
                outcomes.append(_outcome(lambda: results, conclude))

        self._together(conclude_once)
        return cast("str | None", self._gathered(outcomes)[0][0])

    @contextlib.contextmanager
    def _store_may_be_lost(self) -> Iterator[None]:
        """torchrun holds the store, and dies of some signals that stop a run. A blocking save can do without it."""
        try:
            yield
        except dist.DistError:
            if self._together is _alone:
                raise
            self._has_lost_store = True

    def _received_results(self) -> list[Any]:
        keys = [f"rank {rank}" for rank in range(self._backend.world_size)]
        results = [self._receive(key) for key in keys]
        for key in keys:
            self._store.delete_key(f"{self._name}/{key}")
        return results

    def _gathered(self, value: object) -> list[Any]:
        """Every rank's value, through the one collective that every platform has: a sum of rows that are else zero."""
        backend = self._backend
        content = zlib.compress(pickle.dumps(value), 1)
        (longest,) = backend.max_over_ranks(len(content))
        rows = torch.zeros(backend.world_size, longest // torch.int32.itemsize + 1, dtype=torch.int32)
        rows[backend.rank].view(torch.uint8)[: len(content)] = torch.frombuffer(bytearray(content), dtype=torch.uint8)
        rows = backend.all_reduce(backend.to_device(rows)).cpu()
        return [pickle.loads(zlib.decompress(row.numpy().tobytes())) for row in rows]

    def _send(self, key: str, value: object) -> None:
        self._store.set(f"{self._name}/{key}", zlib.compress(pickle.dumps(value), 1))

    def _receive(self, key: str) -> Any:
        # Polling, since a wait would lock the store against the thread that trains.
        started = time.monotonic()
        while not self._store.check([f"{self._name}/{key}"]):
            waited = time.monotonic() - started
            if self._is_hurried and waited > _HURRIED_SECONDS + self._own_seconds:
                raise TimeoutError(f"{key} did not come")
            time.sleep(min(0.002 + waited / 20, _LONGEST_NAP))
        return pickle.loads(zlib.decompress(self._store.get(f"{self._name}/{key}")))
