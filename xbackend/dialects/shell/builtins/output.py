"""Models of `echo` and `printf`. They write to the simulated standard output, so that `$(echo a)` has a value.

Terms from the rest of the shell reader:

- A model takes the `Shell` and the `Call`, the expanded words of the command. It updates `shell.state` and returns the
  exit status, or UNKNOWN_STATUS if only running the script would reveal it. It raises `Unknown` for a case that it
  cannot compute, and the caller then marks all that the builtin could have changed as unknown.
- A `Text` is a string made of known and unknown `Fragment`s. `exact` is the string, or None if any part is unknown;
  `require_exact()` returns the string or raises Unknown; `known_prefix` is the text before the first unknown part;
  `known_part` is the text without its unknown parts; `unknown_part` is the first unknown fragment, or None;
  `expands_to_nothing` marks an unquoted unset variable, which bash drops.
- `require_known_count` drops unquoted unset variables from a list of words, and raises Unknown if the number of words
  is unknown.
- `spend_steps` counts estimated work against the reader's limit.
"""

import itertools
import math
import re
from dataclasses import replace
from fractions import Fraction

from xbackend.dialects.shell import escapes, streams
from xbackend.dialects.shell.assignment import assign, parse_reference
from xbackend.dialects.shell.call import Call
from xbackend.dialects.shell.limits import check_length
from xbackend.dialects.shell.shell import Shell
from xbackend.dialects.shell.state import UNKNOWN_STATUS, Status
from xbackend.dialects.shell.values import Text, Unknown, join_words, require_ascii, require_known_count
from xbackend.job.findings import Place

#: Matches one conversion, such as `%-5.2f`. The groups are its flags, width, precision and type letter.
_CONVERSION = re.compile(r"%([-+ 0#]*)(\*|\d{0,4})(?:\.(\*|\d{0,2}))?(.?)", re.S | re.ASCII)
#: Matches a hexadecimal, octal or decimal integer that is short enough to fit in 64 bits.
_INTEGER = re.compile(r"[-+]?(?:0[xX][0-9a-fA-F]{1,15}|0[0-7]{0,18}|[1-9][0-9]{0,17})")
_DECIMAL = re.compile(r"[-+]?(?:[0-9]{1,18}\.?[0-9]{0,20}|\.[0-9]{1,20})(?:[eE][-+]?[0-9]{1,2})?")


def echo(shell: Shell, call: Call) -> Status:
    """Print the arguments, after any of the options `-n`, `-e` and `-E`."""
    words = call.arguments
    letters = ""
    while words and (words[0].expands_to_nothing or re.fullmatch("-[neE]+", words[0].exact or "")):
        # An unset variable is skipped only to reach an option. Otherwise it stays, so that it can be reported.
        if words[0].expands_to_nothing and not any(word.known_prefix.startswith("-") for word in words):
            break
        letters += words[0].known_part
        words = words[1:]

    text = join_words(words, " ", call.place)
    interprets_escapes = letters.rfind("e") > letters.rfind("E")
    if interprets_escapes and "\\" in text.known_part:
        try:
            text = Text.known(escapes.unescape(text.require_exact(), escapes.IN_ECHO), call.place)
        except Unknown as unknown:
            text = Text((unknown.as_fragment("echo -e", call.place),))

    if "n" not in letters:
        text += Text.known("\n", call.place)
    streams.write(shell, text, call.place)
    return 0


def printf(shell: Shell, call: Call) -> Status:
    """Print formatted arguments, or with `-v` assign them to a variable."""
    words = [word for word in call.arguments if not word.expands_to_nothing]
    target = None
    if words and words[0].exact == "-v":
        if len(words) < 2:
            raise Unknown
        target = parse_reference(shell, words[1].require_exact(), call.place)
        words = words[2:]

    if words and words[0].exact == "--":
        words = words[1:]
    elif words and words[0].known_prefix.startswith("-"):
        raise Unknown

    if words and re.search(r"%[-+ #\d.]*n", words[0].known_part.replace("%%", "")):
        raise Unknown  # %n assigns to a variable.
    status: Status = 0
    try:
        text = _Formatter(shell, require_known_count(words), call.place).format()
    except Unknown as unknown:
        text = Text((unknown.as_fragment("printf", call.place),))
        streams.write_error(shell, call.place)

    if text.exact is None:
        status = UNKNOWN_STATUS
    if target is None:
        streams.write(shell, text, call.place)
    elif "\0" in text.known_part or not assign(shell, replace(target, value=text)):
        raise Unknown
    return status


