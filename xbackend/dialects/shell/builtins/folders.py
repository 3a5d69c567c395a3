"""Models of `cd`, `pushd`, `popd` and `pwd`, which use `state.folder` and the saved folders in `state.folder_stack`.

The script may be meant for another machine, so a `Folder` has one of three levels of certainty:

- `certain`: the folder exists on this machine, or the script has created it (`state.created_folders`).
- `presumed`: the path is known but the folder was not found, so `cd` may have failed.
- `unknown`: the script may be in any folder. A `folder_stack` of None is unknown in the same way.

Terms from the rest of the shell reader:

- A model takes the `Shell` and the `Call`, the expanded words of the command. It updates `shell.state` and returns the
  exit status, or UNKNOWN_STATUS if only running the script would reveal it. It raises `Unknown` for a case that it
  cannot compute, and the caller then marks all that the builtin could have changed as unknown.
- A `Text` is a string made of known and unknown `Fragment`s. `exact` is the string, or None if any part is unknown;
  `require_exact()` returns the string or raises Unknown; `known_prefix` is the text before the first unknown part;
  `unknown_part` is the first unknown fragment, or None.
- `Fragment(text, place, "output")` is a value that only running the script would reveal, displayed as `text`.
  `is_plain_data` marks an unknown value that cannot contain shell code, such as a date.
- `require_known_count` drops unquoted unset variables from a list of words, and raises Unknown if the number of words
  is unknown.
- `state.files` has the simulated content of the pipes and of the files that the script has written.
"""

import os
import re
from dataclasses import dataclass, replace

from xbackend.dialects.shell import store, streams
from xbackend.dialects.shell.call import Call
from xbackend.dialects.shell.shell import Shell
from xbackend.dialects.shell.state import UNKNOWN_STATUS, Folder, Status
from xbackend.dialects.shell.values import Fragment, Text, Unknown, require_known_count, unknown_text
from xbackend.dialects.shell.variables import Variable
from xbackend.job.findings import Place


@dataclass(frozen=True)
class _Arguments:
    """The parsed arguments of `cd` or `pwd`."""

    #: True for `-P`, which resolves symbolic links, and False for `-L`, the default, which keeps them in the path.
    is_physical: bool
    operands: list[Text]


def _parse_arguments(words: list[Text]) -> _Arguments:
    """Separate the options `-L` and `-P` from the operands. The last option wins, and `--` ends the options.

    For example, `-P -L data` is not physical, and in `-- -P` the operand is `-P`. Raises Unknown for any other option.
    """
    is_physical = False
    for index, word in enumerate(words):
        if word.exact == "--":
            return _Arguments(is_physical, words[index + 1 :])
        if word.exact == "-" or not word.known_prefix.startswith("-"):
            return _Arguments(is_physical, words[index:])

        option = word.require_exact()
        if not re.fullmatch("-[LP]+", option):
            raise Unknown
        is_physical = option.endswith("P")
    return _Arguments(is_physical, [])


def cd(shell: Shell, call: Call) -> Status:
    """Change the working folder. The status is 0 if the new folder certainly exists, and otherwise unknown."""
    arguments = _parse_arguments(call.arguments)
    target = _find_target(shell, arguments.operands, call.place)
    folder = _resolve_folder(shell, target, is_physical=arguments.is_physical)

    _change_folder(shell, folder, call.place)
    if folder.certainty == "certain":
        return 0
    streams.write_error(shell, call.place)
    return UNKNOWN_STATUS


def _find_target(shell: Shell, operands: list[Text], place: Place) -> Text:
    """Return the path that `cd` goes to: its operand, `$HOME` if it has none, or `$OLDPWD` for `cd -`.

    Raises Unknown if there are several operands, if the path is unknown, or if the script uses CDPATH.
    """
    if len(operands) > 1:
        raise Unknown

    target = operands[0] if operands else store.find(shell.state, "HOME", place).element(0)
    if target is not None and target.exact == "-":
        target = store.find(shell.state, "OLDPWD", place).element(0)
        streams.write(shell, unknown_text("cd -", place), place)

    global_variables = shell.state.scopes[0]
    if target is None or target.unknown_part or "CDPATH" in global_variables:
        raise Unknown
    return target


def _resolve_folder(shell: Shell, target: Text, *, is_physical: bool) -> Folder:
    """Return the folder that `cd target` leads to, and how certain it is that `cd` gets there.

    If `link` points to `outer/inner`, then `cd link/..` stays where it is, but `cd -P link/..` goes to `outer`.
    """
    state = shell.state
    name = str(target)
    contains_home_folder = target.exact is None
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
    may_be_replaced = absolute_path in state.files or os.path.abspath(logical_path) in state.files
    if (is_on_disk and not may_be_replaced) or absolute_path in state.created_folders:
        return Folder(path, "certain")
    return Folder(logical_path, "presumed")


def _change_folder(shell: Shell, folder: Folder, place: Place) -> None:
    """Make `folder` the working folder, and update PWD and OLDPWD."""
    state = shell.state
    state.scopes[0].pop("PWD", None)
    state.scopes[0]["OLDPWD"] = store.initial_variable(state, "PWD", place)
    if folder.certainty != "certain":
        state.scopes[0]["OLDPWD"] = Variable().with_unknown_value(Fragment("$OLDPWD", place, "output"))
    state.folder = folder


def forget_folder(shell: Shell, place: Place) -> None:
    """Make the working folder and the stack of `pushd` unknown."""
    _change_folder(shell, replace(shell.state.folder, certainty="unknown"), place)
    shell.state.folder_stack = None


def pushd(shell: Shell, call: Call) -> Status:
    """Model `pushd FOLDER`: change the working folder, and save the previous one. Other forms raise Unknown."""
    words = require_known_count(call.arguments)
    if len(words) != 1 or words[0].known_prefix[:1] in ("+", "-"):
        raise Unknown
    previous = shell.state.folder
    stack = shell.state.folder_stack
    status: Status = UNKNOWN_STATUS
    try:
        status = cd(shell, call)
    except Unknown:
        forget_folder(shell, call.place)
    if status != 0 and stack:
        stack = None  # A failed pushd saves nothing, so it is unknown where popd will go.

    shell.state.folder_stack = None if stack is None else (*stack, previous)
    streams.write(shell, unknown_text("pushd", call.place), call.place)
    return status


def popd(shell: Shell, call: Call) -> Status:
    """Model `popd` without arguments: return to the last saved folder. The status is 1 if none is saved."""
    stack = shell.state.folder_stack
    if stack is None or call.arguments:
        raise Unknown
    if not stack:
        return 1
    status = 0 if shell.state.folder.certainty == "certain" else UNKNOWN_STATUS
    _change_folder(shell, stack[-1], call.place)
    shell.state.folder_stack = stack[:-1]
    streams.write(shell, unknown_text("popd", call.place), call.place)
    return status


def pwd(shell: Shell, call: Call) -> Status:
    """Print the working folder, with symbolic links resolved for `-P`. The output is unknown unless it is certain."""
    arguments = _parse_arguments(require_known_count(call.arguments))
    folder = Text((Fragment("$(pwd)", call.place, "output", is_plain_data=True),))
    if shell.state.folder.certainty == "certain":
        path = shell.state.absolute("")
        folder = Text.known(os.path.realpath(path) if arguments.is_physical else path, call.place)
    streams.write(shell, folder + Text.known("\n", call.place), call.place)
    return 0


def forget_stack(shell: Shell, place: Place) -> None:
    """Make the saved folders unknown. This is the fallback for `dirs`, which can clear them."""
    shell.state.folder_stack = None
