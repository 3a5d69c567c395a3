"""Simulates the builtins `test` and `[`.

A condition's result is True, False, or None if it depends on an unknown value or on the target machine's files.
"""

import re
from collections.abc import Sequence

from xbackend.dialects.shell.call import Call
from xbackend.dialects.shell.conditions import NUMERIC_COMPARISONS, evaluate_unary_test
from xbackend.dialects.shell.logic import logical_and, logical_or, negate
from xbackend.dialects.shell.shell import Shell
from xbackend.dialects.shell.state import UNKNOWN_STATUS, Status, to_exit_status
from xbackend.dialects.shell.values import (
    CannotEvaluate,
    SymbolicText,
    make_unknown_fragment,
    require_ascii,
    require_known_word_count,
)
from xbackend.job.findings import SourceLocation

#: The operators of `test` that take two operands.
_BINARY = (*NUMERIC_COMPARISONS, "=", "==", "!=", "<", ">", "-nt", "-ot", "-ef")
#: Matches the operators of `test` that take one operand.
_UNARY = re.compile("-[abcdefghknoprstuvwxzGLNORS]")
#: A `test` with more arguments than this has an unknown result.
_MAX_OPERANDS = 100


class _UsageError(Exception):
    """Raised for malformed arguments, for which `test` prints an error and has the status 2."""


def simulate_test(shell: Shell, call: Call) -> Status:
    """Simulate `test` and `[`. The status is 2 if `[` lacks its closing `]`."""
    words = [word for word in call.arguments if not word.expands_to_nothing]
    if call.name == "[":
        if not words or words[-1].require_known() != "]":
            return 2
        words = words[:-1]
    return _compute_status(shell, words, call.location)


def _compute_status(shell: Shell, words: Sequence[SymbolicText], location: SourceLocation) -> Status:
    """Return the status of `test` with these arguments."""
    try:
        operands = require_known_word_count(words)
        if len(operands) > _MAX_OPERANDS:
            raise CannotEvaluate(make_unknown_fragment("test", location))
        return to_exit_status(_Evaluator(shell, location).evaluate(operands))
    except CannotEvaluate:
        return UNKNOWN_STATUS
    except _UsageError:
        return 2


class _Evaluator:
    """Evaluates the arguments of `test` by recursive descent."""

    def __init__(self, shell: Shell, location: SourceLocation) -> None:
        self._shell = shell
        self._location = location
        self._remaining: list[SymbolicText] = []

    def evaluate(self, words: list[SymbolicText]) -> bool | None:
        """Evaluate a list of arguments. Raises _UsageError if they are malformed.

        For up to four arguments, POSIX decides the meaning by their number: `test -n` tests the string `-n`, and
        `test ! = x` compares `!` with `x`. Longer lists are parsed, with `-a` binding more tightly than `-o`.
        """
        if len(words) < 2:
            return negate(words[0].is_empty) if words else False
        if len(words) == 3 and words[1].require_known() in _BINARY:
            return _evaluate_binary_test(words[0], words[1].require_known(), words[2])
        if len(words) == 3 and words[1].require_known() in ("-a", "-o"):
            sides = [self.evaluate(words[:1]), self.evaluate(words[2:])]
            return logical_and(sides) if words[1].require_known() == "-a" else logical_or(sides)
        if len(words) <= 4 and words[0].require_known() == "!":
            return negate(self.evaluate(words[1:]))
        if len(words) == 2 and _UNARY.fullmatch(words[0].require_known()):
            return evaluate_unary_test(self._shell, words[0].require_known(), words[1], self._location)
        if len(words) in (3, 4) and words[0].require_known() == "(" and words[-1].require_known() == ")":
            return self.evaluate(words[1:-1])
        if len(words) < 4:
            raise _UsageError

        self._remaining = list(words)
        is_true = self._evaluate_or()
        if self._remaining:
            raise _UsageError
        return is_true

    def _take(self, symbol: str) -> bool:
        """Take the next argument if it is `symbol`."""
        if self._remaining and self._remaining[0].require_known() == symbol:
            del self._remaining[0]
            return True
        return False

    def _evaluate_or(self) -> bool | None:
        """Read conditions that are joined by `-o`."""
        results = [self._evaluate_and()]
        while self._take("-o"):
            results.append(self._evaluate_and())
        return logical_or(results)

    def _evaluate_and(self) -> bool | None:
        """Read conditions that are joined by `-a`."""
        results = [self._evaluate_term()]
        while self._take("-a"):
            results.append(self._evaluate_term())
        return logical_and(results)

    def _evaluate_term(self) -> bool | None:
        """Read a negation, a condition in parentheses, or a single test."""
        if not self._remaining:
            raise _UsageError
        if self._take("!"):
            return negate(self._evaluate_term())
        if self._take("("):
            is_true = self._evaluate_or()
            if not self._take(")"):
                raise CannotEvaluate
            return is_true

        count = 1
        if len(self._remaining) >= 3 and self._remaining[1].require_known() in _BINARY:
            count = 3
        elif len(self._remaining) >= 2 and _UNARY.fullmatch(self._remaining[0].require_known()):
            count = 2

        term = self._remaining[:count]
        del self._remaining[:count]
        return self.evaluate(term)


def _evaluate_binary_test(left: SymbolicText, symbol: str, right: SymbolicText) -> bool | None:
    """Compare two operands as `test` does, with no patterns and no arithmetic."""
    if symbol in NUMERIC_COMPARISONS:
        return NUMERIC_COMPARISONS[symbol](_parse_integer(left), _parse_integer(right))
    if symbol in ("=", "==", "!="):
        is_equal = _are_equal(left, right)
        return negate(is_equal) if symbol == "!=" else is_equal
    if symbol == "<":
        return require_ascii(left.require_known()) < require_ascii(right.require_known())
    if symbol == ">":
        return require_ascii(left.require_known()) > require_ascii(right.require_known())
    return None


def _are_equal(left: SymbolicText, right: SymbolicText) -> bool | None:
    """Compare two strings. If either is partly unknown, the only known result is that empty differs from non-empty."""
    if left.known_value is not None and right.known_value is not None:
        return left.known_value == right.known_value
    if {left.is_empty, right.is_empty} == {True, False}:
        return False
    return None


def _parse_integer(operand: SymbolicText) -> int:
    """Parse an operand of a numeric comparison such as `-eq`, which `test` always reads as decimal."""
    text = operand.require_known()
    if len(text) > 18 or "\n" in text:
        raise CannotEvaluate
    if not re.fullmatch(r"[ \t]*[-+]?[0-9]+[ \t]*", text):
        raise _UsageError
    return int(text)
