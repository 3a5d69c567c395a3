"""Simulates file descriptors, pipes and the files that a script writes. Nothing is written to disk.

`state.virtual_files` maps an absolute path to the text that the script wrote there. A file is "stale" if something that
is not modelled may have changed it since. A pipe is an entry named `/dev/fd/N` that contains the unread text. A file
that is open for reading is a pipe too, named `/dev/fd/N/path/of/file`.

`state.descriptors` maps each descriptor to such a name, to EXTERNAL_TARGET (for example the terminal) or to
UNKNOWN_TARGET.
"""

import contextlib
import fnmatch
import glob
import os
from collections.abc import Iterator

from xbackend.dialects.shell.limits import check_length
from xbackend.dialects.shell.shell import Action, Shell
from xbackend.dialects.shell.state import EXTERNAL_TARGET, UNKNOWN_TARGET, DiskChanges, File, State
from xbackend.dialects.shell.values import Fragment, SymbolicText, make_unknown_fragment, make_unknown_text
from xbackend.job.findings import SourceLocation

NULL = "/dev/null"
#: The descriptor that each device file refers to.
_DEVICES = {
    "/dev/stdin": 0,
    "/dev/stdout": 1,
    "/dev/stderr": 2,
    **{f"/dev/fd/{number}": number for number in range(64)},
}


def is_pipe(path: str) -> bool:
    return path.startswith("/dev/fd/")


def resolve_path(state: State, name: SymbolicText) -> str | None:
    """Return the absolute path for a file name, or None if the name or the working folder is unknown.

    A device such as `/dev/stdout` resolves to the current target of its descriptor.
    """
    path = name.known_value_with_tilde
    if not path:
        return None
    if path in _DEVICES:
        return state.descriptors.get(_DEVICES[path], EXTERNAL_TARGET)
    if path.startswith("~"):
        return os.path.normpath(os.path.expanduser(path))
    if state.folder.certainty == "unknown" and not os.path.isabs(path):
        return None
    return state.absolute_path(path)


def read_file(state: State, name: SymbolicText, location: SourceLocation) -> SymbolicText:
    """Return a file's text, which is known only if the script itself wrote it. Reading a pipe empties it."""
    path = resolve_path(state, name)
    if path == NULL:
        return SymbolicText()
    file = state.virtual_files.get(path or "")
    if path is None or file is None or file.is_stale:
        return make_unknown_text(str(name), location)

    if is_pipe(path):
        state.virtual_files[path] = File(SymbolicText())
    elif state.disk_changes == DiskChanges.NEW_LINKS or path == state.descriptors[1]:
        # The file may have been written under another name, or it grows while it is read.
        return make_unknown_text(str(name), location)
    return file.text


def read_all(state: State, location: SourceLocation, descriptor: int = 0) -> SymbolicText:
    """Consume and return all unread text on a descriptor. The caller can return the unused part with `put_back`."""
    path = state.descriptors.get(descriptor, EXTERNAL_TARGET)
    if path == UNKNOWN_TARGET:
        _mark_matching_unknown(state, "/dev/fd/*", make_unknown_fragment("the input", location))
    if not is_pipe(path) or path not in state.virtual_files:
        return make_unknown_text("the input", location)
    text = state.virtual_files[path].text
    state.virtual_files[path] = File(SymbolicText())
    return text


def put_back(state: State, text: SymbolicText, descriptor: int = 0) -> None:
    """Replace the unread text on a descriptor with `text`."""
    path = state.descriptors.get(descriptor, EXTERNAL_TARGET)
    if is_pipe(path):
        state.virtual_files[path] = File(text)


def mark_input_unknown(state: State, location: SourceLocation, descriptor: int = 0) -> None:
    """Make the unread text on a descriptor unknown, because a command may have consumed any part of it."""
    if read_all(state, location, descriptor).known_value != "":
        put_back(state, make_unknown_text("the input", location), descriptor)


def write(shell: Shell, text: SymbolicText, location: SourceLocation, descriptor: int = 1) -> None:
    """Write to a descriptor. Text that leaves the script, as to the terminal, is not kept."""
    state = shell.state
    path = state.descriptors.get(descriptor, EXTERNAL_TARGET)
    if state.all_unknown_since:
        text = make_unknown_text("the output", state.all_unknown_since)
    if path == UNKNOWN_TARGET:
        _mark_matching_unknown(state, "*", make_unknown_fragment("the output", location))
    elif path in state.virtual_files:
        append(shell, path, text, location)


