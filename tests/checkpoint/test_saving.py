"""Checkpoints come when they are due, a failed save costs no earlier one, and pruning deletes only what is ours."""

import json
import os
import resource
import signal
import threading
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from tests.checkpoint.runs import steps_saved, train
from tests.hardware.test_host_memory import lay_out_cgroups
from tests.harness import wrap
from tests.jobs import column, exhaustive, write_job
from xbackend.checkpoint import saving, tensors, writer
from xbackend.errors import RunError
from xbackend.hardware import host_memory
from xbackend.rundir import checkpoints
from xbackend.training.loop import Trainer

CHECKPOINTS = Path("run/checkpoints")
THIRD_CHECKPOINT = CHECKPOINTS / "step-00000003"
#: The exit status of a run that stopped before its last update, and can be resumed.
STOPPED = 75


def train_one_update(xb):
    """Train until a time limit stops the run after one update, so that the run is saved but not finished."""
    train(xb, "train.max_minutes=1e-9", status=STOPPED)


@pytest.mark.parametrize(
    ("table", "expected_steps"),
    [
        ({}, [7]),
        ({"every_steps": 3}, [3, 6, 7]),
        ({"every_steps": 2, "keep": 2}, [6, 7]),
        ({"every_epochs": 1}, [3, 5, 7]),
        ({"every_minutes": 1e-9}, [1, 2, 3, 4, 5, 6, 7]),
        ({"every_minutes": 60}, [7]),
    ],
    ids=str,
)
def test_checkpoints_come_when_asked_for_and_at_the_end(xb, table, expected_steps):
    Path("text.txt").write_text("x" * 160)  # This is ten samples, so an epoch is two and a half updates.
    write_job(data={"path": "text.txt"}, train={"steps": 7}, checkpoint=table)
    train(xb)
    assert steps_saved() == expected_steps


def kill_this_rank(*_arguments):
    os.kill(os.getpid(), signal.SIGKILL)


def kill_while_writing():
    wrap(tensors._SavePlanner, "resolve_data", kill_this_rank)


def kill_before_completing():
    checkpoints.complete_checkpoint = kill_this_rank


def fill_one_ranks_disk():
    """Make rank 1's writes fail once a file has reached 20 kB."""
    if os.environ["LOCAL_RANK"] == "1":
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))


@pytest.mark.parametrize(
    ("fault", "steps"),
    [(kill_while_writing, 4), (kill_before_completing, 4), (fill_one_ranks_disk, 4), (fill_one_ranks_disk, 6)],
)
def test_a_failed_save_never_costs_the_last_checkpoint(xb, fault, steps):
    """The save after update 4 fails. If the run has more steps than that, the save is in the background."""
    write_job(checkpoint={"keep": 1}, cluster={"devices_per_node": 2})
    train(xb)

    failed = train(xb, f"train.steps={steps}", "checkpoint.every_steps=4", fault=fault, status=1)
    reports_write_error = "cannot write the checkpoint" in failed.err
    assert reports_write_error == (fault is fill_one_ranks_disk)
    assert steps_saved() == [3]

    resumed = train(xb, "train.steps=5")
    assert "step-00000004, which was never completed" in resumed.err
    assert "after update 3" in resumed.err
    assert sorted(os.listdir(CHECKPOINTS)) == ["step-00000003", "step-00000005"]
    assert column("step") == [1, 2, 3, 4, 5]


def delay_writing_until_update_3_fails():
    """Hold back the writing of a checkpoint until update 3 has changed the weights, and then fail that update."""
    has_updated = threading.Event()

    def write_late(write_pieces, *arguments):
        assert has_updated.wait(30), "training waited for the save"
        return write_pieces(*arguments)

    def update_then_fail(update, *arguments):
        metrics = update(*arguments)
        if metrics["step"] == 3:
            has_updated.set()
            raise RunError("update 3 failed")
        return metrics

    wrap(writer, "write_pieces", write_late)
    wrap(Trainer, "_update", update_then_fail)


@pytest.mark.parametrize(
    "settings",
    [["ema.decay=0.9"], ["parallel.engine=deepspeed"], exhaustive(["parallel.zero=3"])],
    ids=str,
)
def test_a_save_in_the_background_has_the_state_of_its_own_update_and_outlasts_a_failure(xb, settings):
    write_job(train={"steps": 4}, cluster={"devices_per_node": 2})
    train(xb, *settings, "output.dir=unbroken")

    failed = train(xb, *settings, "checkpoint.every_steps=2", fault=delay_writing_until_update_3_fails, status=1)
    assert "update 3 failed" in failed.err
    assert steps_saved() == [2]

    train(xb, *settings)
    assert column("loss") == column("loss", "unbroken")
    assert column("grad_norm") == column("grad_norm", "unbroken")


