"""Simulates `seq` for integers, as in `seq -s, 0 7`. Fractions and the option `-f` are not supported."""

import re

from xbackend.dialects.shell.tools.invocation import Invocation, Output, make_line_output
from xbackend.dialects.shell.values import CannotEvaluate

#: Matches an integer that fits in 64 bits.
_INTEGER = re.compile("-?[0-9]{1,18}")
#: The most numbers that one call may print.
_MAX_NUMBERS = 20_000


def simulate_seq(invocation: Invocation) -> Output:
    """Return the output of `seq [-s SEPARATOR] [-w] [FIRST [STEP]] LAST`. `-w` pads the numbers with zeros."""
    arguments = invocation.require_arguments()

    # A negative bound looks like an option, so the options end at the first number.
    number_positions = [index for index, text in enumerate(arguments) if _INTEGER.fullmatch(text)]
    bounds_start = min(number_positions, default=0)
    options = invocation.parse_options("s:w", arguments[:bounds_start])
    if options.operands:
        raise CannotEvaluate
    bounds = arguments[bounds_start:]
    numbers = _parse_range(bounds)

    invocation.charge_budget(len(numbers) / 20 + len(numbers) * len(options.get_text("s", "")) / 100)
    if not numbers:
        return Output("")

    width = max(len(bounds[0]), len(bounds[-1])) if "w" in options else 1
    separator = options.get_text("s", "\n")
    return make_line_output([separator.join(f"{number:0{width}}" for number in numbers)])


def _parse_range(bounds: list[str]) -> range:
    """Parse `[FIRST [STEP]] LAST`. The range includes LAST, and FIRST and STEP default to 1."""
    # seq keeps the sign of `-0`, which an int cannot represent.
    if "-0" in bounds or not all(_INTEGER.fullmatch(bound) for bound in bounds):
        raise CannotEvaluate

    match [int(bound) for bound in bounds]:
        case [last]:
            numbers = range(1, last + 1)
        case [first, last]:
            numbers = range(first, last + 1)
        case [first, step, last] if step > 0:
            numbers = range(first, last + 1, step)
        case [first, step, last] if step < 0:
            numbers = range(first, last - 1, step)
        case _:
            raise CannotEvaluate

    if len(numbers) > _MAX_NUMBERS:
        raise CannotEvaluate
    return numbers
