"""Simulates `declare`, `typeset`, `local`, `export` and `readonly`, which assign variables and their attributes."""

import re
from dataclasses import dataclass, replace

from xbackend.dialects.shell import store, streams
from xbackend.dialects.shell.assignment import ExpandedAssignment, parse_reference, try_assign
from xbackend.dialects.shell.call import Call
from xbackend.dialects.shell.shell import Shell
from xbackend.dialects.shell.state import UNKNOWN_STATUS, Status
from xbackend.dialects.shell.values import CannotEvaluate, SymbolicText, make_unknown_fragment, make_unknown_text
from xbackend.dialects.shell.variables import Attribute, Key, Variable
from xbackend.job.findings import SourceLocation

#: The attribute that each option letter of `declare` sets. UNKNOWN marks the letters that are not modelled.
_ATTRIBUTES = {
    "i": Attribute.INTEGER,
    "l": Attribute.LOWER_CASE,
    "u": Attribute.UPPER_CASE,
    "n": Attribute.NAMEREF,
    "x": Attribute.EXPORTED,
    "t": Attribute.NONE,
    "c": Attribute.UNKNOWN,
    "I": Attribute.UNKNOWN,
}
#: The option letters that `export` and `readonly` accept. The other commands accept _DECLARE_LETTERS.
_VALID_LETTERS = {"export": "fnpaA", "readonly": "fpaA"}
_DECLARE_LETTERS = "".join(_ATTRIBUTES) + "aArgfFp"
#: Matches `name=`, `name+=` or `name[subscript]=`. The groups are the reference and the plus sign.
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*(?:\[[^=]*\])?)(\+?)=", re.ASCII)


@dataclass(frozen=True)
class _Request:
    """The attributes that a declaration turns on and off, and whether it makes its variables local."""

    #: The option letters after `-`, such as `xi` for `declare -x -i`.
    letters_on: str
    #: The option letters after `+`, which remove attributes.
    letters_off: str
    is_local: bool


@dataclass(frozen=True)
class _CommandLine:
    """The parsed arguments of a declaration. `-x -i +r N` has the letters `xi` on and `r` off, and the operand `N`."""

    letters_on: str
    letters_off: str
    operands: list[SymbolicText | ExpandedAssignment]


def simulate_declare(shell: Shell, call: Call) -> Status:
    """Simulate `declare`, `typeset`, `local`, `export` or `readonly`. The status is 1 if any variable is rejected."""
    command_line = _parse_command_line(shell, call)
    operands = command_line.operands

    if call.name == "local" and shell.context.function_scope is None:
        return 1
    if call.name == "export" and "f" in command_line.letters_on:
        shell.analysis.exported_functions.update(map(str, operands))
        return UNKNOWN_STATUS

    prints_variables = "p" in command_line.letters_on and call.name not in ("export", "readonly")
    names_functions = "f" in command_line.letters_on.lower()
    if not operands or prints_variables or names_functions:
        streams.write(shell, make_unknown_text(call.name, call.location), call.location)
        return UNKNOWN_STATUS

    request = _make_request(shell, call.name, command_line.letters_on, command_line.letters_off)
    assignments = [
        word if isinstance(word, ExpandedAssignment) else _parse_argument(shell, word, call.location)
        for word in operands
    ]
    status = 0
    for assignment in assignments:
        if assignment is None or not _try_declare(shell, request, assignment):
            status = 1
    return status


def _parse_command_line(shell: Shell, call: Call) -> _CommandLine:
    """Separate the leading options from the operands. An invalid option makes every later expansion unknown."""
    arguments = call.declared or call.arguments
    words = [word for word in arguments if isinstance(word, ExpandedAssignment) or not word.expands_to_nothing]
    valid_letters = set(_VALID_LETTERS.get(call.name, _DECLARE_LETTERS))

    letters = {"-": "", "+": ""}
    while words and isinstance(words[0], SymbolicText) and words[0].known_prefix.startswith(("-", "+")):
        option = words[0].require_known()
        del words[0]
        if option == "--":
            break
        if len(option) == 1 or not set(option[1:]) <= valid_letters:
            shell.state.all_unknown_since = call.location
        letters[option[0]] += option[1:]
    return _CommandLine(letters_on=letters["-"], letters_off=letters["+"], operands=words)


def _make_request(shell: Shell, command: str, on: str, off: str) -> _Request:
    """Translate a command's options to those of `declare`. For example, `export -n` becomes `declare +x`."""
    if command == "export" and "n" in on:
        return _Request(on.replace("n", ""), "x", is_local=False)
    if command == "export":
        return _Request(on + "x", off, is_local=False)
    if command == "readonly":
        return _Request(on + "r", off, is_local=False)
    return _Request(on, off, is_local=shell.context.function_scope is not None and "g" not in on)


