"""Workers end with whatever started them, and Ctrl-C gives a message at any moment."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.checkpoint.runs import steps_saved
from tests.faults.injected import read_event_history
from tests.jobs import column, exhaustive, write_job
from tests.launch.scripts import TOOLS, finish, free_port, render, start, wait_for_training

PADDLE_PYTHON = Path(os.environ.get("PADDLE_PYTHON") or Path(__file__).parents[2] / ".venv-paddle/bin/python")
MSRUN_TOOLS = Path(os.environ.get("MSRUN_TOOLS") or Path(__file__).parents[2] / ".venv-launchers/bin")
LAUNCHERS = [
    exhaustive("torchrun"),
    exhaustive("torchrun-elastic"),
    exhaustive("deepspeed"),
    exhaustive("accelerate"),
    pytest.param("paddle", marks=pytest.mark.launchers),
    pytest.param("msrun", marks=pytest.mark.launchers),
]
TORCHRUN = "torchrun --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port} -m xbackend"
DEEPSPEED = "deepspeed --hostfile /dev/null --num_gpus 1 --master_port {port} --no_local_rank --module xbackend"
#: With one process, accelerate gives no rank, so that `xb train` starts a worker of its own.
ACCELERATE = "accelerate launch --num_processes 1 --module xbackend"
#: A fake launcher whose worker only sleeps. As real launchers do, it gives the worker a session of its own.
SLEEPY_LAUNCHER = f"""#!{sys.executable}
import subprocess, sys
worker = "import time; print('step 1/2', flush=True); time.sleep(200)"
subprocess.run([sys.executable, "-c", worker, *sys.argv[1:]], start_new_session=True)
"""


@pytest.fixture(autouse=True)
def _unignore_signals():
    """A test run in the background or under nohup inherits ignored signals, and would pass that on."""
    before = {number: signal.signal(number, signal.default_int_handler) for number in (signal.SIGINT, signal.SIGHUP)}
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def kill_survivors(processes):
    """Give the processes time to end by themselves. Kill those that do not, and return their command lines."""
    deadline = time.monotonic() + 30
    while any(is_alive(process) for process in processes) and time.monotonic() < deadline:
        time.sleep(0.1)

    alive = [process for process in processes if is_alive(process)]
    commands = [process.cmdline() for process in alive]
    for process in alive:
        process.kill()
    return commands


def find_launcher(script):
    """Return the script's child that has the job on its command line."""
    children = psutil.Process(script.pid).children()
    return next(child for child in children if "env:XB_JOB" in child.cmdline())


def install_fake_torchrun(program):
    """Install `program` under the name torchrun, and return the folder to put on PATH."""
    launcher = Path("fakes/torchrun").absolute()
    launcher.parent.mkdir()
    launcher.write_text(program)
    launcher.chmod(0o755)
    return launcher.parent


def start_with_fake_launcher(xb, program=SLEEPY_LAUNCHER, **options):
    """Start a rendered script with `program` as its launcher. Return it and its processes once a worker is up."""
    render(xb, "--platform", "cuda")
    script = start(before=[install_fake_torchrun(program)], **options)
    return script, wait_for_training(script)


@pytest.mark.parametrize("victim", ["script", "its process group", "launcher"])
def test_nothing_outlives_a_killed_script_or_launcher(xb, victim):
    script, processes = start_with_fake_launcher(xb, through=("setsid", "bash"))
    if victim == "script":
        script.kill()
    elif victim == "launcher":
        find_launcher(script).kill()
    else:
        os.killpg(script.pid, signal.SIGKILL)
    assert kill_survivors(processes) == []
    assert finish(script).status != 0


def test_ctrl_c_ends_a_script_with_a_message_before_it_trains(xb):
    script, processes = start_with_fake_launcher(xb)
    script.send_signal(signal.SIGINT)
    assert kill_survivors(processes) == []
    assert finish(script) == (130, "xb: error: ended by SIGINT at the start.\n")


