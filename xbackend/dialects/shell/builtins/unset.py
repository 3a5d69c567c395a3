"""Simulates `unset`, which removes variables, array elements and functions."""

from dataclasses import replace

from xbackend.dialects.shell import store
from xbackend.dialects.shell.arithmetic import element_key
from xbackend.dialects.shell.assignment import Binding, parse_reference
from xbackend.dialects.shell.call import UNKNOWN_WORD, Call
from xbackend.dialects.shell.shell import Shell
from xbackend.dialects.shell.state import Status
from xbackend.dialects.shell.values import Text, Unknown
from xbackend.dialects.shell.variables import Attribute, Variable
from xbackend.job.findings import Place


def unset(shell: Shell, call: Call) -> Status:
    """Remove variables, elements or functions. A name means a function only if no variable has it."""
    options = call.options("fvn")
    status: Status = 0
    if UNKNOWN_WORD in options.operands:
        raise Unknown
    for reference in options.operands:
        is_variable = reference in store.scope_of(shell.state, reference) or "v" in options
        if "f" in options or (reference in shell.state.functions and not is_variable):
            shell.state.functions.pop(reference, None)
        elif not _unset_one(shell, parse_reference(shell, reference, call.place), follows_nameref="n" not in options):
            status = 1
    return status


def _unset_one(shell: Shell, binding: Binding, *, follows_nameref: bool) -> bool:
    """Remove a variable or one element. Return False if the variable is read-only."""
    name = binding.name
    place = binding.place
    if follows_nameref:
        name = store.resolve(shell.state, name, place)

    variable = store.find(shell.state, name, place)
    if variable.has(Attribute.READONLY):
        return False
    if not follows_nameref and not variable.has(Attribute.NAMEREF):
        raise Unknown
    if binding.subscript is not None:
        _unset_element(shell, name, binding.subscript, place)
        return True

    state = shell.state
    scope = store.scope_of(state, name)
    level = shell.context.function_scope
    if variable.has(Attribute.UNKNOWN):
        return True

    if scope is state.scopes[0] or (level is not None and scope is state.scopes[level]):
        store.put(state, name, Variable(), place, scope)
    else:
        del scope[name]  # Removing a caller's local variable uncovers the outer variable of that name.
    return True


def _unset_element(shell: Shell, name: str, subscript: Text, place: Place) -> None:
    """Remove one element of an array. If it is unknown which, the whole array becomes unknown."""
    try:
        if subscript.require_exact() in ("@", "*"):
            raise Unknown
        key = element_key(shell, name, subscript, place)
        variable = store.find(shell.state, name, place)
        elements = variable.all_elements()
    except Unknown as unknown:
        store.forget(shell.state, name, unknown.as_fragment(f"${name}", place))
        return

    shell.spend_steps(len(elements) / 100, place)
    elements.pop(key, None)
    store.put(shell.state, name, replace(variable, elements=elements, tail=()), place)
