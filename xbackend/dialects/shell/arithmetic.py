"""Evaluates bash arithmetic, as in `$((N * 2))`: signed 64-bit integers with C's operators.

An intermediate value is either an `int` or, if it is unknown, the `Fragment` that says why. Any operation on an unknown
value is unknown.
"""

import contextlib
import re
import string
from collections.abc import Iterator
from dataclasses import dataclass, replace

from xbackend.dialects.shell import store
from xbackend.dialects.shell.integers import (
    PRECEDENCE,
    UNARY_OPERATORS,
    InvalidArithmetic,
    apply_binary_operator,
    parse_constant,
    wrap_to_64_bits,
)
from xbackend.dialects.shell.limits import MAX_NESTING
from xbackend.dialects.shell.shell import Shell
from xbackend.dialects.shell.values import CannotEvaluate, Fragment, SymbolicText
from xbackend.dialects.shell.variables import Attribute, Key
from xbackend.job.findings import Finding, SourceLocation

#: Matches a subscript with at most one nested pair of brackets, such as `[B[i] + 1]`.
_SUBSCRIPT = r"\[(?:[^\[\]]|\[[^\[\]]*\])*\]"
#: Matches `name` or `name[subscript]`, with a group for each.
_REFERENCE = re.compile(rf"([A-Za-z_]\w*)({_SUBSCRIPT})?", re.ASCII)
#: Matches one token.
_TOKEN = re.compile(
    r"\d[\w#@]*"  # A number, such as 0x1f or 2#101.
    rf"|[A-Za-z_]\w*(?:{_SUBSCRIPT})?"  # A variable, such as N or A[i].
    r"|\+\+|--|\*\*|<<=?|>>=?|&&|\|\||[-+*/%<>=!&|^]="  # An operator of several characters.
    r"|\S",  # Any other single character.
    re.ASCII,
)
#: Matches a decimal fraction such as `0.5`, which bash rejects.
_FRACTION = re.compile(r"(?<![\w.])\d*\.\d")
_ASSIGNMENT_OPERATORS = ("=", "+=", "-=", "*=", "/=", "%=", "<<=", ">>=", "&=", "|=", "^=")
#: The most characters of an expression that a message quotes.
_MAX_SHOWN_LENGTH = 60
_INCREMENTS = {"++": 1, "--": -1}
#: The token that replaces an unknown part of an expression. That part is assumed to be a number.
_UNKNOWN_OPERAND = "unknown__operand"
#: A number, or why it is unknown.
_Number = int | Fragment


@dataclass(frozen=True)
class _Element:
    """The variable, or the element of one, that an expression reads or assigns."""

    #: The variable's name, or None if the name is unknown.
    name: str | None
    #: The index or key. If it is unknown, this is the fragment that gives the reason.
    key: Key | Fragment


def evaluate_arithmetic(
    shell: Shell, expression: SymbolicText, location: SourceLocation, *, unset_is_zero: bool = False
) -> SymbolicText:
    """Return the value of an expression, and perform its assignments.

    bash treats an unset variable as 0. The reader does so only with `unset_is_zero`. Otherwise the result is unknown,
    so that the missing variable can be reported.

    If the expression is invalid, the result and every variable that it assigns become unknown, and the shell records
    that the rest of the line may be skipped.
    """
    written = f"$(({str(expression).strip()[:_MAX_SHOWN_LENGTH]}))"
    evaluator = _Evaluator(shell, location, unset_is_zero=unset_is_zero)
    try:
        result = evaluator.evaluate(expression)
    except (InvalidArithmetic, CannotEvaluate) as error:
        is_invalid = isinstance(error, InvalidArithmetic)
        result = expression.unknown_part or Fragment(written, location, "invalid" if is_invalid else "output")
        if is_invalid and evaluator.has_seen_fraction:
            result = Fragment(written, location, "fraction")
            _report_fraction(shell, written, location)

        # If a part is unknown or unset, the expression may well be valid on the machine where the script runs.
        if not expression.unknown_part:
            shell.record_possible_error(location)
        _mark_assigned_unknown(shell, str(expression), result.derive_unknown())
    return _to_text(result, location)