@pytest.mark.parametrize("victim", ["script", "launcher"])
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_workers_end_with_a_killed_script_or_launcher(xb, launcher, victim):
    write_job(train={"steps": 10**6}, env={"MINE": "hush-hush", "HF_AUTH": "hush-hush"})
    render(xb, "job.toml", "--platform", "cpu", "--launcher", launcher)
    script = start(
        "--set", "env.PASSED=hush-hush", after=[MSRUN_TOOLS], PADDLE_PYTHON=str(PADDLE_PYTHON), HF_AUTH="hush-hush"
    )
    processes = wait_for_training(script)
    worker = [process for process in processes if is_alive(process) and "env:XB_JOB" in process.cmdline()][-1]
    variables = worker.environ()

    if victim == "script":
        script.kill()
    else:
        find_launcher(script).kill()
    assert kill_survivors(processes) == []
    finish(script)
    assert variables["MINE"] == "hush-hush"
    assert variables["HF_AUTH"] == "hush-hush"
    files = [path for path in Path("run").rglob("*") if path.is_file()]
    assert [path for path in files if b"hush" in path.read_bytes()] == []


def start_launcher(launcher, job):
    """Start `xb train` under the command line `launcher`, with no rendered script around it."""
    program, *options = launcher.format(port=free_port()).split()
    command = [TOOLS / program, *options, "train", job, "--platform", "cpu"]
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


@pytest.mark.exhaustive
@pytest.mark.parametrize("launcher", [TORCHRUN, DEEPSPEED], ids=["torchrun", "deepspeed"])
def test_workers_end_with_a_launcher_that_no_script_started(launcher):
    started = start_launcher(launcher, write_job(train={"steps": 10**6}))
    processes = wait_for_training(started)
    started.kill()
    assert kill_survivors(processes) == []
    assert "the launcher has ended" in finish(started).output


@pytest.mark.exhaustive
@pytest.mark.parametrize("command", ["bash run.sh", "xb train job.toml --platform cpu"])
def test_a_run_under_nohup_outlives_its_shell(xb, command):
    render(xb, write_job(train={"steps": 10**6}), "--platform", "cpu")
    os.environ.update(PATH=f"{TOOLS}:{os.defpath}", MASTER_PORT=str(free_port()), GLOO_SOCKET_IFNAME="lo")
    shell = subprocess.Popen(
        ["bash", "-c", f"nohup {command} 2>&1 & wait"], stdout=subprocess.PIPE, text=True, start_new_session=True
    )
    processes = wait_for_training(shell)
    os.killpg(shell.pid, signal.SIGHUP)
    shell.wait(30)
    time.sleep(3)  # Several times as long as anything takes to notice that its parent has gone.
    before = len(column("step"))
    keeps_training = any(f"step {before + 20}/" in line for line in shell.stdout)

    processes[0].kill()
    assert kill_survivors(processes) == []
    assert keeps_training


#: Runs `xb` as its console script does, and presses Ctrl-C at the given moment.
CTRL_C_AT = """
import os, signal, sys
kind, name = sys.argv.pop(1).split(":")
def press(event, arguments):
    if event == kind and str(arguments[0]).endswith(name):
        os.kill(os.getpid(), signal.SIGINT)
sys.addaudithook(press)
from xbackend.cli.app import main
main()
"""


