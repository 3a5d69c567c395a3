"""Ranks finishing a piece of work together through the rendezvous store, while training has the collectives."""

import pickle
import time
import zlib
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch.distributed as dist

from xbackend.backend import Backend

T = TypeVar("T")
#: Runs each rank's own work, and returns once all ranks have done theirs.
Together = Callable[[Callable[[], None]], None]
_LONGEST_NAP, _HURRIED_SECONDS = 0.2, 30.0


def _alone(work: Callable[[], None]) -> None:
    work()


class Meeting:
    """The store cannot tell a dead rank from a slow one, so it is waited for until a collective fails.

    In the background, that is one of training's, and `hurry` is then called. Where training waits, `together` has them.
    """

    def __init__(self, name: str, backend: Backend, together: Together = _alone) -> None:
        self._name = name
        self._backend = backend
        self._together = together
        self._store: Any = dist.distributed_c10d._get_default_store()
        self._is_hurried, self._own_seconds = False, 0.0

    def hurry(self) -> None:
        """The run has failed, perhaps by a rank's death. The others get about as long again as this one took."""
        self._is_hurried = True

    def hold(self, work: Callable[[], T], conclude: Callable[[list[T]], None]) -> str | None:
        """Every rank does its `work`, and the first concludes from all results. Each returns the first failure."""
        rank = self._backend.rank

        def send_result() -> None:
            started = time.monotonic()
            try:
                self._send(f"rank {rank}", work())
            except Exception as error:  # torch reports a full disk as a RuntimeError.
                self._send(f"rank {rank}", OSError(f"rank {rank}: {error}"))
            self._own_seconds = time.monotonic() - started

        def send_outcome() -> None:
            if rank == 0:
                self._send("the outcome", self._outcome(conclude))

        self._together(send_result)
        self._together(send_outcome)
        try:
            return cast("str | None", self._receive("the outcome"))
        except TimeoutError as error:
            return str(error)

    def _outcome(self, conclude: Callable[[list[T]], None]) -> str | None:
        try:
            results = [self._receive(f"rank {rank}") for rank in range(self._backend.world_size)]
            for rank, result in enumerate(results):
                self._store.delete_key(f"{self._name}/rank {rank}")
                if isinstance(result, OSError):
                    raise result
            conclude(results)
        except (OSError, ValueError) as error:
            return str(error)
        return None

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
