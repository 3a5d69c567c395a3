"""Running one command of a page. `xb` and the benchmarks run in this process, which saves importing torch."""

import importlib
import os
import re
import shlex
import subprocess
from pathlib import Path
from unittest import mock

from tests.docs.pages import ROOT
from tests.harness import spawn
from tests.launch.scripts import TOOLS, finish, free_port


def run_line(line, add, xb, capsys):
    """Its status and what it printed. `add` goes after its own options, and before `--` or `>`."""
    if line.startswith("make "):
        line = _recipe(shlex.split(line)[1:])
    own, rest = re.fullmatch(r"(.*?)( (?:--|>|\||&&) .*)?", line).groups("")
    line = f"{own} {add}{rest}"
    words = shlex.split(line)
    if words[0] == "xb" and not re.search(r"[|&$]", line):
        return _xb(xb, words[1:])
    if line.startswith("python -m benchmarks."):
        return _benchmark(words[2:]), "".join(capsys.readouterr())
    return _bash(line)


def run_code(code):
    """In a worker, since it may join a process group."""
    return spawn(1, _execute, code)[0]


def _execute(rank_info, code):
    exec(code, {"__name__": "__main__"})
    return 0, ""


def _recipe(arguments):
    """The target's command, for this environment. make only prints it, and takes the install as done."""
    command = ["make", "--dry-run", "--silent", "--old-file=install", "--file", ROOT / "Makefile", "CLIPS=", *arguments]
    printed = subprocess.run(command, capture_output=True, text=True, check=True, env={"PATH": os.environ["PATH"]})
    (line,) = printed.stdout.splitlines()
    return line.removeprefix(".venv/bin/")


def _xb(xb, words):
    is_redirected = words[-2:-1] == [">"]
    result = xb(*words[: -2 if is_redirected else None])
    if is_redirected:
        assert result.out, result.err
        Path(words[-1]).write_text(result.out)
    return result.status, result.out + result.err


def _benchmark(arguments):
    with mock.patch("sys.argv", arguments), mock.patch.dict(os.environ):
        try:
            importlib.import_module(arguments[0]).main()
        except SystemExit as stop:
            assert not isinstance(stop.code, str), stop.code
            return int(stop.code or 0)
    return 0


def _bash(line):
    port = str(free_port())
    variables = {"PATH": f"{TOOLS}{os.pathsep}{os.defpath}", "GLOO_SOCKET_IFNAME": "lo", "MASTER_PORT": port}
    variables |= {"PET_MASTER_ADDR": "127.0.0.1", "PET_MASTER_PORT": port}
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return finish(subprocess.Popen(["bash", "-o", "pipefail", "-c", line], env=os.environ | variables, **output))
