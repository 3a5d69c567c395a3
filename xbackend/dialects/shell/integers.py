"""The integers of bash arithmetic: their literals, their operators, and wrap-around at 64 bits."""

import operator
import re
import string
from collections.abc import Callable

#: The digits of the bases up to 64, in order of value.
_DIGITS = string.digits + string.ascii_lowercase + string.ascii_uppercase + "@_"


class InvalidArithmetic(Exception):
    """Raised for arithmetic that bash rejects, such as `1/0` or `09`."""


def _divide(left: int, right: int) -> int:
    """Divide as C does, rounding towards zero."""
    if right == 0:
        raise InvalidArithmetic
    size = abs(left) // abs(right)
    return size if (left < 0) == (right < 0) else -size


def _raise_to_power(base: int, exponent: int) -> int:
    if exponent < 0:
        raise InvalidArithmetic
    return pow(base, exponent, 2**64)


#: The binary operators, grouped from the lowest precedence to the highest.
_BINARY_OPERATORS: list[dict[str, Callable[[int, int], int]]] = [
    {"||": lambda left, right: bool(left or right)},
    {"&&": lambda left, right: bool(left and right)},
    {"|": operator.or_},
    {"^": operator.xor},
    {"&": operator.and_},
    {"==": operator.eq, "!=": operator.ne},
    {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
    {"<<": lambda left, right: left << (right & 63), ">>": lambda left, right: left >> (right & 63)},
    {"+": operator.add, "-": operator.sub},
    {"*": operator.mul, "/": _divide, "%": lambda left, right: left - right * _divide(left, right)},
    {"**": _raise_to_power},
]
#: The precedence of each binary operator. A higher number binds more tightly.
PRECEDENCE = {symbol: level for level, symbols in enumerate(_BINARY_OPERATORS) for symbol in symbols}
UNARY_OPERATORS: dict[str, Callable[[int], int]] = {
    "-": operator.neg,
    "+": operator.pos,
    "!": operator.not_,
    "~": operator.inv,
}


def apply_binary_operator(symbol: str, left: int, right: int) -> int:
    """Compute `left symbol right`. Raises InvalidArithmetic for a division by zero or a negative exponent."""
    operation = _BINARY_OPERATORS[PRECEDENCE[symbol]][symbol]
    return wrap_to_64_bits(operation(left, right))


def wrap_to_64_bits(number: int) -> int:
    """Wrap a number into the signed 64-bit range, so that 2**63 becomes -2**63."""
    return (int(number) + 2**63) % 2**64 - 2**63


def parse_constant(token: str) -> int:
    """Parse a decimal, octal, hexadecimal or `BASE#DIGITS` literal. `16`, `020`, `0x10` and `2#10000` are equal."""
    written_base, separator, digits = token.rpartition("#")
    if separator:
        if not re.fullmatch("[1-9][0-9]?", written_base):
            raise InvalidArithmetic
        base = int(written_base)
    elif token[:2] in ("0x", "0X"):
        base = 16
        digits = token[2:]
    else:
        base = 8 if token.startswith("0") else 10

    if base <= 36:
        digits = digits.lower()
    if not digits or not 2 <= base <= 64 or any(digit not in _DIGITS[:base] for digit in digits):
        raise InvalidArithmetic

    number = 0
    for digit in digits:
        number = wrap_to_64_bits(number * base + _DIGITS.index(digit))
    return number
