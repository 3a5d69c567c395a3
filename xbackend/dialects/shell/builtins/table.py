"""`BUILTINS`, the table of bash's builtins, and the models that are too small for a module of their own.

Each entry has a model, which computes the builtin's effect, and a fallback for when the model raises Unknown. The
fallback "forgets" whatever the builtin could have changed, which means that it marks those values as unknown.

Terms from the rest of the shell reader:

- `require_known_count` drops unquoted unset variables from a list of words, and raises Unknown if the number of words
  is unknown.
- `state.lost_track_at` is set where the script changes bash's rules in a way that is not modelled. Every later
  expansion is unknown.
- `fork_jump` records that the script may jump here, for example exit, while the reader also continues. `run_or_skip`
  follows an action that may not happen, and keeps only what both outcomes agree on.
"""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass

from xbackend.dialects.shell import store, streams, unreadable
from xbackend.dialects.shell.arithmetic import evaluate_arithmetic
from xbackend.dialects.shell.builtins import arguments, code, declarations, folders, options, output
from xbackend.dialects.shell.builtins.input import mapfile, read
from xbackend.dialects.shell.call import Call
from xbackend.dialects.shell.conditions import single_bracket
from xbackend.dialects.shell.shell import EXIT, RETURN, Shell
from xbackend.dialects.shell.state import UNKNOWN_STATUS, Status
from xbackend.dialects.shell.values import Unknown, require_known_count
from xbackend.job.findings import Place


def _forget_variables(shell: Shell, place: Place) -> None:
    """Make every variable and the pending standard input unknown."""
    store.forget_all(shell.state, place)
    streams.forget_input(shell.state, place)


def _forget_variables_and_functions(shell: Shell, place: Place) -> None:
    """Also record that any function may have been removed. A body of None means "not defined"."""
    _forget_variables(shell, place)
    for name, bodies in shell.state.functions.items():
        if None not in bodies:
            shell.state.functions[name] = (*bodies, None)


def _forget_everything(shell: Shell, place: Place) -> None:
    """Make every later expansion unknown."""
    shell.state.lost_track_at = place


def _forget_nothing(shell: Shell, place: Place) -> None:
    """Do nothing, for a builtin that changes only its output and its status."""


@dataclass(frozen=True)
class Builtin:
    """The model of a builtin, and its fallback."""

    #: Applies the builtin to the shell and returns its exit status. Raises Unknown for a case that it cannot compute.
    model: Callable[[Shell, Call], Status]
    #: The fallback. It need not handle the output and the exit status, which `run` makes unknown.
    otherwise: Callable[[Shell, Place], None] = _forget_everything

    def run(self, shell: Shell, call: Call) -> None:
        """Apply the model and store its exit status, or apply the fallback if the model raises Unknown."""
        try:
            status = self.model(shell, call)
        except Unknown:
            self.otherwise(shell, call.place)
            unreadable.print_unknown(shell, call.place)
            return
        if status != 0 and call.name not in ("false", "read"):
            streams.write_error(shell, call.place)
        shell.state.status = status


def _not_modelled(shell: Shell, call: Call) -> Status:
    raise Unknown


def _test(shell: Shell, call: Call) -> Status:
    """Model `test` and `[`. The status is 2 if `[` lacks its closing `]`."""
    words = [word for word in call.arguments if not word.expands_to_nothing]
    if call.name == "[":
        if not words or words[-1].require_exact() != "]":
            return 2
        words = words[:-1]
    return single_bracket(shell, words, call.place)


def _let(shell: Shell, call: Call) -> Status:
    """Evaluate each argument as arithmetic. The status is 1 if the last is 0."""
    result = None
    for word in require_known_count(call.arguments):
        if word.exact is None and "=" not in word.known_prefix:
            raise Unknown
        result = evaluate_arithmetic(shell, word, call.place).exact
    if result is None:
        return UNKNOWN_STATUS
    return 1 if result == "0" else 0


def _given_status(shell: Shell, call: Call) -> Status:
    """Return the status that `exit` or `return` is given, or else that of the last command."""
    words = [word for word in call.arguments if not word.expands_to_nothing]
    if not words:
        return UNKNOWN_STATUS if shell.context.in_trap else shell.state.status
    written = words[0].exact or ""
    if len(words) == 1 and re.fullmatch("-?[0-9]{1,9}", written):
        return int(written) % 256
    return UNKNOWN_STATUS


def _exit(shell: Shell, call: Call) -> Status:
    shell.jump(EXIT, _given_status(shell, call), call.place)
    return 0


def _return(shell: Shell, call: Call) -> Status:
    """Model `return`. Outside a function or a sourced file it is an error, and the script continues."""
    if shell.context.can_return:
        shell.jump(RETURN, _given_status(shell, call), call.place)
    return UNKNOWN_STATUS


