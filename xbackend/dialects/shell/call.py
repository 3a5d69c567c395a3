"""`Call`, a simple command after expansion, with helpers that builtins use to parse their arguments.

Terms from the rest of the shell reader:

- `Unknown` is raised for a result that cannot be computed without running the script.
- A `Text` is a string made of known and unknown `Fragment`s. `exact` is the string, or None if any part is unknown;
  `require_exact()` returns the string or raises Unknown.
- `require_known_count` drops unquoted unset variables from a list of words, and raises Unknown if the number of words
  is unknown.
- A `Binding` is an expanded assignment.
"""

import getopt
from dataclasses import dataclass, replace

from xbackend.dialects.shell.assignment import Binding
from xbackend.dialects.shell.values import Text, Unknown, require_known_count
from xbackend.job.findings import Place

#: Replaces an unknown word in `Options`. No real word can contain a NUL character.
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
    #: The arguments for `declare`, `export` and the like, in which each `name=value` is already a parsed `Binding`.
    #: Such assignments are not in `words`.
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
        """Parse the leading options. `letters` is a getopts specification: `"d:r"` accepts `-d VALUE` and `-r`.

        Unknown words become UNKNOWN_WORD. Raises Unknown for any other option, or if the number of words is unknown.
        """
        texts = [UNKNOWN_WORD if word.exact is None else word.exact for word in require_known_count(self.arguments)]
        try:
            pairs, operands = getopt.getopt(texts, letters)
        except getopt.GetoptError:
            raise Unknown from None
        return Options({option[1]: value for option, value in pairs}, operands)

    def without_first(self, count: int) -> "Call":
        """Return the call without its first `count` words, for example to get `bash x.sh` from `srun bash x.sh`."""
        return replace(self, words=self.words[count:], declared=())


def parse_count(text: str) -> int:
    """Parse plain digits that fit 64 bits. Raises Unknown for anything else."""
    if not (text.isascii() and text.isdigit() and len(text) <= 18):
        raise Unknown
    return int(text)
