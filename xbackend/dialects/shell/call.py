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
    #: By letter. One that takes no value has an empty one.
    values: dict[str, str]
    operands: list[str]

    def __contains__(self, letter: str) -> bool:
        return letter in self.values

    def text(self, letter: str, default: str) -> str:
        """Raises Unknown if the option's value is unknown."""
        value = self.values.get(letter, default)
        if value == UNKNOWN_WORD:
            raise Unknown
        return value

    def count(self, letter: str, default: int) -> int:
        return parse_count(self.text(letter, str(default)))


@dataclass(frozen=True)
class Call:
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

    def exact_arguments(self) -> list[str]:
        """Raises Unknown if one is unknown."""
        return [word.require_exact() for word in require_known_count(self.arguments)]

    def options(self, letters: str) -> Options:
        """`letters` are written as for getopts. Raises Unknown for any other option."""
        texts = [UNKNOWN_WORD if word.exact is None else word.exact for word in require_known_count(self.arguments)]
        try:
            pairs, operands = getopt.getopt(texts, letters)
        except getopt.GetoptError:
            raise Unknown from None
        return Options({option[1]: value for option, value in pairs}, operands)

    def without_first(self, count: int) -> "Call":
        return replace(self, words=self.words[count:], declared=())


def parse_count(text: str) -> int:
    """Raises Unknown for anything but plain digits."""
    if not (text.isascii() and text.isdigit() and len(text) <= 18):
        raise Unknown
    return int(text)