def _leave_loop(shell: Shell, call: Call) -> Status:
    """Follow `break` or `continue`, out of as many loops as its argument says."""
    loops = shell.context.loops
    if not loops:
        return 0
    count = call.count_argument()
    if not count:
        raise Unknown

    level = max(loops - count + 1, 1)
    if level <= shell.context.loops_outside_subshell:
        shell.fork_jump(EXIT, UNKNOWN_STATUS, call.place)  # It ends some kinds of subshell, and does nothing in others.
        return UNKNOWN_STATUS
    shell.jump(f"{call.name} {level}", 0, call.place)
    return 0


def _alias(shell: Shell, call: Call) -> Status:
    """Remember the names of aliases, so that the reader knows when one would be expanded."""
    for word in require_known_count(call.arguments):
        if word.unknown_part and "=" not in word.known_prefix:
            raise Unknown
        shell.reading.aliases.add(word.known_prefix.partition("=")[0])
    unreadable.print_unknown(shell, call.place)
    return UNKNOWN_STATUS


def _kill(shell: Shell, call: Call) -> Status:
    """Follow `kill`. A signal to the script itself may run any of its traps, or end it."""
    if any(re.search(r"\$\$|BASHPID|^0$", str(word)) for word in call.arguments[-1:]):
        for signal in set(shell.state.traps) - {"EXIT", "ERR"}:
            shell.run_or_skip(functools.partial(shell.run_trap, signal, call.place), call.place)
        shell.fork_jump(EXIT, UNKNOWN_STATUS, call.place)
    unreadable.print_unknown(shell, call.place)
    return UNKNOWN_STATUS


def _only_reports(*except_with: str) -> Builtin:
    """Return a builtin that only has an unknown output and status, such as `type`.

    `except_with` lists the option letters with which it can do more, as `wait -p NAME` assigns a variable. A call with
    one of those is treated as unknown code.
    """

    def model(shell: Shell, call: Call) -> Status:
        letters = "".join(word.known_prefix for word in call.arguments if word.known_prefix.startswith("-"))
        if any(letter in letters for letter in except_with):
            raise Unknown
        unreadable.print_unknown(shell, call.place)
        return UNKNOWN_STATUS

    return Builtin(model, unreadable.run_unknown_code)


#: `builtin`, `command` and `exec` run another command, so they are followed where commands are looked up.
BUILTINS = {
    **dict.fromkeys((":", "true"), Builtin(lambda shell, call: 0)),
    "false": Builtin(lambda shell, call: 1),
    **dict.fromkeys(("[", "test"), Builtin(_test, _forget_nothing)),
    **dict.fromkeys(
        ("declare", "typeset", "local", "export", "readonly"), Builtin(declarations.declare, _forget_variables)
    ),
    "unset": Builtin(declarations.unset, _forget_variables_and_functions),
    "let": Builtin(_let, _forget_variables),
    "read": Builtin(read, _forget_variables),
    **dict.fromkeys(("mapfile", "readarray"), Builtin(mapfile, unreadable.run_unknown_code)),
    "echo": Builtin(output.echo),
    "printf": Builtin(output.printf, _forget_variables),
    "set": Builtin(options.set_options),
    "shopt": Builtin(options.shopt),
    "trap": Builtin(options.trap),
    "shift": Builtin(arguments.shift),
    "getopts": Builtin(arguments.getopts, _forget_variables),
    "cd": Builtin(folders.cd, folders.forget_folder),
    "pushd": Builtin(folders.pushd, folders.forget_folder),
    "popd": Builtin(folders.popd, folders.forget_folder),
    "pwd": Builtin(folders.pwd, _forget_nothing),
    "dirs": Builtin(_not_modelled, folders.forget_stack),
    "eval": Builtin(code.evaluate),
    **dict.fromkeys((".", "source"), Builtin(code.source, _forget_nothing)),
    "exit": Builtin(_exit),
    "return": Builtin(_return),
    **dict.fromkeys(("break", "continue"), Builtin(_leave_loop)),
    "alias": Builtin(_alias),
    "kill": Builtin(_kill),
    **dict.fromkeys(("bg", "bind", "caller", "complete", "compopt", "disown", "fg", "help"), _only_reports()),
    **dict.fromkeys(("history", "logout", "suspend", "times", "type", "ulimit", "umask", "unalias"), _only_reports()),
    "compgen": _only_reports("C", "F", "V", "W"),
    "hash": _only_reports("p"),
    "jobs": _only_reports("x"),
    "wait": _only_reports("p"),
    **dict.fromkeys(("enable", "fc"), Builtin(_not_modelled)),
}
