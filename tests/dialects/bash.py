"""Comparing the shell reader with real bash, on harmless scripts of our own. `launch` stands for a trainer."""

import contextlib
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from xbackend.dialects.shell.reader import read_script

#: `launch` prints its words on a descriptor of its own, so that no redirection or pipe of the script takes them.
DEFINE_LAUNCH = "exec 19>&1 >/dev/null; launch() { builtin printf '%s\\0' \"$@\" $'\\1' >&19; }; export -f launch\n"
END_OF_WORD = "\0"
END_OF_LAUNCH = "\1\0"
#: What the reader has in place of a word that it does not know, and of a number of words that it does not know.
UNKNOWN_WORD = None
UNKNOWN_WORDS = ...


@dataclass
class Comparison:
    """The words of each launch, as bash passed them and as the reader read them."""

    in_bash: list
    read: list
    #: What bash wrote to standard error.
    errors: str

    @property
    def is_known(self):
        """Whether the reader knew every word, and knew it right."""
        return self.read == self.in_bash

    @property
    def has_unknown_word(self):
        return any(UNKNOWN_WORD in words or UNKNOWN_WORDS in words for words in self.read)

    @property
    def is_sound(self):
        """Whether each launch of bash is among those that were read, as far as their words are known."""
        return all(self._was_read(launch) for launch in self.in_bash)

    def _was_read(self, real_words):
        return any(could_be(read_words, real_words) for read_words in self.read)


def could_be(read_words, real_words):
    """Whether the real words fit those that were read, where an unknown word fits any."""
    pattern = ""
    for word in read_words:
        if word is UNKNOWN_WORD:
            pattern += "[^\0]*\0"
        elif word is UNKNOWN_WORDS:
            pattern += "(?:[^\0]*\0)*"
        else:
            pattern += re.escape(word + END_OF_WORD)

    real_text = "".join(word + END_OF_WORD for word in real_words)
    return re.fullmatch(pattern, real_text) is not None


def compare(script, arguments=()):
    """Read the script in an empty folder, and then let bash run it there."""
    with tempfile.TemporaryDirectory() as folder:
        startup_file = Path(folder, "start.sh")
        startup_file.write_text(DEFINE_LAUNCH + "unset BASH_ENV")
        working_folder = Path(folder, "work")
        working_folder.mkdir()

        with contextlib.chdir(working_folder):
            Path("run.sh").write_text(script)
            commands = read_script(Path("run.sh"), arguments).commands
            result = subprocess.run(
                ["bash", "run.sh", *arguments],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                env={"PATH": "/usr/bin:/bin", "BASH_ENV": str(startup_file)},
                timeout=60,
            )

    printed_launches = result.stdout.decode(errors="replace").split(END_OF_LAUNCH)[:-1]
    return Comparison(
        in_bash=[launch.split(END_OF_WORD)[:-1] for launch in printed_launches],
        read=[read_words(command) for command in commands if str(command.words[0]) == "launch"],
        errors=result.stderr.decode(errors="replace"),
    )


def read_words(command):
    """Return a command's arguments as strings, or as the marks for unknown words."""
    words = []
    for word in command.words[1:]:
        if word.known_value_with_tilde is None:
            words.append(UNKNOWN_WORDS if may_split(word) else UNKNOWN_WORD)
        elif not is_only_unset(word):
            words.append(word.known_value_with_tilde)
    return words


def may_split(word):
    return any(fragment.unknown_reason and fragment.may_split for fragment in word.fragments)


def is_only_unset(word):
    """Whether a word is only variables that are not set. bash drops it, and the reader keeps it to report it."""
    return bool(word.fragments) and all(fragment.is_unset for fragment in word.fragments)
