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


@pytest.fixture(scope="module")
def complete(tmp_path_factory):
    """From what is typed, to the line after one Tab."""
    home = tmp_path_factory.mktemp("home")
    (home / "pretrain.toml").touch()
    (home / ".bashrc").write_text(f"{_SHOW_LINE}\n")
    variables = {"HOME": str(home), "PATH": f"{Path(sys.executable).parent}:{os.defpath}", "TERM": "dumb"}
    # With a second command bash stays the parent, by which the shell is told.
    subprocess.run(["bash", "-c", "xb --install-completion && true"], env=variables, check=True)
    terminal, its_end = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), its_end)
    with subprocess.Popen(["bash", "-i"], env=variables, cwd=home, start_new_session=True, **streams) as shell:

        def press_tab(typed):
            os.write(terminal, f"{typed}\t\x14".encode())
            screen = b""
            while b"shown-2" not in screen:
                assert select.select([terminal], [], [], 60)[0], screen
                screen += os.read(terminal, 4096)
            return re.findall("<(xb.*)>", screen.decode())[-1]

        yield press_tab
        shell.kill()
    os.close(terminal)
    os.close(its_end)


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
    assert {typed: complete(typed).removeprefix(typed) for typed in expected} == expected


def test_set_offers_every_key_and_its_values():
    keys = {offer.partition("=")[0] for table in completion.assignments("") for offer in completion.assignments(table)}
    assert keys == {key for key in known_keys(Job) if key.count(".") == 1}
    assert completion.assignments("parallel.engine=")[-2:] == ["parallel.engine=mesh", "parallel.engine=auto"]
    assert completion.assignments("train.nothing") == completion.assignments("train.nothing=") == []


def test_completion_loads_no_torch():
    calls = "c.platforms(), c.launchers(), c.hardware_names(), c.assignments('')"
    code = f"import sys, xbackend.cli.app, xbackend.cli.completion as c; assert all([{calls}]); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "xbackend.hardware.table" in loaded and not {"torch", "transformers"} & {*loaded}
