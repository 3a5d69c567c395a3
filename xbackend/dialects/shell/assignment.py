"""Performs assignments to scalars and arrays, including the conversions of `declare -i`, `-l` and `-u`.

Terms from the rest of the shell reader:

- `Unknown` is raised for a result that cannot be computed without running the script.
- A `Text` is a string made of known and unknown `Fragment`s. `require_exact()` returns the string or raises Unknown;
  `unknown_part` is the first unknown fragment, or None; `expands_to_nothing` marks an unquoted unset variable, which
  bash drops; `has_unknown_count` marks a word that may split into any number of words, such as `$(ls)`.
- `require_known_count` drops unquoted unset variables from a list of words, and raises Unknown if the number of words
  is unknown.
- A `Variable` has `elements` by key, and a `tail` of further words whose indices are unknown.
- To "forget" a variable is to make its value unknown.
- `state.option(name)` is True, False, or None if it is unknown whether the shell option is on.
- `fork_expansion_error` records that bash may abort the line here.
- `spend_steps` counts estimated work against the reader's limit.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from xbackend.dialects.shell import store
from xbackend.dialects.shell.arithmetic import element_key, evaluate_arithmetic, evaluate_integer
from xbackend.dialects.shell.limits import check_length
from xbackend.dialects.shell.shell import Shell
from xbackend.dialects.shell.values import Text, Unknown, require_ascii, require_known_count, unknown_words
from xbackend.dialects.shell.variables import Attribute, Key, Variable
from xbackend.job.findings import Place

#: Matches `name` or `name[subscript]`, with a group for each.
_REFERENCE = re.compile(r"([A-Za-z_]\w*)(?:\[(.+)\])?", re.ASCII | re.S)
_CONVERTING_ATTRIBUTES = Attribute.INTEGER | Attribute.LOWER_CASE | Attribute.UPPER_CASE


@dataclass(frozen=True)
class Item:
    """An expanded word of an array's list, or `[key]=word`."""

    value: Text
    key: Text | None = None
    appends: bool = False


@dataclass(frozen=True)
class Binding:
    """An assignment whose words have been expanded."""

    name: str
    place: Place
    #: A string, a list of items for `name=(...)`, or None to declare the name without assigning.
    value: Text | Sequence[Item] | None = None
    #: The text between the brackets of `name[subscript]=value`.
    subscript: Text | None = None
    #: True for `+=`.
    appends: bool = False


def parse_reference(shell: Shell, reference: str, place: Place, value: Text | Sequence[Item] | None = None) -> Binding:
    """Return the binding for a builtin's argument `name` or `name[subscript]`. Raises Unknown for any other."""
    found = _REFERENCE.fullmatch(reference)
    if not found:
        raise Unknown
    subscript = shell.expand_code(found[2], place) if found[2] else None
    return Binding(found[1], place, value, subscript)


def assign(shell: Shell, binding: Binding, scope: int | None = None) -> bool:
    """Perform an assignment. Return False if the variable is read-only.

    `scope` is an index in `state.scopes`. By default, namerefs are followed and the innermost variable is assigned. If
    the new value cannot be computed, the variable becomes unknown. If a nameref's target is unknown, all variables do.
    """
    place = binding.place
    name = binding.name
    if scope is None:
        try:
            name = store.resolve(shell.state, name, place)
        except Unknown:
            store.forget_all(shell.state, place)
            return True

    old = store.find(shell.state, name, place) if scope is None else shell.state.scopes[scope][name]
    if old.has(Attribute.READONLY):
        return False
    if binding.value is None:
        return True

    shell.spend_steps((len(old.elements) + len(old.tail)) / 100, place)
    try:
        if isinstance(binding.value, Text):
            new = _assign_text(shell, name, old, binding, binding.value)
        else:
            new = _assign_list(shell, old, binding, binding.value)
    except Unknown as unknown:
        if unknown.fragment is None:  # bash may reject it, as it does an empty key.
            shell.fork_expansion_error(place)
        array = replace(old, kind="indexed") if old.kind == "scalar" else old
        new = array.with_unknown_value(unknown.as_fragment(f"${name}", place))

    if shell.state.option("allexport") is not False:
        new = replace(new, attributes=new.attributes | Attribute.EXPORTED)
    store.put(shell.state, name, new, place, None if scope is None else shell.state.scopes[scope])
    return True


