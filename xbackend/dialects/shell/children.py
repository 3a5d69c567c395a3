"""Simulates a child shell that the script starts, as in `bash other.sh` or `srun bash -c '...'`.

The words before the shell's name, such as `srun`, are called the wrapper. The child is read as a subshell that keeps
only the exported variables and functions.
"""

import os
import re
from dataclasses import dataclass, replace

from xbackend.dialects.shell import programs, recording, store, streams, unreadable
from xbackend.dialects.shell.builtins import code
from xbackend.dialects.shell.builtins.table import BUILTINS
from xbackend.dialects.shell.call import Call
from xbackend.dialects.shell.context import Context
from xbackend.dialects.shell.shell import Shell
from xbackend.dialects.shell.state import DEFAULT_OPTIONS, State
from xbackend.dialects.shell.values import SymbolicText, make_unknown_text
from xbackend.dialects.shell.variables import Attribute, Variable
from xbackend.job.findings import SourceLocation

#: These programs start their command with another environment.
_ISOLATING_WRAPPERS = ("docker", "podman", "ssh", "su", "sudo", "pdsh")
#: Long options of bash that have no effect on the values in a script.
_IGNORED_OPTIONS = ("--login", "--noediting", "--noprofile", "--norc")
#: Long options that are followed by a start-up file, which only an interactive shell reads.
_STARTUP_FILE_OPTIONS = ("--init-file", "--rcfile")


def read_child_shell(shell: Shell, call: Call) -> bool:
    """Simulate the shell that a command starts. Return False if it starts none."""
    shell_index = _find_shell(call)
    if shell_index is None:
        return False
    wrapper = call.words[:shell_index]
    shell_call = call.without_first(shell_index)

    def run() -> None:
        _inherit_variables(shell.state, wrapper, call.location)
        _reset_settings(shell)
        context = Context(
            script_name=shell_call.words[0],
            depth=shell.context.depth,
            in_subshell=True,
            in_substitution=shell.context.in_substitution,
            piped_into=shell.context.piped_into,
            wrapper=(*shell.context.wrapper, *wrapper),
        )
        with shell.using_context(context):
            _run_child(shell, shell_call)

    if not wrapper and os.path.basename(shell_call.name) == "bash":
        shell.run_in_subshell(run, call.location)
    else:
        # A wrapper may run the shell any number of times, and `sh` may be another shell than bash.
        shell.run_or_skip(lambda: shell.run_in_subshell(run, call.location), call.location)
        unreadable.mark_result_unknown(shell, call.location)
    return True


def _find_shell(call: Call) -> int | None:
    """Return the index of the word `bash` or `sh` that starts a shell, or None. `which bash` starts none."""
    names = [os.path.basename(str(word)) for word in call.words]
    if programs.is_utility(names[0]):
        return None

    for index, name in enumerate(names):
        is_last_argument = 0 < index == len(names) - 1
        if name in ("bash", "sh") and not is_last_argument:
            return index
    return None


def _inherit_variables(state: State, wrapper: list[SymbolicText], location: SourceLocation) -> None:
    """Reduce the variables to the exported ones, plus those that the wrapper sets, as `env NAME=value` does."""
    exported = recording.collect_exported_variables(state)
    exported.pop("IFS", None)  # A new shell ignores an inherited IFS.
    if "HOME" in state.collect_visible_variables():  # The script assigned HOME, which may already have been exported.
        exported.setdefault("HOME", make_unknown_text("$HOME", location))
    state.scopes = [{name: _make_exported_scalar(text) for name, text in exported.items()}]

    if _changes_environment(wrapper):
        store.mark_all_unknown(state, location)
    for word in wrapper:
        assignment = re.match(r"(\w+)=", word.known_prefix)
        if assignment:
            value = word.drop_prefix(assignment.end()).as_one_word()
            state.scopes[0][assignment[1]] = _make_exported_scalar(value)


