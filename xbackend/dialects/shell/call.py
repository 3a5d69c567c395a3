"""`Call`, a simple command after expansion, with helpers that builtins use to parse their arguments."""

import getopt
from dataclasses import dataclass, replace

from xbackend.dialects.shell.assignment import ExpandedAssignment
from xbackend.dialects.shell.values import CannotEvaluate, SymbolicText, require_known_word_count
from xbackend.job.findings import SourceLocation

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

    def get_text(self, letter: str, default: str) -> str:
        """Return an option's value. Raises CannotEvaluate if it is unknown."""
        value = self.values.get(letter, default)
        if value == UNKNOWN_WORD:
            raise CannotEvaluate
        return value

    def get_count(self, letter: str, default: int) -> int:
        """Return an option's value as a number. Raises CannotEvaluate unless it is plain digits."""
        return parse_count(self.get_text(letter, str(default)))


@dataclass(frozen=True)
class Call:
    """The expanded words of a simple command."""

    #: The command's name, then its arguments.
    words: list[SymbolicText]
    location: SourceLocation
    #: The arguments for `declare`, `export` and the like, in which each `name=value` is already a parsed
    #: `ExpandedAssignment`. Such assignments are not in `words`.
    declared: tuple[SymbolicText | ExpandedAssignment, ...] = ()

    @property
    def name(self) -> str:
        return str(self.words[0])

    @property
    def arguments(self) -> list[SymbolicText]:
        return self.words[1:]

    def parse_count_argument(self) -> int:
        """Return the count that `shift`, `break` or `continue` is given, or 1. Raises CannotEvaluate if unknown."""
        arguments = [word.require_known() for word in require_known_word_count(self.arguments)]
        return parse_count(arguments[0]) if arguments else 1

    def parse_options(self, letters: str) -> Options:
        """Parse the leading options. `letters` is a getopts specification: `"d:r"` accepts `-d VALUE` and `-r`.

        Unknown words become UNKNOWN_WORD. Raises CannotEvaluate for any other option, or if the number of words is
        unknown.
        """
        words = require_known_word_count(self.arguments)
        texts = [UNKNOWN_WORD if word.known_value is None else word.known_value for word in words]
        try:
            pairs, operands = getopt.getopt(texts, letters)
        except getopt.GetoptError:
            raise CannotEvaluate from None
        return Options({option[1]: value for option, value in pairs}, operands)

    def without_first(self, count: int) -> "Call":
        """Return the call without its first `count` words, for example to get `bash x.sh` from `srun bash x.sh`."""
        return replace(self, words=self.words[count:], declared=())


def parse_count(text: str) -> int:
    """Parse plain digits that fit 64 bits. Raises CannotEvaluate for anything else."""
    if not (text.isascii() and text.isdigit() and len(text) <= 18):
        raise CannotEvaluate
    return int(text)
