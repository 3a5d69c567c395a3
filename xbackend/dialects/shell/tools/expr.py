"""Simulates `expr`: integer arithmetic and comparisons, `length`, `substr`, and matching with `:`."""

import math
import operator
import re
from collections import deque
from collections.abc import Callable
from fractions import Fraction

from xbackend.dialects.shell.tools.invocation import Invocation, Output
from xbackend.dialects.shell.values import CannotEvaluate, require_ascii

#: Matches an integer that fits in 64 bits.
_INTEGER = re.compile("-?[0-9]{1,18}")
#: Matches the results that expr treats as false: the empty string, and zero in any spelling, such as `-00`.
_FALSE_RESULT = re.compile("(-?0+)?")
_MAX_TOKENS = 60
#: These tokens are either an error at the start of an operand, or begin a form that is not supported.
_UNSUPPORTED_OPERANDS = ("+", ")", "match", "index")


def _divide(left: int, right: int) -> int:
    """Divide as C does, rounding towards zero."""
    if right == 0:
        raise CannotEvaluate
    return math.trunc(Fraction(left, right))


_INTEGER_OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "=": operator.eq,
    "!=": operator.ne,
    ">=": operator.ge,
    ">": operator.gt,
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": _divide,
    "%": lambda left, right: left - right * _divide(left, right),
}
#: The binary operators, from the lowest precedence to the highest.
_PRECEDENCE_LEVELS = (("<", "<=", "==", "=", "!=", ">=", ">"), ("+", "-"), ("*", "/", "%"), (":",))


def simulate_expr(invocation: Invocation) -> Output:
    """Return the value of the arguments, such as `8` for `expr 2 '*' 4`. The status is 1 if it is empty or 0."""
    result = _Evaluator(invocation).evaluate()
    return Output(f"{result}\n", status=1 if _FALSE_RESULT.fullmatch(result) else 0)


class _Evaluator:
    """A recursive-descent parser that evaluates as it parses. Each argument of expr is one token."""

    def __init__(self, invocation: Invocation) -> None:
        self._tool = invocation
        self._tokens = deque(invocation.require_arguments())

    def evaluate(self) -> str:
        """Evaluate all the tokens. Raises CannotEvaluate unless they form exactly one supported expression."""
        if len(self._tokens) > _MAX_TOKENS:
            raise CannotEvaluate
        result = self._evaluate_binary(level=0)
        if self._tokens:
            raise CannotEvaluate
        return result

    def _next_token(self) -> str:
        if not self._tokens:
            raise CannotEvaluate
        return self._tokens.popleft()

    def _evaluate_binary(self, level: int) -> str:
        """Evaluate operands that are joined by the operators of `_PRECEDENCE_LEVELS[level:]`, from left to right."""
        if level == len(_PRECEDENCE_LEVELS):
            return self._evaluate_operand()

        left = self._evaluate_binary(level + 1)
        while self._tokens and self._tokens[0] in _PRECEDENCE_LEVELS[level]:
            symbol = self._next_token()
            right = self._evaluate_binary(level + 1)
            if symbol == ":":
                left = self._match_at_start(left, pattern=right)
            else:
                result = _INTEGER_OPERATIONS[symbol](_parse_integer(left), _parse_integer(right))
                left = str(int(result))  # A comparison prints 1 or 0.
        return left

    def _evaluate_operand(self) -> str:
        """Evaluate a plain word, `length TEXT`, `substr TEXT START LENGTH`, or an expression in parentheses."""
        token = self._next_token()
        if token in _UNSUPPORTED_OPERANDS or token.startswith("--"):
            raise CannotEvaluate

        if token == "length":
            return str(len(require_ascii(self._evaluate_operand())))
        if token == "substr":
            text = require_ascii(self._evaluate_operand())
            start = _parse_integer(self._evaluate_operand())  # Counted from 1.
            length = _parse_integer(self._evaluate_operand())
            if start <= 0 or length <= 0:
                return ""
            return text[start - 1 :][:length]
        if token == "(":
            inner = self._evaluate_binary(level=0)
            if self._next_token() != ")":
                raise CannotEvaluate
            return inner
        return token

    def _match_at_start(self, text: str, *, pattern: str) -> str:
        """Evaluate `text : pattern`. The result is the pattern's first group, or the match's length if it has none."""
        found = self._tool.compile_regex(pattern, extended=False).search(text)
        if found is None or found.start > 0:
            return "" if "\\(" in pattern else "0"
        if len(found.groups) > 1:
            return found.groups[1]
        return str(found.end)


def _parse_integer(text: str) -> int:
    if not _INTEGER.fullmatch(text):
        raise CannotEvaluate
    return int(text)