def _parse_argument(shell: Shell, word: SymbolicText, location: SourceLocation) -> ExpandedAssignment | None:
    """Parse an argument that the parser did not see as an assignment, such as `"$pair"` or a bare name.

    Returns None if the argument is not a valid variable name. Raises CannotEvaluate if the name is unknown.
    """
    if word.has_unknown_word_count:
        raise CannotEvaluate(word.unknown_part)
    found = _ASSIGNMENT.match(word.known_prefix)
    if found:
        assignment = parse_reference(shell, found[1], location, word.drop_prefix(found.end()))
        return replace(assignment, appends=bool(found[2]))
    name = word.require_known()
    if "[" in name or word.unknown_part:
        raise CannotEvaluate
    return ExpandedAssignment(name, location) if name.isascii() and name.isidentifier() else None


def _try_declare(shell: Shell, request: _Request, assignment: ExpandedAssignment) -> bool:
    """Apply a declaration to one variable. Return False if it is read-only and the declaration would change it.

    The attributes are set before the value is assigned, so `declare -i N=1+1` stores 2. The read-only attribute is the
    exception, and is set last.
    """
    state = shell.state
    location = assignment.location
    name = assignment.name
    if not request.is_local and "n" not in request.letters_on + request.letters_off:
        name = store.resolve_nameref(state, name, location)
    visible = store.get_variable(state, name, location)
    if visible.has(Attribute.TEMPORARY) and not (request.is_local and assignment.value is not None):
        state.all_unknown_since = location  # bash may then keep the variable beyond its command.

    level = _find_scope_level(shell, request, name)
    if name in state.scopes[level]:
        variable = state.scopes[level][name]
    elif request.is_local:
        variable = _make_local_variable(hidden=visible)
    else:
        variable = store.get_initial_variable(state, name, location)

    # `-r`, `-x` and `-g` do not affect the value, so they are allowed on a read-only variable.
    changes_type = not set(request.letters_on + request.letters_off) <= set("rxg")
    if variable.has(Attribute.READONLY) and (assignment.value is not None or changes_type):
        return False
    if variable.has(Attribute.NAMEREF) and "n" not in request.letters_on:
        state.all_unknown_since = location  # Redeclaring a nameref is not modelled.

    _store_and_assign(shell, _with_attributes(variable, request), replace(assignment, name=name), level)
    if "r" in request.letters_on:
        scope = shell.state.scopes[level]
        scope[name] = replace(scope[name], attributes=scope[name].attributes | Attribute.READONLY)
    return True


def _make_local_variable(*, hidden: Variable) -> Variable:
    """Return a new local variable, which inherits only the export attribute of the outer variable `hidden`."""
    if hidden.has(Attribute.READONLY):
        raise CannotEvaluate
    return Variable(attributes=hidden.attributes & Attribute.EXPORTED)


def _store_and_assign(shell: Shell, variable: Variable, assignment: ExpandedAssignment, level: int) -> None:
    """Store `variable` in the scope at `level`, and then give it the assignment's value, if there is one."""
    name = assignment.name
    location = assignment.location
    scope = shell.state.scopes[level]
    store.set_variable(shell.state, name, variable, location, scope)

    may_be_list = isinstance(assignment.value, SymbolicText) and str(assignment.value).startswith(("(", "$", "`"))
    if may_be_list and variable.kind != "scalar":
        # bash parses the string again as a list of elements, as in `declare -a A="(x y)"`.
        unknown = variable.with_unknown_value(make_unknown_fragment(f"${name}", location))
        store.set_variable(shell.state, name, unknown, location, scope)
    else:
        try_assign(shell, assignment, level)


def _find_scope_level(shell: Shell, request: _Request, name: str) -> int:
    """Return the index of the scope in which a declaration puts the variable `name`."""
    if request.is_local:
        assert shell.context.function_scope is not None
        return shell.context.function_scope
    if "g" in request.letters_on:
        return 0
    return max((level for level, scope in enumerate(shell.state.scopes) if name in scope), default=0)


def _with_attributes(variable: Variable, request: _Request) -> Variable:
    """Return the variable with the requested attributes. A request that bash rejects makes them unknown."""
    attributes = variable.attributes
    if "l" in request.letters_on or "u" in request.letters_on:
        attributes &= ~(Attribute.LOWER_CASE | Attribute.UPPER_CASE)
    for letter in request.letters_on:
        attributes |= _ATTRIBUTES.get(letter, Attribute.NONE)
    for letter in request.letters_off:
        attributes &= ~_ATTRIBUTES.get(letter, Attribute.NONE)

    makes_indexed_associative = "A" in request.letters_on and variable.kind == "indexed"
    makes_associative_indexed = "a" in request.letters_on and variable.kind == "associative"
    is_contradictory = {"l", "u"} <= set(request.letters_on) or {"a", "A"} <= set(request.letters_on)
    makes_array_scalar = "a" in request.letters_off.lower()
    if makes_indexed_associative or makes_associative_indexed or is_contradictory or makes_array_scalar:
        attributes |= Attribute.UNKNOWN

    variable = replace(variable, attributes=attributes)
    if "A" in request.letters_on and variable.kind != "associative":
        elements: dict[Key, SymbolicText] = {str(key): text for key, text in variable.elements.items()}
        return replace(variable, kind="associative", elements=elements)
    if "a" in request.letters_on and variable.kind == "scalar":
        return replace(variable, kind="indexed")
    return variable
