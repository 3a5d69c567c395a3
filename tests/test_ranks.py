"""Reading a process's rank from the variables that launchers set."""

import pytest

from xbackend.errors import InputError
from xbackend.ranks import RankInfo, is_msrun_scheduler, launcher_rank_info

TORCHRUN_WITHOUT_MASTER = {"RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "4"}
MSRUN = {
    "MS_ROLE": "MS_WORKER",
    "RANK_ID": "1",
    "MS_WORKER_NUM": "2",
    "DEVICE_ID": "1",
    "MS_SCHED_HOST": "head",
    "MS_SCHED_PORT": "8118",
}


def test_torchruns_variables_give_the_rank():
    variables = TORCHRUN_WITHOUT_MASTER | {"MASTER_ADDR": "head", "MASTER_PORT": "1"}
    expected = RankInfo(rank=5, world_size=8, local_rank=1, local_size=4, rendezvous="env://")
    assert launcher_rank_info(variables) == expected


def test_msruns_variables_give_the_rank():
    expected = RankInfo(rank=1, world_size=2, local_rank=1, local_size=1, rendezvous="tcp://head:8118")
    assert launcher_rank_info(MSRUN) == expected


def test_a_master_on_loopback_shows_that_all_workers_share_the_machine():
    assert launcher_rank_info(MSRUN | {"MS_SCHED_HOST": "127.0.0.1"}).local_size == 2


def test_msruns_scheduler_is_told_from_its_workers():
    assert not is_msrun_scheduler(MSRUN)
    assert is_msrun_scheduler(MSRUN | {"MS_ROLE": "MS_SCHED"})


def test_a_cluster_schedulers_variables_for_a_whole_machine_are_no_launchers():
    assert launcher_rank_info({"RANK": "0", "WORLD_SIZE": "2"}) is None


def test_a_missing_variable_is_named():
    with pytest.raises(InputError, match="MASTER_PORT is not set"):
        launcher_rank_info(TORCHRUN_WITHOUT_MASTER)
