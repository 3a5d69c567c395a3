import subprocess
import sys

#: Garbage whose freeing takes the interpreter's lock of threads, with a collection at each point in turn.
PROGRAM = """
import gc, threading
from xbackend.faults.stacks import where

for turn in range(600):
    gc.collect(0)
    cycle = [threading.local()]
    cycle.append(cycle)
    del cycle
    gc.set_threshold(1 + turn % 30)
    where()
print(gc.isenabled())
"""


def test_taking_stacks_survives_a_collection_at_any_moment():
    assert subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, timeout=60).stdout == b"True\n"
