"""Comparing the shell reader with real bash, on harmless scripts of our own. `launch` stands for a trainer."""

import os
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from xbackend.dialects.shell.reader import read_script

#: It reports on a descriptor of its own, so that no redirection or pipe of the script takes its words.
LAUNCH = "exec 19>&1 >/dev/null; launch() { builtin printf '%s\\0' \"$@\" $'\\1' >&19; }; export -f launch\n"


@dataclass
class Comparison:
    #: The words of each launch.
    in_bash: list
    #: The same, with None for an unknown word, and with ... for an unknown number of words.
    read: list
    errors: str

    @property
    def is_known(self):
        return self.read == self.in_bash

    @property
    def is_sound(self):
        """Whether each launch of bash is among those that were read, as far as their words are known."""
        return all(any(fits(read, real) for read in self.read) for real in self.in_bash)


def fits(read, real):
    pattern = "".join({None: "[^\0]*\0", ...: "(?:[^\0]*\0)*"}.get(word) or re.escape(f"{word}\0") for word in read)
    return re.fullmatch(pattern, "".join(f"{word}\0" for word in real)) is not None


def word_of(text):
    if text.plain is not None:
        return text.plain
    return ... if any(getattr(fragment, "splits", True) for fragment in text.fragments if fragment.unknown) else None


def compare(script, arguments=()):
    """Reads the script in an empty folder, and then lets bash run it there."""
    start = os.getcwd()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "start.sh").write_text(LAUNCH + "unset BASH_ENV")
        os.mkdir(f"{folder}/work")
        os.chdir(f"{folder}/work")
        try:
            Path("run.sh").write_text(script)
            commands = read_script(Path("run.sh"), arguments).commands
            environment = {"PATH": "/usr/bin:/bin", "BASH_ENV": f"{folder}/start.sh"}
            result = subprocess.run(
                ["bash", "run.sh", *arguments],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                env=environment,
                timeout=60,
            )
        finally:
            os.chdir(start)
    launches = [command.words[1:] for command in commands if str(command.words[0]) == "launch"]
    # bash drops a word that is only a variable which is not set. The reader keeps it, to report it.
    read = [[word_of(word) for word in words if word.plain != "" or not is_dropped(word)] for words in launches]
    calls = result.stdout.decode(errors="replace").split("\1\0")[:-1]
    return Comparison([call.split("\0")[:-1] for call in calls], read, result.stderr.decode(errors="replace"))


def is_dropped(word):
    return bool(word.fragments) and all(fragment.unknown for fragment in word.fragments)
