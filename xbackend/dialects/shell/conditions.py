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
    """The arguments of `test` are wrong, so that it reports an error and its status is 2."""


def negate(holds: bool | None) -> bool | None:
    return None if holds is None else not holds


def any_holds(results: Sequence[bool | None]) -> bool | None:
    """Return the `or` of results that may be unknown."""
    if True in results:
        return True
    return None if None in results else False


def all_hold(results: Sequence[bool | None]) -> bool | None:
    """Return the `and` of results that may be unknown."""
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
    """Evaluate a condition in `[[`. An operand after an undecided one may or may not have its effects."""
    if isinstance(condition, Comparison):
        try:
            return _evaluate_comparison(shell, condition, place)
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


def _evaluate_comparison(shell: Shell, comparison: Comparison, place: Place) -> bool | None:
    """Evaluate one test in `[[`, whose right side may be a pattern and whose numbers are arithmetic."""
    sign = comparison.operator
    left = expand_text(shell, comparison.operands[0])
    if len(comparison.operands) == 1:
        return _test_unary(shell, sign, left, place)
    if sign in ("=", "==", "!="):
        holds = matches(shell, left, comparison.operands[1], place, extended=True)
        return negate(holds) if sign == "!=" else holds
    if sign == "=~":
        return _match_regex(shell, left, comparison.operands[1], place)

    right = expand_text(shell, comparison.operands[1])
    if sign in _NUMERIC:
        return _NUMERIC[sign](evaluate_integer(shell, left, place), evaluate_integer(shell, right, place))
    # `[[` orders text by the locale, and locales agree only on digits and small letters.
    if sign in "<>" and re.fullmatch("[0-9a-z]*", left.require_exact() + right.require_exact()):
        return _test_binary(left, sign, right)
    return None


def _match_regex(shell: Shell, subject: Text, word: Word, place: Place) -> bool | None:
    """Evaluate `=~`, and store the groups in BASH_REMATCH."""
    try:
        source = expand_pattern(shell, word, regexes.escape)
        ignores_case = shell.state.option("nocasematch")
        if ignores_case is None:
            raise Unknown
        regex = regexes.Regex(
            source, lambda steps: shell.spend_steps(steps, place), extended=True, ignores_case=ignores_case
        )
        found = regex.search(subject.require_exact())
    except Unknown as unknown:
        store.forget(shell.state, "BASH_REMATCH", unknown.as_fragment("$BASH_REMATCH", place), may_be_array=True)
        return None

    groups = found.groups if found else []
    store.put(shell.state, "BASH_REMATCH", Variable.array(Text.known(group, place) for group in groups), place)
    return found is not None


def _test_unary(shell: Shell, sign: str, operand: Text, place: Place) -> bool | None:
    """Evaluate a test such as `-z` or `-f`. Of files, only those that the script has written are known."""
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
    """Evaluate `-v name` or `-v name[subscript]`."""
    if reference.endswith(("[@]", "[*]")):
        raise Unknown
    binding = parse_reference(shell, reference, place)
    name = store.resolve(shell.state, binding.name, place)
    key = store.find(shell.state, name, place).first_key
    if binding.subscript is not None:
        key = element_key(shell, name, binding.subscript, place)
    return store.find(shell.state, name, place).element(key) is not None


def _test_binary(left: Text, sign: str, right: Text) -> bool | None:
    """Compare two operands as `test` does, with no patterns and no arithmetic."""
    if sign in _NUMERIC:
        return _NUMERIC[sign](_parse_integer(left), _parse_integer(right))
    if sign in ("=", "==", "!="):
        is_equal = _are_equal(left, right)
        return negate(is_equal) if sign == "!=" else is_equal
    if sign == "<":
        return require_ascii(left.require_exact()) < require_ascii(right.require_exact())
    if sign == ">":
        return require_ascii(left.require_exact()) > require_ascii(right.require_exact())
    return None


def _are_equal(left: Text, right: Text) -> bool | None:
    """Compare two strings. Of partly unknown ones, only an empty one and one that is not empty surely differ."""
    if left.exact is not None and right.exact is not None:
        return left.exact == right.exact
    if {left.is_blank, right.is_blank} == {True, False}:
        return False
    return None


def _parse_integer(operand: Text) -> int:
    """Parse an operand of `-eq` and its kin, which `test` always reads as decimal."""
    text = operand.require_exact()
    if len(text) > 18 or "\n" in text:
        raise Unknown
    if not re.fullmatch(r"[ \t]*[-+]?[0-9]+[ \t]*", text):
        raise _Misuse
    return int(text)


def single_bracket(shell: Shell, words: Sequence[Text], place: Place) -> Status:
    """Return the status of `test` with these arguments."""
    try:
        operands = require_known_count(words)
        if len(operands) > _MAX_OPERANDS:
            raise Unknown(Fragment("test", place, "output"))
        return exit_status(_Test(shell, place).evaluate(operands))
    except Unknown:
        return None
    except _Misuse:
        return 2


class _Test:
    """Evaluates the arguments of `test`."""

    def __init__(self, shell: Shell, place: Place) -> None:
        self._shell = shell
        self._place = place
        self._rest: list[Text] = []

    def evaluate(self, words: list[Text]) -> bool | None:
        """Evaluate arguments by their number, as POSIX prescribes for up to four. More are parsed."""
        if len(words) < 2:
            return negate(words[0].is_blank) if words else False
        if len(words) == 3 and words[1].require_exact() in _BINARY:
            return _test_binary(words[0], words[1].require_exact(), words[2])
        if len(words) == 3 and words[1].require_exact() in ("-a", "-o"):
            sides = [self.evaluate(words[:1]), self.evaluate(words[2:])]
            return all_hold(sides) if words[1].require_exact() == "-a" else any_holds(sides)
        if len(words) <= 4 and words[0].require_exact() == "!":
            return negate(self.evaluate(words[1:]))
        if len(words) == 2 and _UNARY.fullmatch(words[0].require_exact()):
            return _test_unary(self._shell, words[0].require_exact(), words[1], self._place)
        if len(words) in (3, 4) and words[0].require_exact() == "(" and words[-1].require_exact() == ")":
            return self.evaluate(words[1:-1])
        if len(words) < 4:
            raise _Misuse

        self._rest = list(words)
        holds = self._alternatives()
        if self._rest:
            raise _Misuse
        return holds

    def _take(self, sign: str) -> bool:
        """Take the next argument if it is `sign`."""
        if self._rest and self._rest[0].require_exact() == sign:
            del self._rest[0]
            return True
        return False

    def _alternatives(self) -> bool | None:
        """Read conditions that are joined by `-o`."""
        results = [self._conjunction()]
        while self._take("-o"):
            results.append(self._conjunction())
        return any_holds(results)

    def _conjunction(self) -> bool | None:
        """Read conditions that are joined by `-a`."""
        results = [self._term()]
        while self._take("-a"):
            results.append(self._term())
        return all_hold(results)

    def _term(self) -> bool | None:
        """Read a negation, a condition in parentheses, or a single test."""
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
        return self.evaluate(term)
