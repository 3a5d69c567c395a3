import ctypes
import os
import re
import signal
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from tests.checkpoint.runs import steps_saved, train
from tests.faults.injected import assert_same_run, events, history, in_update, kill_self, worker_ids
from tests.harness import wrap
from tests.jobs import column, exhaustive, write_job
from xbackend.faults import watchdog as watch
from xbackend.faults.diagnosis import diagnose, diagnose_ended_job
from xbackend.faults.heartbeat import Heartbeat, is_writable
from xbackend.launch import monitor, supervisor
from xbackend.training import loop

#: The tests have no clock: one that did not end by the timeout would meet the harness's own.
TIMEOUT = {"timeout_seconds": 6}


def asleep():
    time.sleep(1000)


def spinning():
    while True:
        time.sleep(0.001)


def holding_the_gil():
    time.sleep(1)
    ctypes.PyDLL(None).sleep(1000)


def suspended():
    time.sleep(1)
    kill_self(signal.SIGSTOP)


def killed():
    time.sleep(1)
    kill_self(signal.SIGKILL)


def mistaken():
    raise ZeroDivisionError("the cause")


@pytest.mark.parametrize(
    ("parallel", "action", "verdict"),
    [
        ({"pp": 2}, asleep, "rank 1 stalled after update 2"),
        ({"engine": "deepspeed", "zero": 3}, suspended, "rank 1 died or froze.*That was after update 2"),
        ({"engine": "mesh", "tp": 2}, killed, "rank 1 was killed by SIGKILL. That was after update 2"),
        ({}, mistaken, "rank 1 failed after update 2"),
        exhaustive({}, holding_the_gil, "rank 1 died or froze.*That was after update 2"),
        *(
            exhaustive({"engine": engine} | more, spinning, "rank 1 stalled after update 2")
            for engine in ("megatron", "deepspeed", "mesh")
            for more in ({}, {"pp": 2}, {"tp": 2} if engine != "deepspeed" else {"zero": 2})
        ),
        exhaustive({"cp": 2}, asleep, "rank 1 stalled after update 2"),
        exhaustive({"engine": "mesh", "zero": 3}, asleep, "rank 1 stalled after update 2"),
    ],
)
def test_a_dead_or_stalled_rank_is_named_with_its_step_and_stack_and_ends_the_job(xb, parallel, action, verdict):
    write_job(parallel=parallel, cluster={"devices_per_node": 2}, backend=TIMEOUT)
    error = train(xb, fault=in_update(3, action), status=1).err
    assert re.search(f"xb: error: {verdict}", error), error
    assert f"in {action.__name__}\n" in error
    assert len(worker_ids()) == 2 and not any(map(psutil.pid_exists, worker_ids()))
    assert history() == [("start", 0), ("failure", 2)] and events()[-1]["message"] in error


def test_a_lone_rank_that_is_frozen_is_noticed_too(xb):
    write_job(backend={"timeout_seconds": 3})
    error = train(xb, fault=in_update(2, suspended, rank=0), status=1).err
    assert "rank 0 died or froze" in error and "in suspended\n" in error
    assert not any(map(psutil.pid_exists, worker_ids()))


def data_that_never_comes():
    wrap(loop, "micro_batches", lambda read, *given, **options: asleep() if given[-1] == 2 else read(*given, **options))


def test_a_stall_in_reading_data_shows_the_readers_stack(xb):
    write_job(backend={"timeout_seconds": 3})
    error = train(xb, fault=data_that_never_comes, status=1).err
    assert re.search("(?s)rank 0 stalled after update 1.*Its thread prefetch.*in asleep", error), error


def slow_but_moving():
    """With heartbeats that stop being written, as on a disk that has no room for them."""
    wrap(watch, "write_heartbeat", lambda write, folder, heartbeat: heartbeat.step > 1 or write(folder, heartbeat))
    wrap(loop.Trainer, "_update", lambda update, *given: time.sleep(0.5) or update(*given))


def test_slow_updates_are_no_stall_even_where_no_heartbeat_can_be_written(xb, monkeypatch):
    monkeypatch.setattr(monitor, "is_writable", lambda folder: is_writable(folder / "absent"))
    write_job(train={"steps": 8}, backend={"timeout_seconds": 3})
    train(xb, fault=slow_but_moving)
    assert steps_saved() == [8]