def _to_text(number: _Number, location: SourceLocation) -> SymbolicText:
    """Return a number as text. An unknown number cannot contain flags or shell code, whatever its source."""
    if isinstance(number, Fragment):
        unknown = replace(number.derive_unknown(), flags=(), cannot_be_code=True)
        return SymbolicText((unknown,))
    return SymbolicText.known(number, location)


def _report_fraction(shell: Shell, written: str, location: SourceLocation) -> None:
    """Add a warning that bash has no fractions, at most once for each line."""
    message = f"`{written}` fails, since bash's arithmetic has no fractions"
    finding = Finding("warning", message, location, "compute with whole numbers, or with bc or awk")
    findings = shell.analysis.script.findings
    if all(other.location != location or other.fix != finding.fix for other in findings):
        findings.append(finding)


def evaluate_integer(shell: Shell, expression: SymbolicText, location: SourceLocation) -> int:
    """Return the value of an index or a bound, treating unset variables as 0.

    Raises CannotEvaluate if it is unknown.
    """
    value = evaluate_arithmetic(shell, expression, location, unset_is_zero=True)
    return int(value.require_known())


def evaluate_subscript(shell: Shell, name: str, subscript: SymbolicText, location: SourceLocation) -> Key:
    """Return the key that `subscript` selects in the array `name`.

    Raises CannotEvaluate if it is unknown or invalid.
    """
    variable = store.get_variable(shell.state, name, location)
    if variable.kind == "associative":
        key = subscript.require_known()
        if not key:
            raise CannotEvaluate(subscript.unknown_part)
        return key

    index = evaluate_integer(shell, subscript, location)
    if index < 0 and variable.kind == "indexed":
        shell.charge_budget(len(variable.elements) / 50, location)
        index += replace(variable, elements=variable.require_all_elements()).next_index

    if index < 0 or variable.has(Attribute.UNKNOWN):
        raise CannotEvaluate
    return index


def _mark_assigned_unknown(shell: Shell, expression: str, cause: Fragment) -> None:
    """Mark each variable that an expression assigns as unknown, since its evaluation stopped early."""
    tokens = ["", *_TOKEN.findall(expression), ""]
    for before, token, after in zip(tokens, tokens[1:], tokens[2:], strict=False):
        reference = _REFERENCE.fullmatch(token)
        if reference and (after in _ASSIGNMENT_OPERATORS or after in _INCREMENTS or before in _INCREMENTS):
            store.mark_unknown(shell.state, reference[1], cause, may_be_array=bool(reference[2]))


