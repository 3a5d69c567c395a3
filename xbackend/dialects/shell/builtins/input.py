"""Simulates `read` and `mapfile`, which move text from a file descriptor into variables.

Both take all pending input with `streams.read_all`, and return the unused rest with `streams.put_back`.
"""

import re
from dataclasses import dataclass, replace

from xbackend.dialects.shell import store, streams
from xbackend.dialects.shell.assignment import ArrayItem, ExpandedAssignment, parse_reference, try_assign
from xbackend.dialects.shell.call import Call, Options
from xbackend.dialects.shell.shell import Shell
from xbackend.dialects.shell.state import UNKNOWN_STATUS, Status
from xbackend.dialects.shell.values import WHITE_SPACE, CannotEvaluate, SymbolicText, require_ascii
from xbackend.job.findings import SourceLocation


@dataclass(frozen=True)
class _Line:
    """The input that one `read` takes."""

    text: str
    #: The same text, with a NUL for each character that a backslash keeps from being a separator.
    mask: str
    #: How many input characters were consumed, including backslashes and the delimiter.
    length: int
    #: False if the input ended before the delimiter or the requested count, which makes `read` fail.
    is_complete: bool


def simulate_read(shell: Shell, call: Call) -> Status:
    """Read a line into variables, or with `-a` into an array. The status is 1 if the input ends before the line."""
    location = call.location
    options = call.parse_options("a:d:i:n:N:p:t:u:ers")
    names = [options.get_text("a", "")] if "a" in options else options.operands
    targets = [parse_reference(shell, name, location) for name in names or ["REPLY"]]
    descriptor = options.get_count("u", 0)
    available = streams.read_all(shell.state, location, descriptor)

    try:
        if "t" in options:  # Whether the input comes before the timeout is unknown.
            raise CannotEvaluate
        if _reads_whole_document(options, available) and len(names) == 1:
            document = _trim(available, store.get_ifs(shell.state, location))
            try_assign(shell, replace(targets[0], value=document))
            return 1
        line = _read_line(options, available)
        values = _split_line(shell, options, line, location)
    except CannotEvaluate as error:
        return _mark_targets_unknown(shell, targets, error, descriptor, may_be_array="a" in options)

    shell.charge_budget(len(available.fragments) / 50 + line.length / 50, location)
    streams.put_back(shell.state, _drop_consumed_input(available, line.length, location), descriptor)

    for target, value in zip(targets, values, strict=True):
        if not try_assign(shell, replace(target, value=value)):
            raise CannotEvaluate
    return 0 if line.is_complete else 1


def _mark_targets_unknown(
    shell: Shell, targets: list[ExpandedAssignment], error: CannotEvaluate, descriptor: int, *, may_be_array: bool
) -> Status:
    """Make the target variables and the remaining input unknown, and return the status of that unknown read."""
    for target in targets:
        cause = error.to_fragment(f"${target.name}", target.location)
        if cause.unknown_reason == "output":
            cause = replace(cause, text=f"${target.name}", location=target.location)
        store.mark_unknown(shell.state, target.name, cause, may_be_array=may_be_array or target.subscript is not None)
        streams.put_back(shell.state, SymbolicText((cause,)), descriptor)
    return UNKNOWN_STATUS


def _reads_whole_document(options: Options, available: SymbolicText) -> bool:
    """Whether this is the idiom `read -r -d '' NAME <<END`, which reads a whole here-document.

    No delimiter has to be found in that case, so the document may contain unknown parts.
    """
    if options.values.get("d") != "" or not options.values.keys() <= {"d", "r"}:
        return False

    known = available.known_part
    has_escapes = "r" not in options and "\\" in known
    ends_like_document = known.endswith("\n") and not available.fragments[-1].unknown_reason
    return ends_like_document and not has_escapes and "\0" not in known


def _trim(text: SymbolicText, separators: str) -> SymbolicText:
    """Remove IFS's white space from both ends. Raises CannotEvaluate if IFS has other characters."""
    if separators.strip(WHITE_SPACE):
        raise CannotEvaluate
    return text.strip_start(separators).strip_end(separators)


def _get_known_input(available: SymbolicText) -> str:
    """Return the input up to its first unknown part."""
    return available.known_prefix if available.known_value is None else available.known_value


def _drop_consumed_input(available: SymbolicText, length: int, location: SourceLocation) -> SymbolicText:
    """Return the input that is left after `length` characters."""
    if available.known_value is None:
        return available.drop_prefix(length)
    return SymbolicText.known(available.known_value[length:], location)


def _get_delimiter(options: Options) -> str:
    """Return the character that ends a line. `-d ''` stands for NUL."""
    written = require_ascii(options.get_text("d", "\n"))
    return written[:1] or "\0"


