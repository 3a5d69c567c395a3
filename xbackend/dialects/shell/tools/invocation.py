"""The interface between the shell reader and its models of utilities such as `tr` and `bc`.

A model is a function from an `Invocation` to an `Output`. It raises CannotEvaluate for any case that it cannot compute
exactly, and the reader then treats the program's output as unknown.
"""

import getopt
from dataclasses import dataclass

from xbackend.dialects.shell import regexes, streams
from xbackend.dialects.shell.call import Call, Options
from xbackend.dialects.shell.shell import Shell
from xbackend.dialects.shell.values import CannotEvaluate, SymbolicText


@dataclass(frozen=True)
class Output:
    """What a program prints, and its exit status."""

    text: str | SymbolicText
    status: int | None = 0


@dataclass(frozen=True)
class Invocation:
    """One call of a modelled program, with access to its arguments and its input."""

    shell: Shell
    call: Call

    def require_arguments(self) -> list[str]:
        """Return the arguments as strings. Raises CannotEvaluate if any is unknown."""
        return [_require_set_and_known(word) for word in self.call.arguments]

    def parse_options(self, letters: str, arguments: list[str] | None = None) -> Options:
        """Parse `arguments`, by default the call's own, as GNU programs do: options may follow operands.

        `letters` is a getopt specification, such as `"d:s"`. Raises CannotEvaluate for an option that is not listed or
        is repeated.
        """
        try:
            pairs, operands = getopt.gnu_getopt(self.require_arguments() if arguments is None else arguments, letters)
        except getopt.GetoptError:
            raise CannotEvaluate from None
        values = {option[1]: value for option, value in pairs}
        if len(values) < len(pairs):
            raise CannotEvaluate
        return Options(values, operands)

    def read_input(self, files: list[str]) -> str:
        """Return the text of the only file in `files`, or of the standard input.

        Raises CannotEvaluate for several files.
        """
        location = self.call.location
        if len(files) > 1:
            raise CannotEvaluate
        if is_standard_input(files):
            text = _require_set_and_known(streams.read_all(self.shell.state, location))
        else:
            text = _require_set_and_known(
                streams.read_file(self.shell.state, SymbolicText.known(files[0], location), location)
            )
        self.charge_budget(len(text) / 50 + text.count("\n") / 5)
        return text

    def read_lines(self, files: list[str]) -> list[str]:
        """Return the input's lines, without their line ends."""
        text = self.read_input(files)
        if "\0" in text:
            raise CannotEvaluate
        return text.removesuffix("\n").split("\n") if text else []

    def charge_budget(self, steps: float) -> None:
        """Count work against the reader's limit. One step is about the cost of one command."""
        self.shell.charge_budget(steps, self.call.location)

    def compile_regex(self, source: str, *, extended: bool, ignores_case: bool = False) -> regexes.Regex:
        """Compile a POSIX regular expression, in the basic or the `extended` syntax."""
        return regexes.Regex(source, self.charge_budget, extended=extended, ignores_case=ignores_case)


def is_standard_input(files: list[str]) -> bool:
    """Whether a program with these file operands reads its standard input: there are none, or only `-`."""
    return files in ([], ["-"])


def _require_set_and_known(text: SymbolicText) -> str:
    """Return the text as a string, or raise CannotEvaluate.

    An unset variable also raises CannotEvaluate. Otherwise `echo $GPUS | wc -w` would give 0, as if the script had
    stated it.
    """
    if text.unknown_part:
        raise CannotEvaluate(text.unknown_part)
    return text.require_known()


def make_line_output(lines: list[str]) -> Output:
    """Return the output of a program that prints these lines and succeeds."""
    return Output("".join(f"{line}\n" for line in lines))