def _assign_text(shell: Shell, name: str, old: Variable, binding: Binding, value: Text) -> Variable:
    """Return the variable after `name=value` or `name[subscript]=value`."""
    key = old.first_key
    if binding.subscript is not None:
        key = element_key(shell, name, binding.subscript, binding.place)
        if old.kind == "scalar":
            old = replace(old, kind="indexed")
    return _assign_element(shell, old, key, Item(value, appends=binding.appends), binding.place)


def _assign_element(shell: Shell, variable: Variable, key: Key, item: Item, place: Place) -> Variable:
    """Return the variable with one element replaced or appended to. An integer variable adds instead."""
    value = item.value.as_one_word()
    if not value.fragments:
        value = Text.known("", place)
    if item.appends:
        try:
            before = variable.element(key) or Text()
        except Unknown as unknown:
            before = Text((unknown.as_fragment("", place),))
        if variable.has(Attribute.INTEGER):
            before = evaluate_arithmetic(shell, before, place) + Text.known("+", place)
            value = evaluate_arithmetic(shell, value, place)
        value = before + value
        shell.spend_steps(len(value.fragments) / 100, place)
        check_length(len(str(value)), place)
    return variable.with_element(key, _apply_attributes(shell, variable, value, place))


def _apply_attributes(shell: Shell, variable: Variable, value: Text, place: Place) -> Text:
    """Return a value as an integer, lowercase or uppercase variable stores it."""
    if not variable.has(_CONVERTING_ATTRIBUTES):
        return value
    if variable.has(Attribute.INTEGER):
        converted = evaluate_arithmetic(shell, value, place)
    else:
        change = str.lower if variable.has(Attribute.LOWER_CASE) else str.upper
        try:
            converted = Text.known(change(require_ascii(value.require_exact())), place)
        except Unknown as unknown:
            converted = Text((unknown.as_fragment(str(value), place),))

    if value.has_unknown_count and converted.unknown_part:
        return unknown_words(converted.unknown_part)
    return converted


def _assign_list(shell: Shell, old: Variable, binding: Binding, items: Sequence[Item]) -> Variable:
    """Return the array after `name=(items)` or `name+=(items)`.

    An item without a key takes the next index, so `(a [5]=b c)` assigns the indices 0, 5 and 6.
    """
    place = binding.place
    if binding.subscript is not None:
        raise Unknown
    array = old if binding.appends else replace(old, elements={}, tail=())
    if old.kind == "associative":
        return _assign_pairs(shell, array, items, place)

    array = replace(array, kind="indexed")
    if all(item.key is None for item in items):
        words = [item.value for item in items]
        if array.has(_CONVERTING_ATTRIBUTES):
            # bash drops these words, but converting them would turn them into elements.
            words = [word for word in words if not word.expands_to_nothing]
        return array.extended(_apply_attributes(shell, array, word, place) for word in words)

    # Items with indices of their own need to know where every earlier element is.
    array = replace(array, elements=array.all_elements(), tail=())
    index = array.next_index
    for item in items:
        shell.spend_steps(len(array.elements) / 100, place)
        if item.key is not None:
            index = evaluate_integer(shell, item.key, place)
        if index < 0:
            raise Unknown
        if require_known_count([item.value]):
            array = _assign_element(shell, array, index, item, place)
            index += 1
    return array


def _assign_pairs(shell: Shell, array: Variable, items: Sequence[Item], place: Place) -> Variable:
    """Return an associative array with the items `[key]=value` assigned."""
    for item in items:
        shell.spend_steps(len(array.elements) / 100, place)
        # A list of keys and values without brackets has a different meaning in each release of bash.
        if item.key is None or not item.key.require_exact() or item.appends:
            raise Unknown
        array = _assign_element(shell, array, item.key.require_exact(), item, place)
    return array
