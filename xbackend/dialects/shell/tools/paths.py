"""Simulates `basename`, `dirname`, `realpath`, `readlink -f` and `mkdir`. Nothing is created on disk."""

import os

from xbackend.dialects.shell import streams
from xbackend.dialects.shell.state import UNKNOWN_STATUS
from xbackend.dialects.shell.tools.invocation import Invocation, Output, make_line_output
from xbackend.dialects.shell.values import CannotEvaluate, SymbolicText, make_home_path

#: The most characters in a path for `mkdir`.
_MAX_PATH_LENGTH = 1000


def _get_path_below_home(invocation: Invocation) -> str | None:
    """Return what follows `~` in the only argument, if that is a path below the home folder."""
    if len(invocation.call.arguments) != 1:
        return None
    path = invocation.call.arguments[0].path_below_home
    if path and path.strip("/"):
        return path
    return None


def _strip_final_slashes(path: str) -> str:
    """Remove the slashes that end a path. The root stays a slash."""
    return path.rstrip("/") or path[:1]


def simulate_basename(invocation: Invocation) -> Output:
    """Print a path's last part, without the suffix that a second argument gives."""
    path = _get_path_below_home(invocation)
    arguments = [path] if path else invocation.require_arguments()
    if arguments[:1] == ["--"]:
        arguments = arguments[1:]
    if not 1 <= len(arguments) <= 2 or arguments[0].startswith("-"):
        raise CannotEvaluate

    path = _strip_final_slashes(arguments[0])
    name = os.path.basename(path) or path
    if len(arguments) == 2 and name != arguments[1]:
        name = name.removesuffix(arguments[1])
    return make_line_output([name])


def simulate_dirname(invocation: Invocation) -> Output:
    """Print a path without its last part."""
    path = _get_path_below_home(invocation)
    if path:
        parent = os.path.dirname(_strip_final_slashes(path))
        return Output(make_home_path(parent.rstrip("/") + "\n", invocation.call.location))

    paths = invocation.parse_options("").operands
    if len(paths) != 1 or paths[0].startswith("//"):
        raise CannotEvaluate
    parent = os.path.dirname(_strip_final_slashes(paths[0]))
    return make_line_output([parent or os.curdir])


def simulate_realpath(invocation: Invocation) -> Output:
    """Print the resolved path for `realpath` or `readlink -f`, where its folder is on this machine."""
    state = invocation.shell.state
    options = invocation.parse_options("fm")

    # readlink resolves a whole path only with `-f` or `-m`, and realpath has no `-f`.
    is_readlink = invocation.call.name.endswith("readlink")
    has_valid_options = bool(options.values) if is_readlink else "f" not in options
    if not has_valid_options or len(options.operands) != 1:
        raise CannotEvaluate

    name = options.operands[0]
    if not name or (state.folder.certainty != "certain" and not os.path.isabs(name)):
        raise CannotEvaluate

    path = os.path.join(state.folder.path, name)
    parent = os.path.dirname(path.rstrip("/")) or "/"
    parent_exists = os.path.isdir(parent) or os.path.abspath(parent) in state.created_folders
    if not parent_exists and "m" not in options:
        raise CannotEvaluate  # The program fails here, but perhaps not where the script is meant to run.
    return make_line_output([os.path.realpath(path)])


def simulate_mkdir(invocation: Invocation) -> Output:
    """Add the new folders to `state.created_folders`.

    The status is 0 only for `mkdir -p` in a writable folder below the working folder, or in `/tmp`. Anywhere else the
    result depends on the target machine, so the status is unknown.
    """
    state = invocation.shell.state
    options = invocation.parse_options("p")
    makes_parents = "p" in options

    # Without `-p`, mkdir fails where the folder exists already.
    surely_succeeds = makes_parents and bool(options.operands)
    for name in options.operands:
        path = streams.resolve_path(state, SymbolicText.known(name, invocation.call.location))
        if path is None or len(path) > _MAX_PATH_LENGTH:
            raise CannotEvaluate

        missing_folders = []
        while not (os.path.lexists(path) or path in state.virtual_files or path in state.created_folders):
            missing_folders.append(path)
            path = os.path.dirname(path)

        is_writable = path in state.created_folders or streams.is_writable_folder(path)
        if is_writable and (makes_parents or len(missing_folders) <= 1):
            state.created_folders |= set(missing_folders)
        else:
            surely_succeeds = False
    return Output("", status=0 if surely_succeeds else UNKNOWN_STATUS)
