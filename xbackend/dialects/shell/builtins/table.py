"""`BUILTINS`, which maps each builtin of bash to its model, and to a fallback for calls that the model rejects."""

from collections.abc import Callable
from dataclasses import dataclass

from xbackend.dialects.shell import store, streams, unreadable
from xbackend.dialects.shell.arithmetic import evaluate_arithmetic
from xbackend.dialects.shell.builtins import (
    arguments,
    bracket,
    code,
    declarations,
    folders,
    jumps,
    options,
    output,
    unset,
)
from xbackend.dialects.shell.builtins.input import simulate_mapfile, simulate_read
from xbackend.dialects.shell.call import Call
from xbackend.dialects.shell.shell import Shell
from xbackend.dialects.shell.state import UNKNOWN_STATUS, Status
from xbackend.dialects.shell.values import CannotEvaluate, require_known_word_count
from xbackend.job.findings import SourceLocation


def _mark_variables_unknown(shell: Shell, location: SourceLocation) -> None:
    """Make every variable and the pending standard input unknown."""
    store.mark_all_unknown(shell.state, location)
    streams.mark_input_unknown(shell.state, location)


def _mark_definitions_unknown(shell: Shell, location: SourceLocation) -> None:
    """Make every variable unknown, and add None, which means undefined, to each function's possible bodies."""
    _mark_variables_unknown(shell, location)
    for name, bodies in shell.state.functions.items():
        if None not in bodies:
            shell.state.functions[name] = (*bodies, None)


def _mark_everything_unknown(shell: Shell, location: SourceLocation) -> None:
    """Make every later expansion unknown."""
    shell.state.all_unknown_since = location


def _keep_state(shell: Shell, location: SourceLocation) -> None:
    """Do nothing, for a builtin that changes only its output and its status."""


@dataclass(frozen=True)
class Builtin:
    """The model of a builtin, and its fallback."""

    #: Applies the builtin to the shell and returns its exit status. Raises CannotEvaluate for a case that it cannot
    #: compute.
    model: Callable[[Shell, Call], Status]
    #: Marks whatever the builtin could have changed as unknown. `run` does so for the output and the exit status.
    fallback: Callable[[Shell, SourceLocation], None] = _mark_everything_unknown

    def run(self, shell: Shell, call: Call) -> None:
        """Apply the model and store its exit status, or apply the fallback if the model raises CannotEvaluate."""
        try:
            status = self.model(shell, call)
        except CannotEvaluate:
            self.fallback(shell, call.location)
            unreadable.mark_result_unknown(shell, call.location)
            return
        # A builtin that fails usually prints a message, which the script may capture with `2>&1`.
        if status != 0 and call.name not in ("false", "read"):
            streams.write_error(shell, call.location)
        shell.state.status = status


def _raise_unsupported(shell: Shell, call: Call) -> Status:
    raise CannotEvaluate


def _simulate_let(shell: Shell, call: Call) -> Status:
    """Evaluate each argument as arithmetic. The status is 1 if the last is 0."""
    result = None
    for word in require_known_word_count(call.arguments):
        if word.known_value is None and "=" not in word.known_prefix:
            raise CannotEvaluate
        result = evaluate_arithmetic(shell, word, call.location).known_value
    if result is None:
        return UNKNOWN_STATUS
    return 1 if result == "0" else 0


def _simulate_alias(shell: Shell, call: Call) -> Status:
    """Remember the names of aliases, so that the reader knows when one would be expanded."""
    for word in require_known_word_count(call.arguments):
        if word.unknown_part and "=" not in word.known_prefix:
            raise CannotEvaluate
        shell.analysis.aliases.add(word.known_prefix.partition("=")[0])
    unreadable.mark_result_unknown(shell, call.location)
    return UNKNOWN_STATUS


def _make_query_builtin(*modifying_options: str) -> Builtin:
    """Return a builtin that only has an unknown output and status, such as `type`.

    `modifying_options` lists the option letters with which it can do more, as `wait -p NAME` assigns a variable. A
    call with one of those is treated as unknown code.
    """

    def model(shell: Shell, call: Call) -> Status:
        letters = "".join(word.known_prefix for word in call.arguments if word.known_prefix.startswith("-"))
        if any(letter in letters for letter in modifying_options):
            raise CannotEvaluate
        unreadable.mark_result_unknown(shell, call.location)
        return UNKNOWN_STATUS

    return Builtin(model, unreadable.run_unknown_code)


#: Every builtin of bash, except `builtin`, `command` and `exec`. Those run another command, so `commands` handles them.
BUILTINS = {
    **dict.fromkeys((":", "true"), Builtin(lambda shell, call: 0)),
    "false": Builtin(lambda shell, call: 1),
    **dict.fromkeys(("[", "test"), Builtin(bracket.simulate_test, _keep_state)),
    **dict.fromkeys(
        ("declare", "typeset", "local", "export", "readonly"),
        Builtin(declarations.simulate_declare, _mark_variables_unknown),
    ),
    "unset": Builtin(unset.simulate_unset, _mark_definitions_unknown),
    "let": Builtin(_simulate_let, _mark_variables_unknown),
    "read": Builtin(simulate_read, _mark_variables_unknown),
    **dict.fromkeys(("mapfile", "readarray"), Builtin(simulate_mapfile, unreadable.run_unknown_code)),
    "echo": Builtin(output.simulate_echo),
    "printf": Builtin(output.simulate_printf, _mark_variables_unknown),
    "set": Builtin(options.simulate_set),
    "shopt": Builtin(options.simulate_shopt),
    "trap": Builtin(options.simulate_trap),
    "shift": Builtin(arguments.simulate_shift),
    "getopts": Builtin(arguments.simulate_getopts, _mark_variables_unknown),
    "cd": Builtin(folders.simulate_cd, folders.mark_folder_unknown),
    "pushd": Builtin(folders.simulate_pushd, folders.mark_folder_unknown),
    "popd": Builtin(folders.simulate_popd, folders.mark_folder_unknown),
    "pwd": Builtin(folders.simulate_pwd, _keep_state),
    "dirs": Builtin(_raise_unsupported, folders.mark_stack_unknown),
    "eval": Builtin(code.simulate_eval),
    **dict.fromkeys((".", "source"), Builtin(code.simulate_source, _keep_state)),
    "exit": Builtin(jumps.simulate_exit),
    "return": Builtin(jumps.simulate_return),
    **dict.fromkeys(("break", "continue"), Builtin(jumps.simulate_break_or_continue)),
    "alias": Builtin(_simulate_alias),
    "kill": Builtin(jumps.simulate_kill),
    **dict.fromkeys(("bg", "bind", "caller", "complete", "compopt", "disown", "fg", "help"), _make_query_builtin()),
    **dict.fromkeys(
        ("history", "logout", "suspend", "times", "type", "ulimit", "umask", "unalias"), _make_query_builtin()
    ),
    "compgen": _make_query_builtin("C", "F", "V", "W"),
    "hash": _make_query_builtin("p"),
    "jobs": _make_query_builtin("x"),
    "wait": _make_query_builtin("p"),
    **dict.fromkeys(("enable", "fc"), Builtin(_raise_unsupported)),
}
