"""Simulates small text filters, such as `cat`, `tee`, `wc`, `head`, `sort` and `xargs`, without executing them."""

import itertools
import re
import shlex
from fractions import Fraction

from xbackend.dialects.shell import streams
from xbackend.dialects.shell.call import parse_count
from xbackend.dialects.shell.state import UNKNOWN_STATUS, File
from xbackend.dialects.shell.tools.invocation import Invocation, Output, is_standard_input, make_line_output
from xbackend.dialects.shell.values import (
    CannotEvaluate,
    SymbolicText,
    make_unknown_text,
    require_ascii,
    require_known_word_count,
)

#: Matches one line, with its newline if it has one.
_LINE = re.compile("[^\n]*\n|[^\n]+")
_BEYOND_PRINTABLE_ASCII = re.compile("[^ -~\t\n]")
#: Locales agree on the order of digits and small letters only.
_LOCALE_INDEPENDENT_LINE = re.compile("[0-9a-z]*")
#: A number with no needless zeros, so that equal numbers are equal lines.
_CANONICAL_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,17}|-?(?:0|[1-9][0-9]{0,17})\.[0-9]{0,9}[1-9]")
#: xargs may run its command several times for a much longer input.
_MAX_XARGS_INPUT = 10_000


def simulate_cat(invocation: Invocation) -> Output:
    """Print files or the input, with their unknown parts in place."""
    state = invocation.shell.state
    text = SymbolicText()
    for name in require_known_word_count(invocation.call.arguments) or [
        SymbolicText.known("-", invocation.call.location)
    ]:
        if name.known_value == "-":
            text += streams.read_all(state, invocation.call.location)
        elif name.known_prefix.startswith("-"):
            raise CannotEvaluate
        else:
            text += streams.read_file(state, name, invocation.call.location)
    return Output(text, UNKNOWN_STATUS if text.known_value is None else 0)


def simulate_tee(invocation: Invocation) -> Output:
    """Copy the input to the output and to files."""
    options = invocation.parse_options("a")
    state = invocation.shell.state
    location = invocation.call.location

    paths = []
    for name in options.operands:
        path = streams.resolve_path(state, SymbolicText.known(name, location))
        is_regular_file = path and path.startswith("/") and not path.startswith("/dev/")
        if path is None or not is_regular_file:
            raise CannotEvaluate
        paths.append(path)

    text = streams.read_all(state, location)
    are_writable = all(streams.is_writable(invocation.shell, path) for path in paths)
    for path in paths:
        if "a" not in options:
            state.virtual_files[path] = File(SymbolicText(), is_stale=not are_writable)
        streams.append(invocation.shell, path, text, location)
    return Output(text, 0 if are_writable else UNKNOWN_STATUS)


def simulate_wc(invocation: Invocation) -> Output:
    """Print one count: of lines (`-l`), of words (`-w`), or of characters."""
    options = invocation.parse_options("clmw")
    if len(options.values) != 1:
        raise CannotEvaluate

    text = invocation.read_input(options.operands)
    if "l" in options:
        count = text.count("\n")
    elif _BEYOND_PRINTABLE_ASCII.search(text):
        raise CannotEvaluate
    elif "w" in options:
        count = len(text.split())
    else:
        count = len(text)

    columns = [str(count), *options.operands]
    return make_line_output([" ".join(columns)])


def simulate_head_or_tail(invocation: Invocation) -> Output:
    """Print the first or last lines (`-n`) or bytes (`-c`), according to the program's name."""
    arguments = invocation.require_arguments()
    if arguments and re.fullmatch("-[0-9]+", arguments[0]):  # `-3` is the older spelling of `-n 3`.
        arguments = ["-n", arguments[0][1:], *arguments[1:]]
    options = invocation.parse_options("c:n:", arguments)
    if len(options.values) > 1:
        raise CannotEvaluate

    amount = options.get_text("c", options.get_text("n", "10"))
    sign = amount[0] if amount.startswith(("+", "-")) else ""
    count = parse_count(amount.removeprefix(sign))

    text = invocation.read_input(options.operands)
    units = list(require_ascii(text)) if "c" in options else _LINE.findall(text)
    start_of_last = max(len(units) - count, 0)

    if invocation.call.name.endswith("tail"):
        # `tail -n +3` starts at the third line.
        start = max(count - 1, 0) if sign == "+" else start_of_last
        return Output("".join(units[start:]))

    if is_standard_input(options.operands):  # How much head leaves unread depends on whether its input is a pipe.
        streams.put_back(invocation.shell.state, make_unknown_text("the input", invocation.call.location))
    # `head -n -3` leaves out the last three lines.
    end = start_of_last if sign == "-" else count
    return Output("".join(units[:end]))


def simulate_sort(invocation: Invocation) -> Output:
    """Sort lines whose order is the same in every locale."""
    options = invocation.parse_options("nru")
    lines = invocation.read_lines(options.operands)
    allowed = _CANONICAL_NUMBER if "n" in options else _LOCALE_INDEPENDENT_LINE
    if not all(allowed.fullmatch(line) for line in lines):
        raise CannotEvaluate
    if "u" in options:
        lines = list(set(lines))
    if "n" in options:
        return make_line_output(sorted(lines, key=Fraction, reverse="r" in options))
    return make_line_output(sorted(lines, reverse="r" in options))


def simulate_uniq(invocation: Invocation) -> Output:
    """Print each run of equal lines once."""
    lines = invocation.read_lines(invocation.parse_options("").operands)
    return make_line_output([line for line, _ in itertools.groupby(lines)])


def simulate_rev(invocation: Invocation) -> Output:
    """Print each line backwards."""
    text = require_ascii(invocation.read_input(invocation.parse_options("").operands))
    reversed_lines = [line[::-1] for line in text.split("\n")]
    return Output("\n".join(reversed_lines))


def simulate_tac(invocation: Invocation) -> Output:
    """Print the lines from the last to the first."""
    text = invocation.read_input(invocation.parse_options("").operands)
    lines = _LINE.findall(text)
    return Output("".join(reversed(lines)))


def simulate_paste(invocation: Invocation) -> Output:
    """Join all lines into one, as `paste -s` does."""
    options = invocation.parse_options("sd:")
    delimiter = require_ascii(options.get_text("d", "\t"))
    if "s" not in options or len(delimiter) != 1 or delimiter == "\\":
        raise CannotEvaluate
    return make_line_output([delimiter.join(invocation.read_lines(options.operands))])


def simulate_xargs(invocation: Invocation) -> Output:
    """Simulate `xargs [-n N] [echo]`, which prints the input's words, N to a line.

    Any other form raises CannotEvaluate.
    """
    found = re.fullmatch(r"(?:-n ?([1-9][0-9]?) ?)?(?:echo)?", " ".join(invocation.require_arguments()))
    if not found:
        raise CannotEvaluate
    text = invocation.read_input([])
    if re.search(r"[\\\0\r\v\f]", text) or len(text) > _MAX_XARGS_INPUT:
        raise CannotEvaluate

    words: list[str] = []
    try:
        for line in text.split("\n"):
            words += shlex.split(line)
    except ValueError:
        raise CannotEvaluate from None
    if any(not word or re.fullmatch("-[neE]+|--help|--version", word) for word in words):
        raise CannotEvaluate

    words_per_line = int(found[1] or len(words) + 1)
    lines = [" ".join(words[start : start + words_per_line]) for start in range(0, len(words), words_per_line)]
    return make_line_output(lines or [""])