class _Evaluator:
    """A recursive-descent parser that evaluates as it parses, as bash does. Each method parses one grammar rule."""

    def __init__(self, shell: Shell, location: SourceLocation, *, unset_is_zero: bool) -> None:
        self._shell = shell
        self._location = location
        self._unset_is_zero = unset_is_zero
        #: A stack of the remaining tokens, with the next one last. An empty string at the bottom marks the end.
        self._tokens: list[str] = []
        self._unknown_part: Fragment | None = None
        self._depth = 0
        self.has_seen_fraction = False
        #: False in an operand that `&&`, `||` or `?:` skips, which is only parsed. None if it may be skipped.
        self._is_evaluated: bool | None = True

    def evaluate(self, expression: SymbolicText) -> _Number:
        """Evaluate a whole expression. `_read` calls this again, since a variable's value is an expression too."""
        source = ""
        unknown_part = None
        for fragment in expression.fragments:
            if not fragment.unknown_reason and not fragment.is_home_folder:
                source += fragment.text
            elif not (fragment.is_unset and self._unset_is_zero):
                source += _UNKNOWN_OPERAND
                unknown_part = unknown_part or fragment
        self._shell.charge_budget(1 + len(source) / 8, self._location)

        outer_tokens = self._tokens
        outer_unknown_part = self._unknown_part
        self._tokens = ["", *reversed(_TOKEN.findall(source))]
        self._unknown_part = unknown_part
        if "." in self._tokens and _FRACTION.search(source):
            self.has_seen_fraction = True
        with self._nested():
            result = self._parse_sequence() if self._tokens[-1] else 0
        if self._tokens[-1]:
            raise InvalidArithmetic

        self._tokens = outer_tokens
        self._unknown_part = outer_unknown_part
        return unknown_part or result

    @contextlib.contextmanager
    def _nested(self) -> Iterator[None]:
        """Count one level of recursion for the duration of the block. Raises CannotEvaluate beyond MAX_NESTING."""
        self._depth += 1
        if self._depth > MAX_NESTING:
            raise CannotEvaluate
        yield
        self._depth -= 1

    @contextlib.contextmanager
    def _evaluated_only_if(self, number: _Number, *, is_nonzero: bool) -> Iterator[None]:
        """Inside the block, operands have effects only if `bool(number)` equals `is_nonzero`."""
        outer = self._is_evaluated
        if outer is not False:
            if isinstance(number, Fragment):
                self._is_evaluated = None
            elif bool(number) != is_nonzero:
                self._is_evaluated = False
        yield
        self._is_evaluated = outer

    def _take(self, *wanted: str) -> str | None:
        """Take the next token if it is one of `wanted`."""
        return self._tokens.pop() if self._tokens[-1] in wanted else None

    def _expect(self, token: str) -> None:
        if not self._take(token):
            raise InvalidArithmetic

    def _parse_sequence(self) -> _Number:
        """Read `a, b`."""
        result = self._parse_assignment()
        while self._take(","):
            result = self._parse_assignment()
        return result

    def _parse_assignment(self) -> _Number:
        """Read `name = a`, or a compound assignment such as `name += a`."""
        if len(self._tokens) < 3 or self._tokens[-2] not in _ASSIGNMENT_OPERATORS:
            return self._parse_conditional()
        reference = self._tokens.pop()
        symbol = self._tokens.pop()
        with self._nested():
            if symbol == "=":
                result = self._parse_assignment()
                self._write(self._locate(reference), result)
                return result
            element = self._locate(reference)
            old = self._read(element, unset_is_zero=True)
            result = self._apply(symbol[:-1], old, self._parse_assignment())
        self._write(element, result)
        return result

    def _parse_conditional(self) -> _Number:
        """Read `a ? b : c`."""
        condition = self._parse_binary(0)
        if not self._take("?"):
            return condition
        with self._nested():
            with self._evaluated_only_if(condition, is_nonzero=True):
                first = self._parse_sequence()
            self._expect(":")
            with self._evaluated_only_if(condition, is_nonzero=False):
                second = self._parse_conditional()

        if isinstance(condition, Fragment):
            return condition
        return first if condition else second

    def _parse_binary(self, lowest: int) -> _Number:
        """Read binary operators by precedence climbing, as long as their PRECEDENCE is at least `lowest`."""
        left = self._parse_operand()
        while True:
            # Split `--` into two minus signs, as in `3--1`. Before a name it is a decrement, which is invalid here.
            if self._tokens[-1] in _INCREMENTS:
                if _REFERENCE.fullmatch(self._tokens[-2]):
                    raise InvalidArithmetic
                self._tokens[-1:] = list(self._tokens[-1])
            symbol = self._tokens[-1]
            if PRECEDENCE.get(symbol, -1) < lowest:
                return left
            self._tokens.pop()

            # Only `**` groups from the right.
            tighter = PRECEDENCE[symbol] if symbol == "**" else PRECEDENCE[symbol] + 1
            if symbol in ("&&", "||"):
                with self._evaluated_only_if(left, is_nonzero=symbol == "&&"):
                    right = self._parse_binary(tighter)
            else:
                with self._nested():
                    right = self._parse_binary(tighter)
            left = self._apply(symbol, left, right)

    def _apply(self, symbol: str, left: _Number, right: _Number) -> _Number:
        """Apply a binary operator. An unknown operand makes the result unknown."""
        if self._is_evaluated is False:
            return 0
        if isinstance(left, Fragment):
            return left
        if isinstance(right, Fragment):
            return right
        return apply_binary_operator(symbol, left, right)

    def _parse_operand(self) -> _Number:
        """Read a number, a variable with any `++` or `--`, or an operand after a prefix."""
        token = self._tokens[-1]
        if not token:
            raise InvalidArithmetic
        self._tokens.pop()
        if token[0] in string.digits:
            if _UNKNOWN_OPERAND in token and self._unknown_part:
                return self._unknown_part
            return parse_constant(token)
        if token in _INCREMENTS and _REFERENCE.fullmatch(self._tokens[-1]):
            element = self._locate(self._tokens.pop())
            result = self._apply("+", self._read(element, unset_is_zero=True), _INCREMENTS[token])
            self._write(element, result)
            return result

        if token == "(" or token in _INCREMENTS or token in UNARY_OPERATORS:
            with self._nested():
                return self._parse_prefixed(token)
        element = self._locate(token)
        step = self._take(*_INCREMENTS)
        result = self._read(element, unset_is_zero=self._unset_is_zero or bool(step))
        if step:
            self._write(element, self._apply("+", result, _INCREMENTS[step]))
        return result

    def _parse_prefixed(self, token: str) -> _Number:
        """Read what follows `token`, which is an opening parenthesis or a unary operator."""
        if token == "(":
            result = self._parse_sequence()
            self._expect(")")
            return result
        result = self._parse_operand()
        if isinstance(result, Fragment) or token in _INCREMENTS:
            return result
        return wrap_to_64_bits(UNARY_OPERATORS[token](result))

    def _locate(self, token: str) -> _Element:
        """Return the element that `name` or `name[subscript]` refers to, after following namerefs.

        In a skipped operand nothing is looked up, and the result is a dummy that `_read` and `_write` ignore.
        """
        reference = _REFERENCE.fullmatch(token)
        if not reference:
            raise InvalidArithmetic
        if self._is_evaluated is False:
            return _Element("", 0)
        if _UNKNOWN_OPERAND in reference[1] and self._unknown_part:
            return _Element(None, self._unknown_part)

        self._shell.analysis.used_variables.add(reference[1])
        try:
            name = store.resolve_nameref(self._shell.state, reference[1], self._location)
        except CannotEvaluate as error:
            return _Element(None, error.to_fragment(token, self._location))

        if _UNKNOWN_OPERAND in token and self._unknown_part:
            return _Element(name, self._unknown_part)
        if not reference[2]:
            return _Element(name, store.get_variable(self._shell.state, name, self._location).first_key)
        if self._is_evaluated is None and re.search(r"=|\+\+|--", reference[2]):
            raise CannotEvaluate

        try:
            with self._shell.using_context(self._shell.make_nested_context(self._location)):
                subscript = self._shell.expand_code(reference[2][1:-1], self._location)
                return _Element(name, evaluate_subscript(self._shell, name, subscript, self._location))
        except CannotEvaluate as error:
            return _Element(name, error.to_fragment(token, self._location))

    def _read(self, element: _Element, *, unset_is_zero: bool) -> _Number:
        """Return an element's value, which is itself evaluated as an expression."""
        if self._is_evaluated is False:
            return 0
        if isinstance(element.key, Fragment):
            return element.key

        assert element.name
        state = self._shell.state
        try:
            value = store.get_variable(state, element.name, self._location).get_element(element.key)
        except CannotEvaluate as error:
            return error.to_fragment(f"${element.name}", self._location)

        if value is not None:
            return self.evaluate(value)
        if unset_is_zero or element.name in store.find_scope(state, element.name):
            return 0
        return Fragment(f"${element.name}", self._location, "unset")

    def _write(self, element: _Element, number: _Number) -> None:
        """Assign to an element. If the key is unknown, or this operand may be skipped, the variable becomes unknown."""
        state = self._shell.state
        if self._is_evaluated is False:
            return
        if element.name is None:
            store.mark_all_unknown(state, self._location)
            return

        variable = store.get_variable(state, element.name, self._location)
        if variable.has(Attribute.READONLY):
            raise InvalidArithmetic
        if isinstance(element.key, Fragment) or self._is_evaluated is None:
            cause = Fragment(f"${element.name}", self._location, "branch")
            store.mark_unknown(state, element.name, cause, may_be_array=element.key != 0)
            return

        value = _to_text(number, self._location)
        self._shell.charge_budget(len(variable.elements) / 100, self._location)
        store.set_variable(state, element.name, variable.with_element(element.key, value), self._location)