@pytest.mark.parametrize("moment", ["import:difflib", "import:typer", "import:jinja2", "open:job.toml"])
def test_ctrl_c_gives_a_message_and_no_traceback(moment):
    command = [sys.executable, "-c", CTRL_C_AT, moment, "render", write_job(), "--platform", "cpu"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 130
    assert result.stderr == "xb: error: ended by SIGINT.\n"


#: As `sitecustomize`, this makes each update one long call, in which Python runs no signal handler.
SLOW_UPDATES = """
import hashlib, os, sys, time
def slow_down(event, arguments):
    if event == "open" and str(arguments[0]).endswith("metrics.jsonl"):
        engine = sys.modules.get("xbackend.engines.base")
        if engine and not hasattr(engine, "is_slow"):
            engine.is_slow = True
            step = engine.Engine.backward
            def backward(self, batches):
                hashlib.pbkdf2_hmac("sha256", b"", b"", 4_000_000)
                time.sleep(2)
                return step(self, batches)
            engine.Engine.backward = backward
sys.addaudithook(slow_down)
"""


def write_slow_job(**tables):
    """Write a job without end, and have every Python process that is started from now on slow its updates down."""
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text(SLOW_UPDATES)
    os.environ["PYTHONPATH"] = str(Path("site").absolute())
    return write_job(train={"steps": 10**6}, **tables)


def signal_all(processes, number):
    for process in filter(is_alive, processes):
        process.send_signal(number)


def assert_stopped_and_saved(output):
    assert "Saved update" in output, output
    assert "has ended" not in output, output
    assert read_event_history()[-1][0] == "stop"
    assert steps_saved() == column("step")[-1:]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("launcher", "number"),
    [(DEEPSPEED, signal.SIGINT), (DEEPSPEED, signal.SIGTERM), (TORCHRUN, signal.SIGUSR1), (ACCELERATE, signal.SIGUSR1)],
    ids=["deepspeed-ctrl-c", "deepspeed-term", "torchrun-usr1", "accelerate-usr1"],
)
def test_workers_save_though_their_signal_ends_the_launcher(launcher, number):
    started = start_launcher(launcher, write_slow_job())
    processes = wait_for_training(started)
    time.sleep(0.5)
    signal_all([psutil.Process(started.pid), *processes], number)
    assert_stopped_and_saved(finish(started).output)
    assert kill_survivors(processes) == []


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1], ids=["term", "usr1"])
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_script_waits_for_the_save_when_every_process_is_signalled(xb, launcher, number):
    render(xb, write_slow_job(), "--platform", "cpu", "--devices", 2, "--launcher", launcher)
    script = start(after=[MSRUN_TOOLS], PADDLE_PYTHON=str(PADDLE_PYTHON))
    processes = wait_for_training(script)
    time.sleep(0.5)
    signal_all([*processes, psutil.Process(script.pid)], number)
    assert script.wait(200) == 75, finish(script)
    assert read_event_history()[-1][0] == "stop"
    assert steps_saved() == column("step")[-1:]
    assert kill_survivors(processes) == []
    finish(script)


#: A fake launcher that dies of any signal. Its worker is stuck in an update, and creates the file $MARK after 3 s.
STUCK_LAUNCHER = f"""#!{sys.executable}
import subprocess, sys
worker = '''
import os, time
from xbackend.faults.stopping import StopRequest
from xbackend.launch.lifeline import end_with_launcher
end_with_launcher()
StopRequest(None, timeout_seconds=float(os.environ["TIMEOUT"]), listens_to_script=True)
print("step 1/2", flush=True)
time.sleep(3)
open(os.environ["MARK"], "w").close()
time.sleep(200)
'''
subprocess.run([sys.executable, "-c", worker, *sys.argv[1:]], start_new_session=True)
"""


def test_a_signalled_worker_outlives_its_launcher_until_the_timeout(xb):
    script, processes = start_with_fake_launcher(xb, STUCK_LAUNCHER, TIMEOUT="4", MARK=str(Path("mark").absolute()))
    signal_all(processes, signal.SIGTERM)
    assert kill_survivors(processes) == []
    assert Path("mark").exists()
    assert finish(script).status != 0


def test_a_second_ctrl_c_waits_for_no_save(xb):
    script, processes = start_with_fake_launcher(xb, STUCK_LAUNCHER, TIMEOUT="200", MARK=os.devnull)
    script.send_signal(signal.SIGINT)
    assert "finishing the update" in script.stdout.readline()
    time.sleep(1)  # The trap prints that line, and bash can miss a signal that arrives before the trap has returned.
    script.send_signal(signal.SIGINT)
    assert kill_survivors(processes) == []
    assert finish(script).status == 130


def test_a_scripts_log_holds_no_value_of_env_whoever_prints_it(xb):
    talkative = '#!/bin/sh\nprintf "%s" "$MINE"\necho " $PASSED $HF_AUTH $NCCL_ALGO" >&2\nprintf "step 1/2 $MINE"\n'
    render(xb, write_job(env={"MINE": "hush-mine", "NCCL_ALGO": "CollnetChain"}), "--platform", "cuda")
    script = start(
        "--set",
        "env.PASSED=hush-passed",
        before=[install_fake_torchrun(talkative)],
        HF_AUTH="hush-auth",
        PASSED="hush-passed",
    )
    assert finish(script).status == 0
    assert Path("run/logs/node0.log").read_text() == "*** *** *** CollnetChain\nstep 1/2 ***"
