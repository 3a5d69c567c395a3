import json
import os
import pickle
import resource
import signal
import threading
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

from tests.checkpoint.runs import steps_saved, train
from tests.hardware.test_host_memory import lay_out_cgroups
from tests.harness import spawn, wrap
from tests.jobs import column, exhaustive, layout, write_job
from xbackend.checkpoint import barrier as meeting
from xbackend.checkpoint import saving, tensors
from xbackend.checkpoint.tensors import StoredTensors, write_metadata, write_pieces
from xbackend.errors import InputError, RunError
from xbackend.faults.long_work import LongWork
from xbackend.hardware import host_memory
from xbackend.pieces import Piece
from xbackend.rundir import checkpoints as folders
from xbackend.spec.registry import backend_spec
from xbackend.training.loop import Trainer

LAST = Path("run/checkpoints/step-00000003")
#: The run stops after it, and so does not finish.
ONE_UPDATE = "train.max_minutes=1e-9"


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
    folders.complete = lambda *_: os.kill(os.getpid(), signal.SIGKILL)


def one_disk_full():
    if os.environ["LOCAL_RANK"] == "1":
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))


@pytest.mark.parametrize(
    ("fault", "steps"),
    [(killed_while_writing, 4), (killed_before_completing, 4), (one_disk_full, 4), (one_disk_full, 6)],
)
def test_a_failed_save_never_costs_the_last_checkpoint(xb, fault, steps):
    """With more updates to come, it fails in the background."""
    write_job(checkpoint={"keep": 1}, cluster={"devices_per_node": 2})
    train(xb)
    error = train(xb, f"train.steps={steps}", "checkpoint.every_steps=4", fault=fault, status=1).err
    assert ("cannot write the checkpoint" in error) == (fault is one_disk_full)
    assert steps_saved() == [3]
    result = train(xb, "train.steps=5")
    assert "step-00000004, which was never completed" in result.err
    assert "after update 3" in result.err
    assert sorted(os.listdir("run/checkpoints")) == ["step-00000003", "step-00000005"]
    assert column("step") == [1, 2, 3, 4, 5]


def writing_only_after_the_next_update():
    updated = threading.Event()

    def write(original, *arguments):
        assert updated.wait(30), "training waited for the save"
        return original(*arguments)

    def update(original, *arguments):
        metrics = original(*arguments)
        if metrics["step"] == 3:
            updated.set()
            raise RunError("update 3 failed")
        return metrics

    wrap(saving, "write_pieces", write)
    wrap(Trainer, "_update", update)


@pytest.mark.parametrize(
    "settings",
    [["ema.decay=0.9"], ["parallel.engine=deepspeed"], exhaustive(["parallel.zero=3"])],
    ids=str,
)
def test_a_save_in_the_background_has_the_state_of_its_own_update_and_outlasts_a_failure(xb, settings):
    write_job(train={"steps": 4}, cluster={"devices_per_node": 2})
    train(xb, *settings, "output.dir=unbroken")
    failed = train(xb, *settings, "checkpoint.every_steps=2", fault=writing_only_after_the_next_update, status=1)
    assert "update 3 failed" in failed.err and steps_saved() == [2]
    train(xb, *settings)
    assert (column("loss"), column("grad_norm")) == (column("loss", "unbroken"), column("grad_norm", "unbroken"))


def _outlive_a_rank(rank_info, job, blocking):
    """As under a launcher that ends nobody."""
    meeting._HURRIED_SECONDS = 0.1
    backend = backend_spec("cpu").load(job.backend)
    backend.start(rank_info)
    backend.all_reduce(torch.zeros(1))
    if rank_info.rank:
        return None
    held = meeting.StoreBarrier("m", backend, LongWork(backend).run) if blocking else meeting.StoreBarrier("m", backend)
    if not blocking:
        threading.Timer(0.2, held.hurry).start()
    try:
        return held.hold(tuple, len)
    except RuntimeError:
        return "the collective failed"


