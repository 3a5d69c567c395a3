"""The trackers' logs, each read back with its own library. W&B talks to a mock server on loopback."""

import contextlib
import errno
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from tests.checkpoint.runs import train
from tests.jobs import column, exhaustive, write_job
from tests.training.wandb_server import WandbServer
from xbackend.errors import RunError
from xbackend.job.schema import Job
from xbackend.rundir.folder import RunFolder
from xbackend.rundir.metrics import open_metrics_file
from xbackend.rundir.start import begin_run
from xbackend.training import trackers as trackers_module
from xbackend.training import wandb_relay
from xbackend.training.trackers import open_trackers

KEY = "k" * 40
SECRET = "hf_0123456789abcdef"


@pytest.fixture(autouse=True)
def server(tmp_path):
    """W&B is offline unless a test says otherwise, and knows no address but this server's."""
    for name in list(os.environ):
        if name.startswith("WANDB_") or name == "NETRC":
            del os.environ[name]

    with WandbServer() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        os.environ.update(HOME=str(tmp_path), WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
        os.environ.update(WANDB_BASE_URL=server.url, WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL=server.url)
        yield server
        server.shutdown()


def make_job(*names):
    """Return a job that has these trackers on, and a secret both in `[env]` and in a URL."""
    output = {name: name in names for name in ("tensorboard", "wandb", "visualdl")}
    model = {"source": f"https://me:{SECRET}@models.invalid/llama"}
    job = Job.model_validate({"output": output, "env": {"HF_TOKEN": SECRET, "NCCL_ALGO": "Ring"}})
    return job.with_values(model=model)


def log_updates(name, steps, shift=0.0, fails=False):
    """Record these updates in ./run with the tracker `name`, as a run would, and end in a failure if `fails`.

    An update's loss is its number plus `shift`. Update 1 comes with an initial validation loss, and update 2 has no
    gradient norm, as if it was skipped.
    """
    Path("run").mkdir(exist_ok=True)
    folder = RunFolder(Path("run"))
    job = make_job(name)
    if steps[0] > 1:
        begin_run(folder, job, rehearsal=False, resumed_step=steps[0] - 1)

    with (
        contextlib.suppress(RunError),
        open_metrics_file(folder.metrics) as write,
        open_trackers(job, folder, steps[0]) as (record,),
    ):
        for step in steps:
            metrics = {"step": step, "loss": step + shift, "grad_norm": 1.0}
            if step == 1:
                metrics["initial_eval_loss"] = 9.0
            if step == 2:
                metrics["grad_norm"] = None
            write(metrics)
            record(metrics)
        if fails:
            raise RunError("failed")


def read_tensorboard(key):
    points = EventAccumulator("run/tensorboard").Reload().Scalars(key)
    return [(point.step, point.value) for point in points]


def read_visualdl(key):
    from visualdl import LogReader

    (file,) = Path("run/visualdl").iterdir()
    points = LogReader(file_path=str(file)).get_data("scalar", key)
    return [(point.id, point.value) for point in points]


def read_wandb(server, key):
    """Return the steps and values of `key` in the W&B run that the folder has logged to last."""
    run_id = Path("run/wandb/run-id").read_text().split()[-1]
    rows = [json.loads(line) for line in server.histories[run_id]]
    return [(row["_step"], row[key]) for row in rows if key in row]


def wandb_sync():
    """Upload the folder's offline W&B runs to the mock server."""
    command = [sys.executable, "-P", "-m", "wandb", "sync", *Path("run/wandb").glob("offline-run-*")]
    variables = os.environ | {"WANDB_MODE": "online", "WANDB_API_KEY": KEY}
    subprocess.run(command, env=variables, check=True, capture_output=True, timeout=60)


def find_wandb_processes():
    """Return the relay and the W&B services that this test has started, if they are still running."""
    run_folder = str(Path("run").absolute())
    found = []
    for process in psutil.process_iter(["cmdline", "environ"]):
        variables = process.info["environ"] or {}
        if variables.get("WANDB_DIR") == run_folder and process.info["cmdline"]:
            found.append(process)
    return found


def append_torn_record(name, content):
    """Append the start of a record to the tracker's only log file, as a crash would leave it."""
    log_file = next(Path("run", name).iterdir())
    with log_file.open("ab") as file:
        file.write(content)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize(("name", "read"), [("tensorboard", read_tensorboard), ("visualdl", read_visualdl)])
def test_a_resumed_run_replaces_the_updates_that_it_makes_again(name, read, capfd):
    log_updates(name, range(1, 6), fails=True)
    append_torn_record(name, b"\x40\0\0\0\0\0\0\0torn")
    log_updates(name, range(4, 8), shift=0.5)
    assert read("loss") == [(1, 1), (2, 2), (3, 3), (4, 4.5), (5, 5.5), (6, 6.5), (7, 7.5)]
    assert [step for step, _ in read("grad_norm")] == [1, 3, 4, 5, 6, 7]
    assert read("eval_loss") == [(0, 9)]
    assert capfd.readouterr() == ("", "")


def test_tensorboards_files_hold_no_value_that_was_replaced():
    """Most readers go through the records one by one, and know no mark of a restart."""
    log_updates("tensorboard", range(1, 6), fails=True)
    log_updates("tensorboard", range(3, 5), shift=0.5)

    losses = []
    for path in sorted(Path("run/tensorboard").iterdir()):
        for event in LegacyEventFileLoader(str(path)).Load():
            losses += [(event.step, value.simple_value) for value in event.summary.value if value.tag == "loss"]
    assert losses == [(1, 1), (2, 2), (3, 3.5), (4, 4.5)]


def test_visualdl_cuts_off_a_torn_record():
    log_updates("visualdl", range(1, 3))
    append_torn_record("visualdl", b"\x40\0\0")
    log_updates("visualdl", range(3, 4))
    assert read_visualdl("loss") == [(1, 1), (2, 2), (3, 3)]


def test_a_folder_is_one_wandb_run_with_each_update_once_and_no_secret(server, capfd, monkeypatch):
    os.environ.update(WANDB_MODE="online", WANDB_API_KEY=KEY, WANDB_PROJECT="mine")
    monkeypatch.setattr(trackers_module, "_CLOSING_SECONDS_AFTER_FAILURE", 60)

    def read_hooks():
        """Return what importing wandb, or starting a W&B run, would replace in this process."""
        return sys.excepthook, sys.stderr.write, [signal.getsignal(number) for number in signal.valid_signals()]

    before = read_hooks()
    log_updates("wandb", range(1, 6), fails=True)
    log_updates("wandb", range(6, 8), shift=0.5)
    assert read_wandb(server, "loss") == [(1, 1), (2, 2), (3, 3), (4, 4), (5, 5), (6, 6.5), (7, 7.5)]
    assert read_wandb(server, "eval_loss") == [(0, 9)]
    assert server.exit_codes == [1, 0]
    ((name, run),) = server.runs.items()
    assert json.loads(run["config"])["env"]["value"] == {"NCCL_ALGO": "Ring"}
    assert run["displayName"] == "run"
    assert "'mine'" in str(server.requests)
    assert SECRET not in str(server.requests)
    assert capfd.readouterr() == ("", f"xb: W&B has this run at {server.url}/team/project/runs/{name}\n" * 2)
    assert read_hooks() == before
    assert find_wandb_processes() == []


@pytest.mark.parametrize("mode", ["online", exhaustive("offline")])
def test_wandb_shows_the_updates_that_were_made_again_after_a_crash(mode, server, monkeypatch):
    os.environ.update(WANDB_MODE=mode, WANDB_API_KEY=KEY)
    monkeypatch.setattr(trackers_module, "_CLOSING_SECONDS_AFTER_FAILURE", 60)
    log_updates("wandb", range(1, 7), fails=True)
    log_updates("wandb", range(4, 6), shift=0.5)
    if mode == "offline":
        log_updates("wandb", range(6, 7), shift=0.25)
        wandb_sync()
    assert read_wandb(server, "loss")[:5] == [(1, 1), (2, 2), (3, 3), (4, 4.5), (5, 5.5)]
    assert read_wandb(server, "loss")[5:] == ([(6, 6.25)] if mode == "offline" else [])
    assert read_wandb(server, "eval_loss") == [(0, 9)]
    assert [step for step, _ in read_wandb(server, "grad_norm")][:3] == [1, 3, 4]
    assert len(server.runs) == 2


@pytest.mark.exhaustive
@pytest.mark.parametrize("how", ["set aside", "deleted"])
def test_a_run_that_starts_again_under_the_users_own_id_shows_its_own_values(how, server):
    os.environ.update(WANDB_MODE="online", WANDB_API_KEY=KEY, WANDB_RUN_ID="mine")
    log_updates("wandb", range(1, 4))
    if how == "deleted":
        shutil.rmtree("run")
    else:
        begin_run(RunFolder(Path("run")), make_job(), rehearsal=False)
    log_updates("wandb", range(1, 3), shift=0.5)
    assert read_wandb(server, "loss") == [(1, 1.5), (2, 2.5)]
    assert len(server.histories["mine"]) == 4


@pytest.mark.exhaustive
@pytest.mark.parametrize("key", ["", KEY], ids=["no login", "no answer"])
def test_wandb_that_cannot_go_online_goes_offline_and_can_be_synced(key, server, capfd, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent, monkeypatch.context() as patch:
        os.environ.update(WANDB_MODE="online", WANDB_API_KEY=key)
        patch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{silent.getsockname()[1]}")
        patch.setenv("WANDB_INIT_TIMEOUT", "2")
        log_updates("wandb", range(1, 4))
    (warning,) = capfd.readouterr().err.splitlines()
    assert "W&B is offline" in warning
    assert find_wandb_processes() == []
    wandb_sync()
    assert read_wandb(server, "loss") == [(1, 1), (2, 2), (3, 3)]


def test_a_rehearsal_never_goes_online(server):
    os.environ.update(WANDB_MODE="online", WANDB_API_KEY=KEY, WANDB_RUN_ID="real")
    Path("run").mkdir()
    begin_run(RunFolder(Path("run")), make_job(), rehearsal=True)
    log_updates("wandb", range(1, 3))
    (written,) = Path("run/wandb").glob("offline-run-*/*.wandb")
    assert not server.requests
    assert "real" not in written.name
    assert b"grad_norm" in written.read_bytes()
    assert KEY.encode() not in written.read_bytes()


def test_the_offline_parts_of_a_resumed_run_sync_to_one(server):
    log_updates("wandb", range(1, 6))
    log_updates("wandb", range(6, 8))
    assert not server.requests
    wandb_sync()
    assert len(server.runs) == 1
    assert read_wandb(server, "loss") == [(step, step) for step in range(1, 8)]


@pytest.mark.exhaustive
def test_wandb_closes_the_run_of_a_killed_worker_and_leaves_no_process(server):
    os.environ.update(WANDB_MODE="online", WANDB_API_KEY=KEY)
    Path("run").mkdir()
    worker = """if True:
        import os, pathlib, signal
        from xbackend.job.schema import Job
        from xbackend.rundir.folder import RunFolder
        from xbackend.training.tracker_wandb import open_wandb
        with open_wandb(Job(), RunFolder(pathlib.Path("run"))) as record:
            record({"step": 1, "loss": 2.5})
            os.kill(os.getpid(), signal.SIGKILL)
    """
    assert subprocess.run([sys.executable, "-c", worker]).returncode == -signal.SIGKILL
    assert find_wandb_processes()
    wait_until(lambda: not find_wandb_processes())
    assert read_wandb(server, "loss") == [(1, 2.5)]
    assert server.exit_codes == [1]


@pytest.mark.exhaustive
@pytest.mark.parametrize("victim", ["wandb_relay", "wandb-core"])
def test_a_wandb_process_that_dies_is_one_warning(victim, capfd):
    Path("run").mkdir()
    with open_trackers(make_job("wandb"), RunFolder(Path("run")), 1) as (record,):
        wait_until(lambda: list(Path("run/wandb").glob("offline-run-*/*.wandb")))
        (target,) = [process for process in find_wandb_processes() if victim in " ".join(process.info["cmdline"][:4])]
        target.kill()
        for step in range(1, 2000):
            record({"step": step, "loss": 1.0})
    wait_until(lambda: not find_wandb_processes())
    (warning,) = capfd.readouterr().err.splitlines()
    assert "W&B gets no more updates" in warning


def test_the_wandb_relay_detects_a_full_disk(monkeypatch):
    wandb_relay._require_disk_space(".")
    monkeypatch.setattr("tempfile.TemporaryFile", lambda buffering, dir: open("/dev/full", "wb", buffering))  # noqa: SIM115
    with pytest.raises(OSError, match="No space"):
        wandb_relay._require_disk_space(".")


@pytest.mark.parametrize("name", ["tensorboard", "visualdl"])
def test_a_disk_that_fills_is_one_warning(name, capfd, monkeypatch):
    opened_files = []
    real_open = Path.open

    def open_and_remember(*args, **kwargs):
        file = real_open(*args, **kwargs)
        opened_files.append(file)
        return file

    monkeypatch.setattr(Path, "open", open_and_remember)
    Path("run").mkdir()
    with open_trackers(make_job(name), RunFolder(Path("run")), 1) as (record,), open("/dev/full", "wb") as full:
        for step in range(1, 200):
            if step == 100:
                log_file = next(file for file in opened_files if name in Path(file.name).parts)
                os.dup2(full.fileno(), log_file.fileno())
            record({"step": step, "loss": 1.0})
    out, err = capfd.readouterr()
    assert out == ""
    assert err.count("\n") == 1
    assert os.strerror(errno.ENOSPC) in err


@pytest.mark.parametrize("name", ["tensorboard", "visualdl", "wandb"])
def test_a_tracker_that_cannot_start_is_one_warning(name, capfd):
    Path("run").mkdir()
    Path("run", name).touch()
    log_updates(name, range(1, 4))
    assert capfd.readouterr().err.count("gets no more updates: File exists") == 1


@pytest.mark.parametrize(("updates", "cause"), [(500, "100 updates behind"), (5, "has not finished")])
def test_a_hanging_tracker_neither_blocks_training_nor_grows_its_backlog(updates, cause, capfd, monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(
        trackers_module, "open_tensorboard", lambda *_: contextlib.nullcontext(lambda _: release.wait())
    )
    monkeypatch.setattr(trackers_module, "_MAX_BACKLOG", 100)
    monkeypatch.setattr(trackers_module, "_CLOSING_SECONDS", 0.05)
    with open_trackers(make_job("tensorboard"), RunFolder(Path("run")), 1) as (record,):
        for step in range(updates):
            record({"step": step})
        assert record.__self__._backlog.qsize() <= 100
    release.set()
    (warning,) = capfd.readouterr().err.splitlines()
    assert cause in warning


@pytest.mark.exhaustive
def test_training_logs_to_all_three_trackers(xb, server):
    write_job(output={"wandb": True, "visualdl": True}, env={"WANDB_MODE": "online", "WANDB_API_KEY": KEY})
    del os.environ["WANDB_MODE"]
    train(xb, devices=2)
    train(xb, "train.steps=5")
    losses = list(enumerate(column("loss"), 1))
    assert len(losses) == 5
    assert read_tensorboard("loss") == read_visualdl("loss") == read_wandb(server, "loss") == losses
    assert len(server.runs) == 1
    assert server.exit_codes == [0, 0]
    assert find_wandb_processes() == []
    assert KEY not in str(server.requests)
