"""`set`, `shopt` and `trap`. After an option that is not listed here is switched, no expansion is known."""

import re
import signal

from xbackend.dialects.shell import streams
from xbackend.dialects.shell.call import Call
from xbackend.dialects.shell.shell import Shell
from xbackend.dialects.shell.state import Status
from xbackend.dialects.shell.values import Text, Unknown, name_set, require_known_count, unknown_text
from xbackend.job.findings import Place

_LETTERS = {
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
#: Each is modelled, or changes no value in a script.
SET_OPTIONS = frozenset((*_LETTERS.values(), "pipefail", "emacs", "vi", "ignoreeof", "nolog"))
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
#: The reader follows these only while they are off, as they are at the start.
_ONLY_OFF = name_set("history keyword noexec onecmd physical posix xpg_echo extdebug k n t P")


def _switch_option(shell: Shell, name: str, is_on: bool, known: frozenset[str], place: Place) -> None:
    """Turn an option on or off. After one that is not among the `known`, the reader loses track of bash."""
    if name in known:
        shell.state.options[name] = is_on
    elif is_on or name not in _ONLY_OFF:
        shell.state.unmodelled_at = place


def set_options(shell: Shell, call: Call) -> Status:
    """Follow `set`, which switches options and replaces the positional parameters."""
    words = [word for word in call.arguments if not word.expands_to_nothing]
    if not words:
        return _print_settings(shell, call)
    while words and words[0].known_start[:1] in ("-", "+"):
        option = words.pop(0).require_exact()
        if option == "--" or (option == "-" and words):
            ending = next(index for index, word in enumerate(call.arguments) if word.exact == option)
            shell.state.arguments = tuple(call.arguments[ending + 1 :])
            return 0
        for letter in option[1:]:
            if letter == "o" and not words:
                return _print_settings(shell, call)
            name = words.pop(0).require_exact() if letter == "o" else _LETTERS.get(letter, letter)
            _switch_option(shell, name, option[0] == "-", SET_OPTIONS, call.place)

    if words and words[0].has_unknown_count:
        shell.state.arguments = (words[0],)  # If it makes no word, the old arguments stay.
    elif words:
        shell.state.arguments = tuple(words)
    return 0


def shopt(shell: Shell, call: Call) -> Status:
    options = call.options("suqpo")
    if not options.operands or ("s" in options) == ("u" in options):
        return _print_settings(shell, call)
    for name in options.operands:
        _switch_option(shell, name, "s" in options, SET_OPTIONS if "o" in options else SHOPT_OPTIONS, call.place)
    return 0


def trap(shell: Shell, call: Call) -> Status:
    """Set or reset the code that runs on each of the given signals, in `state.traps`.

    `trap CODE INT TERM` sets both traps. `trap - INT`, `trap INT` and `trap 0 2`, whose first word is a signal's
    number, reset them. The status is 1 if a signal is invalid. Raises Unknown for setting one of _UNMODELLED_TRAPS.
    """
    words = require_known_count(call.arguments)
    if words and words[0].exact == "--":
        words = words[1:]
    elif words and words[0].known_start.startswith("-") and words[0].exact != "-":
        return _print_settings(shell, call)  # `-p` and `-l` print, and any other option is an error.
    if not words:
        return _print_settings(shell, call)

    first_word = words[0].exact or ""
    if len(words) == 1 and _parse_signal(words[0].require_exact()) is None:
        return _USAGE_ERROR_STATUS
    if len(words) == 1 or (first_word.isdigit() and _parse_signal(first_word)):
        return _set_traps(shell, words, code=None)
    if words[0].exact in ("-", ""):
        return _set_traps(shell, words[1:], code=None)
    return _set_traps(shell, words[1:], code=words[0])


def _set_traps(shell: Shell, signals: list[Text], code: Text | None) -> Status:
    """Make `code` the trap of each valid signal, or reset the traps if it is None. Return the status of `trap`."""
    names = [_parse_signal(word.require_exact()) for word in signals]
    valid_names = [name for name in names if name is not None]
    for name in valid_names:
        if code is not None and name in _UNMODELLED_TRAPS:
            raise Unknown
        shell.state.traps[name] = (Text() if code is None else code,)

    if len(valid_names) < len(names):
        return 1
    if any(_REAL_TIME_SIGNAL.fullmatch(name) for name in valid_names):
        return None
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
    """Follow a form of the builtin that only prints, with unknown output."""
    streams.write(shell, unknown_text(call.name, call.place), call.place)
    return None
