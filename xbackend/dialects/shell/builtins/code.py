"""`eval` and `source`."""

import os
from dataclasses import replace
from pathlib import Path

from xbackend.dialects.shell import streams, unread
from xbackend.dialects.shell.call import Call
from xbackend.dialects.shell.shell import RETURN, Shell
from xbackend.dialects.shell.source import read_source
from xbackend.dialects.shell.state import State, Status
from xbackend.dialects.shell.values import Text, Unknown, joined, unknown_text
from xbackend.job.findings import Finding, Place


def evaluate(shell: Shell, call: Call) -> Status:
    words = call.arguments
    if words and words[0].exact == "--":
        words = words[1:]
    spaced = []
    for before, word in zip([Text(), *words], words, strict=False):
        # In place of a flag's value, a variable that is not set stays a word, so that it can be reported.
        spaced.append(word.as_one_word() if before.known_start.startswith("--") else word)
    code = joined(spaced, " ", call.place)
    if unread.is_setup_code(code):
        unread.set_up_machine(shell, call.place)
    else:
        run_text(shell, code, call.place)
    return shell.state.status


def run_text(shell: Shell, code: Text, place: Place) -> None:
    """Follows code that may have unknown parts. Each is read as a part of a word, but may hold commands too."""
    shell.run_code(shell.reading.as_code(code), code.pieces[0].place if code.pieces else place)
    if any(piece.unknown and not (piece.is_empty or piece.is_inert) for piece in code.pieces):
        unread.run_unknown_code(shell, place)


def run_text_as_file(shell: Shell, code: Text, place: Place) -> None:
    """Follow code that bash takes for a file of its own, though its lines stand in the script that wrote it."""
    if "BASH_SOURCE" in code.known_part:
        writer = code.pieces[0].place.file
        shell.state.source_names = {**shell.state.source_names, writer: unknown_text("$BASH_SOURCE", place)}
    run_text(shell, code, place)


def source(shell: Shell, call: Call) -> Status:
    words = call.arguments
    if words and words[0].exact == "--":
        words = words[1:]
    if not words:
        raise Unknown
    arguments = tuple(word for word in words[1:] if not word.vanishes)
    outer_arguments = shell.state.arguments

    def restore(state: State) -> None:
        if arguments and state.arguments is arguments:
            state.arguments = outer_arguments
        elif arguments:  # The file has changed them, and bash then keeps them or not.
            state.arguments = (unread.unknown_arguments(call.place),)

    if arguments:
        shell.state.arguments = arguments
    with shell.afterwards(restore), shell.within(replace(shell.context, can_return=True)):
        shell.up_to(RETURN, lambda: _source_file(shell, words[0], call.place), call.place)
    return shell.state.status


def _source_file(shell: Shell, name: Text, place: Place) -> None:
    is_written = streams.path_of(shell.state, name) in shell.state.files
    path = find_script(shell, name)
    if not is_written and unread.is_setup_file(name) and not (path and unread.is_own_file(str(path))):
        unread.set_up_machine(shell, place)
    elif not run_file(shell, name, place):
        shell.reading.script.is_incomplete = True
        unread.run_missing_file(shell, place)


def run_file(shell: Shell, name: Text, place: Place) -> bool:
    """False if the file is not here."""
    if streams.path_of(shell.state, name) in shell.state.files:
        run_text_as_file(shell, streams.content(shell.state, name, place), place)
        return True
    path = find_script(shell, name)
    if path is None:
        shell.reading.script.findings.append(Finding("note", f"{name} is not here, so what it sets is unknown", place))
        return False
    is_where_named = path == Path(shell.state.folder.path, os.path.expanduser(name.known_part))
    source_name = name if is_where_named else Text.of(os.path.relpath(path, shell.state.folder.path), place)
    shell.state.source_names = {**shell.state.source_names, str(path): source_name}
    shell.run_code(read_source(path, shell.reading.encoding, is_script=True), Place(str(path), 1))
    return True


def find_script(shell: Shell, name: Text) -> Path | None:
    """From the working folder, as bash would. Failing that, from the folder of the script that is being read."""
    if streams.path_of(shell.state, name) is None:
        return None
    relative = os.path.expanduser(name.known_part)
    folders = (Path(shell.state.folder.path), shell.reading.path.parent)
    return next((folder / relative for folder in folders if os.path.isfile(folder / relative)), None)
