"""Models of `set`, `shopt` and `trap`, which change `state.options`, `state.arguments` and `state.traps`.

An option that is not listed here may change how bash evaluates everything after it, as `set -o posix` does. Switching
such an option sets `state.lost_track_at`.

Terms from the rest of the shell reader:

- A model takes the `Shell` and the `Call`, the expanded words of the command. It updates `shell.state` and returns the
  exit status, or UNKNOWN_STATUS if only running the script would reveal it. It raises `Unknown` for a case that it
  cannot compute, and the caller then marks all that the builtin could have changed as unknown.
- A `Text` is a string made of known and unknown `Fragment`s. `exact` is the string, or None if any part is unknown;
  `require_exact()` returns the string or raises Unknown; `known_prefix` is the text before the first unknown part;
  `expands_to_nothing` marks an unquoted unset variable, which bash drops; `has_unknown_count` marks a word that may
  split into any number of words, such as `$(ls)`.
- `require_known_count` drops unquoted unset variables from a list of words, and raises Unknown if the number of words
  is unknown.
- `state.lost_track_at` is set where the script changes bash's rules in a way that is not modelled. Every later
  expansion is unknown.
"""

import re
import signal

from xbackend.dialects.shell import streams
from xbackend.dialects.shell.call import Call
from xbackend.dialects.shell.shell import Shell
from xbackend.dialects.shell.state import UNKNOWN_STATUS, Status
from xbackend.dialects.shell.values import Text, Unknown, name_set, require_known_count, unknown_text
from xbackend.job.findings import Place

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


def _switch_option(shell: Shell, name: str, supported: frozenset[str], place: Place, *, is_on: bool) -> None:
    """Turn the option `name` on or off. An unsupported option makes every later expansion unknown."""
    if name in supported:
        shell.state.options[name] = is_on
    elif is_on or name not in _SAFE_TO_TURN_OFF:
        shell.state.lost_track_at = place


def set_options(shell: Shell, call: Call) -> Status:
    """Model `set`: apply the leading options, and make any remaining words the positional parameters.

    For example, `set -eo pipefail a b` turns on `errexit` and `pipefail`, and sets `$1` and `$2`. A `+` in place of
    the `-` turns options off. `set --` replaces the positional parameters even if no word follows.
    """
    words = [word for word in call.arguments if not word.expands_to_nothing]
    if not words:
        return _print_settings(shell, call)

    while words and words[0].known_prefix.startswith(("-", "+")):
        option = words.pop(0).require_exact()
        ends_options = option == "--" or (option == "-" and bool(words))
        if ends_options:
            shell.state.arguments = _arguments_after(call, option)
            return 0

        is_on = option.startswith("-")
        for letter in option[1:]:
            if letter != "o":
                name = _LONG_NAMES.get(letter, letter)
            elif words:
                name = words.pop(0).require_exact()
            else:
                return _print_settings(shell, call)  # `set -o` without a name lists the options.
            _switch_option(shell, name, SET_OPTIONS, call.place, is_on=is_on)

    if words and words[0].has_unknown_count:
        # If this word expands to nothing the old parameters may stay, so not even the last ones are known.
        shell.state.arguments = (words[0],)
    elif words:
        shell.state.arguments = tuple(words)
    return 0


def _arguments_after(call: Call, marker: str) -> tuple[Text, ...]:
    """Return the arguments after the first `marker`. Unset variables are included, so that they can be reported."""
    texts = [word.exact for word in call.arguments]
    return tuple(call.arguments[texts.index(marker) + 1 :])


def shopt(shell: Shell, call: Call) -> Status:
    """Model `shopt -s NAME...` and `shopt -u NAME...`. With `-o`, the names are those of `set -o`."""
    options = call.options("suqpo")
    turns_on = "s" in options
    turns_off = "u" in options
    if not options.operands or turns_on == turns_off:
        return _print_settings(shell, call)

    supported = SET_OPTIONS if "o" in options else SHOPT_OPTIONS
    for name in options.operands:
        _switch_option(shell, name, supported, call.place, is_on=turns_on)
    return 0


def trap(shell: Shell, call: Call) -> Status:
    """Set or reset the code that runs on each of the given signals, in `state.traps`.

    `trap CODE INT TERM` sets both traps. `trap - INT`, `trap INT` and `trap 0 2`, whose first word is a signal's
    number, reset them. The status is 1 if a signal is invalid. Raises Unknown for setting one of _UNMODELLED_TRAPS.
    """
    words = require_known_count(call.arguments)
    if words and words[0].exact == "--":
        words = words[1:]
    elif words and words[0].known_prefix.startswith("-") and words[0].exact != "-":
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
    """Model a form that only prints, such as `set` alone or `trap -p`. Its output and its status are unknown."""
    streams.write(shell, unknown_text(call.name, call.place), call.place)
    return UNKNOWN_STATUS
