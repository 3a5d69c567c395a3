"""Handles shell code that the reader cannot see, such as a missing sourced file or `eval "$(program)"`.

In general such code may change anything, so every variable becomes unknown. The exception is well-known set-up code,
such as `conda activate`, which is assumed to change only variables like PATH.
"""

import os
import re
from dataclasses import replace

from xbackend.dialects.shell import store, streams
from xbackend.dialects.shell.shell import EXIT, Shell
from xbackend.dialects.shell.state import UNKNOWN_STATUS
from xbackend.dialects.shell.values import (
    SymbolicText,
    make_unknown_fragment,
    make_unknown_text,
    make_unknown_words,
    name_set,
)
from xbackend.job.findings import SourceLocation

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
#: Only this many characters of a name or of code are searched, which bounds the time that a search takes.
_MAX_SEARCHED_LENGTH = 300
#: Commands that are shell functions of an environment manager.
SETUP_COMMANDS = ("conda", "mamba", "micromamba", "module", "ml", "deactivate", "spack", "workon")
#: The variables that set-up code is assumed to change.
_SETUP_VARIABLES = name_set(
    """ASCEND_HOME_PATH ASCEND_TOOLKIT_HOME CONDA_DEFAULT_ENV CONDA_PREFIX CUDA_HOME LD_LIBRARY_PATH PATH
    PYTHONPATH VIRTUAL_ENV"""
)


def is_setup_file(name: SymbolicText) -> bool:
    """Whether `name` is the path of a set-up file. If it has several possible values, all of them must be."""
    unknown_part = name.unknown_part
    if unknown_part and unknown_part.choices and not name.known_part:
        return all(_SETUP_FILE.search(choice) for choice in unknown_part.choices if choice)
    return bool(_SETUP_FILE.search(str(name)[-_MAX_SEARCHED_LENGTH:]))


def is_project_setup_file(path: str) -> bool:
    """Whether `path` is a file such as `set_env.sh` below the working folder, which may set the job's variables."""
    return os.path.basename(path).startswith("set") and not os.path.relpath(path).startswith(os.pardir)


def is_setup_code(code: SymbolicText) -> bool:
    """Whether code for `eval` activates an environment, as `$(conda shell.bash hook)` does."""
    return not code.known_part.strip() and bool(_SETUP_COMMAND.search(str(code)[:_MAX_SEARCHED_LENGTH]))


def run_setup_code(shell: Shell, location: SourceLocation) -> None:
    """Apply the effect of set-up code: the variables in _SETUP_VARIABLES, the output and the status become unknown."""
    for name in _SETUP_VARIABLES:
        store.mark_unknown(shell.state, name, make_unknown_fragment(f"${name}", location, cannot_be_code=True))
    mark_result_unknown(shell, location)


def mark_result_unknown(shell: Shell, location: SourceLocation) -> None:
    """Give the current command an unknown output and an unknown status."""
    streams.write(shell, make_unknown_text("the output", location), location)
    streams.write_error(shell, location)
    shell.state.status = UNKNOWN_STATUS


def run_missing_file(shell: Shell, location: SourceLocation) -> None:
    """Simulate `source` of a missing file, which may set any variable or exit."""
    store.mark_all_unknown(shell.state, location)
    shell.record_possible_jump(EXIT, UNKNOWN_STATUS, location)
    mark_result_unknown(shell, location)


def run_unknown_code(shell: Shell, location: SourceLocation) -> None:
    """Apply the effect of arbitrary code, which may also change the arguments, the folder, files and the input."""
    state = shell.state
    state.arguments = (make_unknown_arguments(location),)
    if state.folder.certainty == "certain":
        state.folder = replace(state.folder, certainty="presumed")
    state.folder_stack = None
    streams.mark_files_stale(state)
    streams.mark_input_unknown(state, location)
    run_missing_file(shell, location)


def make_unknown_arguments(location: SourceLocation) -> SymbolicText:
    """Return a word that represents any number of unknown positional parameters."""
    return make_unknown_words(make_unknown_fragment("$@", location))
