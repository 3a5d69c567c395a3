"""Simulates `unset`, which removes variables, array elements and functions."""

from dataclasses import replace

from xbackend.dialects.shell import store
from xbackend.dialects.shell.arithmetic import evaluate_subscript
from xbackend.dialects.shell.assignment import ExpandedAssignment, parse_reference
from xbackend.dialects.shell.call import UNKNOWN_WORD, Call
from xbackend.dialects.shell.shell import Shell
from xbackend.dialects.shell.state import Status
from xbackend.dialects.shell.values import CannotEvaluate, SymbolicText
from xbackend.dialects.shell.variables import Attribute, Variable
from xbackend.job.findings import SourceLocation


def simulate_unset(shell: Shell, call: Call) -> Status:
    """Remove variables, elements or functions. A name means a function only if no variable has it."""
    options = call.parse_options("fvn")
    status: Status = 0
    if UNKNOWN_WORD in options.operands:
        raise CannotEvaluate
    for reference in options.operands:
        is_variable = reference in store.find_scope(shell.state, reference) or "v" in options
        if "f" in options or (reference in shell.state.functions and not is_variable):
            shell.state.functions.pop(reference, None)
            continue
        target = parse_reference(shell, reference, call.location)
        if not _try_unset(shell, target, follows_nameref="n" not in options):
            status = 1
    return status


def _try_unset(shell: Shell, assignment: ExpandedAssignment, *, follows_nameref: bool) -> bool:
    """Remove a variable or one element. Return False if the variable is read-only."""
    name = assignment.name
    location = assignment.location
    if follows_nameref:
        name = store.resolve_nameref(shell.state, name, location)

    variable = store.get_variable(shell.state, name, location)
    if variable.has(Attribute.READONLY):
        return False
    if not follows_nameref and not variable.has(Attribute.NAMEREF):
        raise CannotEvaluate
    if assignment.subscript is not None:
        _unset_element(shell, name, assignment.subscript, location)
        return True

    state = shell.state
    scope = store.find_scope(state, name)
    level = shell.context.function_scope
    if variable.has(Attribute.UNKNOWN):
        return True

    if scope is state.scopes[0] or (level is not None and scope is state.scopes[level]):
        store.set_variable(state, name, Variable(), location, scope)
    else:
        del scope[name]  # Removing a caller's local variable uncovers the outer variable of that name.
    return True


def _unset_element(shell: Shell, name: str, subscript: SymbolicText, location: SourceLocation) -> None:
    """Remove one element of an array. If it is unknown which, the whole array becomes unknown."""
    try:
        if subscript.require_known() in ("@", "*"):
            raise CannotEvaluate
        key = evaluate_subscript(shell, name, subscript, location)
        variable = store.get_variable(shell.state, name, location)
        elements = variable.require_all_elements()
    except CannotEvaluate as error:
        store.mark_unknown(shell.state, name, error.to_fragment(f"${name}", location))
        return

    shell.charge_budget(len(elements) / 100, location)
    elements.pop(key, None)
    store.set_variable(shell.state, name, replace(variable, elements=elements, unindexed_tail=()), location)
