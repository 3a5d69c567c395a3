"""Running rendered scripts."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import psutil

TOOLS = Path(sys.executable).parent


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def render(xb, *options):
    result = xb("render", *options)
    assert result.status == 0, result.err
    Path("run.sh").write_text(result.out)
    return result.out


def start(*arguments, before=(), after=(), through=("bash",), **variables):
    """Start ./run.sh from another folder, with `before` and `after` around this environment's tools on PATH."""
    path = os.pathsep.join(map(str, [*before, TOOLS, *after, os.defpath, "/usr/sbin"]))
    environment = os.environ | {"PATH": path, "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"} | variables
    environment = {name: value for name, value in environment.items() if value is not None}
    command = [*through, Path("run.sh").absolute(), *arguments]
    return subprocess.Popen(
        command, cwd="/", env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def finish(script, timeout=200):
    try:
        output = script.communicate(timeout=timeout)[0]
    except subprocess.TimeoutExpired:
        for child in psutil.Process(script.pid).children(recursive=True):
            child.kill()
        script.kill()
        raise
    return script.returncode, output


def wait_for_training(script):
    """The script's processes, once its first update is done."""
    assert any("step 1/" in line for line in script.stdout)
    return psutil.Process(script.pid).children(recursive=True)


def survivors(processes):
    alive = psutil.wait_procs(processes, timeout=5)[1]
    return [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]
