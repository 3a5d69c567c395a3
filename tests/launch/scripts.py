"""Rendering launch scripts, running them, and watching their processes."""

import os
import socket
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import psutil

#: The folder of this environment's commands, such as `xb` and `torchrun`.
TOOLS = Path(sys.executable).parent


class Finished(NamedTuple):
    """How a script has ended."""

    status: int
    output: str


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def render(xb, *options):
    """Write the output of `xb render` to ./run.sh, and return it."""
    result = xb("render", *options)
    assert result.status == 0, result.err
    Path("run.sh").write_text(result.out)
    return result.out


def start(*arguments, before=(), after=(), through=("bash",), **variables):
    """Start ./run.sh from another folder, and return its process, whose output and errors share one pipe.

    Args:
        before: Folders that come before this environment's tools on PATH.
        after: Folders that come after them.
        through: The command that runs the script.
        variables: Further environment variables. A value of None unsets one.
    """
    folders = [*before, TOOLS, *after, os.defpath, "/usr/sbin"]
    environment = os.environ | {
        "PATH": os.pathsep.join(str(folder) for folder in folders),
        "MASTER_PORT": str(free_port()),
        "GLOO_SOCKET_IFNAME": "lo",
        **variables,
    }
    environment = {name: value for name, value in environment.items() if value is not None}

    command = [*through, Path("run.sh").absolute(), *arguments]
    return subprocess.Popen(
        command, cwd="/", env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def finish(script, timeout=200):
    """Wait for the script, and return its exit status and remaining output. At the timeout, kill it and raise."""
    try:
        output, _ = script.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        for child in psutil.Process(script.pid).children(recursive=True):
            child.kill()
        script.kill()
        raise
    return Finished(script.returncode, output)


def wait_for_training(script):
    """Read the script's output up to its first update, and return all the processes that it has started."""
    assert any("step 1/" in line for line in script.stdout)
    return psutil.Process(script.pid).children(recursive=True)


def survivors(processes):
    """Return those of the processes that have not ended within a few seconds."""
    _, alive = psutil.wait_procs(processes, timeout=5)
    return [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]
