"""Snapshots of a rank's stacks, as the watchdog takes them from its own thread."""

import subprocess
import sys
import threading
import time
import weakref
from types import SimpleNamespace

import torch.distributed as dist

from xbackend.checkpoint.barrier import StoreBarrier
from xbackend.faults.stacks import snapshot_stacks

#: Makes garbage whose freeing takes the interpreter's lock of threads, and moves a collection through a snapshot.
COLLECTING_PROGRAM = """
import gc, threading
from xbackend.faults.stacks import snapshot_stacks

for turn in range(600):
    gc.collect(0)
    cycle = [threading.local()]
    cycle.append(cycle)
    del cycle
    gc.set_threshold(1 + turn % 30)
    snapshot_stacks()
print(gc.isenabled())
"""


def test_taking_stacks_survives_a_collection_at_any_moment():
    result = subprocess.run([sys.executable, "-c", COLLECTING_PROGRAM], capture_output=True, timeout=60)
    assert result.stdout == b"True\n"


def test_a_stack_has_its_source_and_keeps_nothing_alive():
    snapshots = []

    def work():
        local_object = set()
        watcher = threading.Thread(target=lambda: snapshots.append(snapshot_stacks()))
        watcher.start()
        watcher.join()
        return weakref.ref(local_object)

    reference = work()
    assert reference() is None
    assert ", in work\n    watcher." in snapshots[0].text


def test_a_checkpoint_thread_is_shown_while_it_works_but_not_while_it_polls_for_other_ranks(monkeypatch):
    """Polling moves the thread's stack, which would pass for progress and hide a stall."""
    is_working = threading.Event()
    may_finish = threading.Event()

    def work():
        is_working.set()
        may_finish.wait()

    def join_barrier(rank):
        backend = SimpleNamespace(rank=rank, world_size=2)
        StoreBarrier("save", backend).run(work, lambda results: None)

    def is_shown():
        return "  Its thread checkpoint_test:" in snapshot_stacks().text.splitlines()

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    first_rank = threading.Thread(target=join_barrier, args=(0,), name="checkpoint_test", daemon=True)
    first_rank.start()
    try:
        assert is_working.wait(10)
        assert is_shown()

        may_finish.set()
        deadline = time.monotonic() + 10
        while is_shown():
            assert time.monotonic() < deadline
            time.sleep(0.01)
        assert first_rank.is_alive()
    finally:
        may_finish.set()
        join_barrier(1)
        first_rank.join()
        dist.destroy_process_group()