class _Formatter:
    """Computes the output of `printf`. The first of `words` is the format, and the others are its arguments."""

    def __init__(self, shell: Shell, words: list[Text], place: Place) -> None:
        if not words:
            raise Unknown
        self._shell = shell
        self._format = words[0].require_exact()
        self._format_word = words[0]
        #: The arguments that are left, with the next one last.
        self._arguments = words[:0:-1]
        self._place = place

    def format(self) -> Text:
        """Return the output. The format is used again for as long as arguments are left."""
        if not re.search(r"[%\\]", self._format):
            return self._format_word
        parts: list[Text] = []
        size = 0
        while True:
            count = len(self._arguments)
            self._shell.spend_steps(1 + len(self._format) / 20, self._place)
            position = 0
            for conversion in _CONVERSION.finditer(self._format):
                parts += [self._literal(self._format[position : conversion.start()]), self._convert(conversion)]
                size += len(str(parts[-1])) + len(str(parts[-2]))
                check_length(size, self._place)
                position = conversion.end()
            parts.append(self._literal(self._format[position:]))
            if len(self._arguments) in (0, count):
                fragments = itertools.chain.from_iterable(part.fragments for part in parts)
                return Text(tuple(fragments))

    def _literal(self, text: str) -> Text:
        return Text.known(escapes.unescape(text, escapes.IN_FORMAT), self._place)

    def _next_argument(self) -> Text:
        return self._arguments.pop() if self._arguments else Text()

    def _size(self, written: str | None) -> int | None:
        """Return a conversion's width or precision, or None if it has none. A `*` takes it from the next argument."""
        if written == "*":
            written = self._next_argument().require_exact()
            if not re.fullmatch("0|[1-9][0-9]{0,2}", written):
                raise Unknown
        return None if written is None else int(written or 0)

    def _convert(self, conversion: re.Match[str]) -> Text:
        """Format the next argument by one conversion, such as `%5.2f`. Only a plain `%s` keeps unknown parts."""
        flags, written_width, written_precision, kind = conversion.groups()
        if conversion[0] == "%%":
            return Text.known("%", self._place)
        width = self._size(written_width)
        precision = self._size(written_precision)
        argument = self._next_argument()
        if conversion[0] == "%s":
            return argument
        if argument.unknown_part:
            raise Unknown(argument.unknown_part)

        text = argument.require_exact()
        specification = f"%{flags}{width or ''}"
        if precision is not None:
            specification += f".{precision}"

        if kind and kind in "diuxXo" and precision is None and "#" not in flags:
            return Text.known(_format_integer(specification + kind, text or "0"), self._place)
        if kind and kind in "feEgG":
            return Text.known(_format_decimal(specification + kind, text or "0"), self._place)

        if width or precision is not None:
            require_ascii(text)
        return Text.known(f"{specification}s" % _format_string(kind, text), self._place)


def _format_string(kind: str, text: str) -> str:
    """Return an argument as `%s`, `%b`, `%c` or `%q` prints it."""
    if kind == "b":
        return escapes.unescape(text, escapes.IN_ARGUMENT)
    if kind == "c" and text:
        return require_ascii(text)[0]
    if kind == "q" and re.fullmatch(r"[\w ./:=@%+-]*", text, re.ASCII):
        return text.replace(" ", "\\ ") or "''"
    if kind != "s":
        raise Unknown
    return text


def _format_integer(specification: str, text: str) -> str:
    """Format a decimal, octal or hexadecimal argument, or the code of a character after a quote."""
    if re.fullmatch("['\"][ -~]", text):
        text = str(ord(text[1]))
    if not _INTEGER.fullmatch(text):
        raise Unknown
    is_octal = re.fullmatch("[-+]?0[0-7]+", text)
    number = int(text, 8 if is_octal else 0)
    if specification[-1] in "uxXo" and (number < 0 or "+" in specification or " " in specification):
        raise Unknown
    return specification % number


def _format_decimal(specification: str, text: str) -> str:
    """Format a floating-point argument. Raises Unknown if bash's long double could round differently from a float."""
    if not _DECIMAL.fullmatch(text):
        raise Unknown
    number = float(text)
    if Fraction(number) != Fraction(text):
        neighbours = (math.nextafter(number, -math.inf), math.nextafter(number, math.inf))
        if specification % neighbours[0] != specification % neighbours[1]:
            raise Unknown
    return specification % number