def _read_line(options: Options, available: SymbolicText) -> _Line:
    """Read one line as `read` does: up to the delimiter, or up to the character count of `-n` or `-N`.

    Without `-r`, a backslash escapes the next character, and a backslash before a newline joins two lines. Raises
    CannotEvaluate if the line reaches into unknown input.
    """
    source = _get_known_input(available)

    # `-n` takes at most so many characters. `-N` takes exactly so many, whatever they are.
    delimiter = "" if "N" in options else _get_delimiter(options)
    max_length = options.get_count("N", options.get_count("n", len(source) + 1))
    if "n" in options or "N" in options:
        require_ascii(source)

    text: list[str] = []
    mask: list[str] = []
    position = 0
    while position < len(source) and len(text) < max_length:
        character = source[position]
        position += 1
        if character == "\\" and "r" not in options:
            if position == len(source) or delimiter == "\\":
                raise CannotEvaluate
            if source[position] != "\n":
                text.append(source[position])
                mask.append("\0")
            position += 1
        elif character == delimiter:
            return _Line("".join(text), "".join(mask), position, is_complete=True)
        elif character != "\0":
            text.append(character)
            mask.append(character)

    if len(text) < max_length:
        available.require_known()  # If unknown input follows, the line may continue into it.
    return _Line("".join(text), "".join(mask), position, is_complete=len(text) == max_length)


def _split_line(
    shell: Shell, options: Options, line: _Line, location: SourceLocation
) -> list[SymbolicText | list[ArrayItem]]:
    """Split a line at the characters of IFS, and return one value for each target of `read`.

    The last variable gets the rest of the line: `read a b` on `1 2 3` gives `1` and `2 3`. With `-a`, the single value
    is the list of all fields. Without a target, the line stays whole, for REPLY.
    """
    if "a" not in options and not options.operands:
        return [SymbolicText.known(line.text, location)]
    separators = "" if "N" in options else require_ascii(store.get_ifs(shell.state, location))
    white_space = "".join(character for character in separators if character in WHITE_SPACE)
    spans = _find_field_spans(line.mask, separators, white_space)
    fields = [line.text[start:end] for start, end in spans]
    shell.charge_budget(len(fields) / 10, location)
    if "a" in options:
        return [[ArrayItem(SymbolicText.known(field, location)) for field in fields]]

    count = len(options.operands)
    if len(fields) > count:
        start, _ = spans[count - 1]
        end = len(line.mask.rstrip(white_space))
        if line.text[end - 1] in white_space:
            raise CannotEvaluate  # bash strips some escaped spaces too.
        fields[count - 1 :] = [line.text[start:end]]
    fields += [""] * (count - len(fields))
    return [SymbolicText.known(field, location) for field in fields]


def _find_field_spans(mask: str, separators: str, white_space: str) -> list[tuple[int, int]]:
    """Return where each field starts and ends. `white_space` is the white space among the `separators`."""
    spans = []
    position = _skip(mask, 0, white_space)
    while position < len(mask):
        start = position
        while position < len(mask) and mask[position] not in separators:
            position += 1
        spans.append((start, position))
        position = _skip(mask, position, white_space)
        if position < len(mask) and mask[position] in separators:
            position = _skip(mask, position + 1, white_space)
    return spans


def _skip(text: str, position: int, characters: str) -> int:
    """Return the index of the first character at or after `position` that is not among `characters`."""
    while position < len(text) and text[position] in characters:
        position += 1
    return position


def simulate_mapfile(shell: Shell, call: Call) -> Status:
    """Read lines into an array. `-s` skips some, `-n` limits them, `-O` is the first index and `-t` trims them."""
    options = call.parse_options("d:n:O:s:u:t")
    name = options.operands[0] if options.operands else "MAPFILE"
    target = parse_reference(shell, name, call.location)
    descriptor = options.get_count("u", 0)
    available = streams.read_all(shell.state, call.location, descriptor)
    try:
        delimiter = _get_delimiter(options)
        escaped = re.escape(delimiter)
        lines = re.findall(f"[^{escaped}]*{escaped}|[^{escaped}]+", available.require_known())
        skipped = options.get_count("s", 0)
        end = skipped + (options.get_count("n", 0) or len(lines))
        origin = options.get_count("O", 0)
    except CannotEvaluate as error:
        return _mark_targets_unknown(shell, [target], error, descriptor, may_be_array=True)

    shell.charge_budget(len(lines) / 10, call.location)
    streams.put_back(shell.state, SymbolicText.known("".join(lines[end:]), call.location), descriptor)
    items = []
    for index, line in enumerate(lines[skipped:end], origin):
        text = line.removesuffix(delimiter) if "t" in options else line
        key = SymbolicText.known(index, call.location) if "O" in options else None
        up_to_nul = text.partition("\0")[0]
        items.append(ArrayItem(SymbolicText.known(up_to_nul, call.location), key))

    is_assigned = try_assign(shell, replace(target, value=items, appends="O" in options))
    return 0 if is_assigned else 1
