"""`test`, `[` and `[[`. A condition that depends on files or on an unknown value is None."""

import contextlib
import operator
import re
from collections.abc import Callable, Sequence

from xbackend.dialects.shell import patterns, regexes, store, streams
from xbackend.dialects.shell.arithmetic import element_key, evaluate_integer
from xbackend.dialects.shell.assignment import parse_reference
from xbackend.dialects.shell.expansion import expand_pattern, expand_text
from xbackend.dialects.shell.shell import Shell
from xbackend.dialects.shell.state import Status, exit_status
from xbackend.dialects.shell.syntax import Comparison, Logic, Word
from xbackend.dialects.shell.values import Fragment, Text, Unknown, require_ascii, require_known_count
from xbackend.dialects.shell.variables import Variable
from xbackend.job.findings import Place

_NUMERIC: dict[str, Callable[[int, int], bool]] = {
    f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
}
_BINARY = (*_NUMERIC, "=", "==", "!=", "<", ">", "-nt", "-ot", "-ef")
_UNARY = re.compile("-[abcdefghknoprstuvwxzGLNORS]")
_MAX_OPERANDS = 100


class _Misuse(Exception):
    """`test` reports an error, and its status is 2."""


def negate(holds: bool | None) -> bool | None:
    return None if holds is None else not holds


def any_holds(results: Sequence[bool | None]) -> bool | None:
    if True in results:
        return True
    return None if None in results else False


def all_hold(results: Sequence[bool | None]) -> bool | None:
    return negate(any_holds([negate(result) for result in results]))


def matches(shell: Shell, subject: Text, word: Word, place: Place, *, extended: bool = False) -> bool | None:
    """Whether `subject` matches the pattern that `word` expands to."""
    try:
        source = expand_pattern(shell, word, patterns.escape)
        if source == "*":
            return True
        return patterns.compile_pattern(shell, source, place, may_ignore_case=True, extended=extended).matches(
            subject.require_exact()
        )
    except Unknown:
        return None


def double_bracket(shell: Shell, condition: Comparison | Logic, place: Place) -> bool | None:
    if isinstance(condition, Comparison):
        try:
            return _comparison(shell, condition, place)
        except Unknown:
            return None
    if condition.operator == "!":
        return negate(double_bracket(shell, condition.operands[0], place))
    decisive = condition.operator == "||"
    results: list[bool | None] = []
    for operand in condition.operands:

        def evaluate(operand: Comparison | Logic = operand) -> None:
            results.append(double_bracket(shell, operand, place))

        if None in results:
            shell.run_or_skip(evaluate, place)
        else:
            evaluate()
        if decisive in results:
            break
    return any_holds(results) if decisive else all_hold(results)


def _comparison(shell: Shell, comparison: Comparison, place: Place) -> bool | None:
    sign = comparison.operator
    left = expand_text(shell, comparison.operands[0])
    if len(comparison.operands) == 1:
        return _unary(shell, sign, left, place)
    if sign in ("=", "==", "!="):
        holds = matches(shell, left, comparison.operands[1], place, extended=True)
        return negate(holds) if sign == "!=" else holds
    if sign == "=~":
        return _search(shell, left, comparison.operands[1], place)
    right = expand_text(shell, comparison.operands[1])
    if sign in _NUMERIC:
        return _NUMERIC[sign](evaluate_integer(shell, left, place), evaluate_integer(shell, right, place))
    # `[[` orders text by the locale, and locales agree only on digits and small letters.
    if sign in "<>" and re.fullmatch("[0-9a-z]*", left.require_exact() + right.require_exact()):
        return _binary(left, sign, right)
    return None


def _search(shell: Shell, subject: Text, word: Word, place: Place) -> bool | None:
    try:
        source = expand_pattern(shell, word, regexes.escape)
        ignores_case = shell.state.option("nocasematch")
        if ignores_case is None:
            raise Unknown
        regex = regexes.Regex(source, lambda steps: shell.spend(steps, place), extended=True, ignores_case=ignores_case)
        found = regex.search(subject.require_exact())
    except Unknown as unknown:
        store.forget(shell.state, "BASH_REMATCH", unknown.as_fragment("$BASH_REMATCH", place), may_be_array=True)
        return None
    groups = found.groups if found else []
    store.put(shell.state, "BASH_REMATCH", Variable.array(Text.known(group, place) for group in groups), place)
    return found is not None


