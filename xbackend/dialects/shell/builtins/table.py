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
from xbackend.dialects.shell.builtins.input import mapfile, read
from xbackend.dialects.shell.call import Call
from xbackend.dialects.shell.shell import Shell
from xbackend.dialects.shell.state import UNKNOWN_STATUS, Status
from xbackend.dialects.shell.values import Unknown, require_known_count
from xbackend.job.findings import Place


def _mark_variables_unknown(shell: Shell, place: Place) -> None:
    """Make every variable and the pending standard input unknown."""
    store.forget_all(shell.state, place)
    streams.forget_input(shell.state, place)


def _mark_definitions_unknown(shell: Shell, place: Place) -> None:
    """Make every variable unknown, and add None, which means undefined, to each function's possible bodies."""
    _mark_variables_unknown(shell, place)
    for name, bodies in shell.state.functions.items():
        if None not in bodies:
            shell.state.functions[name] = (*bodies, None)


def _mark_everything_unknown(shell: Shell, place: Place) -> None:
    """Make every later expansion unknown."""
    shell.state.lost_track_at = place


def _keep_state(shell: Shell, place: Place) -> None:
    """Do nothing, for a builtin that changes only its output and its status."""


@dataclass(frozen=True)
class Builtin:
    """The model of a builtin, and its fallback."""

    #: Applies the builtin to the shell and returns its exit status. Raises Unknown for a case that it cannot compute.
    model: Callable[[Shell, Call], Status]
    #: Marks whatever the builtin could have changed as unknown. `run` does so for the output and the exit status.
    fallback: Callable[[Shell, Place], None] = _mark_everything_unknown

    def run(self, shell: Shell, call: Call) -> None:
        """Apply the model and store its exit status, or apply the fallback if the model raises Unknown."""
        try:
            status = self.model(shell, call)
        except Unknown:
            self.fallback(shell, call.place)
            unreadable.print_unknown(shell, call.place)
            return
        if status != 0 and call.name not in ("false", "read"):
            streams.write_error(shell, call.place)
        shell.state.status = status


def _raise_unsupported(shell: Shell, call: Call) -> Status:
    raise Unknown


def _simulate_let(shell: Shell, call: Call) -> Status:
    """Evaluate each argument as arithmetic. The status is 1 if the last is 0."""
    result = None
    for word in require_known_count(call.arguments):
        if word.exact is None and "=" not in word.known_prefix:
            raise Unknown
        result = evaluate_arithmetic(shell, word, call.place).exact
    if result is None:
        return UNKNOWN_STATUS
    return 1 if result == "0" else 0


def _simulate_alias(shell: Shell, call: Call) -> Status:
    """Remember the names of aliases, so that the reader knows when one would be expanded."""
    for word in require_known_count(call.arguments):
        if word.unknown_part and "=" not in word.known_prefix:
            raise Unknown
        shell.reading.aliases.add(word.known_prefix.partition("=")[0])
    unreadable.print_unknown(shell, call.place)
    return UNKNOWN_STATUS


def _make_query_builtin(*modifying_options: str) -> Builtin:
    """Return a builtin that only has an unknown output and status, such as `type`.

    `modifying_options` lists the option letters with which it can do more, as `wait -p NAME` assigns a variable. A
    call with one of those is treated as unknown code.
    """

    def model(shell: Shell, call: Call) -> Status:
        letters = "".join(word.known_prefix for word in call.arguments if word.known_prefix.startswith("-"))
        if any(letter in letters for letter in modifying_options):
            raise Unknown
        unreadable.print_unknown(shell, call.place)
        return UNKNOWN_STATUS

    return Builtin(model, unreadable.run_unknown_code)


#: Every builtin of bash, except `builtin`, `command` and `exec`. Those run another command, so `commands` handles them.
BUILTINS = {
    **dict.fromkeys((":", "true"), Builtin(lambda shell, call: 0)),
    "false": Builtin(lambda shell, call: 1),
    **dict.fromkeys(("[", "test"), Builtin(bracket.simulate_test, _keep_state)),
    **dict.fromkeys(
        ("declare", "typeset", "local", "export", "readonly"), Builtin(declarations.declare, _mark_variables_unknown)
    ),
    "unset": Builtin(unset.unset, _mark_definitions_unknown),
    "let": Builtin(_simulate_let, _mark_variables_unknown),
    "read": Builtin(read, _mark_variables_unknown),
    **dict.fromkeys(("mapfile", "readarray"), Builtin(mapfile, unreadable.run_unknown_code)),
    "echo": Builtin(output.echo),
    "printf": Builtin(output.printf, _mark_variables_unknown),
    "set": Builtin(options.set_options),
    "shopt": Builtin(options.shopt),
    "trap": Builtin(options.trap),
    "shift": Builtin(arguments.shift),
    "getopts": Builtin(arguments.getopts, _mark_variables_unknown),
    "cd": Builtin(folders.cd, folders.forget_folder),
    "pushd": Builtin(folders.pushd, folders.forget_folder),
    "popd": Builtin(folders.popd, folders.forget_folder),
    "pwd": Builtin(folders.pwd, _keep_state),
    "dirs": Builtin(_raise_unsupported, folders.forget_stack),
    "eval": Builtin(code.evaluate),
    **dict.fromkeys((".", "source"), Builtin(code.source, _keep_state)),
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
