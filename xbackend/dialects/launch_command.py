"""Split a shell command that starts a Python program into its parts, for the script importer.

For example, `srun -N 2 torchrun --nnodes 2 train.py --lr 1` has the wrapper `srun -N 2`, the launcher `torchrun`, the
options `--nnodes 2`, the program `train.py` and the arguments `--lr 1`.

The script is never run, so a word such as `$PYTHON` may have an `unknown_part`.
"""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from xbackend.dialects.command_line import is_flag
from xbackend.dialects.shell.script import Command
from xbackend.dialects.shell.values import SymbolicText, name_set

_LAUNCHER_PROGRAMS = ("torchrun", "msrun", "deepspeed", "accelerate")
#: The launchers that are started as `python -m MODULE`.
_LAUNCHER_MODULES = {
    "torch.distributed.run": "torchrun",
    "torch.distributed.launch": "torchrun",
    "paddle.distributed.launch": "paddle",
    "accelerate.commands.launch": "accelerate",
    "deepspeed.launcher.runner": "deepspeed",
}
#: These programs start the command that follows their own options.
_WRAPPERS = name_set(
    """command conda docker env exec mpirun nohup nsys numactl setsid singularity srun stdbuf sudo taskset time
    timeout uv"""
)
#: `-m` may follow other options, as in `python -u -m`. It is looked for in this many words, starting at `python`.
_MODULE_SEARCH_WORDS = 5


@dataclass(frozen=True)
class LaunchCommand:
    """A command that starts a Python program."""

    command: Command
    #: `torchrun`, `msrun`, `deepspeed`, `accelerate`, `paddle`, or `python` if there is no launcher.
    launcher: str
    #: The words before the launcher, such as `srun` and its options.
    wrapper: Sequence[SymbolicText] = ()
    #: The launcher's own options, which come between the launcher and the program.
    options: Sequence[SymbolicText] = ()
    #: The Python file or module that is started.
    program: str = ""
    arguments: Sequence[SymbolicText] = ()


@dataclass(frozen=True)
class _Launcher:
    name: str
    #: The index of the last word that names the launcher. Its options follow.
    index: int


def parse_launch(command: Command) -> LaunchCommand | None:
    """Split a command into a `LaunchCommand`, or return None if it starts no Python program."""
    words = command.words
    first_name = os.path.basename(str(words[0]))
    if not (first_name in _WRAPPERS or _identify_launcher(first_name) or words[0].unknown_part):
        return None

    launcher = _find_launcher([str(word) for word in words])
    program_index = _find_program(words, launcher.index)
    if program_index is None:
        return None

    wrapper = words[: launcher.index]
    exported = {**command.exported, **_parse_assignments(wrapper)}
    return LaunchCommand(
        replace(command, exported=exported),
        launcher.name,
        wrapper=wrapper,
        options=_normalize_options(words[launcher.index + 1 : program_index]),
        program=str(words[program_index]),
        arguments=words[program_index + 1 :],
    )


def _identify_launcher(program: str) -> str | None:
    """Return the launcher that an executable's name stands for, such as "python" for `python3.11`, or else None."""
    if program in _LAUNCHER_PROGRAMS:
        return program
    if re.fullmatch(r"python[\d.]*", program):
        return "python"
    return None


def _find_launcher(words: list[str]) -> _Launcher:
    """Return the first launcher among a command's words, including one started as `python -m MODULE`.

    If no word names a launcher, as in `$PYTHON train.py`, the first word is assumed to be Python.
    """
    launcher = _Launcher("python", 0)
    for index, word in enumerate(words):
        name = _identify_launcher(os.path.basename(word))
        if name:
            launcher = _Launcher(name, index)
            break

    if "-m" in words[launcher.index : launcher.index + _MODULE_SEARCH_WORDS]:
        module_index = words.index("-m", launcher.index) + 1
        if module_index < len(words) and words[module_index] in _LAUNCHER_MODULES:
            launcher = _Launcher(_LAUNCHER_MODULES[words[module_index]], module_index)

    next_index = launcher.index + 1
    if launcher.name == "accelerate" and next_index < len(words) and words[next_index] == "launch":
        return _Launcher("accelerate", next_index)
    return launcher


def _find_program(words: Sequence[SymbolicText], launcher_index: int) -> int | None:
    """Return the index of the Python file or module that the launcher starts, or None if there is none."""
    later_indices = range(launcher_index + 1, len(words))
    for index in later_indices:
        is_module = index - 1 > launcher_index and str(words[index - 1]) in ("-m", "--module")
        if is_module or str(words[index]).endswith(".py"):
            return index

    # No word ends in `.py`, as in `torchrun $SCRIPT`. Take the first word that is neither an option nor its value.
    for index in later_indices:
        is_option_value = re.fullmatch("--[^=]*", str(words[index - 1]))
        if not is_flag(words[index]) and not is_option_value:
            return index
    return None


def _normalize_options(words: Sequence[SymbolicText]) -> list[SymbolicText]:
    """Spell out deepspeed's `-H`, and leave out the other options of one letter, such as Python's `-u`."""
    options = []
    for word in words:
        if str(word) == "-H":
            options.append(SymbolicText.known("--hostfile", word.location))
        elif not re.fullmatch("-[a-zA-Z]", str(word)):
            options.append(word)
    return options


def _parse_assignments(wrapper: Sequence[SymbolicText]) -> dict[str, SymbolicText]:
    """Return the variables that a wrapper sets, as in `env NAME=value`."""
    variables = {}
    for word in wrapper:
        assignment = re.match(r"(\w+)=", str(word))
        if assignment:
            variables[assignment[1]] = word.drop_prefix(assignment.end())
    return variables