def test_once_all_are_gone_the_first_to_fall_silent_is_named():
    heartbeats = {
        rank: Heartbeat(rank, "node", rank, 1, 7 - (rank == 2), True, f"stack {rank}", True) for rank in range(4)
    }
    text = diagnose_ended_job(heartbeats, {0: 130.0, 1: 130.5, 2: 100.0, 3: 129.0})
    assert text.startswith("rank 2 fell silent") and "That was after update 7" in text and text.endswith("stack 2")


def test_where_all_wait_nobody_is_blamed_and_each_stack_stands_once():
    before = {rank: Heartbeat(rank, "node", 100 + rank, 1, 7, True, f"stack {rank == 5}", True) for rank in range(64)}
    text = diagnose(before, {rank: replace(heartbeat, count=2) for rank, heartbeat in before.items()}, "a timeout")
    assert "suspect the network" in text and "and 54 more" in text
    assert re.findall("stack .*", text) == ["stack True", "stack False"]


def test_epochs_that_end_unevenly_hang_no_stage(xb):
    Path("text.txt").write_text("".join(map(chr, range(33, 127))) * 3)  # 17 samples: 11, 3 and 3.
    tables = {"data": {"path": "text.txt", "split": [11, 3, 3]}, "eval": {"every_epochs": 1}}
    write_job(train={"steps": None, "epochs": 2}, **tables)
    train(xb, "parallel.pp=2", devices=4)
    train(xb, output="one")
    assert column("loss") == pytest.approx(column("loss", "one"), rel=1e-4) and column("step")[-1] == 6


@pytest.mark.parametrize("resume", [True, False])
def test_with_restarts_allowed_it_goes_on_by_itself(xb, resume):
    write_job(train={"steps": 5}, checkpoint={"every_steps": 2, "background": False}, cluster={"max_restarts": 1})
    result = train(xb, f"checkpoint.resume={str(resume).lower()}", devices=2, fault=in_update(4, mistaken))
    assert "restart 1 of 1" in result.err and "the cause" in result.err
    assert history() == [("start", 0), ("failure", 3), ("start", 2), ("finish", 5)]
    train(xb, devices=2, output="unbroken")
    assert_same_run("run", "unbroken")


def test_restarts_run_out_and_the_history_is_kept(xb):
    write_job(cluster={"max_restarts": 2})
    train(xb, fault=in_update(2, mistaken, rank=0, once=False), status=1)
    assert history() == [("start", 0), ("failure", 1)] * 3


@pytest.mark.parametrize(("left", "used"), [(3, 2), (1, None)])
def test_a_restart_takes_the_devices_that_are_left(xb, monkeypatch, left, used):
    monkeypatch.setattr(supervisor, "available_devices", lambda *_: left)
    write_job(checkpoint={"every_steps": 1, "background": False}, cluster={"max_restarts": 1})
    result = train(xb, "parallel.tp=2", devices=4, fault=in_update(2, kill_self, signal.SIGKILL), status=int(not used))
    if not used:
        assert "only 1 of 4 devices are left" in result.err
        return
    assert [event["layout"]["devices_per_node"] for event in events() if "layout" in event] == [4, used]
    train(xb, output="one")
    for key in ("loss", "grad_norm"):
        assert column(key) == pytest.approx(column(key, "one"), rel=1e-4)


def allocate(how):
    if how == "device":
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
    (torch.empty if how == "torch" else np.empty)(2**55)


@pytest.mark.parametrize("how", ["torch", exhaustive("numpy"), exhaustive("device")])
def test_out_of_memory_ends_with_advice_that_works(xb, how):
    tables = {"train": {"micro_batch_size": 8, "global_batch_size": 16}, "data": {"seq_len": 128}}
    write_job(cluster={"max_restarts": 1, "devices_per_node": 2}, **tables)
    error = train(xb, fault=in_update(2, allocate, how), status=1).err
    assert "rank 1 ran out of memory after update 1" in error and "The estimate is" in error, error
    assert "Traceback" not in error and "restart" not in error
    advice = re.findall(r"--set (\S+)", next(line for line in error.splitlines() if "Another layout" in line))
    train(xb, *advice, "train.steps=1")


def test_a_kill_by_the_kernel_for_memory_gets_advice_too(xb, monkeypatch):
    monkeypatch.setattr(monitor, "_count_oom_kills", lambda: int(os.path.exists("struck")))
    write_job(cluster={"max_restarts": 1})
    error = train(xb, fault=in_update(2, kill_self, signal.SIGKILL, rank=0), status=1).err
    assert "The host was out of memory" in error and "The estimate is" in error
    assert "restart" not in error
