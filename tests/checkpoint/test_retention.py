"""A job gets timed checkpoints by default, and they never displace one that it asked for or a finished model."""

import json
import shutil
import signal
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.checkpoint.released import FIXTURES
from tests.checkpoint.runs import assert_identical, read_saved_tensors, steps_saved, train
from tests.faults.injected import in_update, kill_self
from tests.harness import wrap
from tests.jobs import column, exhaustive, write_job
from xbackend.checkpoint import saving, writer
from xbackend.rundir.retention import find_surplus_checkpoints
from xbackend.training.loop import Trainer

#: The exit status of a run that stopped before its last update, and can be resumed.
STOPPED = 75


def make_updates_take_twenty_minutes():
    """Advance the clock of the saving code by twenty minutes with each update."""
    skipped_seconds = 0

    def update_slowly(update, *arguments):
        nonlocal skipped_seconds
        skipped_seconds += 20 * 60
        return update(*arguments)

    wrap(Trainer, "_update", update_slowly)
    saving.time = SimpleNamespace(monotonic=lambda: time.monotonic() + skipped_seconds)


def kill_in_eighth_slow_update():
    """Kill the run in its eighth slow update. Every save is waited for, so that the kill interrupts none."""

    def save_and_wait(save, saver, *arguments, **keywords):
        save(saver, *arguments, **keywords)
        saver.wait()

    make_updates_take_twenty_minutes()
    wrap(saving.Saver, "save", save_and_wait)
    install_kill = in_update(8, kill_self, signal.SIGKILL, rank=0)
    install_kill()


def test_a_job_with_no_checkpoint_table_loses_little_and_keeps_two(xb):
    write_job(train={"steps": 9})
    train(xb, fault=kill_in_eighth_slow_update, status=1)
    assert steps_saved() == [4, 6]

    assert "after update 6" in train(xb).err
    assert steps_saved() == [6, 9]
    assert column("step") == list(range(1, 10))


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ({"every_steps": 3}, [3, 6, 8, 9]),
        exhaustive({"every_steps": 3, "keep": 2}, [6, 8, 9]),
        exhaustive({"keep": 1, "background": False}, [9]),
        exhaustive({"every_minutes": 30}, [2, 4, 6, 8, 9]),
        exhaustive({"every_minutes": 0}, [9]),
    ],
    ids=str,
)
def test_the_default_timer_displaces_no_checkpoint_that_was_asked_for(xb, table, expected):
    write_job(train={"steps": 9}, checkpoint=table)
    train(xb, fault=make_updates_take_twenty_minutes)
    assert steps_saved() == expected


@pytest.mark.parametrize(
    ("table", "expected"),
    [({"every_steps": 2}, [2, 3, 4]), exhaustive({}, [3, 4]), exhaustive({"keep": 3}, [2, 3, 4])],
    ids=str,
)
def test_the_checkpoints_of_stops_do_not_pile_up(xb, table, expected):
    write_job(train={"steps": 9, "max_minutes": 1e-9}, checkpoint=table)
    for _ in range(4):
        train(xb, status=STOPPED)
    assert steps_saved() == expected


def forbid_host_buffers():
    """Make the run fail if it tries to allocate the buffers of a background save."""
    saving.allocate_pinned_tensors = None


def test_a_short_job_takes_no_memory_for_the_default_timer(xb):
    write_job()
    train(xb, fault=forbid_host_buffers)
    assert steps_saved() == [3]


class SmallDisk:
    """An injected fault: updates are slow, and the disk holds only `total_bytes` of checkpoints.

    The step of each checkpoint that fits is appended to saved.txt.
    """

    def __init__(self, total_bytes):
        self.total_bytes = total_bytes

    def __call__(self):
        make_updates_take_twenty_minutes()
        shutil.disk_usage = lambda _: SimpleNamespace(total=self.total_bytes, free=self.free_bytes())
        wrap(writer, "_complete", self.complete_if_it_fits)

    def free_bytes(self):
        files = Path("run").glob("checkpoints/*/*.distcp")
        return self.total_bytes - sum(file.stat().st_size for file in files)

    def complete_if_it_fits(self, complete, folder, manifest, reports):
        if self.free_bytes() < 0:
            raise OSError("the disk is full")
        complete(folder, manifest, reports)
        with open("saved.txt", "a") as file:
            file.write(f"{manifest.step} ")


@pytest.mark.exhaustive
@pytest.mark.parametrize(("room", "saves"), [(1.2, "7"), (2.2, "2 4 6 7")])
def test_the_default_timer_leaves_the_disk_room_for_the_last_checkpoint(xb, room, saves):
    """`room` is the size of the disk in checkpoints, and `saves` are the steps at which one is written."""
    write_job(train={"steps": 7})
    train(xb, "train.steps=1", output="probe")
    (file,) = Path("probe").glob("checkpoints/*/*.distcp")
    checkpoint_bytes = file.stat().st_size

    train(xb, fault=SmallDisk(total_bytes=int(room * checkpoint_bytes)))
    assert Path("saved.txt").read_text().strip() == saves
    assert steps_saved() == [7]


def test_a_finished_runs_model_survives_other_data_and_more_steps(xb):
    write_job(checkpoint={"keep": 1, "every_steps": 1})
    train(xb)
    finished = read_saved_tensors()

    Path("other.txt").write_text("other words " * 40)
    train(xb, "data.path=other.txt", "train.steps=5")
    train(xb, "data.path=other.txt", "train.steps=7")
    assert steps_saved() == [3, 5, 7]
    assert_identical(read_saved_tensors(step=3), finished)


@pytest.mark.exhaustive
def test_the_model_of_a_run_that_was_stopped_survives_other_data(xb):
    write_job(checkpoint={"keep": 1, "every_steps": 1}, train={"steps": 4})
    train(xb, "train.max_minutes=1e-9", status=STOPPED)

    Path("other.txt").write_text("other words " * 40)
    train(xb, "data.path=other.txt")
    assert steps_saved() == [1, 4]


def write_format_1_manifest(step, data="same", **length):
    """Write a manifest of format 1, which does not say why it was saved. `length` has the job's steps or epochs."""
    source = next(FIXTURES.glob("v1-full/run/checkpoints/*/checkpoint.json"))
    manifest = json.loads(source.read_text()) | {"step": step, "data": data}
    manifest["job"]["train"] |= {"steps": None, "epochs": None, "max_epochs": None} | length

    folder = Path(f"checkpoints/step-{step:08}")
    folder.mkdir(parents=True)
    (folder / "checkpoint.json").write_text(json.dumps(manifest))


def test_a_format_1_checkpoint_is_deleted_only_if_its_run_is_known_to_have_been_longer():
    write_format_1_manifest(1, steps=2)
    write_format_1_manifest(2, steps=2)
    write_format_1_manifest(3, epochs=1.0)
    write_format_1_manifest(4, epochs=1.0)
    write_format_1_manifest(5, epochs=1.0, data="other")
    write_format_1_manifest(6, steps=100, max_epochs=3.0)
    write_format_1_manifest(7, steps=100)
    Path("checkpoints/step-00000007/checkpoint.json").write_text("{ torn")
    write_format_1_manifest(8, steps=100)

    surplus = find_surplus_checkpoints(Path("checkpoints"), keep=1, keep_resume_only=1)
    assert [folder.name for folder in surplus] == ["step-00000001", "step-00000003"]
