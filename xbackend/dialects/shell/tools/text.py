"""Simulates small text filters, such as `cat`, `tee`, `wc`, `head`, `sort` and `xargs`, without executing them."""

import itertools
import re
import shlex
from fractions import Fraction

from xbackend.dialects.shell import streams
from xbackend.dialects.shell.call import parse_count
from xbackend.dialects.shell.state import UNKNOWN_STATUS, File
from xbackend.dialects.shell.tools.invocation import Invocation, Output, as_lines, is_standard_input
from xbackend.dialects.shell.values import Text, Unknown, require_ascii, require_known_count, unknown_text

#: Matches one line, with its newline if it has one.
_LINE = re.compile("[^\n]*\n|[^\n]+")
_BEYOND_PRINTABLE_ASCII = re.compile("[^ -~\t\n]")
#: Locales agree on the order of digits and small letters only.
_SORTS_ALIKE_EVERYWHERE = re.compile("[0-9a-z]*")
#: A number with no needless zeros, so that equal numbers are equal lines.
_CANONICAL_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,17}|-?(?:0|[1-9][0-9]{0,17})\.[0-9]{0,9}[1-9]")
#: xargs may run its command several times for a much longer input.
_MAX_XARGS_INPUT = 10_000


def cat(tool: Invocation) -> Output:
    """Print files or the input, with their unknown parts in place."""
    state = tool.shell.state
    text = Text()
    for name in require_known_count(tool.call.arguments) or [Text.known("-", tool.call.place)]:
        if name.exact == "-":
            text += streams.read_all(state, tool.call.place)
        elif name.known_prefix.startswith("-"):
            raise Unknown
        else:
            text += streams.read_file(state, name, tool.call.place)
    return Output(text, UNKNOWN_STATUS if text.exact is None else 0)


def tee(tool: Invocation) -> Output:
    """Copy the input to the output and to files."""
    options = tool.options("a")
    state = tool.shell.state
    place = tool.call.place

    paths = []
    for name in options.operands:
        path = streams.resolve_path(state, Text.known(name, place))
        is_regular_file = path and path.startswith("/") and not path.startswith("/dev/")
        if path is None or not is_regular_file:
            raise Unknown
        paths.append(path)

    text = streams.read_all(state, place)
    are_writable = all(streams.is_writable(tool.shell, path) for path in paths)
    for path in paths:
        if "a" not in options:
            state.files[path] = File(Text(), is_stale=not are_writable)
        streams.append(tool.shell, path, text, place)
    return Output(text, 0 if are_writable else UNKNOWN_STATUS)


def wc(tool: Invocation) -> Output:
    """Print one count: of lines (`-l`), of words (`-w`), or of characters."""
    options = tool.options("clmw")
    if len(options.values) != 1:
        raise Unknown

    text = tool.input(options.operands)
    if "l" in options:
        count = text.count("\n")
    elif _BEYOND_PRINTABLE_ASCII.search(text):
        raise Unknown
    elif "w" in options:
        count = len(text.split())
    else:
        count = len(text)

    columns = [str(count), *options.operands]
    return as_lines([" ".join(columns)])


def head_or_tail(tool: Invocation) -> Output:
    """Print the first or last lines (`-n`) or bytes (`-c`), according to the program's name."""
    arguments = tool.arguments()
    if arguments and re.fullmatch("-[0-9]+", arguments[0]):  # `-3` is the older spelling of `-n 3`.
        arguments = ["-n", arguments[0][1:], *arguments[1:]]
    options = tool.options("c:n:", arguments)
    if len(options.values) > 1:
        raise Unknown

    amount = options.text("c", options.text("n", "10"))
    sign = amount[0] if amount.startswith(("+", "-")) else ""
    count = parse_count(amount.removeprefix(sign))

    text = tool.input(options.operands)
    units = list(require_ascii(text)) if "c" in options else _LINE.findall(text)
    start_of_last = max(len(units) - count, 0)

    if tool.call.name.endswith("tail"):
        # `tail -n +3` starts at the third line.
        start = max(count - 1, 0) if sign == "+" else start_of_last
        return Output("".join(units[start:]))

    if is_standard_input(options.operands):  # How much head leaves unread depends on whether its input is a pipe.
        streams.put_back(tool.shell.state, unknown_text("the input", tool.call.place))
    # `head -n -3` leaves out the last three lines.
    end = start_of_last if sign == "-" else count
    return Output("".join(units[:end]))


def sort(tool: Invocation) -> Output:
    """Sort lines whose order is the same in every locale."""
    options = tool.options("nru")
    lines = tool.lines(options.operands)
    allowed = _CANONICAL_NUMBER if "n" in options else _SORTS_ALIKE_EVERYWHERE
    if not all(allowed.fullmatch(line) for line in lines):
        raise Unknown
    if "u" in options:
        lines = list(set(lines))
    if "n" in options:
        return as_lines(sorted(lines, key=Fraction, reverse="r" in options))
    return as_lines(sorted(lines, reverse="r" in options))


def uniq(tool: Invocation) -> Output:
    """Print each run of equal lines once."""
    lines = tool.lines(tool.options("").operands)
    return as_lines([line for line, _ in itertools.groupby(lines)])


def rev(tool: Invocation) -> Output:
    """Print each line backwards."""
    text = require_ascii(tool.input(tool.options("").operands))
    reversed_lines = [line[::-1] for line in text.split("\n")]
    return Output("\n".join(reversed_lines))


def tac(tool: Invocation) -> Output:
    """Print the lines from the last to the first."""
    text = tool.input(tool.options("").operands)
    lines = _LINE.findall(text)
    return Output("".join(reversed(lines)))


def paste(tool: Invocation) -> Output:
    """Join all lines into one, as `paste -s` does."""
    options = tool.options("sd:")
    delimiter = require_ascii(options.text("d", "\t"))
    if "s" not in options or len(delimiter) != 1 or delimiter == "\\":
        raise Unknown
    return as_lines([delimiter.join(tool.lines(options.operands))])


def xargs(tool: Invocation) -> Output:
    """Model `xargs [-n N] [echo]`, which prints the input's words, N to a line. Any other form raises Unknown."""
    found = re.fullmatch(r"(?:-n ?([1-9][0-9]?) ?)?(?:echo)?", " ".join(tool.arguments()))
    if not found:
        raise Unknown
    text = tool.input([])
    if re.search(r"[\\\0\r\v\f]", text) or len(text) > _MAX_XARGS_INPUT:
        raise Unknown

    words: list[str] = []
    try:
        for line in text.split("\n"):
            words += shlex.split(line)
    except ValueError:
        raise Unknown from None
    if any(not word or re.fullmatch("-[neE]+|--help|--version", word) for word in words):
        raise Unknown

    words_per_line = int(found[1] or len(words) + 1)
    lines = [" ".join(words[start : start + words_per_line]) for start in range(0, len(words), words_per_line)]
    return as_lines(lines or [""])
