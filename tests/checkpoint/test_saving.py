import json
import os
import pickle
import resource
import signal
from pathlib import Path

import pytest
import torch

from tests.checkpoint.runs import steps_saved, train
from tests.harness import wrap
from tests.jobs import column, write_job
from xbackend.checkpoint import folders, tensors
from xbackend.checkpoint.tensors import StoredTensors, save_pieces
from xbackend.errors import InputError
from xbackend.pieces import Piece

LAST = Path("run/checkpoints/step-00000003")


@pytest.mark.parametrize(
    ("every", "expected"),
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
def test_checkpoints_come_when_asked_for_and_at_the_end(xb, every, expected):
    Path("text.txt").write_text("x" * 160)  # Ten samples, so two and a half updates.
    write_job(data={"path": "text.txt"}, train={"steps": 7}, checkpoint=every)
    train(xb)
    assert steps_saved() == expected


def killed_while_writing():
    wrap(tensors._SavePlanner, "resolve_data", lambda *_: os.kill(os.getpid(), signal.SIGKILL))


def killed_before_completing():
    folders.complete = lambda _: os.kill(os.getpid(), signal.SIGKILL)


def one_disk_full():
    if os.environ["LOCAL_RANK"] == "1":
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))


@pytest.mark.parametrize("fault", [killed_while_writing, killed_before_completing, one_disk_full])
def test_a_failed_save_never_costs_the_last_checkpoint(xb, fault):
    write_job(checkpoint={"keep": 1}, cluster={"devices_per_node": 2})
    train(xb)
    error = train(xb, "train.steps=4", fault=fault, status=1).err
    assert ("cannot write the checkpoint" in error) == (fault is one_disk_full)
    assert steps_saved() == [3]
    result = train(xb, "train.steps=5")
    assert "step-00000004, which was never completed" in result.err
    assert "after update 3" in result.err
    assert os.listdir("run/checkpoints") == ["step-00000005"]
    assert column("step") == [1, 2, 3, 4, 5]


def test_the_limit_holds_across_restarts_and_spares_what_is_not_ours(xb):
    write_job(checkpoint={"keep": 1})
    train(xb)
    theirs = [LAST / "notes.txt", LAST / "assets/mine.json", LAST.with_name("step-00000001") / "__0_0.distcp"]
    theirs += [LAST.with_name("step-00000003-best") / "checkpoint.json", Path("outside.txt")]
    for path in theirs:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    manifest = json.loads((LAST / "checkpoint.json").read_text())
    manifest["files"].append("../../../outside.txt")
    (LAST / "checkpoint.json").write_text(json.dumps(manifest))
    for steps in (4, 5, 6):
        train(xb, f"train.steps={steps}")
    assert [path.name for path in folders.checkpoint_folders(LAST.parent)] == ["step-00000006"]
    assert [path.read_text() for path in theirs] == ["mine"] * len(theirs)
    assert {path for path in LAST.rglob("*") if path.is_file()} == set(theirs[:2])


def test_a_checkpoint_that_the_user_linked_is_kept(xb):
    write_job(checkpoint={"keep": 1})
    train(xb)
    Path("run/checkpoints/best").symlink_to(LAST.name)
    train(xb, "train.steps=5", "checkpoint.every_steps=1")
    assert sorted(os.listdir("run/checkpoints")) == ["best", "step-00000003", "step-00000005"]


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def saved_tensor():
    save_pieces([Piece.whole("w", torch.arange(600.0).view(20, 30))], Path("saved"))
    return Piece.whole("w", torch.zeros(20, 30))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
class TestTensors:
    def test_pickled_code_in_the_metadata_is_not_run(self):
        saved_tensor()
        Path("saved/.metadata").write_bytes(pickle.dumps(Payload()))
        with pytest.raises(InputError, match=r"would call posix\.mkdir"):
            StoredTensors(Path("saved"))
        assert not Path("ran").exists()

    def test_pickled_code_in_a_tensor_is_not_run(self):
        piece = saved_tensor()
        torch.save(Payload(), "payload")
        data = Path("saved/__0_0.distcp")
        content = Path("payload").read_bytes()
        metadata = pickle.loads(Path("saved/.metadata").read_bytes())
        next(iter(metadata.storage_data.values())).length = len(content)
        Path("saved/.metadata").write_bytes(pickle.dumps(metadata))
        data.write_bytes(content)
        with pytest.raises(InputError, match="Weights only"):
            StoredTensors(Path("saved")).fill([piece])
        assert not Path("ran").exists()

    def test_a_hole_is_refused(self):
        with pytest.raises(OSError, match="do not cover w"):
            save_pieces([Piece("w", "weight", (4,), (0,), torch.ones(3))], Path("saved"))

    def test_a_large_piece_goes_in_parts_of_which_one_is_held_at_a_time(self, monkeypatch):
        monkeypatch.setattr(tensors, "_PART_ELEMENTS", 100)
        copies, resolve = [], tensors._SavePlanner.resolve_data

        def spy(*arguments):
            copies.append(resolve(*arguments))
            return copies[-1]

        monkeypatch.setattr(tensors._SavePlanner, "resolve_data", spy)
        piece = saved_tensor()
        assert [copy.untyped_storage().nbytes() // 4 for copy in copies] == [90] * 6 + [60]
        assert len({copy.data_ptr() for copy in copies}) == 1
        StoredTensors(Path("saved")).fill([piece])
        assert torch.equal(piece.view, torch.arange(600.0).view(20, 30))


def test_a_damaged_or_newer_checkpoint_is_one_clear_error(xb):
    write_job()
    train(xb)
    for name, damage, message in [
        ("__0_0.distcp", lambda content: content[:-9], "__0_0.distcp is cut short"),
        ("__0_0.distcp", lambda content: bytes(len(content)), "a tensor cannot be read"),
        (".metadata", lambda content: content[:99], ".metadata cannot be read"),
        ("checkpoint.json", lambda content: content[:99], "cannot be read as JSON"),
        ("checkpoint.json", lambda content: content.replace(b'"samples"', b'"s"'), "samples in checkpoint.json"),
        ("checkpoint.json", lambda content: content.replace(b'_version": 1', b'_version": 99'), "Upgrade"),
    ]:
        content = (LAST / name).read_bytes()
        (LAST / name).write_bytes(damage(content))
        error = train(xb, "train.steps=4", status=2).err
        assert message in error
        assert "Traceback" not in error
        (LAST / name).write_bytes(content)
    assert column("step") == [1, 2, 3]
