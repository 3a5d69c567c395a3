"""Ranks finishing a piece of work together through the rendezvous store, while training has the collectives."""

import pickle
import time
import zlib
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch.distributed as dist

from xbackend.backend import Backend

T = TypeVar("T")
_LONGEST_NAP = 0.2


def meet(name: str, backend: Backend, work: Callable[[], T], conclude: Callable[[list[T]], None]) -> str | None:
    """Every rank does its `work`, and the first concludes from all results. Each returns the first failure, if any."""
    store: Any = dist.distributed_c10d._get_default_store()

    def send(key: object, value: object) -> None:
        store.set(f"{name}/{key}", zlib.compress(pickle.dumps(value), 1))

    def receive(key: object) -> Any:
        # Polling, since a wait would lock the store against the thread that trains.
        started = time.monotonic()
        while not store.check([f"{name}/{key}"]):
            if (waited := time.monotonic() - started) > backend.intents.timeout_seconds:
                raise TimeoutError(f"{key} is overdue by backend.timeout_seconds")
            time.sleep(min(0.002 + waited / 20, _LONGEST_NAP))
        return pickle.loads(zlib.decompress(store.get(f"{name}/{key}")))

    try:
        send(f"rank {backend.rank}", work())
    except Exception as error:  # torch reports a full disk as a RuntimeError.
        send(f"rank {backend.rank}", OSError(f"rank {backend.rank}: {error}"))
    failure: str | None = None
    try:
        if backend.rank:
            return cast("str | None", receive("the outcome"))
        results = [receive(f"rank {rank}") for rank in range(backend.world_size)]
        for rank, result in enumerate(results):
            store.delete_key(f"{name}/rank {rank}")
            if isinstance(result, OSError):
                raise result
        conclude(results)
    except (OSError, ValueError) as error:
        failure = str(error)
    send("the outcome", failure)
    return failure
