"""Simulates `exit`, `return`, `break`, `continue` and `kill`, the builtins that transfer control.

`shell.jump` normally does not return: it raises an exception that ends the current execution path.
"""

import functools
import re

from xbackend.dialects.shell import unreadable
from xbackend.dialects.shell.call import Call
from xbackend.dialects.shell.shell import EXIT, RETURN, JumpTarget, Shell
from xbackend.dialects.shell.state import UNKNOWN_STATUS, Status
from xbackend.dialects.shell.values import CannotEvaluate

#: Matches a target of `kill` that includes the script itself: `$$`, `$BASHPID`, or `0` for its process group.
_OWN_PROCESS = re.compile(r"\$\$|BASHPID|^0$")


def simulate_exit(shell: Shell, call: Call) -> Status:
    shell.jump(EXIT, _parse_status(shell, call), call.location)
    return 0  # This is reached only if the reader has been told to ignore exits.


def simulate_return(shell: Shell, call: Call) -> Status:
    """Simulate `return`. Outside a function or a sourced file it is an error, and the script continues."""
    if shell.context.can_return:
        shell.jump(RETURN, _parse_status(shell, call), call.location)
    return UNKNOWN_STATUS


def _parse_status(shell: Shell, call: Call) -> Status:
    """Return the status that `exit` or `return` is given, or else that of the last command."""
    words = [word for word in call.arguments if not word.expands_to_nothing]
    if not words:
        return UNKNOWN_STATUS if shell.context.in_trap else shell.state.status
    written = words[0].known_value or ""
    if len(words) == 1 and re.fullmatch("-?[0-9]{1,9}", written):
        return int(written) % 256
    return UNKNOWN_STATUS


def simulate_break_or_continue(shell: Shell, call: Call) -> Status:
    """Jump to the end, or to the next iteration, of the Nth enclosing loop. N is the argument, and defaults to 1."""
    loop_depth = shell.context.loop_depth
    if loop_depth == 0:
        return 0
    count = call.parse_count_argument()
    if count == 0:
        raise CannotEvaluate

    level = max(loop_depth - count + 1, 1)
    if level <= shell.context.loop_depth_at_subshell:
        # The loop is outside this subshell. bash then exits some kinds of subshell, and does nothing in others.
        shell.record_possible_jump(EXIT, UNKNOWN_STATUS, call.location)
        return UNKNOWN_STATUS
    shell.jump(JumpTarget("break" if call.name == "break" else "continue", level), 0, call.location)
    return 0


def simulate_kill(shell: Shell, call: Call) -> Status:
    """Simulate `kill`. A signal to the script itself may run any of its traps, or end it."""
    if call.arguments and _OWN_PROCESS.search(str(call.arguments[-1])):
        for signal in set(shell.state.traps) - {"EXIT", "ERR"}:
            shell.run_or_skip(functools.partial(shell.run_trap, signal, call.location), call.location)
        shell.record_possible_jump(EXIT, UNKNOWN_STATUS, call.location)
    unreadable.mark_result_unknown(shell, call.location)
    return UNKNOWN_STATUS
