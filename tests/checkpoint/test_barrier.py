"""The barrier of a save gives up on a dead rank in good time, and in a blocking save it outlives the store."""

import threading

import pytest
import torch
import torch.distributed as dist

from tests.harness import spawn
from tests.jobs import layout
from xbackend.checkpoint import barrier
from xbackend.checkpoint.barrier import StoreBarrier
from xbackend.faults.long_work import LongWork
from xbackend.spec.registry import backend_spec


def run_barrier_after_rank_1_has_left(rank_info, job, is_blocking):
    """Return how the barrier ends on rank 0. As under some launchers, nothing ends rank 0 when rank 1 is gone."""
    barrier._TIMEOUT_MARGIN_SECONDS = 0.1
    backend = backend_spec("cpu").load(job.backend)
    backend.start(rank_info)
    backend.all_reduce(torch.zeros(1))
    if rank_info.rank == 1:
        return None

    if is_blocking:
        store_barrier = StoreBarrier("save", backend, LongWork(backend))
    else:
        store_barrier = StoreBarrier("save", backend)
        # The timer plays the training thread, which calls this once a collective has failed.
        threading.Timer(0.2, store_barrier.enable_timeout).start()

    try:
        return store_barrier.run(work=lambda: None, finalize=lambda results: None)
    except RuntimeError:
        return "the collective failed"


@pytest.mark.parametrize(
    ("is_blocking", "outcome"), [(True, "the collective failed"), (False, "gave up waiting for rank 1")]
)
def test_a_save_does_not_wait_out_the_timeout_for_a_dead_rank(is_blocking, outcome):
    outcome_by_rank = spawn(2, run_barrier_after_rank_1_has_left, layout(), is_blocking)
    assert outcome_by_rank[0] == outcome


class StoreLostAt:
    """A rank's view of the store, which fails on every key that ends in `lost_key`."""

    def __init__(self, store, lost_key):
        self._store = store
        self._lost_key = lost_key
        self.get = store.get
        self.delete_key = store.delete_key

    def set(self, key, value):
        self._fail_if_lost(key)
        self._store.set(key, value)

    def check(self, keys):
        self._fail_if_lost(keys[0])
        return self._store.check(keys)

    def _fail_if_lost(self, key):
        if key.endswith(self._lost_key):
            raise dist.DistError("the store's host has died")


def run_barrier_without_store(backend, name, *, lost_key, failing_rank=None):
    """Return the failure that a blocking barrier reports, and the results of each call of `finalize` on this rank."""

    def work():
        if backend.rank == failing_rank:
            raise OSError("the disk is full")
        return f"files of {backend.rank}"

    store_barrier = StoreBarrier(name, backend, LongWork(backend))
    store_barrier._store = StoreLostAt(store_barrier._store, lost_key)
    finalize_calls = []
    failure = store_barrier.run(work, finalize_calls.append)
    return failure, finalize_calls


def lose_the_store_in_three_ways(rank_info, job):
    backend = backend_spec("cpu").load(job.backend)
    backend.start(rank_info)
    return {
        "at once": run_barrier_without_store(backend, "first", lost_key=""),
        "after finalizing": run_barrier_without_store(backend, "second", lost_key="the outcome"),
        "with a failure": run_barrier_without_store(backend, "third", lost_key="", failing_rank=1),
    }


def test_a_blocking_save_that_loses_the_store_finalizes_once_and_tells_every_rank():
    first_rank, second_rank = spawn(2, lose_the_store_in_three_ways, layout())

    for case in ("at once", "after finalizing"):
        assert first_rank[case] == (None, [["files of 0", "files of 1"]])
        assert second_rank[case] == (None, [])
    assert first_rank["with a failure"] == ("rank 1: the disk is full", [])
    assert second_rank["with a failure"] == ("rank 1: the disk is full", [])
