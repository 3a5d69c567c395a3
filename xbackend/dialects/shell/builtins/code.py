"""Simulates `eval` and `source`, and the functions that child shells share with them to simulate code and files."""

import itertools
import os
from dataclasses import replace
from pathlib import Path

from xbackend.dialects.shell import streams, unreadable
from xbackend.dialects.shell.call import Call
from xbackend.dialects.shell.shell import RETURN, Shell
from xbackend.dialects.shell.source import read_source
from xbackend.dialects.shell.state import State, Status
from xbackend.dialects.shell.values import CannotEvaluate, SymbolicText, join_words, make_unknown_text
from xbackend.job.findings import Finding, SourceLocation


def simulate_eval(shell: Shell, call: Call) -> Status:
    """Simulate `eval`, which joins its arguments and runs them as code."""
    words = call.arguments
    if words and words[0].known_value == "--":
        words = words[1:]
    code_words = []
    for before, word in itertools.pairwise([SymbolicText(), *words]):
        # After a flag, as in `--lr $LR`, an unset variable is kept as a word, so that it can be reported.
        code_words.append(word.as_one_word() if before.known_prefix.startswith("--") else word)

    code = join_words(code_words, " ", call.location)
    if unreadable.is_setup_code(code):
        unreadable.run_setup_code(shell, call.location)
    else:
        run_text(shell, code, call.location)
    return shell.state.status


def run_text(shell: Shell, code: SymbolicText, location: SourceLocation) -> None:
    """Simulate code that may contain unknown parts, such as `python train.py $(cat flags)` after expansion.

    Each unknown part is parsed as a piece of a word. Unless it is plain data, it could also contain whole commands, so
    everything that such commands could change becomes unknown afterwards.
    """
    shell.run_code(shell.analysis.embed_unknowns(code), code.fragments[0].location if code.fragments else location)
    if any(
        fragment.unknown_reason and not (fragment.is_unset or fragment.cannot_be_code) for fragment in code.fragments
    ):
        unreadable.run_unknown_code(shell, location)


def run_text_as_file(shell: Shell, code: SymbolicText, location: SourceLocation) -> None:
    """Simulate code that bash treats as a separate file, such as a generated script or the argument of `bash -c`.

    The code's lines are located in the script that generated it, so `$BASH_SOURCE` is made unknown if the code uses it.
    """
    if "BASH_SOURCE" in code.known_part:
        generating_file = code.fragments[0].location.file
        shell.state.source_names = {
            **shell.state.source_names,
            generating_file: make_unknown_text("$BASH_SOURCE", location),
        }
    run_text(shell, code, location)


def simulate_source(shell: Shell, call: Call) -> Status:
    """Simulate a file in this shell. Further arguments are its positional parameters while it runs."""
    words = call.arguments
    if words and words[0].known_value == "--":
        words = words[1:]
    if not words:
        raise CannotEvaluate
    arguments = tuple(word for word in words[1:] if not word.expands_to_nothing)
    outer_arguments = shell.state.arguments

    def restore(state: State) -> None:
        if arguments and state.arguments is arguments:
            state.arguments = outer_arguments
        elif arguments:  # The file has changed the parameters, and bash restores them only in some cases.
            state.arguments = (unreadable.make_unknown_arguments(call.location),)

    if arguments:
        shell.state.arguments = arguments
    with shell.cleanup_on_every_path(restore), shell.using_context(replace(shell.context, can_return=True)):
        shell.run_to_target(RETURN, lambda: _source_file(shell, words[0], call.location), call.location)
    return shell.state.status


def _source_file(shell: Shell, name: SymbolicText, location: SourceLocation) -> None:
    """Simulate a sourced file, or apply the effects that it may have if it cannot be read.

    An environment set-up file such as `venv/bin/activate` is not read, unless the script wrote it or it belongs to the
    job. A missing file makes all variables unknown.
    """
    is_written = streams.resolve_path(shell.state, name) in shell.state.virtual_files
    path = find_script(shell, name)
    belongs_to_job = is_written or (path is not None and unreadable.is_project_setup_file(str(path)))
    if unreadable.is_setup_file(name) and not belongs_to_job:
        unreadable.run_setup_code(shell, location)
    elif not run_file(shell, name, location):
        shell.analysis.script.has_missing_source = True
        unreadable.run_missing_file(shell, location)


def run_file(shell: Shell, name: SymbolicText, location: SourceLocation) -> bool:
    """Simulate a file that the script wrote or that is on disk. If it is missing, add a note and return False."""
    if streams.resolve_path(shell.state, name) in shell.state.virtual_files:
        run_text_as_file(shell, streams.read_file(shell.state, name, location), location)
        return True
    path = find_script(shell, name)
    if path is None:
        message = f"{name} was not found, so the variables that it sets are unknown"
        shell.analysis.script.findings.append(Finding("note", message, location))
        return False

    found_in_working_folder = path == Path(shell.state.folder.path, os.path.expanduser(name.known_part))
    source_name = (
        name
        if found_in_working_folder
        else SymbolicText.known(os.path.relpath(path, shell.state.folder.path), location)
    )
    shell.state.source_names = {**shell.state.source_names, str(path): source_name}
    shell.run_code(read_source(path, shell.analysis.encoding, is_script=True), SourceLocation(str(path), 1))
    return True


def find_script(shell: Shell, name: SymbolicText) -> Path | None:
    """Return the path of the file `name`, or None if the name is unknown or the file is missing.

    The script's working folder is searched first, and then the folder that contains the script.
    """
    if streams.resolve_path(shell.state, name) is None:
        return None

    relative_path = os.path.expanduser(name.known_part)
    for folder in (Path(shell.state.folder.path), shell.analysis.path.parent):
        if os.path.isfile(folder / relative_path):
            return folder / relative_path
    return None
