"""What a modelled program is given, and what it gives back. Each raises Unknown for what it does not model."""

import getopt
from dataclasses import dataclass

from xbackend.dialects.shell import regexes, streams
from xbackend.dialects.shell.call import Call, Options
from xbackend.dialects.shell.shell import Shell
from xbackend.dialects.shell.values import Text, Unknown


@dataclass(frozen=True)
class Output:
    text: str | Text
    status: int | None = 0


@dataclass(frozen=True)
class Invocation:
    shell: Shell
    call: Call

    def arguments(self) -> list[str]:
        return [_known(word) for word in self.call.arguments]

    def options(self, letters: str, arguments: list[str] | None = None) -> Options:
        """As GNU's programs read them, before and after the operands. An option that is given twice is unknown."""
        try:
            pairs, operands = getopt.gnu_getopt(self.arguments() if arguments is None else arguments, letters)
        except getopt.GetoptError:
            raise Unknown from None
        values = {option[1]: value for option, value in pairs}
        if len(values) < len(pairs):
            raise Unknown
        return Options(values, operands)

    def input(self, files: list[str]) -> str:
        """The standard input, or the one file that is named."""
        place = self.call.place
        if len(files) > 1:
            raise Unknown
        if files and files != ["-"]:
            text = _known(streams.read_file(self.shell.state, Text.known(files[0], place), place))
        else:
            text = _known(streams.read_all(self.shell.state, place))
        self.spend(len(text) / 50 + text.count("\n") / 5)
        return text

    def lines(self, files: list[str]) -> list[str]:
        """Without their line ends."""
        text = self.input(files)
        if "\0" in text:
            raise Unknown
        return text.removesuffix("\n").split("\n") if text else []

    def spend(self, steps: float) -> None:
        self.shell.spend(steps, self.call.place)

    def regex(self, source: str, *, extended: bool, ignores_case: bool = False) -> regexes.Regex:
        return regexes.Regex(source, self.spend, extended=extended, ignores_case=ignores_case)


def _known(text: Text) -> str:
    """A variable that is not set is unknown too: a count made from it would pass for one that the script states."""
    if text.unknown_part:
        raise Unknown(text.unknown_part)
    return text.require_exact()


def as_lines(lines: list[str]) -> Output:
    return Output("".join(f"{line}\n" for line in lines))
