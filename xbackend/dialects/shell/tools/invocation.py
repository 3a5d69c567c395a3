"""The interface between the shell reader and its models of utilities such as `tr` and `bc`.

A model is a function from an `Invocation` to an `Output`. It raises Unknown for any case that it cannot compute
exactly, and the reader then treats the program's output as unknown.

A `Text` is a string made of known and unknown `Fragment`s. `require_exact()` returns the string or raises Unknown;
`unknown_part` is the first unknown fragment, or None.
"""

import getopt
from dataclasses import dataclass

from xbackend.dialects.shell import regexes, streams
from xbackend.dialects.shell.call import Call, Options
from xbackend.dialects.shell.shell import Shell
from xbackend.dialects.shell.values import Text, Unknown


@dataclass(frozen=True)
class Output:
    """What a program prints, and its exit status."""

    text: str | Text
    status: int | None = 0


@dataclass(frozen=True)
class Invocation:
    """One call of a modelled program, with access to its arguments and its input."""

    shell: Shell
    call: Call

    def arguments(self) -> list[str]:
        """Return the arguments as strings. Raises Unknown if any is unknown."""
        return [_require_known(word) for word in self.call.arguments]

    def options(self, letters: str, arguments: list[str] | None = None) -> Options:
        """Parse `arguments`, by default the call's own, as GNU programs do: options may follow operands.

        `letters` is a getopt specification, such as `"d:s"`. Raises Unknown for an option that is not listed or is
        repeated.
        """
        try:
            pairs, operands = getopt.gnu_getopt(self.arguments() if arguments is None else arguments, letters)
        except getopt.GetoptError:
            raise Unknown from None
        values = {option[1]: value for option, value in pairs}
        if len(values) < len(pairs):
            raise Unknown
        return Options(values, operands)

    def input(self, files: list[str]) -> str:
        """Return the text of the only file in `files`, or of the standard input. Raises Unknown for several files."""
        place = self.call.place
        if len(files) > 1:
            raise Unknown
        if is_standard_input(files):
            text = _require_known(streams.read_all(self.shell.state, place))
        else:
            text = _require_known(streams.read_file(self.shell.state, Text.known(files[0], place), place))
        self.spend_steps(len(text) / 50 + text.count("\n") / 5)
        return text

    def lines(self, files: list[str]) -> list[str]:
        """Return the input's lines, without their line ends."""
        text = self.input(files)
        if "\0" in text:
            raise Unknown
        return text.removesuffix("\n").split("\n") if text else []

    def spend_steps(self, steps: float) -> None:
        """Count work against the reader's limit. One step is about the cost of one command."""
        self.shell.spend_steps(steps, self.call.place)

    def regex(self, source: str, *, extended: bool, ignores_case: bool = False) -> regexes.Regex:
        """Compile a POSIX regular expression, in the basic or the `extended` syntax."""
        return regexes.Regex(source, self.spend_steps, extended=extended, ignores_case=ignores_case)


def is_standard_input(files: list[str]) -> bool:
    """Whether a program with these file operands reads its standard input: there are none, or only `-`."""
    return files in ([], ["-"])


def _require_known(text: Text) -> str:
    """Return the text as a string, or raise Unknown.

    An unset variable also raises Unknown. Otherwise `echo $GPUS | wc -w` would give 0, as if the script had stated it.
    """
    if text.unknown_part:
        raise Unknown(text.unknown_part)
    return text.require_exact()


def as_lines(lines: list[str]) -> Output:
    """Return the output of a program that prints these lines and succeeds."""
    return Output("".join(f"{line}\n" for line in lines))
