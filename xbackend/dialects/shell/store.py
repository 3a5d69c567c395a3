"""Finding, setting and forgetting variables in a state's scopes."""

from dataclasses import replace

from xbackend.dialects.shell.state import State
from xbackend.dialects.shell.values import Fragment, Text, Unknown, unknown_words
from xbackend.dialects.shell.variables import (
    CHANGING_THE_LANGUAGE,
    COMPUTED_BY_BASH,
    SET_BY_THE_MACHINE,
    Attribute,
    Variable,
)
from xbackend.job.findings import Place

_MAX_NAMEREFS = 8
_BASH = Place("bash")
_DEFAULTS = {"IFS": " \t\n", "OPTIND": "1", "OPTERR": "1"}


def initial_variable(state: State, name: str, place: Place = _BASH) -> Variable:
    """Return what a variable is while the script has not assigned it."""
    if name in _DEFAULTS:
        return Variable({0: Text.known(_DEFAULTS[name], place)})
    if name == "HOME":
        return Variable({0: Text((Fragment("~", place, is_home=True),))})
    if name == "BASH_SOURCE":
        callers = unknown_words(Fragment("$BASH_SOURCE", place, "output"))
        own_name = state.source_names.get(place.file, Text.known(place.file, place))
        return Variable({0: own_name}, (callers,), "indexed")
    if name == "PWD" and state.folder.certainty == "certain":
        return Variable({0: Text.known(state.absolute(""), place)})
    if name == "PWD" or name in SET_BY_THE_MACHINE or name in COMPUTED_BY_BASH:
        return Variable().forgotten(Fragment(f"${name}", place, "output", is_inert=True))
    if state.unreadable_code_at:
        return Variable().forgotten(Fragment(f"${name}", state.unreadable_code_at, "output"))
    return Variable()


def scope_of(state: State, name: str) -> dict[str, Variable]:
    """Return the scope that an assignment to `name` goes to."""
    for scope in reversed(state.scopes):
        if name in scope:
            return scope
    return state.scopes[0]


def find(state: State, name: str, place: Place) -> Variable:
    """Return the variable of this very name, without following a nameref."""
    if state.unmodelled_at:
        return Variable().forgotten(Fragment(f"${name}", state.unmodelled_at, "output"))
    scope = scope_of(state, name)
    if name in scope and name not in COMPUTED_BY_BASH:
        return scope[name]
    return initial_variable(state, name, place)


def resolve(state: State, name: str, place: Place) -> str:
    """Return the name that namerefs lead to. Raises Unknown if that is unknown, or is an array's element."""
    for _ in range(_MAX_NAMEREFS):
        variable = find(state, name, place)
        if not variable.has(Attribute.NAMEREF):
            return name
        target = variable.element(0)
        if target is None:
            return name
        name = target.require_exact()
        if not name.isidentifier():
            break
    raise Unknown


def put(state: State, name: str, variable: Variable, place: Place, scope: dict[str, Variable] | None = None) -> None:
    """Store a variable in `scope`, or else in the scope that has its name."""
    if name in CHANGING_THE_LANGUAGE:
        state.unmodelled_at = place
    if name == "OPTIND":
        state.option_offset = 0
    if variable.has(Attribute.UNKNOWN):
        variable = variable.forgotten(Fragment(f"${name}", place, "output"))
    if scope is None:
        scope = scope_of(state, name)
    scope[name] = variable


def forget(state: State, name: str, cause: Fragment, *, may_be_array: bool = False) -> None:
    """Make a variable's value unknown, since something that is not modelled may have assigned or unset it."""
    try:
        name = resolve(state, name, cause.place)
    except Unknown:
        forget_all(state, cause.place)
        return
    variable = find(state, name, cause.place)
    if variable.has(Attribute.READONLY):
        return
    if may_be_array and variable.kind == "scalar":
        variable = replace(variable, kind="indexed")
    put(state, name, variable.forgotten(cause), cause.place)


def forget_all(state: State, place: Place) -> None:
    """Make every variable unknown, since something that is not modelled may have assigned or unset any.

    IFS is taken to be left as it was, like the shell's options: otherwise no later word could be split.
    """
    state.unreadable_code_at = place
    for scope in state.scopes:
        for name, variable in scope.items():
            if name != "IFS" and not variable.has(Attribute.READONLY):
                scope[name] = variable.forgotten(Fragment(f"${name}", place, "output"))


def separators(state: State, place: Place) -> str:
    """Return the characters of IFS. Raises Unknown if they are unknown."""
    value = find(state, "IFS", place).element(0)
    return _DEFAULTS["IFS"] if value is None else value.require_exact()
