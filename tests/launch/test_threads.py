"""The limit on threads that a worker has under torchrun."""

import os
import subprocess
import sys

import pytest

WORKER = """
import os
from xbackend.cli.app import main
try:
    main(["--version"])
finally:
    print("threads:", os.environ.get("OMP_NUM_THREADS"))
"""


@pytest.mark.parametrize("users_limit", [None, "1"])
def test_torchruns_limit_of_one_thread_goes_and_the_users_stays(users_limit):
    del os.environ["OMP_NUM_THREADS"]
    if users_limit:
        os.environ["OMP_NUM_THREADS"] = users_limit
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = [*torchrun, "--nproc-per-node", "2", "--no-python", sys.executable, "-c", WORKER]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    assert result.stdout.count(f"threads: {users_limit}") == 2
