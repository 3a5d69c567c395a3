"""Records the programs that a script would run, each with its environment, working folder and written files."""

import os

from xbackend.dialects.shell import streams
from xbackend.dialects.shell.call import Call
from xbackend.dialects.shell.script import Command
from xbackend.dialects.shell.shell import Shell
from xbackend.dialects.shell.state import State
from xbackend.dialects.shell.values import SymbolicText, make_unknown_text
from xbackend.dialects.shell.variables import Attribute, Variable
from xbackend.job.findings import Finding


def runs_python(call: Call) -> bool:
    """Whether the arguments name a Python file or module."""
    return any(str(word).endswith(".py") or word.known_value == "-m" for word in call.arguments)


def collect_exported_variables(state: State) -> dict[str, SymbolicText]:
    """Return the environment that a program would get."""
    visible: dict[str, Variable] = {}
    for scope in state.scopes:
        # A local variable that is not set does not hide an exported one.
        visible |= {name: variable for name, variable in scope.items() if variable.words}

    exported = {}
    for name, variable in visible.items():
        if not variable.has(Attribute.EXPORTED) or variable.kind != "scalar":
            continue
        if state.all_unknown_since:
            exported[name] = make_unknown_text(f"${name}", state.all_unknown_since)
        else:
            exported[name] = variable.words[0].as_one_word()
    return exported


def record_command(shell: Shell, call: Call) -> None:
    """Add a program to the script's commands. Inside `$(...)`, only a Python program counts."""
    if shell.context.in_substitution and not runs_python(call):
        return
    state = shell.state
    script = shell.analysis.script
    shell.charge_budget(state.size / 50 + len(state.virtual_files) / 2, call.location)
    keeps_status = state.is_option_on("pipefail") or shell.analysis.mentions_pipe_status
    command = Command(
        words=[*shell.context.wrapper, *call.words],
        location=call.location,
        exported=collect_exported_variables(state),
        folder=state.folder.path,
        status_hidden_by=None if keeps_status else shell.context.piped_into,
        written_files=_collect_written_files(state),
    )
    script.commands.append(command)
    if runs_python(call) and state.folder.certainty == "unknown":
        message = f"the folder of this launch is known only when it runs. Its paths are taken from `{command.folder}`"
        script.findings.append(Finding("warning", message, call.location, "give the paths in full"))


def _collect_written_files(state: State) -> dict[str, SymbolicText]:
    """Return the text of each written file under its absolute path, its relative path and its path from `~`."""
    written_files: dict[str, SymbolicText] = {}
    for path, file in state.virtual_files.items():
        if streams.is_pipe(path):
            continue
        relative_path = os.path.relpath(path, state.absolute_path(""))
        path_from_home = os.path.join("~", os.path.relpath(path, os.path.expanduser("~")))
        for name in (path, relative_path, path_from_home):
            written_files[name] = file.text
    return written_files
