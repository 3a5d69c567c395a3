"""Looks up, stores and invalidates the variables in a `State`.

`state.scopes` is a stack of dictionaries: the globals first, then one for each running function or command. A nameref
(`declare -n`) is a variable that names another one.
"""

from dataclasses import replace

from xbackend.dialects.shell.state import State
from xbackend.dialects.shell.values import (
    CannotEvaluate,
    Fragment,
    SymbolicText,
    make_unknown_fragment,
    make_unknown_words,
)
from xbackend.dialects.shell.variables import (
    COMPUTED_BY_BASH,
    LANGUAGE_SWITCHES,
    SET_BY_ENVIRONMENT,
    Attribute,
    Variable,
)
from xbackend.job.findings import SourceLocation

#: The longest chain of namerefs that is followed.
_MAX_NAMEREFS = 8
#: The location of a value that bash sets itself.
_BASH = SourceLocation("bash")
#: The values that bash gives these variables at start-up.
_DEFAULTS = {"IFS": " \t\n", "OPTIND": "1", "OPTERR": "1"}


def get_initial_variable(state: State, name: str, location: SourceLocation = _BASH) -> Variable:
    """Return the variable `name` as it is before the script assigns it.

    bash's own variables have their start-up values, or unknown values if they depend on the machine. Any other variable
    is unset, unless code that the reader could not see may have set it.
    """
    if name in _DEFAULTS:
        return Variable(elements={0: SymbolicText.known(_DEFAULTS[name], location)})
    if name == "HOME":
        return Variable(elements={0: SymbolicText((Fragment("~", location, is_home_folder=True),))})
    if name == "BASH_SOURCE":
        callers = make_unknown_words(make_unknown_fragment("$BASH_SOURCE", location))
        own_name = state.source_names.get(location.file, SymbolicText.known(location.file, location))
        return Variable(elements={0: own_name}, unindexed_tail=(callers,), kind="indexed")
    if name == "PWD" and state.folder.certainty == "certain":
        return Variable(elements={0: SymbolicText.known(state.absolute_path(""), location)})
    if name == "PWD" or name in SET_BY_ENVIRONMENT or name in COMPUTED_BY_BASH:
        return Variable().with_unknown_value(make_unknown_fragment(f"${name}", location, cannot_be_code=True))
    if state.unreadable_code_at:
        return Variable().with_unknown_value(make_unknown_fragment(f"${name}", state.unreadable_code_at))
    return Variable()


def find_scope(state: State, name: str) -> dict[str, Variable]:
    """Return the innermost scope that contains `name`, or the global scope if none does."""
    for scope in reversed(state.scopes):
        if name in scope:
            return scope
    return state.scopes[0]


def get_variable(state: State, name: str, location: SourceLocation) -> Variable:
    """Return the variable `name` without following namerefs. A name that is not set gives an empty `Variable`."""
    if state.all_unknown_since:
        return Variable().with_unknown_value(make_unknown_fragment(f"${name}", state.all_unknown_since))
    scope = find_scope(state, name)
    if name in scope and name not in COMPUTED_BY_BASH:
        return scope[name]
    return get_initial_variable(state, name, location)


def resolve_nameref(state: State, name: str, location: SourceLocation) -> str:
    """Follow namerefs from `name`, and return the final name. After `declare -n ref=X`, `ref` resolves to `X`.

    Raises CannotEvaluate if a target is unknown or an array element, or if the chain is too long.
    """
    for _ in range(_MAX_NAMEREFS):
        variable = get_variable(state, name, location)
        if not variable.has(Attribute.NAMEREF):
            return name
        target = variable.get_element(0)
        if target is None:
            return name
        name = target.require_known()
        if not name.isidentifier():
            break
    raise CannotEvaluate


def set_variable(
    state: State, name: str, variable: Variable, location: SourceLocation, scope: dict[str, Variable] | None = None
) -> None:
    """Store a variable in `scope`, which defaults to `find_scope(state, name)`.

    Storing OPTIND also restarts `getopts`, and storing a variable such as POSIXLY_CORRECT makes every later
    expansion unknown.
    """
    if name in LANGUAGE_SWITCHES:
        state.all_unknown_since = location
    if name == "OPTIND":
        state.getopts_offset = 0
    if variable.has(Attribute.UNKNOWN):
        variable = variable.with_unknown_value(make_unknown_fragment(f"${name}", location))
    if scope is None:
        scope = find_scope(state, name)
    scope[name] = variable


def mark_unknown(state: State, name: str, cause: Fragment, *, may_be_array: bool = False) -> None:
    """Make a variable's value unknown, because something that is not modelled may have assigned or unset it.

    `cause` is the unknown fragment that messages will show. With `may_be_array`, a scalar also becomes an array.
    Read-only variables keep their values. If `name` is a nameref with an unknown target, all variables become unknown.
    """
    try:
        name = resolve_nameref(state, name, cause.location)
    except CannotEvaluate:
        mark_all_unknown(state, cause.location)
        return
    variable = get_variable(state, name, cause.location)
    if variable.has(Attribute.READONLY):
        return
    if may_be_array and variable.kind == "scalar":
        variable = replace(variable, kind="indexed")
    set_variable(state, name, variable.with_unknown_value(cause), cause.location)


def mark_all_unknown(state: State, location: SourceLocation) -> None:
    """Make every variable unknown, since something that is not modelled may have assigned or unset any.

    IFS is assumed to be unchanged, since otherwise no later word could be split.
    """
    state.unreadable_code_at = location
    for scope in state.scopes:
        for name, variable in scope.items():
            if name != "IFS" and not variable.has(Attribute.READONLY):
                scope[name] = variable.with_unknown_value(make_unknown_fragment(f"${name}", location))


def get_ifs(state: State, location: SourceLocation) -> str:
    """Return the characters of IFS. Raises CannotEvaluate if they are unknown."""
    value = get_variable(state, "IFS", location).get_element(0)
    return _DEFAULTS["IFS"] if value is None else value.require_known()
