"""Completion, as installed by `xb --install-completion`, with Tab pressed in a real bash on a terminal."""

import os
import pty
import re
import select
import subprocess
import sys
from pathlib import Path

import pytest

from xbackend.cli import completion
from xbackend.job.problems import known_keys
from xbackend.job.schema import Job

#: Ctrl-T prints the line as it stands, and clears it.
_SHOW_LINE = r"""bind -x '"\C-t": printf "<%s>\n" "$READLINE_LINE"; READLINE_LINE=; echo shown-$((1+1))'"""
#: The binding's last output. The sum keeps this text out of any echo of the binding itself.
_END_MARKER = b"shown-2"
_CONTROL_T = "\x14"
_TIMEOUT_SECONDS = 60


@pytest.fixture(scope="module")
def complete(tmp_path_factory):
    """Start bash with xb's completion, and return a function from the typed text to the line after one Tab."""
    home = tmp_path_factory.mktemp("home")
    (home / "pretrain.toml").touch()
    (home / ".bashrc").write_text(f"{_SHOW_LINE}\n")
    variables = {"HOME": str(home), "PATH": f"{Path(sys.executable).parent}:{os.defpath}", "TERM": "dumb"}

    # The installer recognises the shell as its parent process. With a single command, bash would replace itself.
    subprocess.run(["bash", "-c", "xb --install-completion && true"], env=variables, check=True)

    terminal, shell_end = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), shell_end)
    with subprocess.Popen(["bash", "-i"], env=variables, cwd=home, start_new_session=True, **streams) as shell:

        def press_tab(typed):
            os.write(terminal, f"{typed}\t{_CONTROL_T}".encode())

            screen = b""
            while _END_MARKER not in screen:
                readable, _, _ = select.select([terminal], [], [], _TIMEOUT_SECONDS)
                assert readable, screen
                screen += os.read(terminal, 4096)

            shown_lines = re.findall("<(xb.*)>", screen.decode())
            return shown_lines[-1]

        yield press_tab
        shell.kill()
    os.close(terminal)
    os.close(shell_end)


def test_tab_completes_in_bash(complete):
    expected = {
        "xb ren": "der ",
        "xb train pre": "train.toml ",
        "xb check --platform as": "cend ",
        "xb render --launcher ku": "bernetes ",
        "xb init hid": "ream_lora ",
        "xb plan --hardware ascend-910b2": " ",
        "xb train --set paral": "lel.",
        "xb train --set parallel.t": "p=",
        "xb train --set train.steps=3 --set optimizer.cl": "ip_grad_norm=",
        "xb train --set data.path=pre": "train.toml ",
    }
    completions = {typed: complete(typed).removeprefix(typed) for typed in expected}
    assert completions == expected


def test_set_offers_every_key_and_its_values():
    offered_keys = set()
    for table in completion.assignments(""):
        for offer in completion.assignments(table):
            offered_keys.add(offer.partition("=")[0])

    assert offered_keys == {key for key in known_keys(Job) if key.count(".") == 1}
    assert completion.assignments("parallel.engine=")[-2:] == ["parallel.engine=mesh", "parallel.engine=auto"]
    assert completion.assignments("train.nothing") == []
    assert completion.assignments("train.nothing=") == []


COMPLETE_AND_LIST_MODULES = """
import sys

import xbackend.cli.app
from xbackend.cli import completion

assert completion.platforms()
assert completion.launchers()
assert completion.hardware_names()
assert completion.assignments("")
print(*sys.modules)
"""


def test_completion_loads_no_torch():
    loaded = subprocess.check_output([sys.executable, "-c", COMPLETE_AND_LIST_MODULES], text=True).split()

    assert "xbackend.hardware.table" in loaded
    assert "torch" not in loaded
    assert "transformers" not in loaded
