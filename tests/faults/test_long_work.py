"""Work that takes one rank longer than `backend.timeout_seconds`."""

import functools
import json
import os
import re
import signal
import time
from pathlib import Path

import pytest
from xbackend.tasks.denoising import sample_run

from tests.checkpoint.runs import steps_saved, train
from tests.diffusion.conftest import pipelines  # noqa: F401
from tests.diffusion.pipelines import write_media_job
from tests.faults.injected import kill_self, read_event_history
from tests.harness import wrap
from tests.jobs import exhaustive, write_job
from xbackend.checkpoint import writer
from xbackend.engines.base import Engine
from xbackend.faults import watchdog
from xbackend.faults.stacks import StackSnapshot
from xbackend.ranks import RankInfo
from xbackend.training import post_step, run

TIMEOUT = 4
#: For each kind of long work: the module and the function that do it, and the rank that meets the fault.
LONG_WORK_KINDS = {
    "export": (post_step, "export", 0),
    "save": (writer, "write_pieces", 1),
    "encoding": (run, "load_data", 1),
    "decoding": (sample_run, "write_sample", 0),
}


def sleep_past_timeout():
    """Outlast the timeout in a single call, which long work may do."""
    time.sleep(1.5 * TIMEOUT)


def write_without_changing_stack():
    """Outlast the timeout with a stack that never changes, so that only the bytes written show progress."""
    watchdog._MIN_LONG_WORK_SECONDS = 0
    with open(os.devnull, "wb", buffering=0) as file:
        [(file.write(bytes(1 << 16)), time.sleep(0.1)) for _ in range(15 * TIMEOUT)]  # This must stay one line.


def hang():
    """Hang, with the allowance for a long call taken away so that the test need not wait for it."""
    watchdog._MIN_LONG_WORK_SECONDS = 0
    time.sleep(1000)


def suspend():
    kill_self(signal.SIGSTOP)


def _install(kind, action):
    module, function_name, rank = LONG_WORK_KINDS[kind]
    is_due = int(os.environ["LOCAL_RANK"]) == rank

    def act_first(original, *args, **kwargs):
        nonlocal is_due
        if is_due:
            is_due = False
            action()
        return original(*args, **kwargs)

    wrap(module, function_name, act_first)


def inject_during(kind, action):
    """Return a `fault` for `train` that calls `action` once, on one rank, as the long work `kind` begins."""
    return functools.partial(_install, kind, action)


def write_two_rank_job(**tables):
    write_job(export={}, cluster={"devices_per_node": 2}, backend={"timeout_seconds": TIMEOUT}, **tables)


@pytest.mark.parametrize(
    ("kind", "action", "every_steps"),
    [
        ("export", sleep_past_timeout, None),
        exhaustive("export", write_without_changing_stack, None),
        exhaustive("save", sleep_past_timeout, None),
        exhaustive("save", sleep_past_timeout, 2),
        exhaustive("encoding", sleep_past_timeout, None),
    ],
)
def test_long_work_of_one_rank_does_not_end_the_run(xb, kind, action, every_steps):
    """With `every_steps`, the save is in the background."""
    write_two_rank_job(checkpoint={"every_steps": every_steps})
    train(xb, fault=inject_during(kind, action))
    assert steps_saved() == ([2, 3] if every_steps else [3])
    assert Path("run/exports/step-00000003/model.safetensors").is_file()


@pytest.mark.exhaustive
def test_a_sample_that_takes_long_to_decode_does_not_end_the_run(xb, pipelines):  # noqa: F811
    sample = {"prompts": ["red"], "every_steps": 2, "steps": 1}
    write_media_job("cogvideox", pipelines, sample=sample, backend={"timeout_seconds": TIMEOUT})
    train(xb, devices=2, fault=inject_during("decoding", sleep_past_timeout))

    videos = sorted(Path("run/samples").glob("*/1.mp4"))
    assert [video.parent.name for video in videos] == ["step-00000002", "step-00000003"]
    assert json.loads(Path("run/samples/step-00000002/prompts.json").read_text()) == ["red"]


ON_DEVICES = """
import time

from xbackend.launch.workers import run_workers
from xbackend.spec.intents import Intents
from xbackend.spec.registry import backend_spec


def work(rank_info, platform):
    from xbackend.faults.long_work import LongWork

    with backend_spec(platform).load(Intents(timeout_seconds=30)) as backend:
        backend.start(rank_info)

        def sleep_and_return_rank():
            time.sleep(14 * backend.rank)
            return backend.rank

        return LongWork(backend).run(sleep_and_return_rank)
"""


@pytest.mark.exhaustive
@pytest.mark.parametrize("platform", ["cuda", "ascend"])
def test_a_working_rank_answers_on_its_own_device(simulated, platform):
    Path("on_devices.py").write_text(ON_DEVICES)
    command = f"import on_devices; print(on_devices.run_workers(2, 'on_devices:work', {platform!r}))"
    result = simulated(platform).run("python", "-c", command, path=[Path.cwd()])
    assert result.stdout == "[0, 1]\n", result.stderr


def slow_down_passes():
    """Slow down each forward pass, and make the stack look the same throughout, as when a device does the work."""

    def slowly(original, *args):
        time.sleep(TIMEOUT / 5)
        return original(*args)

    watchdog.snapshot_stacks = lambda: StackSnapshot("waiting for the device", is_waiting=False)
    wrap(Engine, "predict", slowly)
    wrap(Engine, "evaluate", slowly)


@pytest.mark.exhaustive
def test_many_denoising_steps_and_a_long_evaluation_do_not_end_the_run(xb, pipelines):  # noqa: F811
    sample = {"prompts": ["red"], "steps": 6, "guidance_scale": 1.0}
    tables = {"eval": {"path": "media", "noise_levels": [0.2, 0.5, 0.8]}, "train": {"steps": 1}}
    write_media_job("cogvideox", pipelines, sample=sample, backend={"timeout_seconds": TIMEOUT}, **tables)
    train(xb, fault=slow_down_passes)
    assert read_event_history()[-1] == ("finish", 1)
    assert Path("run/samples/step-00000001/1.mp4").is_file()


@pytest.mark.parametrize(
    ("kind", "action", "every_steps", "message"),
    [
        ("export", hang, None, "(?s)rank 0 stalled after update 3.*in hang"),
        exhaustive("export", suspend, None, "rank 0 died or froze"),
        exhaustive("save", hang, None, "(?s)rank 1 stalled after update 3.*in hang"),
        exhaustive("save", hang, 2, "(?s)stalled after update 3.*Its thread checkpoint.*in hang"),
        exhaustive("encoding", hang, None, "(?s)rank 1 stalled while starting.*in hang"),
    ],
)
def test_a_rank_that_freezes_in_long_work_is_found(xb, kind, action, every_steps, message):
    write_two_rank_job(checkpoint={"every_steps": every_steps})
    error = train(xb, fault=inject_during(kind, action), status=1).err
    assert re.search(message, error), error
    assert read_event_history()[-1][0] == "failure"


def test_a_late_poll_does_not_turn_a_slow_start_into_a_stall(tmp_path):
    stalls = []
    with watchdog.Watchdog(tmp_path, RankInfo(), timeout_seconds=0.2, abort=stalls.append) as rank_watchdog:
        with rank_watchdog.long_work():
            pass
        rank_watchdog.is_awaited = True
        time.sleep(1)
    assert stalls == []
