import subprocess
import sys
import threading
import weakref

from xbackend.faults.stacks import snapshot_stacks

#: Garbage whose freeing takes the interpreter's lock of threads, with a collection at each point in turn.
PROGRAM = """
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
    assert subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, timeout=60).stdout == b"True\n"


def test_a_stack_has_its_source_and_keeps_nothing_alive():
    seen = []

    def work():
        held = set()
        watcher = threading.Thread(target=lambda: seen.append(snapshot_stacks()))
        watcher.start()
        watcher.join()
        return weakref.ref(held)

    assert work()() is None
    assert ", in work\n    watcher." in seen[0].text
