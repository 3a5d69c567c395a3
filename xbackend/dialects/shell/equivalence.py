"""Compares simulated shell values and states, ignoring what matters only to messages.

Two unknown values count as equivalent if the same facts are known about them, wherever they were written. The reader
uses this to keep values that two branches share, and to detect that a loop has reached a fixed point.
"""

from collections.abc import Sequence
from dataclasses import replace

from xbackend.dialects.shell.state import State
from xbackend.dialects.shell.values import SymbolicText
from xbackend.dialects.shell.variables import Variable

#: Encloses the description of an unknown fragment in a canonical form.
UNKNOWN_MARKER = "\0"


def to_canonical_form(text: SymbolicText) -> str:
    """Return a string that is equal for equivalent texts, however they are divided into fragments.

    Known characters stay as they are. Each unknown fragment becomes the `repr` of a tuple of its properties, including
    its possible flags and values, between two UNKNOWN_MARKERs.
    """
    canonical_form = ""
    for fragment in text.fragments:
        if fragment.unknown_reason or fragment.is_home_folder:
            kind = (fragment.is_unset, fragment.may_split, fragment.cannot_be_code, fragment.is_home_folder)
            properties = (*kind, fragment.flags, fragment.choices)
            canonical_form += f"{UNKNOWN_MARKER}{properties}{UNKNOWN_MARKER}"
        else:
            canonical_form += fragment.text
    return canonical_form


def are_equivalent_texts(left: SymbolicText, right: SymbolicText) -> bool:
    return left is right or to_canonical_form(left) == to_canonical_form(right)


def are_equivalent_words(left: Sequence[SymbolicText], right: Sequence[SymbolicText]) -> bool:
    return len(left) == len(right) and all(map(are_equivalent_texts, left, right))


def are_equivalent_states(left: State, right: State) -> bool:
    """Whether the variables, files and positional parameters are equivalent, and all other fields are equal."""
    if len(left.scopes) != len(right.scopes) or left.virtual_files.keys() != right.virtual_files.keys():
        return False

    for left_scope, right_scope in zip(left.scopes, right.scopes, strict=True):
        if left_scope.keys() != right_scope.keys():
            return False
        if not all(_are_equivalent_variables(left_scope[name], right_scope[name]) for name in left_scope):
            return False

    for path, left_file in left.virtual_files.items():
        right_file = right.virtual_files[path]
        if left_file.is_stale != right_file.is_stale or not are_equivalent_texts(left_file.text, right_file.text):
            return False

    if not are_equivalent_words(left.arguments, right.arguments):
        return False
    return left == replace(right, scopes=left.scopes, virtual_files=left.virtual_files, arguments=left.arguments)


def _are_equivalent_variables(left: Variable, right: Variable) -> bool:
    if left is right:
        return True
    if left.kind != right.kind or left.attributes != right.attributes:
        return False
    return left.elements.keys() == right.elements.keys() and are_equivalent_words(left.words, right.words)
