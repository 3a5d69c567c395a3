"""Simulates `cut`, as in `cut -d, -f2` and `cut -c1-8`."""

from collections.abc import Sequence

from xbackend.dialects.shell.call import parse_count
from xbackend.dialects.shell.tools.invocation import Invocation, Output, make_line_output
from xbackend.dialects.shell.values import CannotEvaluate, require_ascii

#: The most characters in a list of positions, such as `1,3-5`.
_MAX_LIST_LENGTH = 200


def simulate_cut(invocation: Invocation) -> Output:
    """Print the chosen fields (`-f`) or characters (`-b`, `-c`) of each line."""
    options = invocation.parse_options("b:c:d:f:s")
    lists = [options.values[letter] for letter in "bcf" if letter in options]
    if len(lists) != 1 or len(lists[0]) > _MAX_LIST_LENGTH:
        raise CannotEvaluate
    ranges = [_parse_range(item) for item in lists[0].split(",")]

    if "f" not in options:
        if len(options.values) > 1:
            raise CannotEvaluate
        lines = [require_ascii(line) for line in invocation.read_lines(options.operands)]
        return make_line_output(["".join(_select(line, ranges)) for line in lines])

    delimiter = options.get_text("d", "\t")
    if len(delimiter) != 1 or delimiter == "\n":
        raise CannotEvaluate

    printed = []
    for line in invocation.read_lines(options.operands):
        if require_ascii(delimiter) in line:
            fields = _select(line.split(delimiter), ranges)
            printed.append(delimiter.join(fields))
        elif "s" not in options:
            printed.append(line)
    return make_line_output(printed)


def _select(parts: Sequence[str], ranges: list[range]) -> list[str]:
    """Return the parts whose positions, counted from 1, lie in any of the ranges."""
    selected = []
    for position, part in enumerate(parts, start=1):
        if any(position in wanted for wanted in ranges):
            selected.append(part)
    return selected


def _parse_range(written: str) -> range:
    """Parse `N`, `N-M`, `N-` or `-M` into positions that are counted from 1. `2-4` gives 2, 3 and 4."""
    first, dash, last = written.partition("-")
    start = parse_count(first or "1")
    end = parse_count(last or "999999999") if dash else start
    if not 1 <= start <= end or not (first or last):
        raise CannotEvaluate
    return range(start, end + 1)
