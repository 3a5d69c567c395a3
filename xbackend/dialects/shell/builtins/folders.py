"""Simulates `cd`, `pushd`, `popd` and `pwd`, which use `state.folder` and the saved folders in `state.folder_stack`.

The script may be meant for another machine, so a `Folder` has one of three levels of certainty:

- `certain`: the folder exists on this machine, or the script has created it (`state.created_folders`).
- `presumed`: the path is known but the folder was not found, so `cd` may have failed.
- `unknown`: the script may be in any folder. A `folder_stack` of None is unknown in the same way.
"""

import os
import re
from dataclasses import dataclass, replace

from xbackend.dialects.shell import store, streams
from xbackend.dialects.shell.call import Call
from xbackend.dialects.shell.shell import Shell
from xbackend.dialects.shell.state import UNKNOWN_STATUS, Folder, Status
from xbackend.dialects.shell.values import (
    CannotEvaluate,
    SymbolicText,
    make_unknown_fragment,
    make_unknown_text,
    require_known_word_count,
)
from xbackend.dialects.shell.variables import Variable
from xbackend.job.findings import SourceLocation


@dataclass(frozen=True)
class _Arguments:
    """The parsed arguments of `cd` or `pwd`."""

    #: True for `-P`, which resolves symbolic links, and False for `-L`, the default, which keeps them in the path.
    is_physical: bool
    operands: list[SymbolicText]


def _parse_arguments(words: list[SymbolicText]) -> _Arguments:
    """Separate the options `-L` and `-P` from the operands. The last option wins, and `--` ends the options.

    For example, `-P -L data` is not physical, and in `-- -P` the operand is `-P`. Raises CannotEvaluate for any other
    option.
    """
    is_physical = False
    for index, word in enumerate(words):
        if word.known_value == "--":
            return _Arguments(is_physical, words[index + 1 :])
        if word.known_value == "-" or not word.known_prefix.startswith("-"):
            return _Arguments(is_physical, words[index:])

        option = word.require_known()
        if not re.fullmatch("-[LP]+", option):
            raise CannotEvaluate
        is_physical = option.endswith("P")
    return _Arguments(is_physical, [])


def simulate_cd(shell: Shell, call: Call) -> Status:
    """Change the working folder. The status is 0 if the new folder certainly exists, and otherwise unknown."""
    arguments = _parse_arguments(call.arguments)
    target = _find_target(shell, arguments.operands, call.location)
    folder = _resolve_folder(shell, target, is_physical=arguments.is_physical)

    _change_folder(shell, folder, call.location)
    if folder.certainty == "certain":
        return 0
    streams.write_error(shell, call.location)
    return UNKNOWN_STATUS


def _find_target(shell: Shell, operands: list[SymbolicText], location: SourceLocation) -> SymbolicText:
    """Return the path that `cd` goes to: its operand, `$HOME` if it has none, or `$OLDPWD` for `cd -`.

    Raises CannotEvaluate if there are several operands, if the path is unknown, or if the script uses CDPATH.
    """
    if len(operands) > 1:
        raise CannotEvaluate

    target = operands[0] if operands else store.get_variable(shell.state, "HOME", location).get_element(0)
    if target is not None and target.known_value == "-":
        target = store.get_variable(shell.state, "OLDPWD", location).get_element(0)
        streams.write(shell, make_unknown_text("cd -", location), location)

    global_variables = shell.state.scopes[0]
    if target is None or target.unknown_part or "CDPATH" in global_variables:
        raise CannotEvaluate
    return target


