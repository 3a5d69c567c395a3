"""Evaluates the conditions of `test`, `[` and `[[`.

Results are three-valued: True, False, or None if the result depends on an unknown value or on the target machine's
files.

Terms from the rest of the shell reader:

- `Unknown` is raised for a result that cannot be computed without running the script.
- A `Text` is a string made of known and unknown `Fragment`s. `exact` is the string, or None if any part is unknown;
  `require_exact()` returns the string or raises Unknown; `is_blank` says whether it is empty, or is None if that is
  unknown.
- `Fragment(text, place, "output")` is a value that only running the script would reveal, displayed as `text`.
- `require_known_count` drops unquoted unset variables from a list of words, and raises Unknown if the number of words
  is unknown.
- To "forget" a variable is to make its value unknown.
- `state.files` has the simulated content of the pipes and of the files that the script has written. A "stale" file may
  have changed since.
- `state.option(name)` is True, False, or None if it is unknown whether the shell option is on.
- `run_or_skip` follows an action that may not happen, and keeps only what both outcomes agree on.
- `spend_steps` counts estimated work against the reader's limit.
"""

import contextlib
import operator
import re
from collections.abc import Callable, Sequence

from xbackend.dialects.shell import patterns, regexes, store, streams
from xbackend.dialects.shell.arithmetic import element_key, evaluate_integer
from xbackend.dialects.shell.assignment import parse_reference
from xbackend.dialects.shell.expansion import expand_pattern, expand_text
from xbackend.dialects.shell.shell import Shell
from xbackend.dialects.shell.state import UNKNOWN_STATUS, Status, exit_status
from xbackend.dialects.shell.syntax import Comparison, Logic, Word
from xbackend.dialects.shell.values import Fragment, Text, Unknown, require_ascii, require_known_count
from xbackend.dialects.shell.variables import Variable
from xbackend.job.findings import Place

#: The comparison for each of `-eq`, `-ne`, `-lt`, `-le`, `-gt` and `-ge`.
_NUMERIC: dict[str, Callable[[int, int], bool]] = {
    f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
}
#: The operators of `test` that take two operands.
_BINARY = (*_NUMERIC, "=", "==", "!=", "<", ">", "-nt", "-ot", "-ef")
#: Matches the operators of `test` that take one operand.
_UNARY = re.compile("-[abcdefghknoprstuvwxzGLNORS]")
#: A `test` with more arguments than this has an unknown result.
_MAX_OPERANDS = 100


class _UsageError(Exception):
    """The arguments of `test` are wrong, so that it reports an error and its status is 2."""


def negate(is_true: bool | None) -> bool | None:
    """Return the `not` of a result that may be unknown."""
    return None if is_true is None else not is_true


def logical_or(results: Sequence[bool | None]) -> bool | None:
    """Return the `or` of results that may be unknown."""
    if True in results:
        return True
    return None if None in results else False


def logical_and(results: Sequence[bool | None]) -> bool | None:
    """Return the `and` of results that may be unknown."""
    return negate(logical_or([negate(result) for result in results]))


def matches(shell: Shell, subject: Text, word: Word, place: Place, *, extended: bool = False) -> bool | None:
    """Whether `subject` matches the pattern that `word` expands to."""
    try:
        source = expand_pattern(shell, word, patterns.escape)
        if source == "*":
            return True
        pattern = patterns.compile_pattern(shell, source, place, may_ignore_case=True, extended=extended)
        return pattern.matches(subject.require_exact())
    except Unknown:
        return None


def double_bracket(shell: Shell, condition: Comparison | Logic, place: Place) -> bool | None:
    """Evaluate a condition in `[[`, with short-circuiting for `&&` and `||`.

    After an operand with an unknown result, bash may or may not evaluate the next one. Its side effects, such as
    setting BASH_REMATCH, are then merged with the state in which it was skipped.
    """
    if isinstance(condition, Comparison):
        try:
            return _evaluate_comparison(shell, condition, place)
        except Unknown:
            return None

    if condition.operator == "!":
        return negate(double_bracket(shell, condition.operands[0], place))
    # This result of an operand ends the evaluation: True for `||`, and False for `&&`.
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
    return logical_or(results) if decisive else logical_and(results)


def _evaluate_comparison(shell: Shell, comparison: Comparison, place: Place) -> bool | None:
    """Evaluate one test in `[[`, whose right side may be a pattern and whose numbers are arithmetic."""
    symbol = comparison.operator
    left = expand_text(shell, comparison.operands[0])
    if len(comparison.operands) == 1:
        return _test_unary(shell, symbol, left, place)
    if symbol in ("=", "==", "!="):
        is_true = matches(shell, left, comparison.operands[1], place, extended=True)
        return negate(is_true) if symbol == "!=" else is_true
    if symbol == "=~":
        return _match_regex(shell, left, comparison.operands[1], place)

    right = expand_text(shell, comparison.operands[1])
    if symbol in _NUMERIC:
        return _NUMERIC[symbol](evaluate_integer(shell, left, place), evaluate_integer(shell, right, place))
    # `[[` orders text by the locale, and locales agree only on digits and small letters.
    if symbol in "<>" and re.fullmatch("[0-9a-z]*", left.require_exact() + right.require_exact()):
        return _test_binary(left, symbol, right)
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