def forbid_background_saves():
    """Make a save fail if it tries to start a thread."""
    saving.ThreadPoolExecutor = None


def limit_host_memory():
    psutil.virtual_memory = lambda: SimpleNamespace(total=2**40, available=1000)
    forbid_background_saves()


def limit_container_memory():
    host_memory._OWN_PROCESS = lay_out_cgroups(2, "/job/task", {"job": {"memory.max": 2000, "memory.current": 1000}})
    forbid_background_saves()


@pytest.mark.parametrize("fault", [limit_host_memory, limit_container_memory])
def test_saving_blocks_where_the_host_has_no_room_for_a_copy(xb, fault):
    write_job(checkpoint={"every_steps": 2})
    train(xb, fault=fault)
    assert steps_saved() == [2, 3]


def test_the_limit_holds_across_restarts_and_spares_what_is_not_ours(xb):
    write_job(checkpoint={"keep": 1}, train={"steps": 9})
    for _ in range(3):
        train_one_update(xb)

    inside_checkpoint = [THIRD_CHECKPOINT / "notes.txt", THIRD_CHECKPOINT / "assets/mine.json"]
    users_files = [
        *inside_checkpoint,
        CHECKPOINTS / "step-00000001/__0_0.distcp",
        CHECKPOINTS / "step-00000003-best/checkpoint.json",
        Path("outside.txt"),
    ]
    for file in users_files:
        file.parent.mkdir(exist_ok=True)
        file.write_text("mine")

    # A manifest that lists a file outside its folder must not get that file deleted.
    manifest_file = THIRD_CHECKPOINT / "checkpoint.json"
    manifest = json.loads(manifest_file.read_text())
    manifest["files"].append("../../../outside.txt")
    manifest["checksum"] = None
    manifest_file.write_text(json.dumps(manifest))

    for _ in range(3):
        train_one_update(xb)

    assert [folder.name for folder in checkpoints.list_complete_checkpoints(CHECKPOINTS)] == ["step-00000006"]
    for file in users_files:
        assert file.read_text() == "mine"
    left_in_checkpoint = {path for path in THIRD_CHECKPOINT.rglob("*") if path.is_file()}
    assert left_in_checkpoint == set(inside_checkpoint)


def test_a_checkpoint_that_the_user_linked_is_kept(xb):
    write_job(checkpoint={"keep": 1}, train={"steps": 5})
    train_one_update(xb)
    (CHECKPOINTS / "best").symlink_to("step-00000001")

    train(xb, "checkpoint.every_steps=1")
    assert sorted(os.listdir(CHECKPOINTS)) == ["best", "step-00000001", "step-00000005"]


#: Each row has a file of a checkpoint, a function that damages its bytes, and what the error must then say.
DAMAGES = [
    ("__0_0.distcp", lambda content: content[:-9], "__0_0.distcp is cut short"),
    ("__0_0.distcp", lambda content: bytes(len(content)), "a tensor cannot be read"),
    (".metadata", lambda content: content[:99], ".metadata cannot be read"),
    ("checkpoint.json", lambda content: content[:99], "cannot be read as JSON"),
    ("checkpoint.json", lambda content: content.replace(b'"samples"', b'"s"'), "samples in checkpoint.json"),
    ("checkpoint.json", lambda content: content.replace(b'_version": ', b'_version": 99'), "Upgrade"),
]


def test_a_damaged_or_newer_checkpoint_is_one_clear_error(xb):
    """The checksums are removed first, so that the damage must be noticed without them."""
    write_job()
    train(xb)
    manifest_file = THIRD_CHECKPOINT / "checkpoint.json"
    manifest = json.loads(manifest_file.read_text())
    without_checksums = {key: value for key, value in manifest.items() if "checksum" not in key}
    manifest_file.write_text(json.dumps(without_checksums))

    for name, damage, message in DAMAGES:
        file = THIRD_CHECKPOINT / name
        intact = file.read_bytes()
        file.write_bytes(damage(intact))

        error = train(xb, "train.steps=4", status=2).err
        assert message in error
        assert "Traceback" not in error
        file.write_bytes(intact)

    assert column("step") == [1, 2, 3]
