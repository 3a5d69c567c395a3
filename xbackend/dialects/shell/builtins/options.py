"""Simulates `set`, `shopt` and `trap`, which change `state.options`, `state.arguments` and `state.traps`.

An option that is not listed here may change how bash evaluates everything after it, as `set -o posix` does. Switching
such an option makes every later expansion unknown.
"""

import re
import signal

from xbackend.dialects.shell import streams
from xbackend.dialects.shell.call import Call
from xbackend.dialects.shell.shell import Shell
from xbackend.dialects.shell.state import UNKNOWN_STATUS, Status
from xbackend.dialects.shell.values import (
    CannotEvaluate,
    SymbolicText,
    make_unknown_text,
    name_set,
    require_known_word_count,
)
from xbackend.job.findings import SourceLocation

#: The long name of each one-letter option of `set`. For example, `set -e` is `set -o errexit`.
_LONG_NAMES = {
    "a": "allexport",
    "b": "notify",
    "e": "errexit",
    "f": "noglob",
    "h": "hashall",
    "m": "monitor",
    "p": "privileged",
    "u": "nounset",
    "v": "verbose",
    "x": "xtrace",
    "B": "braceexpand",
    "C": "noclobber",
    "E": "errtrace",
    "H": "histexpand",
    "T": "functrace",
}
#: The supported options of `set`. Each is either modelled or has no effect on a script's values.
SET_OPTIONS = frozenset((*_LONG_NAMES.values(), "pipefail", "emacs", "vi", "ignoreeof", "nolog"))
#: The supported options of `shopt`, chosen by the same rule.
SHOPT_OPTIONS = name_set(
    """dotglob expand_aliases extglob failglob globstar inherit_errexit lastpipe nocaseglob nocasematch nullglob
    autocd cdspell checkhash checkjobs checkwinsize cmdhist complete_fullquote direxpand dirspell force_fignore
    globskipdots gnu_errfmt histappend histreedit histverify hostcomplete huponexit lithist mailwarn
    no_empty_cmd_completion patsub_replacement progcomp progcomp_alias promptvars shift_verbose"""
)
#: The name of each signal, without `SIG`, by its number. bash counts the shell's exit as signal 0.
_SIGNAL_NAMES = {0: "EXIT"} | {member.value: member.name.removeprefix("SIG") for member in signal.Signals}
#: Events of the shell that `trap` accepts in place of a signal.
_SHELL_EVENTS = ("EXIT", "ERR", "DEBUG", "RETURN")
#: These traps may run between any two commands, which the reader does not model.
_UNMODELLED_TRAPS = ("DEBUG", "RETURN", "CHLD")
#: Matches a real-time signal, such as `RTMIN+1` or `40`. Which of these exist depends on the machine.
_REAL_TIME_SIGNAL = re.compile("(?:SIG)?RTM(?:IN|AX)[-+][0-9]+|3[2-9]|[45][0-9]|6[0-4]")
_USAGE_ERROR_STATUS = 2
#: Unsupported options that are off by default, so that turning them off is harmless.
_SAFE_TO_TURN_OFF = name_set("history keyword noexec onecmd physical posix xpg_echo extdebug k n t P")


def _switch_option(
    shell: Shell, name: str, supported: frozenset[str], location: SourceLocation, *, is_on: bool
) -> None:
    """Turn the option `name` on or off. An unsupported option makes every later expansion unknown."""
    if name in supported:
        shell.state.options[name] = is_on
    elif is_on or name not in _SAFE_TO_TURN_OFF:
        shell.state.all_unknown_since = location


def simulate_set(shell: Shell, call: Call) -> Status:
    """Simulate `set`: apply the leading options, and make any remaining words the positional parameters.

    For example, `set -eo pipefail a b` turns on `errexit` and `pipefail`, and sets `$1` and `$2`. A `+` in place of
    the `-` turns options off. `set --` replaces the positional parameters even if no word follows.
    """
    words = [word for word in call.arguments if not word.expands_to_nothing]
    if not words:
        return _print_settings(shell, call)

    while words and words[0].known_prefix.startswith(("-", "+")):
        option = words.pop(0).require_known()
        ends_options = option == "--" or (option == "-" and bool(words))
        if ends_options:
            shell.state.arguments = _get_arguments_after(call, option)
            return 0

        is_on = option.startswith("-")
        for letter in option[1:]:
            if letter != "o":
                name = _LONG_NAMES.get(letter, letter)
            elif words:
                name = words.pop(0).require_known()
            else:
                return _print_settings(shell, call)  # `set -o` without a name lists the options.
            _switch_option(shell, name, SET_OPTIONS, call.location, is_on=is_on)

    if words and words[0].has_unknown_word_count:
        # If this word expands to nothing the old parameters may stay, so not even the last ones are known.
        shell.state.arguments = (words[0],)
    elif words:
        shell.state.arguments = tuple(words)
    return 0