def _make_exported_scalar(value: SymbolicText) -> Variable:
    return Variable(elements={0: value}, attributes=Attribute.EXPORTED)


def _changes_environment(wrapper: list[SymbolicText]) -> bool:
    """Whether the wrapper may start the shell without the exported variables, as `ssh` and `env -i` do."""
    names = [os.path.basename(str(word)) for word in wrapper]
    if any(name in _ISOLATING_WRAPPERS for name in names):
        return True
    if "env" not in names:
        return False
    return any(str(word).startswith("-") for word in wrapper[names.index("env") :])


def _reset_settings(shell: Shell) -> None:
    """Give the state a new shell's options and traps, and only the exported functions."""
    state = shell.state
    exported_functions = shell.analysis.exported_functions
    state.functions = {name: bodies for name, bodies in state.functions.items() if name in exported_functions}
    state.options = dict(DEFAULT_OPTIONS)
    state.folder_stack = ()
    state.getopts_offset = 0
    state.status = 0
    state.traps = {}


@dataclass(frozen=True)
class _CommandLine:
    """The parsed arguments of `bash`."""

    #: The letters of the short options, such as `e` and `c` for `-e -c`.
    option_letters: frozenset[str]
    #: Calls of `set` or `shopt` that have the same effect as the options, such as `set -o pipefail` for `-o pipefail`.
    set_calls: list[Call]
    operands: list[SymbolicText]


def _run_child(shell: Shell, call: Call) -> None:
    """Simulate the code that `bash` is given: after `-c`, on its standard input, or in a file."""
    command_line = _parse_command_line(call)
    for set_call in command_line.set_calls:
        BUILTINS[set_call.name].run(shell, set_call)

    operands = command_line.operands
    if "c" in command_line.option_letters and operands:
        script_name = operands[1] if len(operands) > 1 else call.words[0]
        shell.state.arguments = tuple(operands[2:])
        with shell.using_context(replace(shell.context, script_name=script_name)):
            code.run_text_as_file(shell, operands[0], call.location)
    elif "s" in command_line.option_letters or not operands:
        shell.state.arguments = tuple(operands)
        code.run_text_as_file(shell, streams.read_all(shell.state, call.location), call.location)
    else:
        shell.state.arguments = tuple(operands[1:])
        with shell.using_context(replace(shell.context, script_name=operands[0])):
            if not code.run_file(shell, operands[0], call.location):
                unreadable.run_unknown_code(shell, call.location)


def _parse_command_line(call: Call) -> _CommandLine:
    """Separate the leading options of `bash` from its operands."""
    words = [word for word in call.arguments if not word.expands_to_nothing]
    letters: set[str] = set()
    set_calls = []
    while words and words[0].known_prefix.startswith(("-", "+")):
        option = str(words.pop(0))
        if option == "--":
            break
        if option in _IGNORED_OPTIONS:
            continue
        if option in _STARTUP_FILE_OPTIONS:
            del words[:1]
            continue

        if option in ("-O", "+O") and words:
            set_words = [*_make_words(call, "shopt", "-s" if option == "-O" else "-u"), words.pop(0)]
        elif option.startswith("--"):
            # `--verbose` is `set -o verbose`. For a name that `set` does not model, later values become unknown.
            set_words = _make_words(call, "set", "-o", option.removeprefix("--"))
        else:
            letters.update(option.removeprefix("-"))
            # `set` accepts the same letters, except for those that say how bash is started.
            set_words = _make_words(call, "set", re.sub("[cils]", "", option))
            if "o" in option and words:
                set_words.append(words.pop(0))
        set_calls.append(Call(set_words, call.location))
    return _CommandLine(frozenset(letters), set_calls, operands=words)


def _make_words(call: Call, *texts: str) -> list[SymbolicText]:
    """Return `texts` as fully known words, at the location of `call`."""
    return [SymbolicText.known(text, call.location) for text in texts]
