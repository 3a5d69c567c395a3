"""Evaluates the conditions of `[[`, the patterns of `case`, and unary tests such as `-z` and `-f`.

A result is True, False, or None if it depends on an unknown value or on the target machine's files.
"""

import operator
import re
from collections.abc import Callable

from xbackend.dialects.shell import patterns, regexes, store, streams
from xbackend.dialects.shell.arithmetic import evaluate_integer, evaluate_subscript
from xbackend.dialects.shell.assignment import parse_reference
from xbackend.dialects.shell.expansion import expand_pattern, expand_text
from xbackend.dialects.shell.logic import logical_and, logical_or, negate
from xbackend.dialects.shell.shell import Shell
from xbackend.dialects.shell.syntax import Comparison, Logic, Word
from xbackend.dialects.shell.values import CannotEvaluate, SymbolicText
from xbackend.dialects.shell.variables import Variable
from xbackend.job.findings import SourceLocation

#: The comparison for each of `-eq`, `-ne`, `-lt`, `-le`, `-gt` and `-ge`.
NUMERIC_COMPARISONS: dict[str, Callable[[int, int], bool]] = {
    f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
}


def matches_pattern(
    shell: Shell, subject: SymbolicText, word: Word, location: SourceLocation, *, extended: bool = False
) -> bool | None:
    """Whether `subject` matches the pattern that `word` expands to."""
    try:
        source = expand_pattern(shell, word, patterns.escape)
        if source == "*":
            return True
        pattern = patterns.compile_pattern(shell, source, location, may_ignore_case=True, extended=extended)
        return pattern.matches(subject.require_known())
    except CannotEvaluate:
        return None


def evaluate_condition(shell: Shell, condition: Comparison | Logic, location: SourceLocation) -> bool | None:
    """Evaluate a condition in `[[`, with short-circuiting for `&&` and `||`.

    After an operand with an unknown result, bash may or may not evaluate the next one. Its side effects, such as
    setting BASH_REMATCH, are then merged with the state in which it was skipped.
    """
    if isinstance(condition, Comparison):
        try:
            return _evaluate_comparison(shell, condition, location)
        except CannotEvaluate:
            return None

    if condition.operator == "!":
        return negate(evaluate_condition(shell, condition.operands[0], location))
    # This result of an operand ends the evaluation: True for `||`, and False for `&&`.
    decisive = condition.operator == "||"
    results: list[bool | None] = []
    for operand in condition.operands:

        def evaluate(operand: Comparison | Logic = operand) -> None:
            results.append(evaluate_condition(shell, operand, location))

        if None in results:
            shell.run_or_skip(evaluate, location)
        else:
            evaluate()
        if decisive in results:
            break
    return logical_or(results) if decisive else logical_and(results)


def _evaluate_comparison(shell: Shell, comparison: Comparison, location: SourceLocation) -> bool | None:
    """Evaluate one test in `[[`, whose right side may be a pattern and whose numbers are arithmetic."""
    symbol = comparison.operator
    left = expand_text(shell, comparison.operands[0])
    if len(comparison.operands) == 1:
        return evaluate_unary_test(shell, symbol, left, location)
    if symbol in ("=", "==", "!="):
        is_true = matches_pattern(shell, left, comparison.operands[1], location, extended=True)
        return negate(is_true) if symbol == "!=" else is_true
    if symbol == "=~":
        return _match_regex(shell, left, comparison.operands[1], location)

    right = expand_text(shell, comparison.operands[1])
    if symbol in NUMERIC_COMPARISONS:
        return NUMERIC_COMPARISONS[symbol](
            evaluate_integer(shell, left, location), evaluate_integer(shell, right, location)
        )
    # `[[` orders text by the locale, and locales agree only on digits and small letters.
    if symbol in ("<", ">") and re.fullmatch("[0-9a-z]*", left.require_known() + right.require_known()):
        compare = operator.lt if symbol == "<" else operator.gt
        return bool(compare(left.require_known(), right.require_known()))
    return None


def _match_regex(shell: Shell, subject: SymbolicText, word: Word, location: SourceLocation) -> bool | None:
    """Evaluate `=~`, and store the groups in BASH_REMATCH."""
    try:
        source = expand_pattern(shell, word, regexes.escape)
        ignores_case = shell.state.is_option_on("nocasematch")
        if ignores_case is None:
            raise CannotEvaluate
        regex = regexes.Regex(
            source, lambda steps: shell.charge_budget(steps, location), extended=True, ignores_case=ignores_case
        )
        found = regex.search(subject.require_known())
    except CannotEvaluate as error:
        store.mark_unknown(shell.state, "BASH_REMATCH", error.to_fragment("$BASH_REMATCH", location), may_be_array=True)
        return None

    groups = found.groups if found else []
    array = Variable.from_words(SymbolicText.known(group, location) for group in groups)
    store.set_variable(shell.state, "BASH_REMATCH", array, location)
    return found is not None


def evaluate_unary_test(shell: Shell, symbol: str, operand: SymbolicText, location: SourceLocation) -> bool | None:
    """Evaluate a test such as `-z` or `-f`. A file is known to exist only if the script itself has written it."""
    if symbol == "-z":
        return operand.is_empty
    if symbol == "-n":
        return negate(operand.is_empty)

    if symbol == "-v":
        try:
            return _is_set(shell, operand.require_known(), location)
        except CannotEvaluate:
            return None
    if symbol in ("-e", "-f", "-d", "-s", "-r", "-w", "-x") and operand.known_value == "":
        return False

    file = shell.state.virtual_files.get(streams.resolve_path(shell.state, operand) or "")
    if symbol == "-e" or (symbol == "-f" and not streams.is_pipe(str(operand))):
        return True if file and not file.is_stale else None
    return None


def _is_set(shell: Shell, reference: str, location: SourceLocation) -> bool:
    """Evaluate `-v name` or `-v name[subscript]`."""
    if reference.endswith(("[@]", "[*]")):
        raise CannotEvaluate
    assignment = parse_reference(shell, reference, location)
    name = store.resolve_nameref(shell.state, assignment.name, location)
    key = store.get_variable(shell.state, name, location).first_key
    if assignment.subscript is not None:
        key = evaluate_subscript(shell, name, assignment.subscript, location)
    return store.get_variable(shell.state, name, location).get_element(key) is not None
