"""Which checkpoints are written by default, and which stay."""

import json
import os
import shutil
import signal
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.checkpoint.runs import assert_identical, steps_saved, stored, train
from tests.faults.injected import in_update, kill_self
from tests.harness import wrap
from tests.jobs import column, exhaustive, write_job
from xbackend.checkpoint import saving
from xbackend.rundir.retention import surplus_checkpoints
from xbackend.training.loop import Trainer

FIXTURES = Path(__file__).parent / "fixtures"


def twenty_minutes_an_update():
    """On the clock of the saving code."""
    updates = []
    wrap(Trainer, "_update", lambda update, *given: updates.append(None) or update(*given))
    saving.time = SimpleNamespace(monotonic=lambda: time.monotonic() + 1200 * len(updates))


def killed_after_hours():
    twenty_minutes_an_update()
    wrap(saving.Saver, "save", lambda save, saver, *given, **named: save(saver, *given, **named) or saver.wait())
    in_update(8, kill_self, signal.SIGKILL, rank=0)()


def test_a_job_with_no_checkpoint_table_loses_little_and_keeps_two(xb):
    write_job(train={"steps": 9})
    train(xb, fault=killed_after_hours, status=1)
    assert steps_saved() == [4, 6]
    assert "after update 6" in train(xb).err
    assert (steps_saved(), column("step")) == ([6, 9], list(range(1, 10)))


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
    train(xb, fault=twenty_minutes_an_update)
    assert steps_saved() == expected


@pytest.mark.parametrize(
    ("table", "expected"),
    [({"every_steps": 2}, [2, 3, 4]), exhaustive({}, [3, 4]), exhaustive({"keep": 3}, [2, 3, 4])],
    ids=str,
)
def test_the_checkpoints_of_stops_do_not_pile_up(xb, table, expected):
    write_job(train={"steps": 9, "max_minutes": 1e-9}, checkpoint=table)
    for _ in range(4):
        train(xb, status=75)
    assert steps_saved() == expected


def no_memory_for_a_copy():
    saving.host_tensors = None


def test_a_short_job_takes_no_memory_for_the_default_timer(xb):
    write_job()
    train(xb, fault=no_memory_for_a_copy)
    assert steps_saved() == [3]


class SmallDisk:
    """It has room for `count` checkpoints of `size` bytes."""

    def __init__(self, count, size):
        self.total = int(count * size)

    def __call__(self):
        twenty_minutes_an_update()
        shutil.disk_usage = lambda _: SimpleNamespace(total=self.total, free=self.free())
        wrap(saving, "_complete", self.complete)

    def free(self):
        return self.total - sum(path.stat().st_size for path in Path("run").glob("checkpoints/*/*.distcp"))

    def complete(self, complete, *given):
        if self.free() < 0:
            raise OSError("the disk is full")
        complete(*given)
        with open("saved.txt", "a") as file:
            file.write(f"{given[1].step} ")


@pytest.mark.exhaustive
@pytest.mark.parametrize(("room", "saves"), [(1.2, "7"), (2.2, "2 4 6 7")])
def test_the_default_timer_leaves_the_disk_room_for_the_last_checkpoint(xb, room, saves):
    write_job(train={"steps": 7})
    train(xb, "train.steps=1", output="probe")
    (file,) = Path("probe").glob("checkpoints/*/*.distcp")
    train(xb, fault=SmallDisk(room, file.stat().st_size))
    assert (Path("saved.txt").read_text().strip(), steps_saved()) == (saves, [7])


def test_a_finished_runs_model_survives_other_data_and_more_steps(xb):
    write_job(checkpoint={"keep": 1, "every_steps": 1})
    train(xb)
    finished = stored()
    Path("other.txt").write_text("other words " * 40)
    train(xb, "data.path=other.txt", "train.steps=5")
    train(xb, "data.path=other.txt", "train.steps=7")
    assert steps_saved() == [3, 5, 7]
    assert_identical(stored(step=3), finished)


@pytest.mark.exhaustive
def test_the_model_of_a_run_that_was_stopped_survives_other_data(xb):
    write_job(checkpoint={"keep": 1, "every_steps": 1}, train={"steps": 4})
    train(xb, "train.max_minutes=1e-9", status=75)
    Path("other.txt").write_text("other words " * 40)
    train(xb, "data.path=other.txt")
    assert steps_saved() == [1, 4]


def released_checkpoint(step, data="same", **length):
    """The manifest of a release that did not record why it saved."""
    source = next(FIXTURES.glob("v1-full/run/checkpoints/*/checkpoint.json"))
    manifest = json.loads(source.read_text()) | {"step": step, "data": data}
    manifest["job"]["train"] |= {"steps": None, "epochs": None, "max_epochs": None} | length
    folder = Path(f"checkpoints/step-{step:08}")
    folder.mkdir(parents=True)
    (folder / "checkpoint.json").write_text(json.dumps(manifest))


def test_a_checkpoint_of_format_1_goes_only_if_its_run_is_known_to_have_been_longer():
    released_checkpoint(1, steps=2)
    released_checkpoint(2, steps=2)
    released_checkpoint(3, epochs=1.0)
    released_checkpoint(4, epochs=1.0)
    released_checkpoint(5, epochs=1.0, data="other")
    released_checkpoint(6, steps=100, max_epochs=3.0)
    released_checkpoint(7, steps=100)
    Path("checkpoints/step-00000007/checkpoint.json").write_text("{ torn")
    released_checkpoint(8, steps=100)
    surplus = surplus_checkpoints(Path("checkpoints"), keep=1, keep_timed=1)
    assert [os.path.basename(path) for path in surplus] == ["step-00000001", "step-00000003"]
