"""Logs, signals and failures, under the default launchers. msrun's tests run with `make test-launchers`."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

from tests.checkpoint.runs import steps_saved
from tests.faults.injected import read_event_history
from tests.jobs import CONFIGS, column, exhaustive, write_job
from tests.launch.scripts import TOOLS, finish, render, start, survivors, wait_for_training
from xbackend.faults.heartbeat import read_heartbeats

MSRUN_TOOLS = Path(__file__).parents[2] / ".venv-launchers/bin"
CASES = [
    pytest.param("cuda", [], id="torchrun"),
    pytest.param("ascend", [MSRUN_TOOLS], id="msrun", marks=pytest.mark.launchers),
]


@pytest.mark.parametrize(("platform", "tools"), CASES)
def test_a_script_trains_as_xb_train_does(xb, platform, tools):
    Path("text.txt").write_text("Both workers find this text untokenized. " * 20)
    write_job(parallel={"tp": 2}, data={"path": "text.txt", "cache": "cache"})
    render(xb, "job.toml", "--platform", platform, "--emulate")
    Path("job.toml").rename("away.toml")
    status, output = finish(start(after=tools))
    assert status == 0, output
    assert "Trained 3 updates" in Path("run/logs/node0.log").read_text()
    has_msrun_logs = any(Path("run/logs").glob("msrun-*/worker_1.log"))
    assert has_msrun_logs == (MSRUN_TOOLS in tools)

    assert xb("train", "away.toml", "--platform", "cpu", "--output", "direct").status == 0
    assert column("loss") == pytest.approx(column("loss", "direct"), rel=1e-6)


def find_worker(processes, rank):
    """Return the worker of this rank, as torchrun or msrun has numbered it."""
    for process in processes:
        if not process.is_running() or process.status() == "zombie":
            continue
        variables = process.environ()
        has_rank = str(rank) in (variables.get("RANK"), variables.get("MS_NODE_ID"))
        if has_rank and "train" in process.cmdline():
            return process
    raise AssertionError(f"there is no worker of rank {rank}")


def start_endless(xb, platform, tools):
    """Start a script that trains on two devices without end. Return it and its processes once it trains."""
    render(xb, write_job(train={"steps": 10**6}), "--platform", platform, "--emulate", "--devices", 2)
    script = start(after=tools)
    return script, wait_for_training(script)


@pytest.mark.parametrize(("platform", "tools"), CASES)
def test_a_failing_worker_fails_the_script(xb, platform, tools):
    script, processes = start_endless(xb, platform, tools)
    find_worker(processes, rank=1).kill()
    status, output = finish(script)
    assert status == 1, output

    # msrun kills the other workers within a second, which may be before rank 0 has reported. The script then names the
    # lost rank from the heartbeats.
    was_killed_by_msrun = "msrun" in output and "rank 1 fell silent" in output
    assert "rank 1 died or froze" in output or was_killed_by_msrun, output
    assert read_event_history()[-1][0] == "failure", output
    assert survivors(processes) == []


@pytest.mark.parametrize(("platform", "tools"), CASES)
def test_a_signal_to_the_script_has_its_workers_save_and_end(xb, platform, tools):
    script, processes = start_endless(xb, platform, tools)
    second = finish(start(after=tools))
    assert second.status == 2
    assert "another run is using" in second.output
    script.terminate()
    status, output = finish(script)
    assert status == 75, output
    assert "Stopped by SIGTERM" in output, output
    assert steps_saved() == column("step")[-1:], output
    assert survivors(processes) == []


@pytest.mark.parametrize(("stop", "status"), [exhaustive(signal.SIGINT, 75), (signal.SIGKILL, -signal.SIGKILL)])
def test_xb_train_leaves_no_worker_behind(stop, status):
    command = [TOOLS / "xb", "train", write_job(train={"steps": 10**6}), "--platform", "cpu", "--devices", "2"]
    process = subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        # A test run in the background inherits an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    processes = wait_for_training(process)
    os.kill(process.pid, stop)
    exit_status, output = finish(process)
    assert exit_status == status
    assert "Traceback" not in output
    assert survivors(processes) == []


@pytest.mark.exhaustive
def test_a_script_has_the_status_of_its_workers_bad_input(xb):
    render(xb, write_job(), "--platform", "cpu")
    assert finish(start("--set", "data.path=nowhere")).status == 2


@pytest.mark.exhaustive
def test_under_a_launcher_running_out_of_memory_ends_with_advice(xb):
    """With dropout, attention holds its scores: terabytes of them."""
    Path("text.txt").write_text("x" * 2**22)
    model = {"config": CONFIGS["gpt2-dropout"] | {"vocab_size": 259, "n_layer": 1, "n_positions": 2**19}}
    render(xb, write_job(model=model, data={"path": "text.txt", "seq_len": 2**19}), "--platform", "cpu", "--devices", 2)
    status, output = finish(start())
    assert status == 1, output
    assert "ran out of memory" in output, output
    assert output.count("The estimate is") == 1, output


@pytest.mark.exhaustive
def test_the_script_reports_the_death_of_the_only_rank(xb):
    render(xb, write_job(train={"steps": 10**6}), "--platform", "cpu")
    script = start()
    wait_for_training(script)
    heartbeats = read_heartbeats(Path("run/ranks"))
    os.kill(heartbeats[0].pid, signal.SIGKILL)
    status, output = finish(script)
    assert status == 1, output
    assert "rank 0 fell silent" in output, output
    assert read_event_history()[-1][0] == "failure", output


@pytest.mark.exhaustive
def test_a_script_whose_terminal_has_gone_saves(xb):
    script, processes = start_endless(xb, "cuda", [])
    script.stdout.close()
    script.send_signal(signal.SIGHUP)
    assert script.wait(120) == 75
    assert read_event_history()[-1][0] == "stop"
    assert survivors(processes) == []
