"""Performs assignments to scalars and arrays, including the conversions of `declare -i`, `-l` and `-u`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from xbackend.dialects.shell import store
from xbackend.dialects.shell.arithmetic import evaluate_arithmetic, evaluate_integer, evaluate_subscript
from xbackend.dialects.shell.limits import check_length
from xbackend.dialects.shell.shell import Shell
from xbackend.dialects.shell.values import (
    CannotEvaluate,
    SymbolicText,
    make_unknown_words,
    require_ascii,
    require_known_word_count,
)
from xbackend.dialects.shell.variables import Attribute, Key, Variable
from xbackend.job.findings import SourceLocation

#: Matches `name` or `name[subscript]`, with a group for each.
_REFERENCE = re.compile(r"([A-Za-z_]\w*)(?:\[(.+)\])?", re.ASCII | re.S)
_CONVERTING_ATTRIBUTES = Attribute.INTEGER | Attribute.LOWER_CASE | Attribute.UPPER_CASE


@dataclass(frozen=True)
class ArrayItem:
    """An expanded word of an array's list, or `[key]=word`."""

    value: SymbolicText
    key: SymbolicText | None = None
    appends: bool = False


@dataclass(frozen=True)
class ExpandedAssignment:
    """An assignment whose words have been expanded."""

    name: str
    location: SourceLocation
    #: A string, a list of items for `name=(...)`, or None to declare the name without assigning.
    value: SymbolicText | Sequence[ArrayItem] | None = None
    #: The text between the brackets of `name[subscript]=value`.
    subscript: SymbolicText | None = None
    #: True for `+=`.
    appends: bool = False


def parse_reference(
    shell: Shell, reference: str, location: SourceLocation, value: SymbolicText | Sequence[ArrayItem] | None = None
) -> ExpandedAssignment:
    """Return the binding for a builtin's argument `name` or `name[subscript]`. Raises CannotEvaluate for any other."""
    found = _REFERENCE.fullmatch(reference)
    if not found:
        raise CannotEvaluate
    subscript = shell.expand_code(found[2], location) if found[2] else None
    return ExpandedAssignment(found[1], location, value, subscript)


def try_assign(shell: Shell, assignment: ExpandedAssignment, scope: int | None = None) -> bool:
    """Perform an assignment. Return False if the variable is read-only.

    `scope` is an index in `state.scopes`. By default, namerefs are followed and the innermost variable is assigned. If
    the new value cannot be computed, the variable becomes unknown. If a nameref's target is unknown, all variables do.
    """
    location = assignment.location
    name = assignment.name
    if scope is None:
        try:
            name = store.resolve_nameref(shell.state, name, location)
        except CannotEvaluate:
            store.mark_all_unknown(shell.state, location)
            return True

    old = store.get_variable(shell.state, name, location) if scope is None else shell.state.scopes[scope][name]
    if old.has(Attribute.READONLY):
        return False
    if assignment.value is None:
        return True

    shell.charge_budget((len(old.elements) + len(old.unindexed_tail)) / 100, location)
    try:
        if isinstance(assignment.value, SymbolicText):
            new = _assign_text(shell, name, old, assignment, assignment.value)
        else:
            new = _assign_list(shell, old, assignment, assignment.value)
    except CannotEvaluate as error:
        if error.fragment is None:  # bash may reject it, as it does an empty key.
            shell.record_possible_error(location)
        array = replace(old, kind="indexed") if old.kind == "scalar" else old
        new = array.with_unknown_value(error.to_fragment(f"${name}", location))

    if shell.state.option_may_be_on("allexport"):
        new = replace(new, attributes=new.attributes | Attribute.EXPORTED)
    store.set_variable(shell.state, name, new, location, None if scope is None else shell.state.scopes[scope])
    return True


