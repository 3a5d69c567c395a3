"""Simulates `shift` and `getopts`, the builtins that consume the positional parameters (`state.arguments`)."""

from dataclasses import dataclass

from xbackend.dialects.shell import store, streams
from xbackend.dialects.shell.assignment import ExpandedAssignment, try_assign
from xbackend.dialects.shell.call import Call, parse_count
from xbackend.dialects.shell.shell import Shell
from xbackend.dialects.shell.state import UNKNOWN_STATUS, Status
from xbackend.dialects.shell.values import (
    CannotEvaluate,
    SymbolicText,
    make_unknown_words,
    require_known_word_count,
    take_words_at_known_positions,
)
from xbackend.dialects.shell.variables import Variable


def simulate_shift(shell: Shell, call: Call) -> Status:
    """Drop the first N positional parameters. The status is 1, and nothing changes, if there are fewer than N.

    If N is unknown, or it is unknown which words are the first N, all positional parameters become unknown.
    """
    arguments = shell.state.arguments
    shell.charge_budget(len(arguments) / 50, call.location)
    try:
        count = call.parse_count_argument()
        has_enough_known_words = count <= len(take_words_at_known_positions(arguments))
        if not has_enough_known_words and count > len(require_known_word_count(arguments)):
            return 1
    except CannotEvaluate as error:
        shell.state.arguments = (make_unknown_words(error.to_fragment("$@", call.location)),)
        return UNKNOWN_STATUS

    positions = [index for index, word in enumerate(arguments) if not word.expands_to_nothing]
    if count:
        shell.state.arguments = arguments[positions[count - 1] + 1 :]
    return 0


@dataclass(frozen=True)
class _Option:
    """The result of one call of `getopts`."""

    #: The option's letter, `?` or `:` for an error, or None if there are no more options.
    letter: str | None
    #: The new value of OPTARG, or None to unset it.
    value: SymbolicText | None
    #: The new value of OPTIND: the position of the next argument to examine, counted from 1.
    index: int
    #: The index of the next letter inside a group such as `-abc`, or 0 to start a new argument.
    offset: int = 0


def simulate_getopts(shell: Shell, call: Call) -> Status:
    """Simulate `getopts LETTERS NAME [ARGUMENTS]`: store the next option's letter in NAME, and set OPTARG and OPTIND.

    The status is 1 once the options have ended. If the next argument is unknown, all three variables become unknown.
    """
    words = require_known_word_count(call.arguments[:2])
    if len(words) < 2 or not words[1].require_known().isidentifier():
        raise CannotEvaluate
    name = words[1].require_known()
    location = call.location
    try:
        index = store.get_variable(shell.state, "OPTIND", location).get_element(0) or SymbolicText()
        arguments = require_known_word_count(call.arguments[2:]) or require_known_word_count(shell.state.arguments)
        shell.charge_budget(len(arguments) / 50, location)
        position = parse_count(index.require_known() or "1")
        found = _parse_next_option(shell, call, arguments, max(position, 1))
    except CannotEvaluate as error:
        for changed in (name, "OPTARG", "OPTIND"):
            store.mark_unknown(shell.state, changed, error.to_fragment(f"${changed}", location))
        return UNKNOWN_STATUS

    if not try_assign(shell, ExpandedAssignment(name, location, SymbolicText.known(found.letter or "?", location))):
        raise CannotEvaluate
    if found.value is None:
        store.set_variable(shell.state, "OPTARG", Variable(), location)
    else:
        try_assign(shell, ExpandedAssignment("OPTARG", location, found.value))

    try_assign(shell, ExpandedAssignment("OPTIND", location, SymbolicText.known(found.index, location)))
    shell.state.getopts_offset = found.offset
    if found.letter == "?":
        streams.write_error(shell, location)
    return 0 if found.letter else 1


def _parse_next_option(shell: Shell, call: Call, arguments: list[SymbolicText], index: int) -> _Option:
    """Parse the next option from the argument at `index`, which is counted from 1.

    With the letters `n:v`, both `-n4` and `-n 4` give the letter `n` with the value `4`. A letter that is not listed,
    or a missing value, gives `?`. If the letters start with a colon, a missing value gives `:` instead.
    """
    letters = require_known_word_count(call.arguments[:2])[0].require_known()
    offset = shell.state.getopts_offset or 1
    if index > len(arguments):
        return _Option(letter=None, value=None, index=len(arguments) + 1)

    word = arguments[index - 1].require_known()
    if offset > 1 and offset >= len(word):
        raise CannotEvaluate  # The arguments have changed in the middle of a word.
    if word == "--":
        return _Option(letter=None, value=None, index=index + 1)
    if len(word) < 2 or not word.startswith("-"):
        return _Option(letter=None, value=None, index=index)

    letter = word[offset]
    rest = word[offset + 1 :]
    is_listed = letter != ":" and letter in letters
    # If the letters start with a colon, getopts reports an error by storing the offending letter in OPTARG.
    reported_letter = SymbolicText.known(letter, call.location) if letters.startswith(":") else None
    takes_value = is_listed and letters.partition(letter)[2].startswith(":")
    if takes_value:
        if rest:
            return _Option(letter, SymbolicText.known(rest, call.location), index + 1)
        if index < len(arguments):
            return _Option(letter, arguments[index], index + 2)
        return _Option(":" if reported_letter else "?", reported_letter, index + 1)

    value = None
    if not is_listed:
        value = reported_letter
        letter = "?"

    if rest:
        return _Option(letter, value, index, offset + 1)
    return _Option(letter, value, index + 1)
