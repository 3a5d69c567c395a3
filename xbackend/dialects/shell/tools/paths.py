"""`basename`, `dirname`, `realpath`, `readlink -f` and `mkdir`."""

import os

from xbackend.dialects.shell import streams
from xbackend.dialects.shell.tools.invocation import Invocation, Output, as_lines
from xbackend.dialects.shell.values import Text, Unknown, from_home


def _below_home(tool: Invocation) -> str | None:
    """Return what follows `~` in the only argument, if that is a path below the home folder."""
    path = tool.call.arguments[0].below_home if len(tool.call.arguments) == 1 else None
    return path if path and path.strip("/") else None


def basename(tool: Invocation) -> Output:
    """Print a path's last part, without the suffix that a second argument gives."""
    path = _below_home(tool)
    arguments = [path] if path else tool.arguments()
    if arguments[:1] == ["--"]:
        arguments = arguments[1:]
    if not 1 <= len(arguments) <= 2 or arguments[0].startswith("-"):
        raise Unknown
    name = os.path.basename(arguments[0].rstrip("/")) or arguments[0][:1]
    if len(arguments) == 2 and name != arguments[1]:
        name = name.removesuffix(arguments[1])
    return as_lines([name])


def dirname(tool: Invocation) -> Output:
    """Print a path without its last part."""
    path = _below_home(tool)
    if path:
        return Output(from_home(os.path.dirname(path.rstrip("/")).rstrip("/") + "\n", tool.call.place))
    paths = tool.options("").operands
    if len(paths) != 1 or paths[0].startswith("//"):
        raise Unknown
    return as_lines([os.path.dirname(paths[0].rstrip("/") or paths[0][:1]) or os.curdir])


def realpath(tool: Invocation) -> Output:
    """Print the resolved path for `realpath` or `readlink -f`, where its folder is on this machine."""
    options = tool.options("fm")
    is_readlink = tool.call.name.endswith("readlink")
    is_valid = bool(options.values) if is_readlink else "f" not in options
    if len(options.operands) != 1 or not options.operands[0] or not is_valid:
        raise Unknown
    folder = tool.shell.state.folder
    path = os.path.join(folder.path, options.operands[0])
    if folder.certainty != "certain" and not os.path.isabs(options.operands[0]):
        raise Unknown
    parent = os.path.dirname(path.rstrip("/")) or "/"
    if not ("m" in options or os.path.isdir(parent) or os.path.abspath(parent) in tool.shell.state.made_folders):
        raise Unknown  # It fails here, but perhaps not where the script is meant to run.
    return as_lines([os.path.realpath(path)])


def mkdir(tool: Invocation) -> Output:
    """Remember the folders that the script makes. Making one is taken to succeed only below the working folder."""
    options = tool.options("p")
    shell = tool.shell
    status = 0 if options.operands and "p" in options else None
    for name in options.operands:
        path = streams.resolve_path(shell.state, Text.known(name, tool.call.place))
        if path is None or len(path) > 1000:
            raise Unknown
        missing = []
        while not os.path.lexists(path) and path not in shell.state.files:
            missing.append(path)
            path = os.path.dirname(path)
        if not streams.is_writable_folder(path) or ("p" not in options and len(missing) > 1):
            status = None
        else:
            shell.state.made_folders |= set(missing)
    return Output("", status)
