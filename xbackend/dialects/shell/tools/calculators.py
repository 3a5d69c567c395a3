"""Models of `seq`, `expr` and `bc`, with which scripts compute values such as a batch size.

Terms from the rest of the shell reader:

- A model computes a program's `Output` (text and exit status) from an `Invocation` (arguments and input), without
  executing it. It raises `Unknown` for a case that it cannot compute exactly, and the output is then unknown.
- `spend_steps` counts estimated work against the reader's limit.
"""

import ast
import math
import operator
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

from xbackend.dialects.shell.tools.invocation import Invocation, Output, as_lines
from xbackend.dialects.shell.values import Unknown, require_ascii

_INTEGER = re.compile("-?[0-9]{1,18}")
#: The most numbers that `seq` may print.
_MAX_NUMBERS = 20_000
#: The most arguments of `expr`.
_MAX_EXPR_TOKENS = 60
#: The largest magnitude of an exponent in `bc`.
_MAX_EXPONENT = 200
#: The most digits in a result of `bc`, which breaks much longer numbers across lines.
_MAX_DIGITS = 60
#: The most characters that `parse_expression` accepts.
_MAX_EXPRESSION_LENGTH = 300
_COMPARISONS: dict[str, Callable[[Fraction, Fraction], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "=": operator.eq,
    "!=": operator.ne,
    ">=": operator.ge,
    ">": operator.gt,
}
#: The operators of expr, from the loosest to the tightest.
_EXPR_LEVELS = (tuple(_COMPARISONS), ("+", "-"), ("*", "/", "%"), (":",))


def _integer(text: str) -> int:
    if not _INTEGER.fullmatch(text):
        raise Unknown
    return int(text)


def seq(tool: Invocation) -> Output:
    """Print whole numbers from a first to a last, with a separator (`-s`) and equal widths (`-w`)."""
    arguments = tool.arguments()

    # A negative bound looks like an option, so the options end at the first number.
    number_positions = [index for index, text in enumerate(arguments) if _INTEGER.fullmatch(text)]
    bounds_start = min(number_positions, default=0)
    options = tool.options("s:w", arguments[:bounds_start])
    written = arguments[bounds_start:]
    if options.operands or not 1 <= len(written) <= 3 or "-0" in written:
        raise Unknown

    bounds = [_integer(text) for text in written]
    first = bounds[0] if len(bounds) > 1 else 1
    step = bounds[1] if len(bounds) > 2 else 1
    if step == 0:
        raise Unknown
    direction = 1 if step > 0 else -1
    numbers = range(first, bounds[-1] + direction, step)
    if len(numbers) > _MAX_NUMBERS:
        raise Unknown

    tool.spend_steps(len(numbers) / 20 + len(numbers) * len(options.text("s", "")) / 100)
    if not numbers:
        return Output("")

    width = max(len(written[0]), len(written[-1])) if "w" in options else 1
    separator = options.text("s", "\n")
    return as_lines([separator.join(f"{number:0{width}}" for number in numbers)])


def expr(tool: Invocation) -> Output:
    """Print the value of the arguments. The status is 1 if that is empty or 0."""
    tokens = tool.arguments()
    if len(tokens) > _MAX_EXPR_TOKENS:
        raise Unknown
    result = _expr_level(tool, tokens, 0)
    if tokens:
        raise Unknown
    is_null = re.fullmatch("(-?0+)?", result)
    return Output(f"{result}\n", 1 if is_null else 0)


def _expr_level(tool: Invocation, tokens: list[str], level: int) -> str:
    """Evaluate the expression at the start of `tokens`, and remove its tokens from the list.

    Only operators at index `level` or later in `_EXPR_LEVELS` are consumed.
    """
    if level == len(_EXPR_LEVELS):
        return _expr_operand(tool, tokens)
    left = _expr_level(tool, tokens, level + 1)
    while tokens and tokens[0] in _EXPR_LEVELS[level]:
        sign = tokens.pop(0)
        left = _expr_apply(tool, left, sign, _expr_level(tool, tokens, level + 1))
    return left


def _expr_operand(tool: Invocation, tokens: list[str]) -> str:
    """Take a word, `length`, `substr` or an expression in parentheses off `tokens`."""
    if not tokens or tokens[0] in ("+", ")", "match", "index") or tokens[0].startswith("--"):
        raise Unknown
    token = tokens.pop(0)
    if token == "length":
        return str(len(require_ascii(_expr_operand(tool, tokens))))
    if token == "substr":
        text = require_ascii(_expr_operand(tool, tokens))
        start = _integer(_expr_operand(tool, tokens))
        length = _integer(_expr_operand(tool, tokens))
        return text[start - 1 :][:length] if start > 0 and length > 0 else ""

    if token != "(":
        return token
    inner = _expr_level(tool, tokens, 0)
    if not tokens or tokens.pop(0) != ")":
        raise Unknown
    return inner


def _expr_apply(tool: Invocation, left: str, sign: str, right: str) -> str:
    """Apply one of expr's operators. `:` gives the first group of a match at the start, or else its length."""
    if sign == ":":
        found = tool.regex(right, extended=False).search(left)
        if found is None or found.start > 0:
            return "" if "\\(" in right else "0"
        return found.groups[1] if len(found.groups) > 1 else str(found.end)
    first = Fraction(_integer(left))
    second = Fraction(_integer(right))
    if sign in _COMPARISONS:
        return str(int(_COMPARISONS[sign](first, second)))
    return _Decimal(first, 0).apply(sign, _Decimal(second, 0), scale=0).written()


@dataclass(frozen=True)
class _Decimal:
    """A number of bc, which has a fixed count of digits after the point."""

    value: Fraction
    digits: int

    @classmethod
    def truncated(cls, value: Fraction, digits: int) -> "_Decimal":
        """Return `value`, cut to `digits` after the point."""
        if digits > _MAX_DIGITS or abs(value) > 10**_MAX_DIGITS:
            raise Unknown
        return cls(Fraction(math.trunc(value * 10**digits), 10**digits), digits)

    def apply(self, sign: str, other: "_Decimal", scale: int) -> "_Decimal":
        """Apply `+`, `-`, `*`, `/`, `%` or `^`, and truncate the result as bc does.

        `scale` is bc's variable of that name, the number of decimals in a quotient. With a scale of 2, `1/3` is `.33`.
        """
        most = max(self.digits, other.digits)
        if sign in "/%" and not other.value:
            raise Unknown
        match sign:
            case "+":
                return self.truncated(self.value + other.value, most)
            case "-":
                return self.truncated(self.value - other.value, most)
            case "*":
                return self.truncated(self.value * other.value, min(self.digits + other.digits, max(scale, most)))
            case "/":
                return self.truncated(self.value / other.value, scale)
            case "%":
                quotient = self.apply("/", other, scale).value
                return self.truncated(self.value - quotient * other.value, max(scale + other.digits, self.digits))
        if other.digits or abs(other.value) > _MAX_EXPONENT or (other.value < 0 and not self.value):
            raise Unknown

        exponent = int(other.value)
        digits = scale if exponent < 0 else min(self.digits * exponent, max(scale, self.digits))
        return self.truncated(self.value**exponent, digits)

    def written(self) -> str:
        """Return the number as bc prints it, with no zero before the point."""
        if not self.value:
            return "0"
        figures = str(abs(self.value * 10**self.digits)).rjust(self.digits, "0")
        point = len(figures) - self.digits
        sign = "-" if self.value < 0 else ""
        return sign + f"{figures[:point]}.{figures[point:]}".removesuffix(".")


#: The operator of bc and awk for each of Python's operator nodes.
SIGNS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Mod: "%", ast.Pow: "^"}
_COMPARISON_SIGNS = {ast.Lt: "<", ast.LtE: "<=", ast.Eq: "==", ast.NotEq: "!=", ast.GtE: ">=", ast.Gt: ">"}


