"""`set`, `shopt` and `trap`. After an option that is not listed here is switched, no expansion is known."""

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
_USUAL_SIGNALS = name_set("0 ERR EXIT HUP INT TERM USR1 USR2 SIGHUP SIGINT SIGTERM SIGUSR1 SIGUSR2")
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
    """Set or reset the code that signals run. Raises Unknown for the traps that run between commands."""
    words = require_known_count(call.arguments)
    if words and words[0].exact == "--":
        words = words[1:]
    if not words or words[0].exact in ("-p", "-l"):
        return _print_settings(shell, call)

    resets = len(words) == 1 or words[0].exact in ("-", "")
    for word in words[1:] or words:
        signal = word.require_exact().upper().removeprefix("SIG")
        if signal in ("DEBUG", "RETURN", "CHLD") and not resets:
            raise Unknown
        if signal == "0":
            signal = "EXIT"
        shell.state.traps[signal] = (Text() if resets else words[0],)
    return 0 if all(word.require_exact() in _USUAL_SIGNALS for word in words[1:]) else None


def _print_settings(shell: Shell, call: Call) -> Status:
    """Follow a form of the builtin that only prints, with unknown output."""
    streams.write(shell, unknown_text(call.name, call.place), call.place)
    return None