def _assign_text(
    shell: Shell, name: str, old: Variable, assignment: ExpandedAssignment, value: SymbolicText
) -> Variable:
    """Return the variable after `name=value` or `name[subscript]=value`."""
    key = old.first_key
    if assignment.subscript is not None:
        key = evaluate_subscript(shell, name, assignment.subscript, assignment.location)
        if old.kind == "scalar":
            old = replace(old, kind="indexed")
    return _assign_element(shell, old, key, ArrayItem(value, appends=assignment.appends), assignment.location)


def _assign_element(shell: Shell, variable: Variable, key: Key, item: ArrayItem, location: SourceLocation) -> Variable:
    """Return the variable with one element replaced or appended to. An integer variable adds instead."""
    value = item.value.as_one_word()
    if not value.fragments:
        value = SymbolicText.known("", location)
    if item.appends:
        try:
            before = variable.get_element(key) or SymbolicText()
        except CannotEvaluate as error:
            before = SymbolicText((error.to_fragment("", location),))
        if variable.has(Attribute.INTEGER):
            before = evaluate_arithmetic(shell, before, location) + SymbolicText.known("+", location)
            value = evaluate_arithmetic(shell, value, location)
        value = before + value
        shell.charge_budget(len(value.fragments) / 100, location)
        check_length(len(str(value)), location)
    return variable.with_element(key, _apply_attributes(shell, variable, value, location))


def _apply_attributes(shell: Shell, variable: Variable, value: SymbolicText, location: SourceLocation) -> SymbolicText:
    """Return a value as an integer, lowercase or uppercase variable stores it."""
    if not variable.has(_CONVERTING_ATTRIBUTES):
        return value
    if variable.has(Attribute.INTEGER):
        converted = evaluate_arithmetic(shell, value, location)
    else:
        change = str.lower if variable.has(Attribute.LOWER_CASE) else str.upper
        try:
            converted = SymbolicText.known(change(require_ascii(value.require_known())), location)
        except CannotEvaluate as error:
            converted = SymbolicText((error.to_fragment(str(value), location),))

    if value.has_unknown_word_count and converted.unknown_part:
        return make_unknown_words(converted.unknown_part)
    return converted


def _assign_list(shell: Shell, old: Variable, assignment: ExpandedAssignment, items: Sequence[ArrayItem]) -> Variable:
    """Return the array after `name=(items)` or `name+=(items)`.

    An item without a key takes the next index, so `(a [5]=b c)` assigns the indices 0, 5 and 6.
    """
    location = assignment.location
    if assignment.subscript is not None:
        raise CannotEvaluate
    array = old if assignment.appends else replace(old, elements={}, unindexed_tail=())
    if old.kind == "associative":
        return _assign_pairs(shell, array, items, location)

    array = replace(array, kind="indexed")
    if all(item.key is None for item in items):
        words = [item.value for item in items]
        if array.has(_CONVERTING_ATTRIBUTES):
            # bash drops these words, but converting them would turn them into elements.
            words = [word for word in words if not word.expands_to_nothing]
        return array.with_appended(_apply_attributes(shell, array, word, location) for word in words)

    # Items with indices of their own need to know where every earlier element is.
    array = replace(array, elements=array.require_all_elements(), unindexed_tail=())
    index = array.next_index
    for item in items:
        shell.charge_budget(len(array.elements) / 100, location)
        if item.key is not None:
            index = evaluate_integer(shell, item.key, location)
        if index < 0:
            raise CannotEvaluate
        if require_known_word_count([item.value]):
            array = _assign_element(shell, array, index, item, location)
            index += 1
    return array


def _assign_pairs(shell: Shell, array: Variable, items: Sequence[ArrayItem], location: SourceLocation) -> Variable:
    """Return an associative array with the items `[key]=value` assigned."""
    for item in items:
        shell.charge_budget(len(array.elements) / 100, location)
        # A list of keys and values without brackets has a different meaning in each release of bash.
        if item.key is None or not item.key.require_known() or item.appends:
            raise CannotEvaluate
        array = _assign_element(shell, array, item.key.require_known(), item, location)
    return array
