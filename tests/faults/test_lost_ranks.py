"""Ranks that die, stall or run out of memory: how the failure is explained, and how the run restarts."""

import ctypes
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
from tests.faults.injected import (
    INJECTED_MARK,
    assert_same_run,
    in_update,
    kill_self,
    read_event_history,
    read_events,
    worker_ids,
)
from tests.harness import wrap
from tests.jobs import column, exhaustive, write_job
from xbackend.faults import watchdog
from xbackend.faults.diagnosis import diagnose, diagnose_ended_job
from xbackend.faults.heartbeat import Heartbeat, is_writable
from xbackend.launch import monitor, supervisor
from xbackend.training import loop
from xbackend.training.batches import build_micro_batches

#: No test measures time. A run that this timeout failed to end would run into the harness's own timeout.
TIMEOUT = {"timeout_seconds": 6}
LAYOUTS_OF_EVERY_ENGINE = [
    {"engine": "megatron"},
    {"engine": "megatron", "pp": 2},
    {"engine": "megatron", "tp": 2},
    {"engine": "deepspeed"},
    {"engine": "deepspeed", "pp": 2},
    {"engine": "deepspeed", "zero": 2},
    {"engine": "mesh"},
    {"engine": "mesh", "pp": 2},
    {"engine": "mesh", "tp": 2},
]


def hang():
    time.sleep(1000)


def spin():
    while True:
        time.sleep(0.001)


def hang_with_the_gil():
    time.sleep(1)  # As in the faults below, this lets a heartbeat record the stack first.
    ctypes.PyDLL(None).sleep(1000)


def suspend():
    time.sleep(1)
    kill_self(signal.SIGSTOP)


def die():
    time.sleep(1)
    kill_self(signal.SIGKILL)


def raise_error():
    raise ZeroDivisionError("the cause")


@pytest.mark.parametrize(
    ("parallel", "action", "message"),
    [
        ({"pp": 2}, hang, "rank 1 stalled after update 2"),
        ({"engine": "deepspeed", "zero": 3}, suspend, "rank 1 died or froze.*That was after update 2"),
        ({"engine": "mesh", "tp": 2}, die, "rank 1 was killed by SIGKILL. That was after update 2"),
        ({}, raise_error, "rank 1 failed after update 2"),
        exhaustive({}, hang_with_the_gil, "rank 1 died or froze.*That was after update 2"),
        *[exhaustive(parallel, spin, "rank 1 stalled after update 2") for parallel in LAYOUTS_OF_EVERY_ENGINE],
        exhaustive({"cp": 2}, hang, "rank 1 stalled after update 2"),
        exhaustive({"engine": "mesh", "zero": 3}, hang, "rank 1 stalled after update 2"),
    ],
)
def test_a_dead_or_stalled_rank_is_named_with_its_step_and_stack_and_ends_the_job(xb, parallel, action, message):
    write_job(parallel=parallel, cluster={"devices_per_node": 2}, backend=TIMEOUT)
    error = train(xb, fault=in_update(3, action), status=1).err
    assert re.search(f"xb: error: {message}", error), error
    assert f"in {action.__name__}\n" in error
    assert len(worker_ids()) == 2
    assert not any(map(psutil.pid_exists, worker_ids()))
    assert read_event_history() == [("start", 0), ("failure", 2)]
    assert read_events()[-1]["message"] in error


def test_a_lone_rank_that_is_frozen_is_noticed_too(xb):
    write_job(backend={"timeout_seconds": 3})
    error = train(xb, fault=in_update(2, suspend, rank=0), status=1).err
    assert "rank 0 died or froze" in error
    assert "in suspend\n" in error
    assert not any(map(psutil.pid_exists, worker_ids()))


def hang_the_data_reader():
    """Hang the thread that reads ahead, when it comes to the data of update 2."""

    def read_or_hang(read, *args, **kwargs):
        if args[-1] == 2:
            hang()
        return read(*args, **kwargs)

    wrap(loop, build_micro_batches.__name__, read_or_hang)


def test_a_stall_in_reading_data_shows_the_readers_stack(xb):
    write_job(backend={"timeout_seconds": 3})
    error = train(xb, fault=hang_the_data_reader, status=1).err
    assert re.search("(?s)rank 0 stalled after update 1.*Its thread prefetch.*in hang", error), error


def slow_down_without_heartbeats():
    """Slow down every update, and write no heartbeat after update 1, as on a disk that has no room for them."""

    def write_early_ones(write, folder, heartbeat):
        if heartbeat.step <= 1:
            write(folder, heartbeat)

    def slow_update(update, *args):
        time.sleep(0.5)
        return update(*args)

    wrap(watchdog, "write_heartbeat", write_early_ones)
    wrap(loop.Trainer, "_update", slow_update)


def test_slow_updates_are_not_a_stall_even_if_no_heartbeat_can_be_written(xb, monkeypatch):
    monkeypatch.setattr(monitor, "is_writable", lambda folder: is_writable(folder / "absent"))
    write_job(train={"steps": 8}, backend={"timeout_seconds": 3})
    train(xb, fault=slow_down_without_heartbeats)
    assert steps_saved() == [8]


def make_waiting_heartbeat(rank, *, stack, step=7):
    return Heartbeat(
        rank=rank, host="node", pid=100 + rank, count=1, step=step, is_training=True, stack=stack, is_waiting=True
    )


