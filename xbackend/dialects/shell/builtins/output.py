"""Simulates `echo` and `printf`. Their output is kept in memory, so that `$(echo a)` has a value."""

import itertools
import math
import re
from dataclasses import replace
from fractions import Fraction

from xbackend.dialects.shell import escapes, streams
from xbackend.dialects.shell.assignment import parse_reference, try_assign
from xbackend.dialects.shell.call import Call
from xbackend.dialects.shell.limits import check_length
from xbackend.dialects.shell.shell import Shell
from xbackend.dialects.shell.state import UNKNOWN_STATUS, Status
from xbackend.dialects.shell.values import (
    CannotEvaluate,
    SymbolicText,
    join_words,
    require_ascii,
    require_known_word_count,
)
from xbackend.job.findings import SourceLocation

#: Matches one conversion, such as `%-5.2f`. The groups are its flags, width, precision and type letter.
_CONVERSION = re.compile(r"%([-+ 0#]*)(\*|\d{0,4})(?:\.(\*|\d{0,2}))?(.?)", re.S | re.ASCII)
#: Matches a hexadecimal, octal or decimal integer that is short enough to fit in 64 bits.
_INTEGER = re.compile(r"[-+]?(?:0[xX][0-9a-fA-F]{1,15}|0[0-7]{0,18}|[1-9][0-9]{0,17})")
_INTEGER_CONVERSIONS = frozenset("diuxXo")
_DECIMAL_CONVERSIONS = frozenset("feEgG")
#: Matches a number such as `1.5`, `.5` or `3e-4`.
_DECIMAL = re.compile(r"[-+]?(?:[0-9]{1,18}\.?[0-9]{0,20}|\.[0-9]{1,20})(?:[eE][-+]?[0-9]{1,2})?")


def simulate_echo(shell: Shell, call: Call) -> Status:
    """Print the arguments, after any of the options `-n`, `-e` and `-E`."""
    words = call.arguments
    letters = ""
    while words and (words[0].expands_to_nothing or re.fullmatch("-[neE]+", words[0].known_value or "")):
        # An unset variable is skipped only to reach an option. Otherwise it stays, so that it can be reported.
        if words[0].expands_to_nothing and not any(word.known_prefix.startswith("-") for word in words):
            break
        letters += words[0].known_part
        words = words[1:]

    text = join_words(words, " ", call.location)
    interprets_escapes = letters.rfind("e") > letters.rfind("E")
    if interprets_escapes and "\\" in text.known_part:
        try:
            text = SymbolicText.known(escapes.unescape(text.require_known(), escapes.IN_ECHO), call.location)
        except CannotEvaluate as error:
            text = SymbolicText((error.to_fragment("echo -e", call.location),))

    if "n" not in letters:
        text += SymbolicText.known("\n", call.location)
    streams.write(shell, text, call.location)
    return 0


def simulate_printf(shell: Shell, call: Call) -> Status:
    """Print formatted arguments, or with `-v` assign them to a variable."""
    words = [word for word in call.arguments if not word.expands_to_nothing]
    target = None
    if words and words[0].known_value == "-v":
        if len(words) < 2:
            raise CannotEvaluate
        target = parse_reference(shell, words[1].require_known(), call.location)
        words = words[2:]

    if words and words[0].known_value == "--":
        words = words[1:]
    elif words and words[0].known_prefix.startswith("-"):
        raise CannotEvaluate

    if words and re.search(r"%[-+ #\d.]*n", words[0].known_part.replace("%%", "")):
        raise CannotEvaluate  # %n assigns to a variable.
    status: Status = 0
    try:
        text = _Formatter(shell, require_known_word_count(words), call.location).format()
    except CannotEvaluate as error:
        text = SymbolicText((error.to_fragment("printf", call.location),))
        streams.write_error(shell, call.location)

    if text.known_value is None:
        status = UNKNOWN_STATUS
    if target is None:
        streams.write(shell, text, call.location)
    elif "\0" in text.known_part or not try_assign(shell, replace(target, value=text)):
        raise CannotEvaluate
    return status


