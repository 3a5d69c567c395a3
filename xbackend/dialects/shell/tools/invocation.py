"""What a modelled program is given, and what it gives back. Each raises Unknown for what it does not model."""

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
        return [_known(word) for word in self.call.arguments]

    def options(self, letters: str, arguments: list[str] | None = None) -> Options:
        """Parse options as GNU's programs do, also after operands. Raises Unknown for one that is repeated."""
        try:
            pairs, operands = getopt.gnu_getopt(self.arguments() if arguments is None else arguments, letters)
        except getopt.GetoptError:
            raise Unknown from None
        values = {option[1]: value for option, value in pairs}
        if len(values) < len(pairs):
            raise Unknown
        return Options(values, operands)

    def input(self, files: list[str]) -> str:
        """Return the standard input, or the text of the one file that is named."""
        place = self.call.place
        if len(files) > 1:
            raise Unknown
        if files and files != ["-"]:
            text = _known(streams.read_file(self.shell.state, Text.known(files[0], place), place))
        else:
            text = _known(streams.read_all(self.shell.state, place))
        self.spend_steps(len(text) / 50 + text.count("\n") / 5)
        return text

    def lines(self, files: list[str]) -> list[str]:
        """Return the input's lines, without their line ends."""
        text = self.input(files)
        if "\0" in text:
            raise Unknown
        return text.removesuffix("\n").split("\n") if text else []

    def spend_steps(self, steps: float) -> None:
        self.shell.spend_steps(steps, self.call.place)

    def regex(self, source: str, *, extended: bool, ignores_case: bool = False) -> regexes.Regex:
        return regexes.Regex(source, self.spend_steps, extended=extended, ignores_case=ignores_case)


def _known(text: Text) -> str:
    """Return exact text. An unset variable is unknown too, or a count made from it would pass for a stated one."""
    if text.unknown_part:
        raise Unknown(text.unknown_part)
    return text.require_exact()


def as_lines(lines: list[str]) -> Output:
    """Return the output of a program that prints these lines and succeeds."""
    return Output("".join(f"{line}\n" for line in lines))
