"""Looks up, stores and invalidates the variables in a `State`.

`state.scopes` is a stack of dictionaries: the globals first, then one for each running function or command. To "forget"
a variable is to make its value unknown. A nameref (`declare -n`) is a variable that names another one.

Terms from the rest of the shell reader:

- `Unknown` is raised for a result that cannot be computed without running the script.
- A `Text` is a string made of known and unknown `Fragment`s. `require_exact()` returns the string or raises Unknown.
- `Fragment(text, place, "output")` is a value that only running the script would reveal, displayed as `text`.
  `is_plain_data` marks an unknown value that cannot contain shell code, such as a date.
- The working folder is `certain`, `presumed` (a `cd` may have failed) or `unknown`.
- `state.lost_track_at` is set where the script changes bash's rules in a way that is not modelled. Every later
  expansion is unknown.
"""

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

#: The longest chain of namerefs that is followed.
_MAX_NAMEREFS = 8
_BASH = Place("bash")
#: The values that bash gives these variables at start-up.
_DEFAULTS = {"IFS": " \t\n", "OPTIND": "1", "OPTERR": "1"}


def initial_variable(state: State, name: str, place: Place = _BASH) -> Variable:
    """Return the variable `name` as it is before the script assigns it.

    bash's own variables have their start-up values, or unknown values if they depend on the machine. Any other variable
    is unset, unless code that the reader could not see may have set it.
    """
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
        return Variable().with_unknown_value(Fragment(f"${name}", place, "output", is_plain_data=True))
    if state.unreadable_code_at:
        return Variable().with_unknown_value(Fragment(f"${name}", state.unreadable_code_at, "output"))
    return Variable()


def scope_of(state: State, name: str) -> dict[str, Variable]:
    """Return the innermost scope that contains `name`, or the global scope if none does."""
    for scope in reversed(state.scopes):
        if name in scope:
            return scope
    return state.scopes[0]


def find(state: State, name: str, place: Place) -> Variable:
    """Return the variable `name` without following namerefs. A name that is not set gives an empty `Variable`."""
    if state.lost_track_at:
        return Variable().with_unknown_value(Fragment(f"${name}", state.lost_track_at, "output"))
    scope = scope_of(state, name)
    if name in scope and name not in COMPUTED_BY_BASH:
        return scope[name]
    return initial_variable(state, name, place)


def resolve(state: State, name: str, place: Place) -> str:
    """Follow namerefs from `name`, and return the final name. After `declare -n ref=X`, `ref` resolves to `X`.

    Raises Unknown if a target is unknown or an array element, or if the chain is too long.
    """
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
    """Store a variable in `scope`, which defaults to `scope_of(state, name)`.

    Storing OPTIND also restarts `getopts`, and storing a variable such as POSIXLY_CORRECT sets `state.lost_track_at`.
    """
    if name in CHANGING_THE_LANGUAGE:
        state.lost_track_at = place
    if name == "OPTIND":
        state.option_offset = 0
    if variable.has(Attribute.UNKNOWN):
        variable = variable.with_unknown_value(Fragment(f"${name}", place, "output"))
    if scope is None:
        scope = scope_of(state, name)
    scope[name] = variable


def forget(state: State, name: str, cause: Fragment, *, may_be_array: bool = False) -> None:
    """Make a variable's value unknown, because something that is not modelled may have assigned or unset it.

    `cause` is the unknown fragment that messages will show. With `may_be_array`, a scalar also becomes an array.
    Read-only variables keep their values. If `name` is a nameref with an unknown target, every variable is forgotten.
    """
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
    put(state, name, variable.with_unknown_value(cause), cause.place)


def forget_all(state: State, place: Place) -> None:
    """Make every variable unknown, since something that is not modelled may have assigned or unset any.

    IFS is taken to be left as it was, like the shell's options: otherwise no later word could be split.
    """
    state.unreadable_code_at = place
    for scope in state.scopes:
        for name, variable in scope.items():
            if name != "IFS" and not variable.has(Attribute.READONLY):
                scope[name] = variable.with_unknown_value(Fragment(f"${name}", place, "output"))


def separators(state: State, place: Place) -> str:
    """Return the characters of IFS. Raises Unknown if they are unknown."""
    value = find(state, "IFS", place).element(0)
    return _DEFAULTS["IFS"] if value is None else value.require_exact()