def _unary(shell: Shell, sign: str, operand: Text, place: Place) -> bool | None:
    if sign == "-z":
        return operand.is_blank
    if sign == "-n":
        return negate(operand.is_blank)
    with contextlib.suppress(Unknown):
        if sign == "-v":
            return _is_set(shell, operand.require_exact(), place)
    if sign in ("-e", "-f", "-d", "-s", "-r", "-w", "-x") and operand.exact == "":
        return False
    file = shell.state.files.get(streams.resolve_path(shell.state, operand) or "")
    if sign == "-e" or (sign == "-f" and not streams.is_pipe(str(operand))):
        return True if file and not file.is_stale else None
    return None


def _is_set(shell: Shell, reference: str, place: Place) -> bool:
    if reference.endswith(("[@]", "[*]")):
        raise Unknown
    binding = parse_reference(shell, reference, place)
    name = store.resolve(shell.state, binding.name, place)
    key = store.find(shell.state, name, place).first_key
    if binding.subscript is not None:
        key = element_key(shell, name, binding.subscript, place)
    return store.find(shell.state, name, place).element(key) is not None


def _binary(left: Text, sign: str, right: Text) -> bool | None:
    """As `test` compares."""
    if sign in _NUMERIC:
        return _NUMERIC[sign](_parse_integer(left), _parse_integer(right))
    if sign in ("=", "==", "!="):
        if left.exact is not None and right.exact is not None:
            is_equal: bool | None = left.exact == right.exact
        else:
            is_equal = False if {left.is_blank, right.is_blank} == {True, False} else None
        return negate(is_equal) if sign == "!=" else is_equal
    if sign == "<":
        return require_ascii(left.require_exact()) < require_ascii(right.require_exact())
    if sign == ">":
        return require_ascii(left.require_exact()) > require_ascii(right.require_exact())
    return None


def _parse_integer(operand: Text) -> int:
    text = operand.require_exact()
    if len(text) > 18 or "\n" in text:
        raise Unknown
    if not re.fullmatch(r"[ \t]*[-+]?[0-9]+[ \t]*", text):
        raise _Misuse
    return int(text)


def single_bracket(shell: Shell, words: Sequence[Text], place: Place) -> Status:
    """The status of `test` with these arguments."""
    try:
        operands = require_known_count(words)
        if len(operands) > _MAX_OPERANDS:
            raise Unknown(Fragment("test", place, "output"))
        return exit_status(_Test(shell, place).by_count(operands))
    except Unknown:
        return None
    except _Misuse:
        return 2


class _Test:
    """`test` decides by the number of its arguments what they mean, and parses them only if there are many."""

    def __init__(self, shell: Shell, place: Place) -> None:
        self._shell = shell
        self._place = place
        self._rest: list[Text] = []

    def by_count(self, words: list[Text]) -> bool | None:
        if len(words) < 2:
            return negate(words[0].is_blank) if words else False
        if len(words) == 3 and words[1].require_exact() in _BINARY:
            return _binary(words[0], words[1].require_exact(), words[2])
        if len(words) == 3 and words[1].require_exact() in ("-a", "-o"):
            sides = [self.by_count(words[:1]), self.by_count(words[2:])]
            return all_hold(sides) if words[1].require_exact() == "-a" else any_holds(sides)
        if len(words) <= 4 and words[0].require_exact() == "!":
            return negate(self.by_count(words[1:]))
        if len(words) == 2 and _UNARY.fullmatch(words[0].require_exact()):
            return _unary(self._shell, words[0].require_exact(), words[1], self._place)
        if len(words) in (3, 4) and words[0].require_exact() == "(" and words[-1].require_exact() == ")":
            return self.by_count(words[1:-1])
        if len(words) < 4:
            raise _Misuse
        self._rest = list(words)
        holds = self._alternatives()
        if self._rest:
            raise _Misuse
        return holds

    def _take(self, sign: str) -> bool:
        if self._rest and self._rest[0].require_exact() == sign:
            del self._rest[0]
            return True
        return False

    def _alternatives(self) -> bool | None:
        results = [self._conjunction()]
        while self._take("-o"):
            results.append(self._conjunction())
        return any_holds(results)

    def _conjunction(self) -> bool | None:
        results = [self._term()]
        while self._take("-a"):
            results.append(self._term())
        return all_hold(results)

    def _term(self) -> bool | None:
        if not self._rest:
            raise _Misuse
        if self._take("!"):
            return negate(self._term())
        if self._take("("):
            holds = self._alternatives()
            if not self._take(")"):
                raise Unknown
            return holds
        count = 1
        if len(self._rest) >= 3 and self._rest[1].require_exact() in _BINARY:
            count = 3
        elif len(self._rest) >= 2 and _UNARY.fullmatch(self._rest[0].require_exact()):
            count = 2
        term = self._rest[:count]
        del self._rest[:count]
        return self.by_count(term)
