"""Starting workers on this machine, and ending them when one fails."""

import os
import signal
import time
from pathlib import Path

import psutil
import pytest

from tests.harness import spawn
from xbackend.errors import RunError
from xbackend.launch.workers import RankLost, run_workers


def _fail_on_rank_1(rank_info, how):
    """Once every rank has written its process id, rank 1 fails. The others hang, and ignore SIGTERM."""
    Path(f"pid{rank_info.rank}").write_text(str(os.getpid()))
    while len(list(Path().glob("pid*"))) < rank_info.world_size:
        time.sleep(0.01)
    if rank_info.rank != 1:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        time.sleep(100)
    if how == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    raise ZeroDivisionError("the cause")


@pytest.mark.parametrize(
    ("how", "message"), [("raises", "(?s)rank 1 failed.*the cause"), ("killed", "rank 1 was killed by SIGKILL")]
)
def test_a_failing_worker_is_named_and_ends_the_others(how, message):
    with pytest.raises(RunError, match=message):
        spawn(3, _fail_on_rank_1, how)
    pids = [int(file.read_text()) for file in Path().glob("pid*")]
    assert not any(psutil.pid_exists(pid) for pid in pids)


def test_a_signal_without_a_name_is_reported_by_its_number():
    assert str(RankLost(rank=1, status=-35)) == "rank 1 was killed by signal 35."


def _sleep(rank_info):
    time.sleep(100)


def test_a_timeout_ends_the_workers():
    with pytest.raises(RunError, match="did not finish"):
        run_workers(1, f"{__name__}:_sleep", timeout=0.2)


def _read_late_variable(rank_info):
    return os.environ.get("LATE")


def test_workers_see_the_environment_as_it_is_now():
    os.environ["LATE"] = "set after the fork server began"
    assert spawn(1, _read_late_variable) == [os.environ["LATE"]]
