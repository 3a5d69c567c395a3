"""Simulates one-line `awk` programs, such as `{print $2}`, `BEGIN {print 3/2}` and `{s += $1} END {print s}`."""

import ast
import math
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass

from xbackend.dialects.shell.tools.expressions import OPERATOR_SYMBOLS, parse_expression
from xbackend.dialects.shell.tools.invocation import Invocation, Output
from xbackend.dialects.shell.values import CannotEvaluate, require_ascii

#: Matches a rule that prints, such as `NR==2 { print $1 }`.
_PRINT_RULE = re.compile(
    r"\s*(BEGIN|END|NR\s*==\s*([0-9]{1,6}))?"  # Groups 1 and 2: the optional condition, and the n of `NR==n`.
    r"\s*\{\s*(printf|print)\b"  # Group 3: the statement.
    r"([^{};\n]*);?\s*\}\s*"  # Group 4: its arguments.
)
#: Matches `{ name += term }` before an END block. The groups are the name and the term.
_SUM_RULE = re.compile(r"\s*\{\s*([a-z]+)\s*\+=([^{};\n]*);?\s*\}\s*(?=END)")
#: Matches text that is wholly a number, such as ` -1.5e3 `.
_NUMBER = re.compile(r"\s*[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]{1,2})?\s*")
#: Matches a string literal that Python reads the same way, and that `_parse_expressions` does not rewrite.
_STRING = re.compile(r'"(?:[^"\\^$]|\\[nt])*"')
#: Matches code with only names, numbers, fields and arithmetic, and so without assignments or comparisons.
_PLAIN_ARITHMETIC = re.compile(r"[\w\s.,$()*/%^+-]*", re.ASCII)
#: Numbers such as `0x1f` and `1_000`, which mean different things to awk and to Python.
_PYTHON_ONLY_NUMBER = re.compile(r"(?<![\w.])0\w|\d_")
#: The most characters in a modelled program.
_MAX_PROGRAM_LENGTH = 400
_OPERATIONS: dict[str, Callable[[float, float], float]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "%": math.fmod,
    "^": math.pow,
}
#: Implementations of awk print larger integers differently.
_LARGEST_PORTABLE_INTEGER = 2**31 - 1
_Value = str | float


@dataclass(frozen=True)
class _CommandLine:
    """The parsed arguments of `awk`."""

    program: str
    files: list[str]
    #: The field separator, from `-F`.
    separator: str
    #: The variables from `-v`.
    variables: dict[str, _Value]


def simulate_awk(invocation: Invocation) -> Output:
    """Compute the output of `[BEGIN|END|NR==n] { print ... }`. An END block may follow one `{ name += ... }`."""
    command = _parse_command_line(invocation.require_arguments())
    sum_rule = _SUM_RULE.match(command.program)
    print_rule = _PRINT_RULE.fullmatch(command.program, sum_rule.end() if sum_rule else 0)
    if not print_rule:
        raise CannotEvaluate
    condition, line_number, statement, written_expressions = print_rule.groups()
    expressions = _parse_expressions(written_expressions.strip() or "$0")

    lines = [] if condition == "BEGIN" else invocation.read_lines(command.files)
    steps_per_line = 1 + len(command.program) / 20
    invocation.charge_budget(sum(steps_per_line + len(line) * len(expressions) / 100 for line in lines))
    records = [_Record.from_line(line, number, command) for number, line in enumerate(lines, start=1)]

    try:
        if sum_rule:
            name, term = sum_rule.groups()
            records[-1].variables[name] = _compute_sum(records, name, term)
        if condition in ("BEGIN", "END"):
            records = records[-1:] or [_Record.from_line("", 0, command)]
        elif line_number:
            records = [record for record in records if record.variables["NR"] == int(line_number)]
        return Output("".join(_format_record(statement, record, expressions) for record in records))
    except (ArithmeticError, ValueError):
        raise CannotEvaluate from None


def _parse_command_line(arguments: list[str]) -> _CommandLine:
    """Read `-F` and `-v`. Raises CannotEvaluate for the settings that change how awk splits or prints."""
    separator = " "
    variables: dict[str, _Value] = {}
    while len(arguments) > 1 and arguments[0].startswith(("-F", "-v")):
        option = arguments.pop(0)
        value = option[2:] or arguments.pop(0)
        if "\\" in value:
            raise CannotEvaluate
        if option.startswith("-F"):
            separator = value
            continue

        name, _, text = value.partition("=")
        if name in ("FS", "OFS", "RS", "ORS", "OFMT", "CONVFMT"):
            raise CannotEvaluate
        variables[name] = text

    # Some awks read `-Ft` as a tab.
    if not arguments or len(arguments[0]) > _MAX_PROGRAM_LENGTH or len(separator) != 1 or separator == "t":
        raise CannotEvaluate
    return _CommandLine(program=arguments[0], files=arguments[1:], separator=separator, variables=variables)


