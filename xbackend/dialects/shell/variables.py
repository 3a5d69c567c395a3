"""`Variable`, the value and attributes of a shell variable, and the names of the variables that bash sets itself."""

import enum
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from xbackend.dialects.shell.values import (
    CannotEvaluate,
    Fragment,
    SymbolicText,
    make_unknown_words,
    name_set,
    require_known_word_count,
    take_words_at_known_positions,
)

#: An index, or an associative array's key. A scalar has only the index 0.
Key = int | str

#: bash computes these on every use or makes them read-only, so they are unknown even after an assignment.
COMPUTED_BY_BASH = name_set(
    """_ BASHOPTS BASHPID BASH_ALIASES BASH_ARGC BASH_ARGV BASH_ARGV0 BASH_CMDS BASH_COMMAND BASH_LINENO
    BASH_MONOSECONDS BASH_SUBSHELL BASH_TRAPSIG BASH_VERSINFO DIRSTACK EPOCHREALTIME EPOCHSECONDS EUID FUNCNAME
    GROUPS HISTCMD LINENO PPID RANDOM SECONDS SHELLOPTS SRANDOM UID"""
)
#: bash or the user's environment sets these, so they are unknown rather than unset, until the script assigns them.
SET_BY_ENVIRONMENT = name_set(
    """BASH BASH_EXECUTION_STRING BASH_LOADABLES_PATH BASH_VERSION COLUMNS COMP_WORDBREAKS HOSTNAME HOSTTYPE LANG
    LINES LOGNAME MACHTYPE OLDPWD OSTYPE PATH PIPESTATUS PS4 SHELL SHLVL TERM USER"""
)
#: Assigning one of these changes how bash reads the rest of the script.
LANGUAGE_SWITCHES = name_set("BASH_ALIASES BASH_ARGV0 BASH_CMDS BASH_COMPAT BASH_ENV FUNCNEST POSIXLY_CORRECT")


class Attribute(enum.Flag):
    """The attributes that `declare`, `export` and `readonly` give a variable."""

    NONE = 0
    EXPORTED = enum.auto()
    READONLY = enum.auto()
    INTEGER = enum.auto()
    LOWER_CASE = enum.auto()
    UPPER_CASE = enum.auto()
    NAMEREF = enum.auto()
    #: The variable is set for one command, as in `NAME=value command`.
    TEMPORARY = enum.auto()
    #: The variable's attributes are unknown, and so is whatever is assigned to it.
    UNKNOWN = enum.auto()


@dataclass(frozen=True)
class Variable:
    """An immutable scalar or array. A variable with no `elements` and no `unindexed_tail` is unset.

    For `A=(x y $(ls) z)`, `elements` is `{0: x, 1: y}` and `unindexed_tail` is `($(ls), z)`, because the index of `z`
    is unknown. A variable about which nothing is known has only a tail, of one unknown word.
    """

    elements: Mapping[Key, SymbolicText] = field(default_factory=dict)
    #: The words after `elements` whose indices are uncertain, because the first may expand to none or several.
    unindexed_tail: tuple[SymbolicText, ...] = ()
    kind: Literal["scalar", "indexed", "associative"] = "scalar"
    attributes: Attribute = Attribute.NONE

    @classmethod
    def from_words(cls, words: Iterable[SymbolicText]) -> "Variable":
        """Return an indexed array of these words."""
        return cls(kind="indexed").with_appended(words)

    def has(self, attribute: Attribute) -> bool:
        return bool(self.attributes & attribute)

    @property
    def words(self) -> list[SymbolicText]:
        """All values, in the order of their keys."""
        return [self.elements[key] for key in sorted(self.elements)] + list(self.unindexed_tail)

    @property
    def first_key(self) -> Key:
        """The key of the element that the variable's name stands for without a subscript."""
        return "0" if self.kind == "associative" else 0

    @property
    def next_index(self) -> int:
        """The index after the highest in `elements`, at which the tail begins."""
        indices = [key for key in self.elements if isinstance(key, int)]
        return max(indices, default=-1) + 1

    def require_all_elements(self) -> dict[Key, SymbolicText]:
        """Return the elements and the tail by key. Raises CannotEvaluate if the tail's length is unknown."""
        elements = dict(self.elements)
        elements.update(enumerate(require_known_word_count(self.unindexed_tail), start=self.next_index))
        return elements

    def get_element(self, key: Key) -> SymbolicText | None:
        """Return an element, or None if it is not set. Raises CannotEvaluate if even that is unknown."""
        if key in self.elements:
            return self.elements[key]
        if not self.unindexed_tail:
            return None
        leading: dict[Key, SymbolicText] = dict(
            enumerate(take_words_at_known_positions(self.unindexed_tail), self.next_index)
        )
        if key in leading:
            return leading[key]
        return self.require_all_elements().get(key)

    def with_element(self, key: Key, value: SymbolicText) -> "Variable":
        """Return the variable with one element assigned. A scalar becomes an array for any key but 0."""
        if self.kind == "scalar" and key == 0:
            return replace(self, elements={0: value}, unindexed_tail=())
        array = replace(self, kind="indexed") if self.kind == "scalar" else self
        if key in self.elements or not self.unindexed_tail or self.kind == "associative":
            return replace(array, elements={**self.elements, key: value})

        try:
            return replace(array, elements={**self.require_all_elements(), key: value}, unindexed_tail=())
        except CannotEvaluate as error:
            # The assignment may overwrite any word in the tail, so all of them become unknown.
            assert error.fragment
            unknown_array = array.with_unknown_value(error.fragment.derive_unknown())
            return replace(unknown_array, elements={0: value}) if key == 0 else unknown_array

    def with_appended(self, words: Iterable[SymbolicText]) -> "Variable":
        """Return an indexed array with `words` appended.

        Words whose indices are uncertain go to the `unindexed_tail`.
        """
        elements = dict(self.elements)
        unindexed_tail = list(self.unindexed_tail)
        index = self.next_index
        for word in words:
            if unindexed_tail or word.expands_to_nothing or word.has_unknown_word_count:
                unindexed_tail.append(word)
            else:
                elements[index] = word
                index += 1
        return replace(self, elements=elements, unindexed_tail=tuple(unindexed_tail), kind="indexed")

    def with_unknown_value(self, cause: Fragment) -> "Variable":
        """Return a copy whose value is unknown, as is whether it is set. `cause` is what messages will show."""
        return replace(self, elements={}, unindexed_tail=(make_unknown_words(cause),))