def _test_unary(shell: Shell, symbol: str, operand: Text, place: Place) -> bool | None:
    """Evaluate a test such as `-z` or `-f`. A file is known to exist only if the script itself has written it."""
    if symbol == "-z":
        return operand.is_blank
    if symbol == "-n":
        return negate(operand.is_blank)

    with contextlib.suppress(Unknown):
        if symbol == "-v":
            return _is_set(shell, operand.require_exact(), place)
    if symbol in ("-e", "-f", "-d", "-s", "-r", "-w", "-x") and operand.exact == "":
        return False

    file = shell.state.files.get(streams.resolve_path(shell.state, operand) or "")
    if symbol == "-e" or (symbol == "-f" and not streams.is_pipe(str(operand))):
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


def _test_binary(left: Text, symbol: str, right: Text) -> bool | None:
    """Compare two operands as `test` does, with no patterns and no arithmetic."""
    if symbol in _NUMERIC:
        return _NUMERIC[symbol](_parse_integer(left), _parse_integer(right))
    if symbol in ("=", "==", "!="):
        is_equal = _are_equal(left, right)
        return negate(is_equal) if symbol == "!=" else is_equal
    if symbol == "<":
        return require_ascii(left.require_exact()) < require_ascii(right.require_exact())
    if symbol == ">":
        return require_ascii(left.require_exact()) > require_ascii(right.require_exact())
    return None


def _are_equal(left: Text, right: Text) -> bool | None:
    """Compare two strings. If either is partly unknown, the only known result is that empty differs from non-empty."""
    if left.exact is not None and right.exact is not None:
        return left.exact == right.exact
    if {left.is_blank, right.is_blank} == {True, False}:
        return False
    return None


def _parse_integer(operand: Text) -> int:
    """Parse an operand of a numeric comparison such as `-eq`, which `test` always reads as decimal."""
    text = operand.require_exact()
    if len(text) > 18 or "\n" in text:
        raise Unknown
    if not re.fullmatch(r"[ \t]*[-+]?[0-9]+[ \t]*", text):
        raise _UsageError
    return int(text)


def single_bracket(shell: Shell, words: Sequence[Text], place: Place) -> Status:
    """Return the status of `test` with these arguments."""
    try:
        operands = require_known_count(words)
        if len(operands) > _MAX_OPERANDS:
            raise Unknown(Fragment("test", place, "output"))
        return exit_status(_Test(shell, place).evaluate(operands))
    except Unknown:
        return UNKNOWN_STATUS
    except _UsageError:
        return 2


class _Test:
    """Evaluates the arguments of `test` by recursive descent. `_rest` is the list of arguments not yet consumed."""

    def __init__(self, shell: Shell, place: Place) -> None:
        self._shell = shell
        self._place = place
        self._rest: list[Text] = []

    def evaluate(self, words: list[Text]) -> bool | None:
        """Evaluate a list of arguments. Raises _UsageError if they are malformed.

        For up to four arguments, POSIX decides the meaning by their number: `test -n` tests the string `-n`, and `test
        ! = x` compares `!` with `x`. Longer lists are parsed, with `-a` binding more tightly than `-o`.
        """
        if len(words) < 2:
            return negate(words[0].is_blank) if words else False
        if len(words) == 3 and words[1].require_exact() in _BINARY:
            return _test_binary(words[0], words[1].require_exact(), words[2])
        if len(words) == 3 and words[1].require_exact() in ("-a", "-o"):
            sides = [self.evaluate(words[:1]), self.evaluate(words[2:])]
            return logical_and(sides) if words[1].require_exact() == "-a" else logical_or(sides)
        if len(words) <= 4 and words[0].require_exact() == "!":
            return negate(self.evaluate(words[1:]))
        if len(words) == 2 and _UNARY.fullmatch(words[0].require_exact()):
            return _test_unary(self._shell, words[0].require_exact(), words[1], self._place)
        if len(words) in (3, 4) and words[0].require_exact() == "(" and words[-1].require_exact() == ")":
            return self.evaluate(words[1:-1])
        if len(words) < 4:
            raise _UsageError

        self._rest = list(words)
        is_true = self._alternatives()
        if self._rest:
            raise _UsageError
        return is_true

    def _take(self, symbol: str) -> bool:
        """Take the next argument if it is `symbol`."""
        if self._rest and self._rest[0].require_exact() == symbol:
            del self._rest[0]
            return True
        return False

    def _alternatives(self) -> bool | None:
        """Read conditions that are joined by `-o`."""
        results = [self._conjunction()]
        while self._take("-o"):
            results.append(self._conjunction())
        return logical_or(results)

    def _conjunction(self) -> bool | None:
        """Read conditions that are joined by `-a`."""
        results = [self._term()]
        while self._take("-a"):
            results.append(self._term())
        return logical_and(results)

    def _term(self) -> bool | None:
        """Read a negation, a condition in parentheses, or a single test."""
        if not self._rest:
            raise _UsageError
        if self._take("!"):
            return negate(self._term())
        if self._take("("):
            is_true = self._alternatives()
            if not self._take(")"):
                raise Unknown
            return is_true

        count = 1
        if len(self._rest) >= 3 and self._rest[1].require_exact() in _BINARY:
            count = 3
        elif len(self._rest) >= 2 and _UNARY.fullmatch(self._rest[0].require_exact()):
            count = 2

        term = self._rest[:count]
        del self._rest[:count]
        return self.evaluate(term)
