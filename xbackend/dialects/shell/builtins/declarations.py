"""Simulates `declare`, `typeset`, `local`, `export` and `readonly`, which assign variables and their attributes."""

import re
from dataclasses import dataclass, replace

from xbackend.dialects.shell import store, streams
from xbackend.dialects.shell.assignment import Binding, assign, parse_reference
from xbackend.dialects.shell.call import Call
from xbackend.dialects.shell.shell import Shell
from xbackend.dialects.shell.state import UNKNOWN_STATUS, Status
from xbackend.dialects.shell.values import Fragment, Text, Unknown, unknown_text
from xbackend.dialects.shell.variables import Attribute, Key, Variable
from xbackend.job.findings import Place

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
    operands: list[Text | Binding]


def declare(shell: Shell, call: Call) -> Status:
    """Model `declare`, `typeset`, `local`, `export` or `readonly`. The status is 1 if any variable is rejected."""
    command_line = _parse_command_line(shell, call)
    operands = command_line.operands

    if call.name == "local" and shell.context.function_scope is None:
        return 1
    if call.name == "export" and "f" in command_line.letters_on:
        shell.reading.exported_functions.update(map(str, operands))
        return UNKNOWN_STATUS

    prints_variables = "p" in command_line.letters_on and call.name not in ("export", "readonly")
    names_functions = "f" in command_line.letters_on.lower()
    if not operands or prints_variables or names_functions:
        streams.write(shell, unknown_text(call.name, call.place), call.place)
        return UNKNOWN_STATUS

    request = _make_request(shell, call.name, command_line.letters_on, command_line.letters_off)
    bindings = [word if isinstance(word, Binding) else _parse_argument(shell, word, call.place) for word in operands]
    status = 0
    for binding in bindings:
        if binding is None or not _try_declare(shell, request, binding):
            status = 1
    return status


def _parse_command_line(shell: Shell, call: Call) -> _CommandLine:
    """Separate the leading options from the operands. An invalid option makes every later expansion unknown."""
    arguments = call.declared or call.arguments
    words = [word for word in arguments if isinstance(word, Binding) or not word.expands_to_nothing]
    valid_letters = set(_VALID_LETTERS.get(call.name, _DECLARE_LETTERS))

    letters = {"-": "", "+": ""}
    while words and isinstance(words[0], Text) and words[0].known_prefix.startswith(("-", "+")):
        option = words[0].require_exact()
        del words[0]
        if option == "--":
            break
        if len(option) == 1 or not set(option[1:]) <= valid_letters:
            shell.state.lost_track_at = call.place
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


def _parse_argument(shell: Shell, word: Text, place: Place) -> Binding | None:
    """Parse an argument that the parser did not see as an assignment, such as `"$pair"` or a bare name.

    Returns None if the argument is not a valid variable name. Raises Unknown if the name is unknown.
    """
    if word.has_unknown_count:
        raise Unknown(word.unknown_part)
    found = _ASSIGNMENT.match(word.known_prefix)
    if found:
        binding = parse_reference(shell, found[1], place, word.after(found.end()))
        return replace(binding, appends=bool(found[2]))
    name = word.require_exact()
    if "[" in name or word.unknown_part:
        raise Unknown
    return Binding(name, place) if name.isascii() and name.isidentifier() else None


def _try_declare(shell: Shell, request: _Request, binding: Binding) -> bool:
    """Apply a declaration to one variable. Return False if it is read-only and the declaration would change it.

    The attributes are set before the value is assigned, so `declare -i N=1+1` stores 2. The read-only attribute is the
    exception, and is set last. A new local variable inherits only the export attribute of the variable that it hides.
    """
    state = shell.state
    place = binding.place
    name = binding.name
    if not request.is_local and "n" not in request.letters_on + request.letters_off:
        name = store.resolve(state, name, place)
    visible = store.find(state, name, place)
    if visible.has(Attribute.TEMPORARY) and not (request.is_local and binding.value is not None):
        state.lost_track_at = place  # bash may then keep the variable beyond its command.

    level = _find_scope_level(shell, request, name)
    variable = state.scopes[level].get(name)
    if variable is None and request.is_local:
        if visible.has(Attribute.READONLY):
            raise Unknown
        variable = Variable(attributes=visible.attributes & Attribute.EXPORTED)
    variable = variable or store.initial_variable(state, name, place)

    changes_type = not set(request.letters_on + request.letters_off) <= set("rxg")
    if variable.has(Attribute.READONLY) and (binding.value is not None or changes_type):
        return False
    if variable.has(Attribute.NAMEREF) and "n" not in request.letters_on:
        state.lost_track_at = place

    variable = _with_attributes(variable, request)
    store.put(state, name, variable, place, state.scopes[level])
    may_be_list = isinstance(binding.value, Text) and str(binding.value).startswith(("(", "$", "`"))
    if may_be_list and variable.kind != "scalar":
        # bash parses the string again as a list of elements, as in `declare -a A="(x y)"`.
        unknown = variable.with_unknown_value(Fragment(f"${name}", place, "output"))
        store.put(state, name, unknown, place, state.scopes[level])
    else:
        assign(shell, replace(binding, name=name), level)
    if "r" in request.letters_on:
        scope = shell.state.scopes[level]
        scope[name] = replace(scope[name], attributes=scope[name].attributes | Attribute.READONLY)
    return True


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
    is_contradictory = (
        {"l", "u"} <= set(request.letters_on)
        or {"a", "A"} <= set(request.letters_on)
        or "a" in request.letters_off.lower()
    )
    if makes_indexed_associative or makes_associative_indexed or is_contradictory:
        attributes |= Attribute.UNKNOWN

    variable = replace(variable, attributes=attributes)
    if "A" in request.letters_on and variable.kind != "associative":
        elements: dict[Key, Text] = {str(key): text for key, text in variable.elements.items()}
        return replace(variable, kind="associative", elements=elements)
    if "a" in request.letters_on and variable.kind == "scalar":
        return replace(variable, kind="indexed")
    return variable