def append(shell: Shell, path: str, text: SymbolicText, location: SourceLocation) -> None:
    """Append text to a file or a pipe. If the file already exists on disk, its earlier content is unknown."""
    invalidate_readers(shell.state, path, location)
    old = shell.state.virtual_files.get(path)
    if old is None and os.path.exists(path):
        old = File(make_unknown_text(os.path.basename(path), location))
    if old is None:
        old = File(SymbolicText(), is_stale=shell.state.disk_changes >= DiskChanges.NEW_FILES)
    combined = old.text + text
    shell.charge_budget(len(combined.fragments) / 200, location)
    check_length(sum(len(fragment.text) for fragment in combined.fragments), location)
    shell.state.virtual_files[path] = File(combined, old.is_stale)


def invalidate_readers(state: State, path: str, location: SourceLocation) -> None:
    """Make the unread text unknown on every descriptor that is reading the file `path`, which is being changed."""
    for pipe in state.descriptors.values():
        if is_pipe(pipe) and pipe != path and pipe.endswith(path):
            state.virtual_files[pipe] = File(make_unknown_text(path, location))


def write_error(shell: Shell, location: SourceLocation) -> None:
    """Write an unknown message to standard error, which the script may have redirected into a value."""
    write(shell, make_unknown_text("an error message", location), location, descriptor=2)


def mark_file_unknown(state: State, name: SymbolicText, cause: Fragment) -> None:
    """Make the content of the file or folder `name` unknown, because a command may have changed or removed it."""
    path = resolve_path(state, name)
    if path in (NULL, EXTERNAL_TARGET, UNKNOWN_TARGET):
        return
    if path is not None:
        invalidate_readers(state, path, cause.location)
        state.virtual_files[path] = File(SymbolicText((cause,)), is_stale=True)
        _mark_matching_unknown(state, f"{glob.escape(path)}/*", cause)
        return

    # The name is partly unknown, so any file whose name has the same known ending may be meant.
    parts = ["*" if fragment.unknown_reason else glob.escape(fragment.text) for fragment in name.fragments]
    pattern = "*" + os.path.basename("".join(parts)).rpartition("*")[2]
    for path, file in state.virtual_files.items():
        if not is_pipe(path) and fnmatch.fnmatchcase(path, pattern):
            state.virtual_files[path] = File(file.text, is_stale=True)


def _mark_matching_unknown(state: State, pattern: str, cause: Fragment) -> None:
    """Make the content of every written file unknown whose path matches the glob `pattern`."""
    for path in fnmatch.filter(state.virtual_files, pattern):
        state.virtual_files[path] = File(SymbolicText((cause,)), is_stale=True)


def capture_output(shell: Shell, action: Action, location: SourceLocation) -> SymbolicText:
    """Simulate `action` in a subshell, and return what it prints."""
    pipe = shell.allocate_pipe()
    shell.state.virtual_files[pipe] = File(SymbolicText())

    def run() -> None:
        shell.state.descriptors[1] = pipe
        action()

    shell.run_in_subshell(run, location)
    return shell.state.virtual_files.pop(pipe).text


def is_writable(shell: Shell, path: str) -> bool:
    """Whether writing `path` certainly succeeds: it is not a folder, and its parent is writable or script-created."""
    folder = os.path.dirname(path)
    if os.path.isdir(path) or path in shell.state.created_folders:
        return False
    return is_writable_folder(folder) or folder in shell.state.created_folders


def is_writable_folder(folder: str) -> bool:
    """Whether a folder exists, is writable, and is `/tmp` or inside the working folder."""
    is_local = folder == "/tmp" or not os.path.relpath(folder).startswith(os.pardir)
    return is_local and os.path.isdir(folder) and os.access(folder, os.W_OK)


def mark_files_stale(state: State) -> None:
    """Mark every written file as stale, since a program may have changed files without naming them."""
    state.disk_changes = max(state.disk_changes, DiskChanges.NEW_FILES)
    for path, file in state.virtual_files.items():
        if not is_pipe(path):
            state.virtual_files[path] = File(file.text, is_stale=True)


@contextlib.contextmanager
def close_new_pipes_after(shell: Shell) -> Iterator[None]:
    """Remove the pipes that are made inside the block at its end, unless `exec` has kept one open."""
    older = set(shell.state.virtual_files)

    def close(state: State) -> None:
        for path in state.virtual_files.keys() - older - set(state.descriptors.values()):
            if is_pipe(path):
                del state.virtual_files[path]

    with shell.cleanup_on_every_path(close):
        yield
