"""Simulates file descriptors, pipes and the files that a script writes. Nothing is written to disk.

`state.files` maps an absolute path to the text that the script wrote there. A file is "stale" if something that is not
modelled may have changed it since. A pipe is an entry named `/dev/fd/N` that contains the unread text. A file that is
open for reading is a pipe too, named `/dev/fd/N/path/of/file`.

`state.descriptors` maps each descriptor to such a name, to OUTSIDE (for example the terminal) or to ANYWHERE (an
unknown target).

Terms from the rest of the shell reader:

- A `Text` is a string made of known and unknown `Fragment`s. `exact` is the string, or None if any part is unknown;
  `plain` is the string with `~` left as it is, or None if it is unknown.
- `Fragment(text, place, "output")` is a value that only running the script would reveal, displayed as `text`.
- The working folder is `certain`, `presumed` (a `cd` may have failed) or `unknown`.
- `state.lost_track_at` is set where the script changes bash's rules in a way that is not modelled. Every later
  expansion is unknown.
- `on_leaving` runs a clean-up on every path that leaves a block, including by `return` or `exit`.
- `spend_steps` counts estimated work against the reader's limit.
"""

import contextlib
import fnmatch
import glob
import os
from collections.abc import Iterator

from xbackend.dialects.shell.limits import check_length
from xbackend.dialects.shell.shell import Action, Shell
from xbackend.dialects.shell.state import ANYWHERE, OUTSIDE, DiskChanges, File, State
from xbackend.dialects.shell.values import Fragment, Text, unknown_text
from xbackend.job.findings import Place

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


def resolve_path(state: State, name: Text) -> str | None:
    """Return the absolute path for a file name, or None if the name or the working folder is unknown.

    A device such as `/dev/stdout` resolves to the current target of its descriptor.
    """
    path = name.plain
    if not path:
        return None
    if path in _DEVICES:
        return state.descriptors.get(_DEVICES[path], OUTSIDE)
    if path.startswith("~"):
        return os.path.normpath(os.path.expanduser(path))
    if state.folder.certainty == "unknown" and not os.path.isabs(path):
        return None
    return state.absolute(path)


def read_file(state: State, name: Text, place: Place) -> Text:
    """Return a file's text, which is known only if the script itself wrote it. Reading a pipe empties it."""
    path = resolve_path(state, name)
    if path == NULL:
        return Text()
    file = state.files.get(path or "")
    if path is None or file is None or file.is_stale:
        return unknown_text(str(name), place)

    if is_pipe(path):
        state.files[path] = File(Text())
    elif state.disk_changes == DiskChanges.NEW_LINKS or path == state.descriptors[1]:
        # The file may have been written under another name, or it grows while it is read.
        return unknown_text(str(name), place)
    return file.text


def read_all(state: State, place: Place, descriptor: int = 0) -> Text:
    """Consume and return all unread text on a descriptor. The caller can return the unused part with `put_back`."""
    path = state.descriptors.get(descriptor, OUTSIDE)
    if path == ANYWHERE:
        _forget_matching(state, "/dev/fd/*", Fragment("the input", place, "output"))
    if not is_pipe(path) or path not in state.files:
        return unknown_text("the input", place)
    text = state.files[path].text
    state.files[path] = File(Text())
    return text


def put_back(state: State, text: Text, descriptor: int = 0) -> None:
    """Replace the unread text on a descriptor with `text`."""
    path = state.descriptors.get(descriptor, OUTSIDE)
    if is_pipe(path):
        state.files[path] = File(text)


def forget_input(state: State, place: Place, descriptor: int = 0) -> None:
    """Make the unread text on a descriptor unknown, because a command may have consumed any part of it."""
    if read_all(state, place, descriptor).exact != "":
        put_back(state, unknown_text("the input", place), descriptor)


def write(shell: Shell, text: Text, place: Place, descriptor: int = 1) -> None:
    """Write to a descriptor. Text that leaves the script, as to the terminal, is not kept."""
    state = shell.state
    path = state.descriptors.get(descriptor, OUTSIDE)
    if state.lost_track_at:
        text = unknown_text("the output", state.lost_track_at)
    if path == ANYWHERE:
        _forget_matching(state, "*", Fragment("the output", place, "output"))
    elif path in state.files:
        append(shell, path, text, place)


def append(shell: Shell, path: str, text: Text, place: Place) -> None:
    """Append text to a file or a pipe. If the file already exists on disk, its earlier content is unknown."""
    invalidate_readers(shell.state, path, place)
    old = shell.state.files.get(path)
    if old is None and os.path.exists(path):
        old = File(unknown_text(os.path.basename(path), place))
    if old is None:
        old = File(Text(), is_stale=shell.state.disk_changes >= DiskChanges.NEW_FILES)
    combined = old.text + text
    shell.spend_steps(len(combined.fragments) / 200, place)
    check_length(sum(len(fragment.text) for fragment in combined.fragments), place)
    shell.state.files[path] = File(combined, old.is_stale)


def invalidate_readers(state: State, path: str, place: Place) -> None:
    """Make the unread text unknown on every descriptor that is reading the file `path`, which is being changed."""
    for pipe in state.descriptors.values():
        if is_pipe(pipe) and pipe != path and pipe.endswith(path):
            state.files[pipe] = File(unknown_text(path, place))


def write_error(shell: Shell, place: Place) -> None:
    """Write an unknown message to standard error, which the script may have redirected into a value."""
    write(shell, unknown_text("an error message", place), place, descriptor=2)


def forget_file(state: State, name: Text, cause: Fragment) -> None:
    """Make the content of the file or folder `name` unknown, because a command may have changed or removed it."""
    path = resolve_path(state, name)
    if path in (NULL, OUTSIDE, ANYWHERE):
        return
    if path is not None:
        invalidate_readers(state, path, cause.place)
        state.files[path] = File(Text((cause,)), is_stale=True)
        _forget_matching(state, f"{glob.escape(path)}/*", cause)
        return

    # The name is partly unknown, so any file whose name has the same known ending may be meant.
    parts = ["*" if fragment.unknown else glob.escape(fragment.text) for fragment in name.fragments]
    pattern = "*" + os.path.basename("".join(parts)).rpartition("*")[2]
    for path, file in state.files.items():
        if not is_pipe(path) and fnmatch.fnmatchcase(path, pattern):
            state.files[path] = File(file.text, is_stale=True)


def _forget_matching(state: State, pattern: str, cause: Fragment) -> None:
    """Make the content of every written file unknown whose path matches the glob `pattern`."""
    for path in fnmatch.filter(state.files, pattern):
        state.files[path] = File(Text((cause,)), is_stale=True)


def capture_output(shell: Shell, action: Action, place: Place) -> Text:
    """Follow `action` in a subshell, and return what it prints."""
    pipe = shell.new_pipe()
    shell.state.files[pipe] = File(Text())

    def run() -> None:
        shell.state.descriptors[1] = pipe
        action()

    shell.subshell(run, place)
    return shell.state.files.pop(pipe).text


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
    for path, file in state.files.items():
        if not is_pipe(path):
            state.files[path] = File(file.text, is_stale=True)


@contextlib.contextmanager
def temporary_pipes(shell: Shell) -> Iterator[None]:
    """Remove the pipes that are made inside the block at its end, unless `exec` has kept one open."""
    older = set(shell.state.files)

    def close(state: State) -> None:
        for path in state.files.keys() - older - set(state.descriptors.values()):
            if is_pipe(path):
                del state.files[path]

    with shell.on_leaving(close):
        yield
