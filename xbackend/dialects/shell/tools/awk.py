"""Programs of `awk` with one `print` or `printf`, of fields, arithmetic and a sum over the lines."""

import ast
import math
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass

from xbackend.dialects.shell.tools.calculators import SIGNS, parse_expression
from xbackend.dialects.shell.tools.invocation import Invocation, Output, as_lines
from xbackend.dialects.shell.values import Unknown, require_ascii

_PROGRAM = re.compile(r"\s*(BEGIN|END|NR\s*==\s*([0-9]{1,6}))?\s*\{\s*(printf|print)\b([^{};\n]*);?\s*\}\s*")
_SUM = re.compile(r"\s*\{\s*([a-z]+)\s*\+=([^{};\n]*);?\s*\}\s*(?=END)")
_NUMBER = re.compile(r"\s*[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]{1,2})?\s*")
_STRING = re.compile(r'"(?:[^"\\^$]|\\[nt])*"')
_OPERATIONS: dict[str, Callable[[float, float], float]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "%": math.fmod,
    "^": math.pow,
}
#: Beyond this, the awks differ in how they print a whole number.
_LARGEST = 2**31 - 1
_Value = str | float


def awk(tool: Invocation) -> Output:
    arguments = tool.arguments()
    separator = " "
    variables: dict[str, _Value] = {}
    while len(arguments) > 1 and arguments[0][:2] in ("-F", "-v"):
        option = arguments.pop(0)
        value = option[2:] or arguments.pop(0)
        name, _, text = value.partition("=")
        if "\\" in value or (option[1] == "v" and name in ("FS", "OFS", "RS", "ORS", "OFMT", "CONVFMT")):
            raise Unknown
        if option[1] == "F":
            separator = value
        else:
            variables[name] = text
    if not arguments or len(arguments[0]) > 400 or len(separator) != 1 or separator == "t":
        raise Unknown
    summing = _SUM.match(arguments[0])
    program = _PROGRAM.fullmatch(arguments[0], summing.end() if summing else 0)
    if not program:
        raise Unknown
    expressions = _expressions(program[4].strip() or "$0")
    lines = [] if program[1] == "BEGIN" else tool.lines(arguments[1:])
    tool.spend(sum(1 + len(arguments[0]) / 20 + len(line) * len(expressions) / 100 for line in lines))
    records = [_Record.of(line, number, separator, variables) for number, line in enumerate(lines, 1)]
    try:
        if summing:
            records[-1].variables[summing[1]] = _total(records, summing[1], summing[2])
        if program[1] in ("BEGIN", "END"):
            records = records[-1:] or [_Record.of("", 0, separator, variables)]
        elif program[2]:
            records = [record for record in records if record.variables["NR"] == int(program[2])]
        rows = [[record.value(expression) for expression in expressions] for record in records]
        if program[3] == "printf":
            return Output("".join(map(_formatted, rows)))
        return as_lines([" ".join(map(_as_text, row)) for row in rows])
    except (ArithmeticError, ValueError):
        raise Unknown from None


def _total(records: "list[_Record]", name: str, term: str) -> float:
    expressions = _expressions(term)
    if not records or len(expressions) != 1 or name in records[0].variables:
        raise Unknown
    total = 0.0
    for record in records:  # Python's sum() rounds more carefully than awk does.
        total += _as_number(record.value(expressions[0]))
    return total


def _expressions(written: str) -> list[ast.expr]:
    outside_strings = _STRING.sub("0", written)
    if not re.fullmatch(r"[\w\s.,$()*/%^+-]*", outside_strings, re.ASCII) or re.search(
        r"(?<![\w.])0\w|\d_", outside_strings
    ):
        raise Unknown
    # To Python `r"a"` is one string. To awk it is a variable and a string.
    if any(written[: string.start()][-1:].isalpha() for string in _STRING.finditer(written)):
        raise Unknown
    tree = parse_expression(re.sub(r"\$(\w+)", r"field(\1)", written).replace("$(", "field("))
    return tree.elts if isinstance(tree, ast.Tuple) else [tree]


@dataclass(frozen=True)
class _Record:
    #: The whole line, then each field.
    fields: list[str]
    variables: dict[str, _Value]

    @classmethod
    def of(cls, line: str, number: int, separator: str, variables: dict[str, _Value]) -> "_Record":
        fields = re.findall(r"[^ \t]+", line) if separator == " " or not line else line.split(separator)
        return cls([line, *fields], variables | {"NR": float(number), "NF": float(len(fields))})

    def value(self, node: ast.expr) -> _Value:
        match node:
            case ast.Constant(value=str(text)):
                return text
            case ast.Constant(value=int(number) | float(number)) if not isinstance(number, bool):
                return float(number)
            case ast.Name(id=name) if name in self.variables:
                return self.variables[name]
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return -_as_number(self.value(operand))
            case ast.BinOp(left=left, op=sign, right=right) if type(sign) in SIGNS:
                return _OPERATIONS[SIGNS[type(sign)]](_as_number(self.value(left)), _as_number(self.value(right)))
            case ast.Call(func=ast.Name(id=name), args=[argument], keywords=[]):
                return self._function(name, self.value(argument))
        raise Unknown

    def _function(self, name: str, argument: _Value) -> _Value:
        if name == "length":
            return float(len(require_ascii(_as_text(argument))))
        number = _as_number(argument)
        if name == "field" and number >= 0:
            return self.fields[int(number)] if number < len(self.fields) else ""
        if name == "int":
            return math.copysign(math.trunc(number), number)
        if name == "sqrt":
            return math.sqrt(number)
        raise Unknown


def _as_number(value: _Value) -> float:
    if isinstance(value, str) and not _NUMBER.fullmatch(value):
        raise Unknown
    return float(value)


def _as_text(value: _Value) -> str:
    if isinstance(value, str):
        return value
    if not abs(value) <= _LARGEST or str(value) == "-0.0":
        raise Unknown
    return str(int(value)) if value.is_integer() else f"{value:.6g}"


def _formatted(values: list[_Value]) -> str:
    if not values:
        raise Unknown
    arguments = values[1:]

    def convert(conversion: re.Match[str]) -> str:
        if not arguments or not conversion[1]:
            raise Unknown
        argument = arguments.pop(0)
        if conversion[1] == "s":
            return conversion[0] % require_ascii(_as_text(argument))
        number = _as_number(argument)
        if not abs(number) <= _LARGEST or (conversion[1] in "di" and "." in conversion[0]):
            raise Unknown
        return conversion[0] % number

    return re.sub(r"%(?:-?[0-9]{0,2}(?:\.[0-9]{1,2})?([sdifeg]))?", convert, _as_text(values[0]))
