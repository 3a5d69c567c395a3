"""Test nodes, which are network namespaces that reach only each other, and a Slurm cluster on one of them."""

import contextlib
import os
import socket
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

SYSTEM_PATH = f"{os.defpath}:/usr/sbin:/sbin"


@dataclass(frozen=True)
class Node:
    """A network namespace."""

    #: The process that keeps the namespace alive.
    pid: int
    address: str

    @property
    def enter(self):
        """The words that, in front of a command, run it on this node."""
        return ["nsenter", f"--net=/proc/{self.pid}/ns/net"]

    def run(self, *words, **variables):
        """Run a command on this node, with these further environment variables, and return its output."""
        environment = os.environ | {"PATH": SYSTEM_PATH} | variables
        result = subprocess.run(
            [*self.enter, *words], env=environment, check=True, capture_output=True, text=True, timeout=60
        )
        return result.stdout


@contextlib.contextmanager
def running(command, **options):
    """Keep a process running for as long as the block does."""
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextlib.contextmanager
def nodes(count):
    """Yield a list of one node, or of two that are joined by a link whose ends are both called `link0`."""
    if os.geteuid():
        pytest.skip("making network namespaces needs root")
    with contextlib.ExitStack() as stack:
        created = []
        for number in range(1, count + 1):
            command = ["unshare", "--net", "sh", "-c", "echo; exec sleep 3600"]
            holder = stack.enter_context(running(command, stdout=subprocess.PIPE))
            assert holder.stdout.readline()
            created.append(Node(holder.pid, f"192.0.2.{number}"))
            created[-1].run("ip", "link", "set", "lo", "up")

        # A node that is alone has both ends: without an address beside loopback, Slurm resolves no name.
        other_name = "link0" if count == 2 else "link1"
        other_end = ("name", other_name, "netns", str(created[-1].pid))
        created[0].run("ip", "link", "add", "name", "link0", "type", "veth", "peer", *other_end)
        for node in created:
            node.run("ip", "address", "add", f"{node.address}/24", "dev", "link0")
            node.run("ip", "link", "set", "link0", "up")
        yield created


@contextlib.contextmanager
def slurm(node):
    """Run Slurm's controller and daemon on `node`, and yield the environment variables that its commands need."""
    folder = Path("slurm").absolute()
    host = socket.gethostname().partition(".")[0]
    folder.mkdir()
    settings = {
        "ClusterName": "test",
        "SlurmctldHost": f"{host}(127.0.0.1)",
        "AuthType": "auth/none",
        "CredType": "cred/none",
        "ProctrackType": "proctrack/linuxproc",
        "StateSaveLocation": folder,
        "SlurmdSpoolDir": folder,
        "SlurmctldPidFile": folder / "controller.pid",
        "SlurmdPidFile": folder / "daemon.pid",
        "SlurmctldLogFile": folder / "controller.log",
        "SlurmdLogFile": folder / "daemon.log",
        "NodeName": f"localhost NodeHostname={host} NodeAddr=127.0.0.1 CPUs=1",
        "PartitionName": "all Nodes=ALL Default=YES",
    }
    (folder / "slurm.conf").write_text("".join(f"{key}={value}\n" for key, value in settings.items()))

    variables = {"SLURM_CONF": str(folder / "slurm.conf")}
    options = {"env": os.environ | {"PATH": SYSTEM_PATH} | variables, "stderr": subprocess.DEVNULL}
    with running([*node.enter, "slurmctld", "-D"], **options), running([*node.enter, "slurmd", "-D"], **options):
        deadline = time.monotonic() + 60
        while node.run("sinfo", "--noheader", "--format=%T", **variables).strip() != "idle":
            assert time.monotonic() < deadline, (folder / "daemon.log").read_text()
            time.sleep(0.5)
        yield variables
