"""The filters of coreutils and their kin: `cat`, `tr`, `cut`, `wc`, `head`, `sort`, `xargs` and others."""

import itertools
import re
import shlex
from fractions import Fraction

from xbackend.dialects.shell import escapes, streams
from xbackend.dialects.shell.call import parse_count
from xbackend.dialects.shell.patterns import CLASSES
from xbackend.dialects.shell.state import File
from xbackend.dialects.shell.tools.invocation import Invocation, Output, as_lines
from xbackend.dialects.shell.values import Text, Unknown, require_ascii, require_known_count, unknown_text

_LINE = re.compile("[^\n]*\n|[^\n]+")
#: The longest set of tr, or list of cut, that is modelled.
_MAX_LIST_LENGTH = 200
#: xargs may run its command several times for a much longer input.
_MAX_XARGS_INPUT = 10_000


def cat(tool: Invocation) -> Output:
    """Print files or the input, with their unknown parts in place."""
    state = tool.shell.state
    text = Text()
    for name in require_known_count(tool.call.arguments) or [Text.known("-", tool.call.place)]:
        if name.exact == "-":
            text += streams.read_all(state, tool.call.place)
        elif name.known_start.startswith("-"):
            raise Unknown
        else:
            text += streams.read_file(state, name, tool.call.place)
    return Output(text, None if text.exact is None else 0)


def tee(tool: Invocation) -> Output:
    """Copy the input to the output and to files."""
    options = tool.options("a")
    state = tool.shell.state
    place = tool.call.place
    paths = [streams.resolve_path(state, Text.known(name, place)) or "" for name in options.operands]
    if not all(path.startswith("/") and not path.startswith("/dev/") for path in paths):
        raise Unknown
    text = streams.read_all(state, place)
    are_writable = all(streams.is_writable(tool.shell, path) for path in paths)
    for path in paths:
        if "a" not in options:
            state.files[path] = File(Text(), is_stale=not are_writable)
        streams.append(tool.shell, path, text, place)
    return Output(text, 0 if are_writable else None)


def tr(tool: Invocation) -> Output:
    """Translate, delete or squeeze ASCII characters."""
    options = tool.options("cds")
    sets = [_expand_set(operand) for operand in options.operands]
    text = require_ascii(tool.input([]))
    if sets and "c" in options:
        sets[0] = "".join(chr(code) for code in range(128) if chr(code) not in sets[0])
    if "d" in options and len(sets) == (2 if "s" in options else 1):
        text = text.translate(dict.fromkeys(map(ord, sets[0])))
    elif "d" not in options and len(sets) == 2 and sets[1]:
        if "[:" in options.operands[1] and not set(options.operands) <= {"[:upper:]", "[:lower:]"}:
            raise Unknown
        # The second set's last character is repeated to the first set's length.
        length = len(sets[0])
        replacements = sets[1].ljust(length, sets[1][-1])[:length]
        text = text.translate(str.maketrans(sets[0], replacements))
    elif "d" in options or "s" not in options or len(sets) != 1:
        raise Unknown
    if "s" in options:
        runs = itertools.groupby(text)
        text = "".join(character if character in sets[-1] else "".join(run) for character, run in runs)
    return Output(text)


def _expand_set(written: str) -> str:
    """Return the characters of one of tr's sets, with its ranges, classes and escapes spelt out."""
    if len(written) > _MAX_LIST_LENGTH or re.search(
        r"\[=|\[.+\*|\\[^nrt\\0-7]|\\$", require_ascii(written).replace("\\\\", "")
    ):
        raise Unknown
    character = r"(\\[0-7]{1,3}|\\.|.)"
    characters = ""
    for name, first, last in re.findall(rf"\[:(\w+):\]|{character}(?:-{character})?", written, re.S):
        if name:
            if name not in CLASSES:
                raise Unknown
            characters += "".join(sorted(CLASSES[name]))
            continue
        low = ord(escapes.unescape(first, escapes.IN_FORMAT))
        high = ord(escapes.unescape(last or first, escapes.IN_FORMAT))
        if low > high:
            raise Unknown
        characters += "".join(map(chr, range(low, high + 1)))
    return characters


