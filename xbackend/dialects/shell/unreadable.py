"""Handles shell code that the reader cannot see, such as a missing sourced file or `eval "$(program)"`.

In general such code may change anything, so every variable becomes unknown. The exception is well-known set-up code,
such as `conda activate`, which is assumed to change only variables like PATH.

Terms from the rest of the shell reader:

- A `Text` is a string made of known and unknown `Fragment`s. `known_part` is the text without its unknown parts;
  `unknown_part` is the first unknown fragment, or None.
- `Fragment(text, place, "output")` is a value that only running the script would reveal, displayed as `text`.
  `is_plain_data` marks an unknown value that cannot contain shell code, such as a date.
- To "forget" a variable is to make its value unknown.
- The working folder is `certain`, `presumed` (a `cd` may have failed) or `unknown`.
- `fork_jump` records that the script may jump here, for example exit, while the reader also continues.
"""

import os
import re
from dataclasses import replace

from xbackend.dialects.shell import store, streams
from xbackend.dialects.shell.shell import EXIT, Shell
from xbackend.dialects.shell.state import UNKNOWN_STATUS
from xbackend.dialects.shell.values import Fragment, Text, name_set, unknown_text, unknown_words
from xbackend.job.findings import Place

#: Matches the path of a file that only sets up the machine's environment.
_SETUP_FILE = re.compile(
    r"(?:^|/)(?:(?:de)?activate|conda\.sh|mamba\.sh|setvars\.sh)$"  # venv/bin/activate
    r"|(?:^|/)\.(?:bashrc|bash_profile|profile)$"  # ~/.bashrc
    r"|^/etc/(?:profile|bashrc|bash\.bashrc)"  # /etc/profile.d/cuda.sh
    r"|(?i:lmod|modules)/.*init/\w+$"  # /usr/share/Modules/init/bash
    r"|^[/~$].*/set_?env\.(?:sh|bash)$"  # /usr/local/Ascend/set_env.sh
)
#: Matches a command that prints set-up code for `eval`, such as `conda shell.bash hook`.
_SETUP_COMMAND = re.compile(r"conda.* ['\"]?shell\.|mamba['\"]? shell hook|pyenv (?:virtualenv-)?init|\$\(ssh-agent")
#: Commands that are shell functions of an environment manager.
SETUP_COMMANDS = ("conda", "mamba", "micromamba", "module", "ml", "deactivate", "spack", "workon")
#: The variables that set-up code is assumed to change.
_SET_BY_SETUP = name_set(
    """ASCEND_HOME_PATH ASCEND_TOOLKIT_HOME CONDA_DEFAULT_ENV CONDA_PREFIX CUDA_HOME LD_LIBRARY_PATH PATH
    PYTHONPATH VIRTUAL_ENV"""
)


def is_setup_file(name: Text) -> bool:
    """Whether `name` is the path of a set-up file. If it has several possible values, all of them must be."""
    unknown_part = name.unknown_part
    if unknown_part and unknown_part.choices and not name.known_part:
        return all(_SETUP_FILE.search(choice) for choice in unknown_part.choices if choice)
    return bool(_SETUP_FILE.search(str(name)[-300:]))


def is_own_file(path: str) -> bool:
    """Whether `path` is a file such as `set_env.sh` below the working folder, which may set the job's variables."""
    return os.path.basename(path).startswith("set") and not os.path.relpath(path).startswith(os.pardir)


def is_setup_code(code: Text) -> bool:
    """Whether code for `eval` activates an environment, as `$(conda shell.bash hook)` does."""
    return not code.known_part.strip() and bool(_SETUP_COMMAND.search(str(code)[:300]))


def set_up_machine(shell: Shell, place: Place) -> None:
    """Apply the effect of set-up code: the variables in _SET_BY_SETUP, the output and the status become unknown."""
    for name in _SET_BY_SETUP:
        store.forget(shell.state, name, Fragment(f"${name}", place, "output", is_plain_data=True))
    print_unknown(shell, place)


def print_unknown(shell: Shell, place: Place) -> None:
    """Give the current command an unknown output and an unknown status."""
    streams.write(shell, unknown_text("the output", place), place)
    streams.write_error(shell, place)
    shell.state.status = UNKNOWN_STATUS


def run_missing_file(shell: Shell, place: Place) -> None:
    """Follow `source` of a missing file, which may set any variable or exit."""
    store.forget_all(shell.state, place)
    shell.fork_jump(EXIT, UNKNOWN_STATUS, place)
    print_unknown(shell, place)


def run_unknown_code(shell: Shell, place: Place) -> None:
    """Apply the effect of arbitrary code, which may also change the arguments, the folder, files and the input."""
    state = shell.state
    state.arguments = (unknown_arguments(place),)
    if state.folder.certainty == "certain":
        state.folder = replace(state.folder, certainty="presumed")
    state.folder_stack = None
    streams.mark_files_stale(state)
    streams.forget_input(state, place)
    run_missing_file(shell, place)


def unknown_arguments(place: Place) -> Text:
    """Return a word that represents any number of unknown positional parameters."""
    return unknown_words(Fragment("$@", place, "output"))
