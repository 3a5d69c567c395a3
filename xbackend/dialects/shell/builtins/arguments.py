"""`shift` and `getopts`."""

from dataclasses import dataclass

from xbackend.dialects.shell import store, streams
from xbackend.dialects.shell.assignment import Binding, assign
from xbackend.dialects.shell.call import Call, parse_count
from xbackend.dialects.shell.shell import Shell
from xbackend.dialects.shell.state import Status
from xbackend.dialects.shell.values import Text, Unknown, require_known_count, unknown_words, words_at_known_positions
from xbackend.dialects.shell.variables import Variable


def shift(shell: Shell, call: Call) -> Status:
    """Drop the first positional parameters. If their number is unknown, so are those that remain."""
    arguments = shell.state.arguments
    shell.spend_steps(len(arguments) / 50, call.place)
    try:
        count = call.count_argument()
        if count > len(words_at_known_positions(arguments)) and count > len(require_known_count(arguments)):
            return 1
    except Unknown as unknown:
        shell.state.arguments = (unknown_words(unknown.as_fragment("$@", call.place)),)
        return None

    positions = [index for index, word in enumerate(arguments) if not word.expands_to_nothing]
    if count:
        shell.state.arguments = arguments[positions[count - 1] + 1 :]
    return 0


@dataclass(frozen=True)
class _Option:
    """What one call of getopts finds. Without a letter, the options have ended."""

    letter: str | None
    value: Text | None
    #: The position of the argument to look at next, counted from 1, and how far into that argument.
    index: int
    offset: int = 0


def getopts(shell: Shell, call: Call) -> Status:
    """Find the next option, and assign its letter, OPTARG and OPTIND."""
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
        return None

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
    """Return the option in the argument at `index`, counted from 1."""
    letters = require_known_count(call.arguments[:2])[0].require_exact()
    offset = shell.state.option_offset or 1
    if index > len(arguments):
        return _Option(None, None, len(arguments) + 1)

    word = arguments[index - 1].require_exact()
    if offset > 1 and offset >= len(word):
        raise Unknown  # The arguments have changed in the middle of a word.
    if word == "--":
        return _Option(None, None, index + 1)
    if len(word) < 2 or not word.startswith("-"):
        return _Option(None, None, index)

    letter = word[offset]
    rest = word[offset + 1 :]
    is_listed = letter != ":" and letter in letters
    #: After a leading colon, a wrong option is named in OPTARG in place of a message.
    wrong_letter = Text.known(letter, call.place) if letters.startswith(":") else None
    takes_value = is_listed and letters.partition(letter)[2].startswith(":")
    if takes_value:
        if rest:
            return _Option(letter, Text.known(rest, call.place), index + 1)
        if index < len(arguments):
            return _Option(letter, arguments[index], index + 2)
        return _Option(":" if wrong_letter else "?", wrong_letter, index + 1)

    value = None
    if not is_listed:
        value = wrong_letter
        letter = "?"

    if rest:
        return _Option(letter, value, index, offset + 1)
    return _Option(letter, value, index + 1)