def parse_expression(source: str) -> ast.expr:
    """Parse with Python's parser, whose precedence is bc's and awk's. The tree is never compiled or run."""
    if len(source) > _MAX_EXPRESSION_LENGTH or re.search(r"\+\+|--|\*\*|#", source):
        raise Unknown
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            return ast.parse(source.strip().replace("^", "**"), mode="eval").body
    except (SyntaxError, ValueError, MemoryError):
        raise Unknown from None


def bc(tool: Invocation) -> Output:
    """Print the value of each line or statement. `scale=N` is the only assignment that is modelled."""
    options = tool.options("lq")
    text = tool.input([])
    if options.operands or not text.endswith("\n"):
        raise Unknown

    scale = 20 if "l" in options else 0
    results = []
    for statement in filter(str.strip, re.split("[;\n]", text)):
        tool.spend_steps(1 + len(statement) / 10)
        setting = re.fullmatch(r"\s*scale\s*=\s*([0-9]{1,2})\s*", statement)
        if setting:
            scale = int(setting[1])
            continue
        if not re.fullmatch(r"(?:[0-9. \t()*/%^<>=!+-]|sqrt)*", statement) or re.search(r"[0-9.]\s+[0-9.]", statement):
            raise Unknown
        # In quotes, a number keeps the digits that it was written with.
        with_quoted_numbers = re.sub(r"[0-9.]+", r'"\g<0>"', statement)
        value = _bc_value(parse_expression(with_quoted_numbers), scale)
        results.append(value.written())

    if any(len(result) > _MAX_DIGITS for result in results):
        raise Unknown
    return as_lines(results)


def _bc_value(node: ast.expr, scale: int) -> _Decimal:
    """Evaluate a parsed expression of bc, whose numbers are strings."""
    match node:
        case ast.Constant(value=str(written)) if re.fullmatch(r"[0-9]+\.?[0-9]*|\.[0-9]+", written):
            return _Decimal(Fraction(written), len(written.partition(".")[2]))
        # In bc, a minus sign binds more tightly than a power.
        case ast.UnaryOp(op=ast.USub(), operand=operand) if not isinstance(getattr(operand, "op", None), ast.Pow):
            number = _bc_value(operand, scale)
            return _Decimal(-number.value, number.digits)
        case ast.BinOp(left=left, op=sign, right=right) if type(sign) in SIGNS:
            return _bc_value(left, scale).apply(SIGNS[type(sign)], _bc_value(right, scale), scale)
        case ast.Compare(left=left, ops=[comparison], comparators=[right]):
            compare = _COMPARISONS[_COMPARISON_SIGNS[type(comparison)]]
            return _Decimal(Fraction(compare(_bc_value(left, scale).value, _bc_value(right, scale).value)), 0)
        case ast.Call(func=ast.Name(id="sqrt"), args=[argument], keywords=[]):
            number = _bc_value(argument, scale)
            digits = max(scale, number.digits)
            if number.value > 0 and number.value != 1:
                return _Decimal(Fraction(math.isqrt(int(number.value * 100**digits)), 10**digits), digits)
    raise Unknown
