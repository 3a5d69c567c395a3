"""`cd`, `pushd`, `popd` and `pwd`."""

import os
from dataclasses import replace

from xbackend.dialects.shell import store, streams
from xbackend.dialects.shell.call import Call
from xbackend.dialects.shell.shell import Shell
from xbackend.dialects.shell.state import Folder, Status
from xbackend.dialects.shell.values import Fragment, Text, Unknown, require_known_count, unknown_text
from xbackend.dialects.shell.variables import Variable
from xbackend.job.findings import Place


def cd(shell: Shell, call: Call) -> Status:
    """Change the working folder. The status is unknown unless the folder is surely there."""
    words = call.arguments
    follows_links = False
    while words and words[0].exact in ("-P", "-L", "--"):
        follows_links = follows_links or words[0].exact == "-P"
        words = words[1:]

    if len(words) > 1:
        raise Unknown
    target = words[0] if words else store.find(shell.state, "HOME", call.place).element(0)
    if target is not None and target.exact == "-":
        target = store.find(shell.state, "OLDPWD", call.place).element(0)
        streams.write(shell, unknown_text("cd -", call.place), call.place)

    if target is None or target.unknown_part or str(target).startswith("-") or "CDPATH" in shell.state.scopes[0]:
        raise Unknown
    folder = _resolve_folder(shell, str(target), is_home=target.exact is None)
    if follows_links and folder.certainty == "certain":
        folder = Folder(os.path.realpath(folder.path))

    _move(shell, folder, call.place)
    if folder.certainty == "certain":
        return 0
    streams.write_error(shell, call.place)
    return None


def _resolve_folder(shell: Shell, target: str, *, is_home: bool) -> Folder:
    """Return the folder that `cd target` leads to, and how certain it is that `cd` gets there."""
    start = shell.state.folder
    if is_home:
        return Folder(os.path.normpath(os.path.expanduser(target)), "presumed")
    path = os.path.normpath(os.path.join(start.path, target))
    if start.certainty != "certain" and not os.path.isabs(target):
        return Folder(path, start.certainty)
    absolute = os.path.abspath(path)
    is_here = os.path.isdir(os.path.join(start.path, target)) and absolute not in shell.state.files
    return Folder(path, "certain" if is_here or absolute in shell.state.made_folders else "presumed")


def _move(shell: Shell, folder: Folder, place: Place) -> None:
    """Make `folder` the working folder, and update PWD and OLDPWD."""
    state = shell.state
    state.scopes[0].pop("PWD", None)
    state.scopes[0]["OLDPWD"] = store.initial_variable(state, "PWD", place)
    if folder.certainty != "certain":
        state.scopes[0]["OLDPWD"] = Variable().forgotten(Fragment("$OLDPWD", place, "output"))
    state.folder = folder


def forget_folder(shell: Shell, place: Place) -> None:
    """Make the working folder and the stack of `pushd` unknown."""
    _move(shell, replace(shell.state.folder, certainty="unknown"), place)
    shell.state.folder_stack = None


def pushd(shell: Shell, call: Call) -> Status:
    """Change the working folder, and remember the one that is left."""
    words = require_known_count(call.arguments)
    if len(words) != 1 or words[0].known_start[:1] in ("+", "-"):
        raise Unknown
    left = shell.state.folder
    stack = shell.state.folder_stack
    status: Status = None
    try:
        status = cd(shell, call)
    except Unknown:
        forget_folder(shell, call.place)
    if status != 0 and stack:
        stack = None  # If it failed, popd goes one folder further back.

    shell.state.folder_stack = None if stack is None else (*stack, left)
    streams.write(shell, unknown_text("pushd", call.place), call.place)
    return status


def popd(shell: Shell, call: Call) -> Status:
    """Return to the folder that the last `pushd` left."""
    stack = shell.state.folder_stack
    if stack is None or call.arguments:
        raise Unknown
    if not stack:
        return 1
    status = 0 if shell.state.folder.certainty == "certain" else None
    _move(shell, stack[-1], call.place)
    shell.state.folder_stack = stack[:-1]
    streams.write(shell, unknown_text("popd", call.place), call.place)
    return status


def pwd(shell: Shell, call: Call) -> Status:
    options = call.options("LP")
    folder = Text((Fragment("$(pwd)", call.place, "output", is_inert=True),))
    if shell.state.folder.certainty == "certain":
        path = shell.state.absolute("")
        folder = Text.known(os.path.realpath(path) if "P" in options else path, call.place)
    streams.write(shell, folder + Text.known("\n", call.place), call.place)
    return 0


def forget_stack(shell: Shell, place: Place) -> None:
    shell.state.folder_stack = None