def cut(tool: Invocation) -> Output:
    """Print the chosen fields or characters of each line."""
    options = tool.options("b:c:d:f:s")
    lists = [options.values[letter] for letter in "bcf" if letter in options]
    delimiter = options.text("d", "\t")
    if len(lists) != 1 or len(delimiter) != 1 or delimiter == "\n" or ("f" not in options and len(options.values) > 1):
        raise Unknown
    if len(lists[0]) > _MAX_LIST_LENGTH:
        raise Unknown
    ranges = [_parse_range(item) for item in lists[0].split(",")]
    lines = []
    for line in tool.lines(options.operands):
        if "f" in options and require_ascii(delimiter) not in line:
            if "s" not in options:
                lines.append(line)
            continue
        parts = line.split(delimiter) if "f" in options else list(require_ascii(line))
        kept = [part for number, part in enumerate(parts, 1) if any(number in wanted for wanted in ranges)]
        lines.append(delimiter.join(kept) if "f" in options else "".join(kept))
    return as_lines(lines)


def _parse_range(written: str) -> range:
    """Parse `N`, `N-M`, `N-` or `-M` in a list of cut."""
    first, dash, last = written.partition("-")
    start = parse_count(first or "1")
    end = parse_count(last or "999999999") if dash else start
    if not 1 <= start <= end or not (first or last):
        raise Unknown
    return range(start, end + 1)


def wc(tool: Invocation) -> Output:
    """Print one count: of lines, words or characters."""
    options = tool.options("clmw")
    if len(options.values) != 1:
        raise Unknown
    text = tool.input(options.operands)
    if "l" in options:
        count = text.count("\n")
    elif re.search("[^ -~\t\n]", text):
        raise Unknown
    else:
        count = len(text.split()) if "w" in options else len(text)
    return as_lines([" ".join([str(count), *options.operands])])


def head_or_tail(tool: Invocation) -> Output:
    """Print the first or last lines or bytes, according to the program's name."""
    arguments = tool.arguments()
    if arguments and re.fullmatch("-[0-9]+", arguments[0]):
        arguments = ["-n", arguments[0][1:], *arguments[1:]]
    options = tool.options("c:n:", arguments)
    if len(options.values) > 1:
        raise Unknown
    written = options.text("c", options.text("n", "10"))
    count = parse_count(written[1:] if written.startswith(("+", "-")) else written)
    text = tool.input(options.operands)
    units = list(require_ascii(text)) if "c" in options else _LINE.findall(text)
    from_end = max(len(units) - count, 0)
    if tool.call.name.endswith("tail"):
        return Output("".join(units[max(count - 1, 0) :] if written.startswith("+") else units[from_end:]))
    if not options.operands:  # How much head leaves unread depends on whether its input is a pipe.
        streams.put_back(tool.shell.state, unknown_text("the input", tool.call.place))
    return Output("".join(units[:from_end] if written.startswith("-") else units[:count]))


def sort(tool: Invocation) -> Output:
    """Sort lines whose order is the same in every locale."""
    options = tool.options("nru")
    lines = tool.lines(options.operands)
    # Locales agree on the order of digits and small letters only.
    allowed = r"0|-?[1-9][0-9]{0,17}|-?(?:0|[1-9][0-9]{0,17})\.[0-9]{0,9}[1-9]" if "n" in options else "[0-9a-z]*"
    if not all(re.fullmatch(allowed, line) for line in lines):
        raise Unknown
    if "u" in options:
        lines = list(set(lines))
    if "n" in options:
        return as_lines(sorted(lines, key=Fraction, reverse="r" in options))
    return as_lines(sorted(lines, reverse="r" in options))


def uniq(tool: Invocation) -> Output:
    return as_lines([line for line, _ in itertools.groupby(tool.lines(tool.options("").operands))])


def rev(tool: Invocation) -> Output:
    lines = require_ascii(tool.input(tool.options("").operands)).split("\n")
    return Output("\n".join(line[::-1] for line in lines))


def tac(tool: Invocation) -> Output:
    return Output("".join(reversed(_LINE.findall(tool.input(tool.options("").operands)))))


def paste(tool: Invocation) -> Output:
    """Join all lines into one, as `paste -s` does."""
    options = tool.options("sd:")
    delimiter = require_ascii(options.text("d", "\t"))
    if "s" not in options or len(delimiter) != 1 or delimiter == "\\":
        raise Unknown
    return as_lines([delimiter.join(tool.lines(options.operands))])


def xargs(tool: Invocation) -> Output:
    """Echo the input's words, `-n` to a line. Any other command than `echo` is unknown."""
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
