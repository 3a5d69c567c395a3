"""Simulates `bc`, with which scripts do fractional arithmetic, as in `echo "scale=2; 1/3" | bc`.

bc computes in fixed point. Every number has a scale, its count of digits after the point, and every operation truncates
its result to a scale that POSIX specifies. bc's variable `scale` is the scale of a quotient.
"""

import ast
import math
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

from xbackend.dialects.shell.tools.expressions import OPERATOR_SYMBOLS, parse_expression
from xbackend.dialects.shell.tools.invocation import Invocation, Output, make_line_output
from xbackend.dialects.shell.values import CannotEvaluate

_MAX_EXPONENT = 200
#: The most digits in a result. bc breaks much longer numbers across lines.
_MAX_DIGITS = 60
#: The initial value of `scale` under `bc -l`. Without that option it is 0.
_MATH_LIBRARY_SCALE = 20

#: Matches a statement such as `scale=4`. The group is the number.
_SCALE_ASSIGNMENT = re.compile(r"\s*scale\s*=\s*([0-9]{1,2})\s*")
#: Matches a statement that has only numbers, operators, parentheses and `sqrt`.
_SUPPORTED_STATEMENT = re.compile(r"(?:[0-9. \t()*/%^<>=!+-]|sqrt)*")
#: Matches two numbers without an operator between them, as in `1 2`.
_ADJACENT_NUMBERS = re.compile(r"[0-9.]\s+[0-9.]")
#: Matches a number such as `3`, `3.`, `3.10` or `.5`.
_NUMBER = re.compile(r"[0-9]+\.?[0-9]*|\.[0-9]+")
_COMPARISONS: dict[type[ast.cmpop], Callable[[Fraction, Fraction], bool]] = {
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.GtE: operator.ge,
    ast.Gt: operator.gt,
}


@dataclass(frozen=True)
class _FixedPoint:
    """A number and its count of digits after the point. `1.50` has the value 3/2 and the scale 2."""

    value: Fraction
    scale: int


def simulate_bc(invocation: Invocation) -> Output:
    """Return the value of each statement on the standard input. `scale=N` is the only supported assignment."""
    options = invocation.parse_options("lq")
    text = invocation.read_input([])
    if options.operands or not text.endswith("\n"):
        raise CannotEvaluate

    scale = _MATH_LIBRARY_SCALE if "l" in options else 0
    results = []
    for statement in re.split("[;\n]", text):
        if not statement.strip():
            continue
        invocation.charge_budget(1 + len(statement) / 10)
        assignment = _SCALE_ASSIGNMENT.fullmatch(statement)
        if assignment:
            scale = int(assignment[1])
        else:
            number = _evaluate(_parse_statement(statement), scale)
            results.append(_format_number(number))

    if any(len(result) > _MAX_DIGITS for result in results):
        raise CannotEvaluate
    return make_line_output(results)


def _parse_statement(statement: str) -> ast.expr:
    """Parse an expression. Its numbers become string constants, so that `1.50` keeps its trailing zero."""
    if not _SUPPORTED_STATEMENT.fullmatch(statement) or _ADJACENT_NUMBERS.search(statement):
        raise CannotEvaluate
    return parse_expression(re.sub(r"[0-9.]+", r'"\g<0>"', statement))


def _evaluate(node: ast.expr, scale: int) -> _FixedPoint:
    """Evaluate a tree from `_parse_statement`. `scale` is the value of bc's variable of that name."""
    match node:
        case ast.Constant(value=str(literal)) if _NUMBER.fullmatch(literal):
            decimals = literal.partition(".")[2]
            return _FixedPoint(Fraction(literal), scale=len(decimals))
        case ast.UnaryOp(op=ast.USub(), operand=ast.BinOp(op=ast.Pow())):
            raise CannotEvaluate  # bc reads `-2^2` as `(-2)^2`, but Python has parsed it as `-(2^2)`.
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            number = _evaluate(operand, scale)
            return _FixedPoint(-number.value, number.scale)
        case ast.BinOp(left=left, op=operation, right=right) if type(operation) in OPERATOR_SYMBOLS:
            symbol = OPERATOR_SYMBOLS[type(operation)]
            return _apply_operator(symbol, _evaluate(left, scale), _evaluate(right, scale), scale)
        case ast.Compare(left=left, ops=[comparison], comparators=[right]):
            compare = _COMPARISONS[type(comparison)]
            is_true = compare(_evaluate(left, scale).value, _evaluate(right, scale).value)
            return _FixedPoint(Fraction(is_true), scale=0)
        case ast.Call(func=ast.Name(id="sqrt"), args=[argument], keywords=[]):
            return _take_square_root(_evaluate(argument, scale), scale)
    raise CannotEvaluate


def _apply_operator(symbol: str, left: _FixedPoint, right: _FixedPoint, scale: int) -> _FixedPoint:
    """Apply `+`, `-`, `*`, `/`, `%` or `^`, and truncate as bc does. With a `scale` of 2, `1/3` is `.33`."""
    if symbol in ("/", "%") and right.value == 0:
        raise CannotEvaluate

    operand_scale = max(left.scale, right.scale)
    match symbol:
        case "+":
            return _truncate(left.value + right.value, operand_scale)
        case "-":
            return _truncate(left.value - right.value, operand_scale)
        case "*":
            product_scale = min(left.scale + right.scale, max(scale, operand_scale))
            return _truncate(left.value * right.value, product_scale)
        case "/":
            return _truncate(left.value / right.value, scale)
        case "%":
            quotient = _truncate(left.value / right.value, scale)
            remainder_scale = max(scale + right.scale, left.scale)
            return _truncate(left.value - quotient.value * right.value, remainder_scale)
    return _raise_to_power(left, right, scale)


def _raise_to_power(base: _FixedPoint, exponent: _FixedPoint, scale: int) -> _FixedPoint:
    """Evaluate `base ^ exponent`. bc supports only integer exponents."""
    if exponent.scale > 0 or abs(exponent.value) > _MAX_EXPONENT:
        raise CannotEvaluate

    power = int(exponent.value)
    if power >= 0:
        result_scale = min(base.scale * power, max(scale, base.scale))
        return _truncate(base.value**power, result_scale)
    if base.value == 0:
        raise CannotEvaluate
    return _truncate(base.value**power, scale)


def _take_square_root(number: _FixedPoint, scale: int) -> _FixedPoint:
    """Evaluate `sqrt(number)`. A negative number is an error, and bc has special cases for 0 and 1."""
    if number.value <= 0 or number.value == 1:
        raise CannotEvaluate
    result_scale = max(scale, number.scale)
    scaled_root = math.isqrt(int(number.value * 100**result_scale))
    return _FixedPoint(Fraction(scaled_root, 10**result_scale), result_scale)


def _truncate(value: Fraction, scale: int) -> _FixedPoint:
    """Cut `value` to `scale` digits after the point, rounding towards zero."""
    if scale > _MAX_DIGITS or abs(value) > 10**_MAX_DIGITS:
        raise CannotEvaluate
    return _FixedPoint(Fraction(math.trunc(value * 10**scale), 10**scale), scale)


def _format_number(number: _FixedPoint) -> str:
    """Format a number as bc prints it: `.50` for a half at scale 2, and `0` for zero at any scale."""
    if number.value == 0:
        return "0"
    digits = str(abs(number.value * 10**number.scale)).rjust(number.scale, "0")
    point = len(digits) - number.scale
    sign = "-" if number.value < 0 else ""
    return sign + f"{digits[:point]}.{digits[point:]}".removesuffix(".")
