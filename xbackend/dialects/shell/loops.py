"""`for`, `while` and `until`. Where the number of rounds is unknown, so is all that a round changes."""

import functools
from collections.abc import Callable
from dataclasses import replace

from xbackend.dialects.shell import store, syntax
from xbackend.dialects.shell.assignment import Binding, assign
from xbackend.dialects.shell.branches import merge, states_agree
from xbackend.dialects.shell.expansion import expand_fields
from xbackend.dialects.shell.limits import MAX_ROUNDS, limit_error
from xbackend.dialects.shell.shell import Action, PathEnded, Shell
from xbackend.dialects.shell.values import Text, words_at_known_positions
from xbackend.dialects.shell.variables import Attribute
from xbackend.job.findings import Place

#: A loop that something undecided may leave, such as a retry, is followed round by round only this far.
_ROUNDS_BEFORE_MERGING = 200


def run_for(shell: Shell, node: syntax.For) -> None:
    """Follow a round for each known word, and then any number of rounds for the words of unknown count."""
    words = [field for word in node.items for field in expand_fields(shell, word)]
    known = words_at_known_positions(words)
    rest = next((word.unknown_part for word in words if word.has_unknown_count), None)
    if len(known) > MAX_ROUNDS:
        raise _too_many_rounds(node.place)

    def run_round(item: Text) -> None:
        variable = store.find(shell.state, node.name, node.place)
        if variable.has(Attribute.NAMEREF):
            store.put(shell.state, node.name, variable.with_element(0, item), node.place)
        elif not assign(shell, Binding(node.name, node.place, item)):
            shell.jump(_jump_target(shell, "break"), 1, node.place)
        _run_body(shell, node)

    def run_undecided_round(_: bool) -> bool:
        assert rest
        shell.may_jump(_jump_target(shell, "break"), None, node.place)
        run_round(Text((rest.derived(),)))
        return False

    def run_rounds() -> None:
        for item in known:
            run_round(item)
        if rest:
            _repeat(shell, run_undecided_round, node.place)
        elif not known:
            shell.state.status = 0

    _in_loop(shell, run_rounds, node.place)


def run_while(shell: Shell, node: syntax.While) -> None:
    """Follow `while`, `until`, or a `for` in the style of C."""

    def run_round(is_first: bool) -> bool:
        last_status = 0 if is_first else shell.state.status
        with shell.using_context(replace(shell.context, in_condition=True)):
            shell.run_to_target(_jump_target(shell, "continue"), lambda: shell.run(node.condition), node.place)
        status = shell.state.status if node.condition else 0
        if status is None:
            shell.may_jump(_jump_target(shell, "break"), last_status, node.place)
        elif (status == 0) == node.until:
            shell.jump(_jump_target(shell, "break"), last_status, node.place)
        _run_body(shell, node)
        _run_clause(shell, node.step)
        return status is not None

    _run_clause(shell, node.start)
    _in_loop(shell, functools.partial(_repeat, shell, run_round, node.place), node.place)


def _run_clause(shell: Shell, clause: syntax.Arithmetic | None) -> None:
    """Follow the first or the last clause of a C-style `for`, which leaves the status alone."""
    if clause:
        status = shell.state.status
        shell.run([clause])
        shell.state.status = status


def _jump_target(shell: Shell, jump: str) -> str:
    """Return the target of `break` or `continue` in the current loop."""
    return f"{jump} {shell.context.loops}"


def _in_loop(shell: Shell, action: Action, place: Place) -> None:
    """Follow `action` one loop deeper, and merge its end with the paths that break out."""
    with shell.using_context(replace(shell.context, loops=shell.context.loops + 1)):
        shell.run_to_target(_jump_target(shell, "break"), action, place)


def _run_body(shell: Shell, node: syntax.For | syntax.While) -> None:
    shell.run_to_target(_jump_target(shell, "continue"), lambda: shell.run(node.body), node.place)


def _repeat(shell: Shell, run_round: Callable[[bool], bool], place: Place) -> None:
    """Follow rounds until one jumps out, or until a round changes nothing more.

    `run_round` is told whether its round is the first, and returns whether that round surely takes place. The state
    after an undecided round is merged with the state before it.
    """
    has_merged = False
    for count in range(MAX_ROUNDS + 1):
        before = shell.snapshot(place)
        waiting = shell.waiting_paths
        is_decided = run_round(count == 0)
        may_leave = shell.waiting_paths > waiting
        shell.spend_steps(before.size / 50, place)
        if not is_decided or (may_leave and count >= _ROUNDS_BEFORE_MERGING):
            shell.state = merge(before, shell.state, place, coarsely=has_merged)
            has_merged = True
        if count and states_agree(before, shell.state):
            if may_leave:
                raise PathEnded
            return  # The loop never ends, but what follows it is still read.
    raise _too_many_rounds(place)


def _too_many_rounds(place: Place) -> Exception:
    return limit_error(place, f"a loop of more than {MAX_ROUNDS:,} rounds")
