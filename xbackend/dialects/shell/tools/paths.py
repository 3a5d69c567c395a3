"""Models of `basename`, `dirname`, `realpath`, `readlink -f` and `mkdir`. Nothing is created on disk.

Terms from the rest of the shell reader:

- A model computes a program's `Output` (text and exit status) from an `Invocation` (arguments and input), without
  executing it. It raises `Unknown` for a case that it cannot compute exactly, and the output is then unknown.
- A `Text` is a string made of known and unknown `Fragment`s. `below_home` is the path after a leading `~`, or None.
- `state.files` has the simulated content of the pipes and of the files that the script has written.
- The working folder is `certain`, `presumed` (a `cd` may have failed) or `unknown`.
"""

import os

from xbackend.dialects.shell import streams
from xbackend.dialects.shell.state import UNKNOWN_STATUS
from xbackend.dialects.shell.tools.invocation import Invocation, Output, as_lines
from xbackend.dialects.shell.values import Text, Unknown, from_home

#: The most characters in a path for `mkdir`.
_MAX_PATH_LENGTH = 1000


def _below_home(tool: Invocation) -> str | None:
    """Return what follows `~` in the only argument, if that is a path below the home folder."""
    if len(tool.call.arguments) != 1:
        return None
    path = tool.call.arguments[0].below_home
    if path and path.strip("/"):
        return path
    return None


def _without_final_slashes(path: str) -> str:
    """Remove the slashes that end a path. The root stays a slash."""
    return path.rstrip("/") or path[:1]


def basename(tool: Invocation) -> Output:
    """Print a path's last part, without the suffix that a second argument gives."""
    path = _below_home(tool)
    arguments = [path] if path else tool.arguments()
    if arguments[:1] == ["--"]:
        arguments = arguments[1:]
    if not 1 <= len(arguments) <= 2 or arguments[0].startswith("-"):
        raise Unknown

    path = _without_final_slashes(arguments[0])
    name = os.path.basename(path) or path
    if len(arguments) == 2 and name != arguments[1]:
        name = name.removesuffix(arguments[1])
    return as_lines([name])


def dirname(tool: Invocation) -> Output:
    """Print a path without its last part."""
    path = _below_home(tool)
    if path:
        parent = os.path.dirname(_without_final_slashes(path))
        return Output(from_home(parent.rstrip("/") + "\n", tool.call.place))

    paths = tool.options("").operands
    if len(paths) != 1 or paths[0].startswith("//"):
        raise Unknown
    parent = os.path.dirname(_without_final_slashes(paths[0]))
    return as_lines([parent or os.curdir])


def realpath(tool: Invocation) -> Output:
    """Print the resolved path for `realpath` or `readlink -f`, where its folder is on this machine."""
    state = tool.shell.state
    options = tool.options("fm")

    # readlink resolves a whole path only with `-f` or `-m`, and realpath has no `-f`.
    is_readlink = tool.call.name.endswith("readlink")
    has_valid_options = bool(options.values) if is_readlink else "f" not in options
    if not has_valid_options or len(options.operands) != 1:
        raise Unknown

    name = options.operands[0]
    if not name or (state.folder.certainty != "certain" and not os.path.isabs(name)):
        raise Unknown

    path = os.path.join(state.folder.path, name)
    parent = os.path.dirname(path.rstrip("/")) or "/"
    parent_exists = os.path.isdir(parent) or os.path.abspath(parent) in state.created_folders
    if not parent_exists and "m" not in options:
        raise Unknown  # The program fails here, but perhaps not where the script is meant to run.
    return as_lines([os.path.realpath(path)])


def mkdir(tool: Invocation) -> Output:
    """Add the new folders to `state.created_folders`.

    The status is 0 only for `mkdir -p` in a writable folder below the working folder, or in `/tmp`. Anywhere else the
    result depends on the target machine, so the status is unknown.
    """
    state = tool.shell.state
    options = tool.options("p")
    makes_parents = "p" in options

    # Without `-p`, mkdir fails where the folder exists already.
    surely_succeeds = makes_parents and bool(options.operands)
    for name in options.operands:
        path = streams.resolve_path(state, Text.known(name, tool.call.place))
        if path is None or len(path) > _MAX_PATH_LENGTH:
            raise Unknown

        missing_folders = []
        while not os.path.lexists(path) and path not in state.files:
            missing_folders.append(path)
            path = os.path.dirname(path)

        if streams.is_writable_folder(path) and (makes_parents or len(missing_folders) <= 1):
            state.created_folders |= set(missing_folders)
        else:
            surely_succeeds = False
    return Output("", status=0 if surely_succeeds else UNKNOWN_STATUS)