def _get_arguments_after(call: Call, marker: str) -> tuple[SymbolicText, ...]:
    """Return the arguments after the first `marker`. Unset variables are included, so that they can be reported."""
    texts = [word.known_value for word in call.arguments]
    return tuple(call.arguments[texts.index(marker) + 1 :])


def simulate_shopt(shell: Shell, call: Call) -> Status:
    """Simulate `shopt -s NAME...` and `shopt -u NAME...`. With `-o`, the names are those of `set -o`."""
    options = call.parse_options("suqpo")
    turns_on = "s" in options
    turns_off = "u" in options
    if not options.operands or turns_on == turns_off:
        return _print_settings(shell, call)

    supported = SET_OPTIONS if "o" in options else SHOPT_OPTIONS
    for name in options.operands:
        _switch_option(shell, name, supported, call.location, is_on=turns_on)
    return 0


def simulate_trap(shell: Shell, call: Call) -> Status:
    """Set or reset the code that runs on each of the given signals, in `state.traps`.

    `trap CODE INT TERM` sets both traps. `trap - INT`, `trap INT` and `trap 0 2`, whose first word is a signal's
    number, reset them. The status is 1 if a signal is invalid. Raises CannotEvaluate for setting one of
    _UNMODELLED_TRAPS.
    """
    words = require_known_word_count(call.arguments)
    if words and words[0].known_value == "--":
        words = words[1:]
    elif words and words[0].known_prefix.startswith("-") and words[0].known_value != "-":
        return _print_settings(shell, call)  # `-p` and `-l` print, and any other option is an error.
    if not words:
        return _print_settings(shell, call)

    first_word = words[0].known_value or ""
    if len(words) == 1 and _parse_signal(words[0].require_known()) is None:
        return _USAGE_ERROR_STATUS
    if len(words) == 1 or (first_word.isdigit() and _parse_signal(first_word)):
        return _set_traps(shell, words, code=None)
    if words[0].known_value in ("-", ""):
        return _set_traps(shell, words[1:], code=None)
    return _set_traps(shell, words[1:], code=words[0])


def _set_traps(shell: Shell, signals: list[SymbolicText], code: SymbolicText | None) -> Status:
    """Make `code` the trap of each valid signal, or reset the traps if it is None. Return the status of `trap`."""
    names = [_parse_signal(word.require_known()) for word in signals]
    valid_names = [name for name in names if name is not None]
    for name in valid_names:
        if code is not None and name in _UNMODELLED_TRAPS:
            raise CannotEvaluate
        shell.state.traps[name] = (SymbolicText() if code is None else code,)

    if len(valid_names) < len(names):
        return 1
    if any(_REAL_TIME_SIGNAL.fullmatch(name) for name in valid_names):
        return UNKNOWN_STATUS
    return 0


def _parse_signal(written: str) -> str | None:
    """Return a signal's name in `state.traps`, or None if it is invalid. `15`, `term` and `SIGTERM` all give `TERM`."""
    name = written.upper()
    if name in _SHELL_EVENTS or _REAL_TIME_SIGNAL.fullmatch(name):
        return name
    if re.fullmatch("[0-9]{1,9}", name):
        return _SIGNAL_NAMES.get(int(name))

    name = name.removeprefix("SIG")
    if name != "EXIT" and name in _SIGNAL_NAMES.values():
        return name
    return None


def _print_settings(shell: Shell, call: Call) -> Status:
    """Simulate a form that only prints, such as `set` alone or `trap -p`. Its output and its status are unknown."""
    streams.write(shell, make_unknown_text(call.name, call.location), call.location)
    return UNKNOWN_STATUS
