"""Resuming a run whose checkpoint is damaged, and training on a disk that fills up."""

import errno
import json
import os
import shutil
from pathlib import Path

import pytest

from tests.checkpoint.runs import steps_saved, train
from tests.faults.injected import assert_same_run, read_event_history, read_events
from tests.harness import wrap
from tests.jobs import column, write_job
from xbackend.training import reporting


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def change_sample_count(manifest_path):
    """Alter a manifest so that only its checksum shows the change."""
    manifest = json.loads(manifest_path.read_text())
    manifest["samples"] += 1
    manifest_path.write_text(json.dumps(manifest))


def test_a_damaged_checkpoint_is_set_aside_and_the_one_before_it_used(xb):
    write_job(train={"steps": 4}, checkpoint={"every_steps": 2, "keep": 2}, cluster={"devices_per_node": 2})
    train(xb, output="unbroken")

    damages = [
        ("__1_0.distcp", flip_a_bit),
        (".metadata", flip_a_bit),
        ("__0_0.distcp", Path.unlink),
        ("checkpoint.json", change_sample_count),
        ("checkpoint.json", Path.unlink),
        ("checkpoint.json", lambda path: path.write_text("")),
    ]
    for name, damage in damages:
        shutil.rmtree("run", ignore_errors=True)
        shutil.copytree("unbroken", "run")
        damage(Path("run/checkpoints/step-00000004") / name)

        export = xb("export", "run", "model")
        assert export.status == 2
        assert "step-00000004 is damaged" in export.err

        result = train(xb)
        assert read_event_history()[-3:] == [("damage", 2), ("start", 2), ("finish", 4)]
        assert name in read_events()[-3]["message"]
        assert Path("run/earlier/1/checkpoints/step-00000004").is_dir()
        assert steps_saved() == [2, 4]
        assert_same_run("run", "unbroken")
    assert "warning: the checkpoint" in result.err


def test_with_no_sound_checkpoint_the_run_stops_and_touches_nothing(xb):
    write_job(optimizer={"name": "lion", "eps": None}, checkpoint={"every_steps": 2})
    train(xb)
    flip_a_bit(Path("run/checkpoints/step-00000002/__0_0.distcp"))
    flip_a_bit(Path("run/checkpoints/step-00000003/optimizer-stage-0.pt"))
    error = train(xb, "train.steps=5", status=2).err
    assert "optimizer-stage-0.pt is not as it was written" in error
    assert "There is no older one" in error

    branch = train(xb, "checkpoint.start_from=run", "train.steps=5", output="branch", status=2)
    assert "is damaged" in branch.err
    assert steps_saved() == [2, 3]
    assert column("step") == [1, 2, 3]


def write_metrics_to_full_disk():
    wrap(reporting, "open_metrics_file", lambda open_metrics_file, _path: open_metrics_file(Path("/dev/full")))


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs Linux")
def test_a_disk_that_fills_between_saves_is_one_clear_error(xb):
    write_job(cluster={"max_restarts": 1})
    train(xb)
    error = train(xb, "train.steps=5", fault=write_metrics_to_full_disk, status=1).err
    assert os.strerror(errno.ENOSPC) in error
    assert "Traceback" not in error
    assert "restart" not in error
    assert steps_saved() == [3]
