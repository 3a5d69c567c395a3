"""`eval` and `source`."""

import os
from dataclasses import replace
from pathlib import Path

from xbackend.dialects.shell import streams, unreadable
from xbackend.dialects.shell.call import Call
from xbackend.dialects.shell.shell import RETURN, Shell
from xbackend.dialects.shell.source import read_source
from xbackend.dialects.shell.state import State, Status
from xbackend.dialects.shell.values import Text, Unknown, join_words, unknown_text
from xbackend.job.findings import Finding, Place


def evaluate(shell: Shell, call: Call) -> Status:
    """Follow `eval`, which joins its arguments and runs them as code."""
    words = call.arguments
    if words and words[0].exact == "--":
        words = words[1:]
    spaced = []
    for before, word in zip([Text(), *words], words, strict=False):
        # In place of a flag's value, a variable that is not set stays a word, so that it can be reported.
        spaced.append(word.as_one_word() if before.known_start.startswith("--") else word)

    code = join_words(spaced, " ", call.place)
    if unreadable.is_setup_code(code):
        unreadable.set_up_machine(shell, call.place)
    else:
        run_text(shell, code, call.place)
    return shell.state.status


def run_text(shell: Shell, code: Text, place: Place) -> None:
    """Follow code that may have unknown parts. Each is read as a part of a word, but may hold commands too."""
    shell.run_code(shell.reading.as_code(code), code.fragments[0].place if code.fragments else place)
    if any(fragment.unknown and not (fragment.is_unset or fragment.is_inert) for fragment in code.fragments):
        unreadable.run_unknown_code(shell, place)


def run_text_as_file(shell: Shell, code: Text, place: Place) -> None:
    """Follow code that bash takes for a file of its own, though its lines stand in the script that wrote it."""
    if "BASH_SOURCE" in code.known_part:
        writer = code.fragments[0].place.file
        shell.state.source_names = {**shell.state.source_names, writer: unknown_text("$BASH_SOURCE", place)}
    run_text(shell, code, place)


def source(shell: Shell, call: Call) -> Status:
    """Follow a file in this shell. Further arguments are its positional parameters while it runs."""
    words = call.arguments
    if words and words[0].exact == "--":
        words = words[1:]
    if not words:
        raise Unknown
    arguments = tuple(word for word in words[1:] if not word.expands_to_nothing)
    outer_arguments = shell.state.arguments

    def restore(state: State) -> None:
        if arguments and state.arguments is arguments:
            state.arguments = outer_arguments
        elif arguments:  # The file has changed them, and bash then keeps them or not.
            state.arguments = (unreadable.unknown_arguments(call.place),)

    if arguments:
        shell.state.arguments = arguments
    with shell.on_leaving(restore), shell.using_context(replace(shell.context, can_return=True)):
        shell.run_to_target(RETURN, lambda: _source_file(shell, words[0], call.place), call.place)
    return shell.state.status


def _source_file(shell: Shell, name: Text, place: Place) -> None:
    """Follow a sourced file, unless its name shows that it only sets up the machine."""
    is_written = streams.resolve_path(shell.state, name) in shell.state.files
    path = find_script(shell, name)
    if not is_written and unreadable.is_setup_file(name) and not (path and unreadable.is_own_file(str(path))):
        unreadable.set_up_machine(shell, place)
    elif not run_file(shell, name, place):
        shell.reading.script.has_missing_source = True
        unreadable.run_missing_file(shell, place)


def run_file(shell: Shell, name: Text, place: Place) -> bool:
    """Follow a file that the script wrote or that is on disk. Return False if the file is not here."""
    if streams.resolve_path(shell.state, name) in shell.state.files:
        run_text_as_file(shell, streams.read_file(shell.state, name, place), place)
        return True
    path = find_script(shell, name)
    if path is None:
        shell.reading.script.findings.append(Finding("note", f"{name} is not here, so what it sets is unknown", place))
        return False

    is_where_named = path == Path(shell.state.folder.path, os.path.expanduser(name.known_part))
    source_name = name if is_where_named else Text.known(os.path.relpath(path, shell.state.folder.path), place)
    shell.state.source_names = {**shell.state.source_names, str(path): source_name}
    shell.run_code(read_source(path, shell.reading.encoding, is_script=True), Place(str(path), 1))
    return True


def find_script(shell: Shell, name: Text) -> Path | None:
    """Look for a file from the working folder, as bash would, and then beside the script that is being read."""
    if streams.resolve_path(shell.state, name) is None:
        return None

    relative_path = os.path.expanduser(name.known_part)
    for folder in (Path(shell.state.folder.path), shell.reading.path.parent):
        if os.path.isfile(folder / relative_path):
            return folder / relative_path
    return None
