"""Stopping a run by a signal or by its time limit, and going on afterwards."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.checkpoint.runs import steps_saved, train
from tests.faults.injected import assert_same_run, in_update, kill_self, read_event_history, read_events, worker_ids
from tests.harness import wrap
from tests.jobs import column, exhaustive, write_job
from tests.launch.scripts import survivors, wait_for_training
from xbackend.training import run


def signal_the_command(*numbers):
    """From a worker, send these signals to `xb train`, far enough apart that none is ignored as a duplicate."""
    for number in numbers:
        os.kill(multiprocessing.parent_process().pid, number)
        time.sleep(0.7)


@pytest.mark.parametrize(
    ("engine", "send", "number"),
    [
        ("megatron", signal_the_command, signal.SIGTERM),
        ("deepspeed", signal_the_command, signal.SIGINT),
        ("mesh", kill_self, signal.SIGUSR1),
    ],
)
def test_a_signal_finishes_the_update_saves_and_reports_the_stop(xb, engine, send, number):
    write_job(parallel={"engine": engine}, train={"steps": 4}, cluster={"devices_per_node": 2, "max_restarts": 1})
    result = train(xb, fault=in_update(2, send, number), status=75)
    assert f"Stopped by {number.name}. Saved update 2 of 4" in result.out
    assert steps_saved() == [2]
    assert column("step") == [1, 2]

    train(xb)
    assert read_event_history() == [("start", 0), ("stop", 2), ("start", 2), ("finish", 4)]
    train(xb, output="unbroken")
    assert_same_run("run", "unbroken")


def test_the_time_limit_stops_a_run_and_the_next_start_makes_up_the_export(xb):
    write_job(train={"steps": 2}, export={"every_steps": 1})
    output = train(xb, "train.max_minutes=1e-9", "checkpoint.resume=false", status=75).out
    assert "Stopped by train.max_minutes" in output
    assert "without checkpoint.resume=false" in output
    assert steps_saved() == [1]
    assert not Path("run/exports").exists()

    # In the last update there is nothing left to stop.
    assert "Trained 2 updates" in train(xb, "train.max_minutes=1e-9").out
    assert sorted(os.listdir("run/exports")) == ["step-00000001", "step-00000002"]


def kill_before_exporting():
    wrap(run.PostStepActions, "_export", lambda *_: kill_self(signal.SIGKILL))


def test_a_kill_after_the_last_checkpoint_does_not_cost_the_export(xb):
    write_job(export={})
    train(xb, fault=kill_before_exporting, status=1)
    assert "Nothing to train" in train(xb).out
    assert os.listdir("run/exports") == ["step-00000003"]


def test_a_second_ctrl_c_ends_the_run_at_once(xb):
    write_job(cluster={"devices_per_node": 2})
    fault = in_update(2, signal_the_command, *[signal.SIGINT] * 100)
    assert "ended by SIGINT without saving" in train(xb, fault=fault, status=130).err
    assert steps_saved() == []
    assert read_events()[-1]["event"] == "failure"
    assert not any(map(psutil.pid_exists, worker_ids()))


def signal_while_loading():
    wrap(run, "load_engine", lambda *_: signal_the_command(*[signal.SIGTERM] * 100))


def test_a_signal_before_the_first_update_ends_the_run_at_once(xb):
    write_job(cluster={"max_restarts": 2})
    assert "ended by SIGTERM at the start" in train(xb, fault=signal_while_loading, status=143).err
    assert not Path("run/metrics.jsonl").exists()


@pytest.mark.parametrize(
    "number", [signal.SIGINT, exhaustive(signal.SIGTERM), exhaustive(signal.SIGUSR1), exhaustive(signal.SIGHUP)]
)
def test_a_signal_to_every_process_saves_even_if_the_output_pipe_is_closed(xb, number):
    write_job(train={"steps": 10**6}, cluster={"devices_per_node": 2})
    command = subprocess.Popen(
        [sys.executable, "-m", "xbackend", "train", "job.toml", "--platform", "cpu"],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
    )
    try:
        processes = wait_for_training(command)
        assert "another run is using" in train(xb, status=2).err

        command.stdout.close()  # Ctrl-C ends a `tee` that reads the log, too.
        os.killpg(command.pid, number)
        assert command.wait(60) == 75, read_events()
        assert survivors(processes) == [], read_events()
    finally:
        command.kill()
    assert read_event_history() == [("start", 0), ("stop", column("step")[-1])]
    assert steps_saved() == column("step")[-1:]