def _format_record(statement: str, record: "_Record", expressions: list[ast.expr]) -> str:
    """Return what `print` or `printf` writes for one record."""
    values = [record.evaluate(expression) for expression in expressions]
    if statement == "printf":
        return _format_printf(values)
    return " ".join(_to_text(value) for value in values) + "\n"


def _compute_sum(records: "list[_Record]", name: str, term: str) -> float:
    """Return the sum of the expression `term` over all records, for `{ name += term }`."""
    expressions = _parse_expressions(term)
    if not records or len(expressions) != 1 or name in records[0].variables:
        raise CannotEvaluate
    total = 0.0
    for record in records:  # Python's sum() rounds more carefully than awk does.
        total += _to_number(record.evaluate(expressions[0]))
    return total


def _parse_expressions(written: str) -> list[ast.expr]:
    """Parse expressions between commas with Python's parser, after rewriting `$n` as `field(n)`."""
    outside_strings = _STRING.sub("0", written)
    if not _PLAIN_ARITHMETIC.fullmatch(outside_strings) or _PYTHON_ONLY_NUMBER.search(outside_strings):
        raise CannotEvaluate

    # To Python `r"a"` is one string. To awk it is a variable and a string.
    for string in _STRING.finditer(written):
        if written[: string.start()][-1:].isalpha():
            raise CannotEvaluate

    with_calls = re.sub(r"\$(\w+)", r"field(\1)", written).replace("$(", "field(")
    tree = parse_expression(with_calls)
    return tree.elts if isinstance(tree, ast.Tuple) else [tree]


@dataclass(frozen=True)
class _Record:
    """One line of input, with the variables that awk has there."""

    #: The whole line, then each field.
    fields: list[str]
    variables: dict[str, _Value]

    @classmethod
    def from_line(cls, line: str, number: int, command: _CommandLine) -> "_Record":
        """Split a line into its fields. The default separator is any run of blanks."""
        splits_at_blanks = command.separator == " " or not line
        fields = re.findall(r"[^ \t]+", line) if splits_at_blanks else line.split(command.separator)
        variables = command.variables | {"NR": float(number), "NF": float(len(fields))}
        return cls([line, *fields], variables)

    def evaluate(self, node: ast.expr) -> _Value:
        """Return an expression's value for this line. Raises CannotEvaluate for what is not modelled."""
        match node:
            case ast.Constant(value=str(text)):
                return text
            case ast.Constant(value=int(number) | float(number)) if not isinstance(number, bool):
                return float(number)
            case ast.Name(id=name) if name in self.variables:
                return self.variables[name]
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return -_to_number(self.evaluate(operand))
            case ast.BinOp(left=left, op=node_operator, right=right) if type(node_operator) in OPERATOR_SYMBOLS:
                operation = _OPERATIONS[OPERATOR_SYMBOLS[type(node_operator)]]
                return operation(_to_number(self.evaluate(left)), _to_number(self.evaluate(right)))
            case ast.Call(func=ast.Name(id=name), args=[argument], keywords=[]):
                return self._call_function(name, self.evaluate(argument))
        raise CannotEvaluate

    def _call_function(self, name: str, argument: _Value) -> _Value:
        """Apply `length`, `int`, `sqrt`, or `field`, which stands for `$`."""
        if name == "length":
            return float(len(require_ascii(_to_text(argument))))
        number = _to_number(argument)
        if name == "field" and number >= 0:
            return self.fields[int(number)] if number < len(self.fields) else ""
        if name == "int":
            return math.copysign(math.trunc(number), number)
        if name == "sqrt":
            return math.sqrt(number)
        raise CannotEvaluate


def _to_number(value: _Value) -> float:
    """Return a value as a number. Raises CannotEvaluate for text that is not wholly a number."""
    if isinstance(value, str) and not _NUMBER.fullmatch(value):
        raise CannotEvaluate
    return float(value)


def _to_text(value: _Value) -> str:
    """Return a value as `print` writes it."""
    if isinstance(value, str):
        return value
    if not abs(value) <= _LARGEST_PORTABLE_INTEGER or str(value) == "-0.0":
        raise CannotEvaluate
    return str(int(value)) if value.is_integer() else f"{value:.6g}"


def _format_printf(values: list[_Value]) -> str:
    """Apply the format that is the first value to the others."""
    if not values:
        raise CannotEvaluate
    arguments = values[1:]

    def convert(conversion: re.Match[str]) -> str:
        if not arguments or not conversion[1]:
            raise CannotEvaluate
        argument = arguments.pop(0)
        if conversion[1] == "s":
            return conversion[0] % require_ascii(_to_text(argument))
        number = _to_number(argument)
        if not abs(number) <= _LARGEST_PORTABLE_INTEGER or (conversion[1] in "di" and "." in conversion[0]):
            raise CannotEvaluate
        return conversion[0] % number

    return re.sub(r"%(?:-?[0-9]{0,2}(?:\.[0-9]{1,2})?([sdifeg]))?", convert, _to_text(values[0]))
