"""Simulates `for`, `while` and `until` loops for the interpreter.

A loop is simulated one iteration at a time while its condition is known. If the number of iterations is unknown, the
states before and after an iteration are merged until nothing changes, which makes all that the body changes unknown. A
loop is left by a jump to its `break` target: `shell.jump` ends the current path, and `shell.record_possible_jump` lets
it continue as well.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Literal

from xbackend.dialects.shell import store, syntax
from xbackend.dialects.shell.assignment import ExpandedAssignment, try_assign
from xbackend.dialects.shell.branches import merge_states
from xbackend.dialects.shell.equivalence import are_equivalent_states
from xbackend.dialects.shell.expansion import expand_fields
from xbackend.dialects.shell.limits import MAX_ITERATIONS, make_limit_error
from xbackend.dialects.shell.shell import Action, JumpTarget, PathEnded, Shell
from xbackend.dialects.shell.state import UNKNOWN_STATUS
from xbackend.dialects.shell.values import SymbolicText, take_words_at_known_positions
from xbackend.dialects.shell.variables import Attribute
from xbackend.job.findings import SourceLocation

#: A loop that may exit early, such as a retry loop, is unrolled for this many iterations before states are merged.
_ITERATIONS_BEFORE_MERGING = 200


def run_for(shell: Shell, node: syntax.For) -> None:
    """Simulate `for name in words`.

    Each leading word with a known position gets one iteration. From the first word that may split, such as `$(ls)`, the
    loop runs an unknown number of times with an unknown value.
    """
    words = [field for word in node.items for field in expand_fields(shell, word)]
    known = take_words_at_known_positions(words)
    # The cause of the first word that may split, or None if the number of words is known.
    unknown_rest = next((word.unknown_part for word in words if word.has_unknown_word_count), None)
    if len(known) > MAX_ITERATIONS:
        raise _make_iteration_error(node.location)

    def run_iteration(item: SymbolicText) -> None:
        variable = store.get_variable(shell.state, node.name, node.location)
        if variable.has(Attribute.NAMEREF):
            store.set_variable(shell.state, node.name, variable.with_element(0, item), node.location)
        elif not try_assign(shell, ExpandedAssignment(node.name, node.location, item)):
            shell.jump(_get_jump_target(shell, "break"), 1, node.location)
        _run_body(shell, node)

    def run_undecided_iteration(iteration: int) -> bool:
        assert unknown_rest
        shell.record_possible_jump(_get_jump_target(shell, "break"), UNKNOWN_STATUS, node.location)
        run_iteration(SymbolicText((unknown_rest.derive_unknown(),)))
        return False

    def run_iterations() -> None:
        for item in known:
            run_iteration(item)
        if unknown_rest:
            _repeat(shell, run_undecided_iteration, node.location)
        elif not known:
            shell.state.status = 0

    _run_in_loop(shell, run_iterations, node.location)


def run_while(shell: Shell, node: syntax.While) -> None:
    """Simulate `while`, `until`, or a `for` in the style of C."""

    def run_iteration(iteration: int) -> bool:
        last_status = 0 if iteration == 0 else shell.state.status
        with shell.using_context(replace(shell.context, in_condition=True)):
            shell.run_to_target(_get_jump_target(shell, "continue"), lambda: shell.run(node.condition), node.location)
        status = shell.state.status if node.condition else 0
        if status is UNKNOWN_STATUS:
            shell.record_possible_jump(_get_jump_target(shell, "break"), last_status, node.location)
        elif (status == 0) == node.until:
            shell.jump(_get_jump_target(shell, "break"), last_status, node.location)
        _run_body(shell, node)
        _run_clause(shell, node.step)
        return status is not UNKNOWN_STATUS

    _run_clause(shell, node.start)
    _run_in_loop(shell, functools.partial(_repeat, shell, run_iteration, node.location), node.location)


def _run_clause(shell: Shell, clause: syntax.Arithmetic | None) -> None:
    """Simulate the first or the last clause of a C-style `for`, which leaves the status alone."""
    if clause:
        status = shell.state.status
        shell.run([clause])
        shell.state.status = status


def _get_jump_target(shell: Shell, kind: Literal["break", "continue"]) -> JumpTarget:
    """Return the target of `break` or `continue` in the innermost loop."""
    return JumpTarget(kind, shell.context.loop_depth)


def _run_in_loop(shell: Shell, action: Action, location: SourceLocation) -> None:
    """Simulate `action` one loop deeper, and merge its end with the paths that break out."""
    with shell.using_context(replace(shell.context, loop_depth=shell.context.loop_depth + 1)):
        shell.run_to_target(_get_jump_target(shell, "break"), action, location)


def _run_body(shell: Shell, node: syntax.For | syntax.While) -> None:
    shell.run_to_target(_get_jump_target(shell, "continue"), lambda: shell.run(node.body), node.location)


def _repeat(shell: Shell, run_iteration: Callable[[int], bool], location: SourceLocation) -> None:
    """Simulate iterations until one jumps out of the loop, or until the state stops changing.

    `run_iteration(n)` simulates iteration `n`, counted from 0, and returns whether it certainly happens. If
    not, the states before and after it are merged. Raises InputError after MAX_ITERATIONS.
    """
    has_merged = False
    for iteration in range(MAX_ITERATIONS + 1):
        before = shell.snapshot(location)
        waiting = shell.pending_jump_count
        is_certain = run_iteration(iteration)
        may_leave = shell.pending_jump_count > waiting
        shell.charge_budget(before.size / 50, location)
        if not is_certain or (may_leave and iteration >= _ITERATIONS_BEFORE_MERGING):
            shell.state = merge_states(before, shell.state, location, widen=has_merged)
            has_merged = True
        if iteration > 0 and are_equivalent_states(before, shell.state):
            if may_leave:
                raise PathEnded  # Every way out of the loop has already been recorded as a jump.
            return  # The loop never ends, but what follows it is still read.
    raise _make_iteration_error(location)


def _make_iteration_error(location: SourceLocation) -> Exception:
    return make_limit_error(location, f"a loop of more than {MAX_ITERATIONS:,} iterations")