def test_after_the_job_has_ended_the_first_silent_rank_is_named():
    heartbeats = {rank: make_waiting_heartbeat(rank, stack=f"stack {rank}") for rank in range(4)}
    heartbeats[2] = make_waiting_heartbeat(2, stack="stack 2", step=6)

    text = diagnose_ended_job(heartbeats, silent_since={0: 130.0, 1: 130.5, 2: 100.0, 3: 129.0})
    assert text.startswith("rank 2 fell silent")
    assert "That was after update 7" in text
    assert text.endswith("stack 2")


def test_if_all_ranks_wait_none_is_blamed_and_each_stack_is_shown_once():
    before = {rank: make_waiting_heartbeat(rank, stack="stack of most") for rank in range(64)}
    before[5] = make_waiting_heartbeat(5, stack="stack of one")
    after = {rank: replace(heartbeat, count=2) for rank, heartbeat in before.items()}

    text = diagnose(before, after, "a timeout")
    assert "suspect the network" in text
    assert "and 54 more" in text
    assert re.findall("stack .*", text) == ["stack of one", "stack of most"]


def test_uneven_epochs_do_not_hang_a_pipeline_stage(xb):
    characters = "".join(chr(code) for code in range(33, 127))
    Path("text.txt").write_text(characters * 3)  # This makes 17 samples, which are split into 11, 3 and 3.
    tables = {"data": {"path": "text.txt", "split": [11, 3, 3]}, "eval": {"every_epochs": 1}}
    write_job(train={"steps": None, "epochs": 2}, **tables)
    train(xb, "parallel.pp=2", devices=4)
    train(xb, output="one")
    assert column("loss") == pytest.approx(column("loss", "one"), rel=1e-4)
    assert column("step")[-1] == 6


@pytest.mark.parametrize("resume", [True, False])
def test_with_restarts_allowed_a_run_goes_on_by_itself(xb, resume):
    write_job(train={"steps": 5}, checkpoint={"every_steps": 2, "background": False}, cluster={"max_restarts": 1})
    result = train(xb, f"checkpoint.resume={str(resume).lower()}", devices=2, fault=in_update(4, raise_error))
    assert "restart 1 of 1" in result.err
    assert "the cause" in result.err
    assert read_event_history() == [("start", 0), ("failure", 3), ("start", 2), ("finish", 5)]
    train(xb, devices=2, output="unbroken")
    assert_same_run("run", "unbroken")


def test_restarts_run_out_and_the_history_is_kept(xb):
    write_job(cluster={"max_restarts": 2})
    train(xb, fault=in_update(2, raise_error, rank=0, once=False), status=1)
    assert read_event_history() == [("start", 0), ("failure", 1)] * 3


def train_and_lose_devices(xb, monkeypatch, *, devices_left, status):
    """Train on 4 devices with tp 2 until a rank is killed, after which only `devices_left` remain."""
    monkeypatch.setattr(supervisor, "available_devices", lambda *_: devices_left)
    write_job(checkpoint={"every_steps": 1, "background": False}, cluster={"max_restarts": 1})
    fault = in_update(2, kill_self, signal.SIGKILL)
    return train(xb, "parallel.tp=2", devices=4, fault=fault, status=status)


def test_a_restart_takes_the_devices_that_are_left(xb, monkeypatch):
    train_and_lose_devices(xb, monkeypatch, devices_left=3, status=0)
    layouts = [event["layout"] for event in read_events() if "layout" in event]
    assert [layout["devices_per_node"] for layout in layouts] == [4, 2]

    train(xb, output="one")
    for key in ("loss", "grad_norm"):
        assert column(key) == pytest.approx(column(key, "one"), rel=1e-4)


def test_a_restart_with_too_few_devices_for_the_layout_is_refused(xb, monkeypatch):
    result = train_and_lose_devices(xb, monkeypatch, devices_left=1, status=1)
    assert "only 1 of 4 devices are left" in result.err


def run_out_of_memory(how):
    if how == "device":
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
    if how == "torch":
        torch.empty(2**55)
    else:
        np.empty(2**55)


@pytest.mark.parametrize("how", ["torch", exhaustive("numpy"), exhaustive("device")])
def test_out_of_memory_ends_with_advice_that_works(xb, how):
    tables = {"train": {"micro_batch_size": 8, "global_batch_size": 16}, "data": {"seq_len": 128}}
    write_job(cluster={"max_restarts": 1, "devices_per_node": 2}, **tables)
    error = train(xb, fault=in_update(2, run_out_of_memory, how), status=1).err
    assert "rank 1 ran out of memory after update 1" in error, error
    assert "The estimate is" in error, error
    assert "Traceback" not in error
    assert "restart" not in error

    advice = next(line for line in error.splitlines() if "Different parallel settings" in line)
    advised_settings = re.findall(r"--set (\S+)", advice)
    train(xb, *advised_settings, "train.steps=1")


def test_a_kill_by_the_kernel_for_memory_gets_advice_too(xb, monkeypatch):
    monkeypatch.setattr(monitor, "_count_oom_kills", lambda: int(INJECTED_MARK.exists()))
    write_job(cluster={"max_restarts": 1})
    error = train(xb, fault=in_update(2, kill_self, signal.SIGKILL, rank=0), status=1).err
    assert "The host was out of memory" in error
    assert "The estimate is" in error
    assert "restart" not in error