@pytest.mark.parametrize(("blocking", "outcome"), [(True, "the collective failed"), (False, "rank 1 did not come")])
def test_a_save_does_not_wait_out_the_timeout_for_a_dead_rank(blocking, outcome):
    assert spawn(2, _outlive_a_rank, layout(), blocking)[0] == outcome


def little_memory():
    psutil.virtual_memory = lambda: SimpleNamespace(total=2**40, available=1000)
    saving.ThreadPoolExecutor = None


def little_memory_in_a_container():
    host_memory._OWN_PROCESS = lay_out_cgroups(2, "/job/task", {"job": {"memory.max": 2000, "memory.current": 1000}})
    saving.ThreadPoolExecutor = None


@pytest.mark.parametrize("fault", [little_memory, little_memory_in_a_container])
def test_saving_blocks_where_the_host_has_no_room_for_a_copy(xb, fault):
    write_job(checkpoint={"every_steps": 2})
    train(xb, fault=fault)
    assert steps_saved() == [2, 3]


def test_the_limit_holds_across_restarts_and_spares_what_is_not_ours(xb):
    write_job(checkpoint={"keep": 1}, train={"steps": 9})
    for _ in range(3):
        train(xb, ONE_UPDATE, status=75)
    theirs = [LAST / "notes.txt", LAST / "assets/mine.json", LAST.with_name("step-00000001") / "__0_0.distcp"]
    theirs += [LAST.with_name("step-00000003-best") / "checkpoint.json", Path("outside.txt")]
    for path in theirs:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    manifest = json.loads((LAST / "checkpoint.json").read_text())
    manifest["files"].append("../../../outside.txt")
    (LAST / "checkpoint.json").write_text(json.dumps(manifest | {"checksum": None}))
    for _ in range(3):
        train(xb, ONE_UPDATE, status=75)
    assert [path.name for path in folders.checkpoint_folders(LAST.parent)] == ["step-00000006"]
    assert [path.read_text() for path in theirs] == ["mine"] * len(theirs)
    assert {path for path in LAST.rglob("*") if path.is_file()} == set(theirs[:2])


def test_a_checkpoint_that_the_user_linked_is_kept(xb):
    write_job(checkpoint={"keep": 1}, train={"steps": 5})
    train(xb, ONE_UPDATE, status=75)
    Path("run/checkpoints/best").symlink_to("step-00000001")
    train(xb, "checkpoint.every_steps=1")
    assert sorted(os.listdir("run/checkpoints")) == ["best", "step-00000001", "step-00000005"]


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def save_pieces(pieces, folder):
    write_metadata([write_pieces(pieces, folder, 0)], folder)


def saved_tensor():
    save_pieces([Piece.unsharded("w", torch.arange(600.0).view(20, 30))], Path("saved"))
    return Piece.unsharded("w", torch.zeros(20, 30))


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
        with pytest.raises(ValueError, match="do not cover w"):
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
    """Even where it has no checksums."""
    write_job()
    train(xb)
    manifest = json.loads((LAST / "checkpoint.json").read_text())
    (LAST / "checkpoint.json").write_text(json.dumps({k: v for k, v in manifest.items() if "checksum" not in k}))
    for name, damage, message in [
        ("__0_0.distcp", lambda content: content[:-9], "__0_0.distcp is cut short"),
        ("__0_0.distcp", lambda content: bytes(len(content)), "a tensor cannot be read"),
        (".metadata", lambda content: content[:99], ".metadata cannot be read"),
        ("checkpoint.json", lambda content: content[:99], "cannot be read as JSON"),
        ("checkpoint.json", lambda content: content.replace(b'"samples"', b'"s"'), "samples in checkpoint.json"),
        ("checkpoint.json", lambda content: content.replace(b'_version": ', b'_version": 99'), "Upgrade"),
    ]:
        content = (LAST / name).read_bytes()
        (LAST / name).write_bytes(damage(content))
        error = train(xb, "train.steps=4", status=2).err
        assert message in error
        assert "Traceback" not in error
        (LAST / name).write_bytes(content)
    assert column("step") == [1, 2, 3]
