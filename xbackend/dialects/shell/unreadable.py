"""Code that cannot be read: what it may have changed, and the kinds that only set up a machine."""

import os
import re
from dataclasses import replace

from xbackend.dialects.shell import store, streams
from xbackend.dialects.shell.shell import EXIT, Shell
from xbackend.dialects.shell.values import Fragment, Text, name_set, unknown_text, unknown_words
from xbackend.job.findings import Place

_SETUP_FILE = re.compile(
    r"(?:^|/)(?:(?:de)?activate|conda\.sh|mamba\.sh|setvars\.sh|\.(?:bashrc|bash_profile|profile))$"
    r"|^/etc/(?:profile|bashrc|bash\.bashrc)|(?i:lmod|modules)/.*init/\w+$|^[/~$].*/set_?env\.(?:sh|bash)$"
)
_SETUP_COMMAND = re.compile(r"conda.* ['\"]?shell\.|mamba['\"]? shell hook|pyenv (?:virtualenv-)?init|\$\(ssh-agent")
#: Commands that are shell functions of an environment manager.
SETUP_COMMANDS = ("conda", "mamba", "micromamba", "module", "ml", "deactivate", "spack", "workon")
_SET_BY_SETUP = name_set(
    """ASCEND_HOME_PATH ASCEND_TOOLKIT_HOME CONDA_DEFAULT_ENV CONDA_PREFIX CUDA_HOME LD_LIBRARY_PATH PATH
    PYTHONPATH VIRTUAL_ENV"""
)


def is_setup_file(name: Text) -> bool:
    """Whether a file activates an environment or a vendor's toolkit, whichever of its possible names it has."""
    unknown_part = name.unknown_part
    if unknown_part and unknown_part.choices and not name.known_part:
        return all(_SETUP_FILE.search(choice) for choice in unknown_part.choices if choice)
    return bool(_SETUP_FILE.search(str(name)[-300:]))


def is_own_file(path: str) -> bool:
    """Whether a file with the name of a set-up file lies with the job, and so may set the job's variables."""
    return os.path.basename(path).startswith("set") and not os.path.relpath(path).startswith(os.pardir)


def is_setup_code(code: Text) -> bool:
    """Whether code for `eval` activates an environment, as `$(conda shell.bash hook)` does."""
    return not code.known_part.strip() and bool(_SETUP_COMMAND.search(str(code)[:300]))


def set_up_machine(shell: Shell, place: Place) -> None:
    """Follow set-up code, which changes the machine's own variables and leaves the job's alone."""
    for name in _SET_BY_SETUP:
        store.forget(shell.state, name, Fragment(f"${name}", place, "output", is_inert=True))
    print_unknown(shell, place)


def print_unknown(shell: Shell, place: Place) -> None:
    """Give the current command an unknown output and an unknown status."""
    streams.write(shell, unknown_text("the output", place), place)
    streams.write_error(shell, place)
    shell.state.status = None


def run_missing_file(shell: Shell, place: Place) -> None:
    """Follow `source` of a file that is not here, which may set any variable or exit."""
    store.forget_all(shell.state, place)
    shell.may_jump(EXIT, None, place)
    print_unknown(shell, place)


def run_unknown_code(shell: Shell, place: Place) -> None:
    """Follow code that may also change the arguments, the folder and files, and may read the input."""
    state = shell.state
    state.arguments = (unknown_arguments(place),)
    if state.folder.certainty == "certain":
        state.folder = replace(state.folder, certainty="presumed")
    state.folder_stack = None
    streams.may_change_any_file(state)
    streams.may_read(state, place)
    run_missing_file(shell, place)


def unknown_arguments(place: Place) -> Text:
    return unknown_words(Fragment("$@", place, "output"))
