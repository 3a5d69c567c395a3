import os
import signal
import time
from pathlib import Path

import psutil
import pytest

from tests.harness import spawn
from xbackend.errors import InputError, RunError
from xbackend.launch.workers import run_workers
from xbackend.ranks import RankInfo, is_bystander, launcher_rank_info


def _fail(rank_info, how):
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
        spawn(3, _fail, how)
    assert not any(psutil.pid_exists(int(file.read_text())) for file in Path().glob("pid*"))


def _sleep(rank_info):
    time.sleep(100)


def test_a_timeout_ends_the_workers():
    with pytest.raises(RunError, match="did not finish"):
        run_workers(1, f"{__name__}:_sleep", timeout=0.2)


def _variable(rank_info):
    return os.environ.get("LATE")


def test_workers_see_the_environment_as_it_is_now():
    os.environ["LATE"] = "set after the fork server began"
    assert spawn(1, _variable) == [os.environ["LATE"]]


def test_launchers_variables_become_a_placement():
    torchrun = {"RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "4"}
    assert launcher_rank_info(torchrun | {"MASTER_ADDR": "head", "MASTER_PORT": "1"}) == RankInfo(5, 8, 1, 4, "env://")
    msrun = {"MS_ROLE": "MS_WORKER", "RANK_ID": "1", "MS_WORKER_NUM": "2", "DEVICE_ID": "1"}
    msrun |= {"MS_SCHED_HOST": "head", "MS_SCHED_PORT": "8118"}
    assert launcher_rank_info(msrun) == RankInfo(1, 2, 1, 1, "tcp://head:8118")
    assert launcher_rank_info(msrun | {"MS_SCHED_HOST": "127.0.0.1"}).local_size == 2
    assert (is_bystander(msrun), is_bystander(msrun | {"MS_ROLE": "MS_SCHED"})) == (False, True)
    assert launcher_rank_info({"RANK": "0", "WORLD_SIZE": "2"}) is None
    with pytest.raises(InputError, match="MASTER_PORT is not set"):
        launcher_rank_info(torchrun)
