"""Runs one command or Python block of a page.

`xb` and the benchmarks run in this process where they can, which saves importing torch again.
"""

import importlib
import os
import re
import shlex
import subprocess
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from tests.docs.pages import ROOT
from tests.harness import spawn
from tests.launch.scripts import TOOLS, finish, free_port

#: A command's own words, and then whatever follows `--`, a redirection, a pipe or `&&`.
_COMMAND_AND_TAIL = re.compile(r"(.*?)( (?:--|>|\||&&) .*)?")


class CommandResult(NamedTuple):
    """A command's exit status, and all that it printed."""

    status: int
    output: str


def run_command(command, xb, capsys, *, extra_arguments=""):
    """Run one line of a page. `extra_arguments` go after the command's own options, and before `--` or `>`."""
    if command.startswith("make "):
        make_arguments = shlex.split(command)[1:]
        command = _make_recipe(make_arguments)

    own_words, rest = _COMMAND_AND_TAIL.fullmatch(command).groups(default="")
    command = f"{own_words} {extra_arguments}{rest}"
    words = shlex.split(command)

    needs_shell = re.search(r"[|&$]", command)
    if words[0] == "xb" and not needs_shell:
        return _run_xb(xb, words[1:])
    if command.startswith("python -m benchmarks."):
        status = _run_benchmark(words[2:])
        printed = capsys.readouterr()
        return CommandResult(status, printed.out + printed.err)
    return _run_in_bash(command)


def run_python(code):
    """Run a Python block in a worker, since the block may join a process group. An error in the block is raised."""
    spawn(1, _execute, code)
    return CommandResult(status=0, output="")


def _execute(rank_info, code):
    exec(code, {"__name__": "__main__"})


def _make_recipe(arguments):
    """Return a make target's one command, with its program taken from this environment and not from `.venv`."""
    # make only prints the recipe, and takes the install as done.
    command = ["make", "--dry-run", "--silent", "--old-file=install", "--file", ROOT / "Makefile", "CLIPS=", *arguments]
    printed = subprocess.run(command, capture_output=True, text=True, check=True, env={"PATH": os.environ["PATH"]})
    (recipe,) = printed.stdout.splitlines()
    return recipe.removeprefix(".venv/bin/")


def _run_xb(xb, words):
    """Run `xb` in this process. If the words end in `> FILE`, write the standard output to that file."""
    is_redirected = words[-2:-1] == [">"]
    if is_redirected:
        result = xb(*words[:-2])
        assert result.out, result.err
        Path(words[-1]).write_text(result.out)
    else:
        result = xb(*words)
    return CommandResult(result.status, result.out + result.err)


def _run_benchmark(argv):
    """Call `main` of the module that `argv[0]` names, and return its exit status."""
    with mock.patch("sys.argv", argv), mock.patch.dict(os.environ):
        try:
            importlib.import_module(argv[0]).main()
        except SystemExit as stop:
            assert not isinstance(stop.code, str), stop.code
            return int(stop.code or 0)
    return 0


def _run_in_bash(command):
    """Run a command in bash, with any rendezvous on a free loopback port."""
    port = str(free_port())
    variables = {
        "PATH": f"{TOOLS}{os.pathsep}{os.defpath}",
        "GLOO_SOCKET_IFNAME": "lo",
        "MASTER_PORT": port,
        # torchrun takes its options' defaults from the PET_ variables.
        "PET_MASTER_ADDR": "127.0.0.1",
        "PET_MASTER_PORT": port,
    }
    process = subprocess.Popen(
        ["bash", "-o", "pipefail", "-c", command],
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    status, output = finish(process)
    return CommandResult(status, output)
