"""A simple command whose words have been expanded."""

import getopt
from dataclasses import dataclass, replace

from xbackend.dialects.shell.assignment import Binding
from xbackend.dialects.shell.values import Text, Unknown, require_known_count
from xbackend.job.findings import Place

#: Stands for an unknown word among options. No word can hold it.
UNKNOWN_WORD = "\0"


@dataclass(frozen=True)
class Options:
    """The parsed options of a builtin or a program, and its other arguments."""

    #: The options' values, by letter. An option that takes no value has an empty string.
    values: dict[str, str]
    operands: list[str]

    def __contains__(self, letter: str) -> bool:
        return letter in self.values

    def text(self, letter: str, default: str) -> str:
        """Return an option's value. Raises Unknown if it is unknown."""
        value = self.values.get(letter, default)
        if value == UNKNOWN_WORD:
            raise Unknown
        return value

    def count(self, letter: str, default: int) -> int:
        """Return an option's value as a number. Raises Unknown unless it is plain digits."""
        return parse_count(self.text(letter, str(default)))


@dataclass(frozen=True)
class Call:
    """The expanded words of a simple command."""

    #: The command's name, then its arguments.
    words: list[Text]
    place: Place
    #: The arguments of a declaration, in which assignments stand apart from other words.
    declared: tuple[Text | Binding, ...] = ()

    @property
    def name(self) -> str:
        return str(self.words[0])

    @property
    def arguments(self) -> list[Text]:
        return self.words[1:]

    def count_argument(self) -> int:
        """Return the count that `shift`, `break` or `continue` is given, or 1. Raises Unknown if unknown."""
        arguments = [word.require_exact() for word in require_known_count(self.arguments)]
        return parse_count(arguments[0]) if arguments else 1

    def options(self, letters: str) -> Options:
        """Parse the options, whose `letters` are written as for getopts. Raises Unknown for any other option."""
        texts = [UNKNOWN_WORD if word.exact is None else word.exact for word in require_known_count(self.arguments)]
        try:
            pairs, operands = getopt.getopt(texts, letters)
        except getopt.GetoptError:
            raise Unknown from None
        return Options({option[1]: value for option, value in pairs}, operands)

    def without_first(self, count: int) -> "Call":
        """Return the call that starts after the first `count` words, which are a wrapper's."""
        return replace(self, words=self.words[count:], declared=())


def parse_count(text: str) -> int:
    """Parse plain digits that fit 64 bits. Raises Unknown for anything else."""
    if not (text.isascii() and text.isdigit() and len(text) <= 18):
        raise Unknown
    return int(text)
