"""bash's arithmetic: on 64-bit integers, with C's operators."""

import operator
import re
from collections.abc import Callable
from typing import Any

from xbackend.dialects.shell.values import MOST_NESTING

_TOKEN = re.compile(r"\s*(\d+#\w+|\w+|\+\+|--|\*\*|<<|>>|&&|\|\||[-+*/%<>=!]=|\S)")


def _quotient(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


#: From the loosest to the tightest.
_LEVELS: list[dict[str, Callable[[int, int], Any]]] = [
    {"||": lambda a, b: bool(a or b)},
    {"&&": lambda a, b: bool(a and b)},
    {"|": operator.or_},
    {"^": operator.xor},
    {"&": operator.and_},
    {"==": operator.eq, "!=": operator.ne},
    {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
    {"<<": lambda a, b: a << (b & 63), ">>": lambda a, b: a >> (b & 63)},
    {"+": operator.add, "-": operator.sub},
    {"*": operator.mul, "/": _quotient, "%": lambda a, b: a - b * _quotient(a, b)},
    {"**": lambda a, b: pow(a, b, 2**64) if b >= 0 else 1 // 0},
]
_BINARY = {sign: (level, apply) for level, signs in enumerate(_LEVELS) for sign, apply in signs.items()}
_UNARY: dict[str, Callable[[int], int]] = {"-": operator.neg, "+": operator.pos, "!": operator.not_, "~": operator.inv}


def evaluate(text: str, read: Callable[[str], int], write: Callable[[str, int], None]) -> int:
    """Raises ValueError or ZeroDivisionError where bash would fail."""
    tokens = [*_TOKEN.findall(text), ""][::-1]

    def take(*wanted: str) -> str | None:
        return tokens.pop() if tokens[-1] in wanted else None

    def stored(name: str, value: int) -> int:
        write(name, value)
        return value

    def operand(depth: int) -> int:
        if depth > MOST_NESTING or not tokens[-1]:
            raise ValueError(text)
        if (token := tokens.pop()) == "(":
            value = expression(depth + 1)
            if not take(")"):
                raise ValueError(text)
            return value
        if token in ("++", "--"):
            change, name = 1 if token == "++" else -1, tokens[-1]
            return stored(tokens.pop(), read(name) + change) if name.isidentifier() else operand(depth + 1)
        if token in _UNARY:
            return int(_UNARY[token](operand(depth + 1)))
        if not token.isidentifier():
            base, _, digits = token.rpartition("#")
            return int(digits, int(base) if base else 16 if token[:2] == "0x" else 8 if token[0] == "0" else 10)
        if sign := take("=", "+=", "-=", "*=", "/=", "%="):
            value = conditional(depth + 1)
            return stored(token, value if sign == "=" else _BINARY[sign[0]][1](read(token), value))
        if sign := take("++", "--"):
            stored(token, (value := read(token)) + (1 if sign == "++" else -1))
            return value
        return read(token)

    def binary(lowest: int, depth: int) -> int:
        left = operand(depth)
        while True:
            if tokens[-1] in ("++", "--"):  # As in 3--1.
                tokens[-1:] = list(tokens[-1])
            if tokens[-1] not in _BINARY or _BINARY[tokens[-1]][0] < lowest:
                return left
            level, apply = _BINARY[sign := tokens.pop()]
            left = (int(apply(left, binary(level + (sign != "**"), depth + 1))) + 2**63) % 2**64 - 2**63

    def conditional(depth: int) -> int:
        value = binary(0, depth)
        if not take("?"):
            return value
        first = conditional(depth + 1)
        if not take(":"):
            raise ValueError(text)
        second = conditional(depth + 1)
        return first if value else second

    def expression(depth: int) -> int:
        value = conditional(depth)
        while take(","):
            value = conditional(depth)
        return value

    result = expression(0) if tokens[-1] else 0
    if tokens[-1]:
        raise ValueError(text)
    return result
