"""Models of `shift` and `getopts`, the builtins that consume the positional parameters (`state.arguments`).

Terms from the rest of the shell reader:

- A model takes the `Shell` and the `Call`, the expanded words of the command. It updates `shell.state` and returns the
  exit status, or UNKNOWN_STATUS if only running the script would reveal it. It raises `Unknown` for a case that it
  cannot compute, and the caller then marks all that the builtin could have changed as unknown.
- A `Text` is a string made of known and unknown `Fragment`s. `require_exact()` returns the string or raises Unknown;
  `expands_to_nothing` marks an unquoted unset variable, which bash drops.
- `require_known_count` drops unquoted unset variables from a list of words, and raises Unknown if the number of words
  is unknown.
- A `Binding` is an expanded assignment. `assign` performs it, and returns False if the variable is read-only.
- To "forget" a variable is to make its value unknown.
- `spend_steps` counts estimated work against the reader's limit.
"""

from dataclasses import dataclass

from xbackend.dialects.shell import store, streams
from xbackend.dialects.shell.assignment import Binding, assign
from xbackend.dialects.shell.call import Call, parse_count
from xbackend.dialects.shell.shell import Shell
from xbackend.dialects.shell.state import UNKNOWN_STATUS, Status
from xbackend.dialects.shell.values import Text, Unknown, require_known_count, unknown_words, words_at_known_positions
from xbackend.dialects.shell.variables import Variable


def shift(shell: Shell, call: Call) -> Status:
    """Drop the first N positional parameters. The status is 1, and nothing changes, if there are fewer than N.

    If N is unknown, or it is unknown which words are the first N, all positional parameters become unknown.
    """
    arguments = shell.state.arguments
    shell.spend_steps(len(arguments) / 50, call.place)
    try:
        count = call.count_argument()
        has_enough_known_words = count <= len(words_at_known_positions(arguments))
        if not has_enough_known_words and count > len(require_known_count(arguments)):
            return 1
    except Unknown as unknown:
        shell.state.arguments = (unknown_words(unknown.as_fragment("$@", call.place)),)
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
    value: Text | None
    #: The new value of OPTIND: the position of the next argument to examine, counted from 1.
    index: int
    #: The index of the next letter inside a group such as `-abc`, or 0 to start a new argument.
    offset: int = 0


def getopts(shell: Shell, call: Call) -> Status:
    """Model `getopts LETTERS NAME [ARGUMENTS]`: store the next option's letter in NAME, and update OPTARG and OPTIND.

    The status is 1 once the options have ended. If the next argument is unknown, all three variables become unknown.
    """
    words = require_known_count(call.arguments[:2])
    if len(words) < 2 or not words[1].require_exact().isidentifier():
        raise Unknown
    name = words[1].require_exact()
    place = call.place
    try:
        index = store.find(shell.state, "OPTIND", place).element(0) or Text()
        arguments = require_known_count(call.arguments[2:]) or require_known_count(shell.state.arguments)
        shell.spend_steps(len(arguments) / 50, place)
        position = parse_count(index.require_exact() or "1")
        found = _next_option(shell, call, arguments, max(position, 1))
    except Unknown as unknown:
        for changed in (name, "OPTARG", "OPTIND"):
            store.forget(shell.state, changed, unknown.as_fragment(f"${changed}", place))
        return UNKNOWN_STATUS

    if not assign(shell, Binding(name, place, Text.known(found.letter or "?", place))):
        raise Unknown
    if found.value is None:
        store.put(shell.state, "OPTARG", Variable(), place)
    else:
        assign(shell, Binding("OPTARG", place, found.value))

    assign(shell, Binding("OPTIND", place, Text.known(found.index, place)))
    shell.state.option_offset = found.offset
    if found.letter == "?":
        streams.write_error(shell, place)
    return 0 if found.letter else 1


def _next_option(shell: Shell, call: Call, arguments: list[Text], index: int) -> _Option:
    """Parse the next option from the argument at `index`, which is counted from 1.

    With the letters `n:v`, both `-n4` and `-n 4` give the letter `n` with the value `4`. A letter that is not listed,
    or a missing value, gives `?`. If the letters start with a colon, a missing value gives `:` instead.
    """
    letters = require_known_count(call.arguments[:2])[0].require_exact()
    offset = shell.state.option_offset or 1
    if index > len(arguments):
        return _Option(letter=None, value=None, index=len(arguments) + 1)

    word = arguments[index - 1].require_exact()
    if offset > 1 and offset >= len(word):
        raise Unknown  # The arguments have changed in the middle of a word.
    if word == "--":
        return _Option(letter=None, value=None, index=index + 1)
    if len(word) < 2 or not word.startswith("-"):
        return _Option(letter=None, value=None, index=index)

    letter = word[offset]
    rest = word[offset + 1 :]
    is_listed = letter != ":" and letter in letters
    # If the letters start with a colon, getopts reports an error by storing the offending letter in OPTARG.
    reported_letter = Text.known(letter, call.place) if letters.startswith(":") else None
    takes_value = is_listed and letters.partition(letter)[2].startswith(":")
    if takes_value:
        if rest:
            return _Option(letter, Text.known(rest, call.place), index + 1)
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