def _resolve_folder(shell: Shell, target: SymbolicText, *, is_physical: bool) -> Folder:
    """Return the folder that `cd target` leads to, and how certain it is that `cd` gets there.

    If `link` points to `outer/inner`, then `cd link/..` stays where it is, but `cd -P link/..` goes to `outer`.
    """
    state = shell.state
    name = str(target)
    contains_home_folder = target.known_value is None
    if contains_home_folder:
        return Folder(os.path.normpath(os.path.expanduser(name)), "presumed")

    joined_path = os.path.join(state.folder.path, name)
    logical_path = os.path.normpath(joined_path)
    if state.folder.certainty != "certain" and not os.path.isabs(name):
        return Folder(logical_path, state.folder.certainty)

    # Without `-P`, bash still resolves the links if the logical path leads nowhere.
    is_on_disk = os.path.isdir(joined_path)
    resolves_links = is_physical or (is_on_disk and not os.path.isdir(logical_path))
    path = os.path.realpath(joined_path) if resolves_links else logical_path

    absolute_path = os.path.abspath(path)
    may_be_replaced = absolute_path in state.virtual_files or os.path.abspath(logical_path) in state.virtual_files
    if (is_on_disk and not may_be_replaced) or absolute_path in state.created_folders:
        return Folder(path, "certain")
    return Folder(logical_path, "presumed")


def _change_folder(shell: Shell, folder: Folder, location: SourceLocation) -> None:
    """Make `folder` the working folder, and update PWD and OLDPWD."""
    state = shell.state
    state.scopes[0].pop("PWD", None)
    state.scopes[0]["OLDPWD"] = store.get_initial_variable(state, "PWD", location)
    if folder.certainty != "certain":
        state.scopes[0]["OLDPWD"] = Variable().with_unknown_value(make_unknown_fragment("$OLDPWD", location))
    state.folder = folder


def mark_folder_unknown(shell: Shell, location: SourceLocation) -> None:
    """Make the working folder and the stack of `pushd` unknown."""
    _change_folder(shell, replace(shell.state.folder, certainty="unknown"), location)
    shell.state.folder_stack = None


def simulate_pushd(shell: Shell, call: Call) -> Status:
    """Simulate `pushd FOLDER`: change the working folder, and save the previous one.

    Other forms raise CannotEvaluate.
    """
    words = require_known_word_count(call.arguments)
    if len(words) != 1 or words[0].known_prefix[:1] in ("+", "-"):
        raise CannotEvaluate
    previous = shell.state.folder
    stack = shell.state.folder_stack
    status: Status = UNKNOWN_STATUS
    try:
        status = simulate_cd(shell, call)
    except CannotEvaluate:
        mark_folder_unknown(shell, call.location)
    if status != 0 and stack:
        stack = None  # A failed pushd saves nothing, so it is unknown where popd will go.

    shell.state.folder_stack = None if stack is None else (*stack, previous)
    streams.write(shell, make_unknown_text("pushd", call.location), call.location)
    return status


def simulate_popd(shell: Shell, call: Call) -> Status:
    """Simulate `popd` without arguments: return to the last saved folder. The status is 1 if none is saved."""
    stack = shell.state.folder_stack
    if stack is None or call.arguments:
        raise CannotEvaluate
    if not stack:
        return 1
    status = 0 if shell.state.folder.certainty == "certain" else UNKNOWN_STATUS
    _change_folder(shell, stack[-1], call.location)
    shell.state.folder_stack = stack[:-1]
    streams.write(shell, make_unknown_text("popd", call.location), call.location)
    return status


def simulate_pwd(shell: Shell, call: Call) -> Status:
    """Print the working folder, with symbolic links resolved for `-P`. The output is unknown unless it is certain."""
    arguments = _parse_arguments(require_known_word_count(call.arguments))
    folder = make_unknown_text("$(pwd)", call.location, cannot_be_code=True)
    if shell.state.folder.certainty == "certain":
        path = shell.state.absolute_path("")
        folder = SymbolicText.known(os.path.realpath(path) if arguments.is_physical else path, call.location)
    streams.write(shell, folder + SymbolicText.known("\n", call.location), call.location)
    return 0


def mark_stack_unknown(shell: Shell, location: SourceLocation) -> None:
    """Make the saved folders unknown. This is the fallback for `dirs`, which can clear them."""
    shell.state.folder_stack = None