class _Formatter:
    """Computes the output of `printf`. The first of `words` is the format, and the others are its arguments."""

    def __init__(self, shell: Shell, words: list[SymbolicText], location: SourceLocation) -> None:
        if not words:
            raise CannotEvaluate
        self._shell = shell
        self._format = words[0].require_known()
        self._format_word = words[0]
        #: The arguments that are left, with the next one last.
        self._arguments = list(reversed(words[1:]))
        self._location = location

    def format(self) -> SymbolicText:
        """Return the output. The format is used again for as long as arguments are left."""
        if not re.search(r"[%\\]", self._format):
            return self._format_word
        parts: list[SymbolicText] = []
        size = 0
        while True:
            count = len(self._arguments)
            self._shell.charge_budget(1 + len(self._format) / 20, self._location)
            position = 0
            for conversion in _CONVERSION.finditer(self._format):
                parts += [
                    self._unescape_literal(self._format[position : conversion.start()]),
                    self._convert(conversion),
                ]
                size += len(str(parts[-1])) + len(str(parts[-2]))
                check_length(size, self._location)
                position = conversion.end()
            parts.append(self._unescape_literal(self._format[position:]))
            # A format that consumes no argument is used only once.
            if not self._arguments or len(self._arguments) == count:
                fragments = itertools.chain.from_iterable(part.fragments for part in parts)
                return SymbolicText(tuple(fragments))

    def _unescape_literal(self, text: str) -> SymbolicText:
        return SymbolicText.known(escapes.unescape(text, escapes.IN_FORMAT), self._location)

    def _take_argument(self) -> SymbolicText:
        return self._arguments.pop() if self._arguments else SymbolicText()

    def _parse_size(self, written: str | None) -> int | None:
        """Return a conversion's width or precision, or None if it has none. A `*` takes it from the next argument."""
        if written == "*":
            written = self._take_argument().require_known()
            if not re.fullmatch("0|[1-9][0-9]{0,2}", written):
                raise CannotEvaluate
        return None if written is None else int(written or 0)

    def _convert(self, conversion: re.Match[str]) -> SymbolicText:
        """Format the next argument by one conversion, such as `%5.2f`. Only a plain `%s` keeps unknown parts."""
        flags, written_width, written_precision, kind = conversion.groups()
        if conversion[0] == "%%":
            return SymbolicText.known("%", self._location)
        width = self._parse_size(written_width)
        precision = self._parse_size(written_precision)
        argument = self._take_argument()
        if conversion[0] == "%s":
            return argument
        if argument.unknown_part:
            raise CannotEvaluate(argument.unknown_part)

        text = argument.require_known()
        specification = f"%{flags}{width or ''}"
        if precision is not None:
            specification += f".{precision}"

        if kind in _INTEGER_CONVERSIONS and precision is None and "#" not in flags:
            return SymbolicText.known(_format_integer(specification + kind, text or "0"), self._location)
        if kind in _DECIMAL_CONVERSIONS:
            return SymbolicText.known(_format_decimal(specification + kind, text or "0"), self._location)

        if width or precision is not None:
            require_ascii(text)
        return SymbolicText.known(f"{specification}s" % _format_string(kind, text), self._location)


def _format_string(kind: str, text: str) -> str:
    """Return an argument as `%s`, `%b`, `%c` or `%q` prints it."""
    if kind == "b":
        return escapes.unescape(text, escapes.IN_ARGUMENT)
    if kind == "c" and text:
        return require_ascii(text)[0]
    if kind == "q" and re.fullmatch(r"[\w ./:=@%+-]*", text, re.ASCII):
        return text.replace(" ", "\\ ") or "''"
    if kind != "s":
        raise CannotEvaluate
    return text


def _format_integer(specification: str, text: str) -> str:
    """Format a decimal, octal or hexadecimal argument, or the code of a character after a quote."""
    if re.fullmatch("['\"][ -~]", text):
        text = str(ord(text[1]))
    if not _INTEGER.fullmatch(text):
        raise CannotEvaluate
    is_octal = re.fullmatch("[-+]?0[0-7]+", text)
    number = int(text, 8 if is_octal else 0)
    if specification[-1] in "uxXo" and (number < 0 or "+" in specification or " " in specification):
        raise CannotEvaluate
    return specification % number


def _format_decimal(specification: str, text: str) -> str:
    """Format a floating-point argument.

    Raises CannotEvaluate if bash's long double could round differently from a float.
    """
    if not _DECIMAL.fullmatch(text):
        raise CannotEvaluate
    number = float(text)
    if Fraction(number) != Fraction(text):
        neighbours = (math.nextafter(number, -math.inf), math.nextafter(number, math.inf))
        if specification % neighbours[0] != specification % neighbours[1]:
            raise CannotEvaluate
    return specification % number
