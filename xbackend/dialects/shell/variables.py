"""A variable's value and attributes, and the variables that bash sets by itself."""

import enum
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from xbackend.dialects.shell.values import (
    Fragment,
    Text,
    Unknown,
    name_set,
    require_known_count,
    unknown_words,
    words_at_known_positions,
)

#: An index, or an associative array's key. A scalar has only the index 0.
Key = int | str

#: Bash works these out each time, or keeps them from being assigned.
COMPUTED_BY_BASH = name_set(
    """_ BASHOPTS BASHPID BASH_ALIASES BASH_ARGC BASH_ARGV BASH_ARGV0 BASH_CMDS BASH_COMMAND BASH_LINENO
    BASH_MONOSECONDS BASH_SUBSHELL BASH_TRAPSIG BASH_VERSINFO DIRSTACK EPOCHREALTIME EPOCHSECONDS EUID FUNCNAME
    GROUPS HISTCMD LINENO PPID RANDOM SECONDS SHELLOPTS SRANDOM UID"""
)
#: Bash or the login sets these, so they are unknown rather than unset, until the script assigns them.
SET_BY_THE_MACHINE = name_set(
    """BASH BASH_EXECUTION_STRING BASH_LOADABLES_PATH BASH_VERSION COLUMNS COMP_WORDBREAKS HOSTNAME HOSTTYPE LANG
    LINES LOGNAME MACHTYPE OLDPWD OSTYPE PATH PIPESTATUS PS4 SHELL SHLVL TERM USER"""
)
#: Assigning one of these changes how bash reads the rest of the script.
CHANGING_THE_LANGUAGE = name_set("BASH_ALIASES BASH_ARGV0 BASH_CMDS BASH_COMPAT BASH_ENV FUNCNEST POSIXLY_CORRECT")


class Attribute(enum.Flag):
    """The attributes that `declare` and its kin give a variable."""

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
    """A scalar or an array. One without elements and without a tail is declared but not set."""

    elements: Mapping[Key, Text] = field(default_factory=dict)
    #: Words that follow the elements, where one of them may stand for no word or for several.
    tail: tuple[Text, ...] = ()
    kind: Literal["scalar", "indexed", "associative"] = "scalar"
    attributes: Attribute = Attribute.NONE

    @classmethod
    def array(cls, words: Iterable[Text]) -> "Variable":
        """Return an indexed array of these words."""
        return cls(kind="indexed").extended(words)

    def has(self, attribute: Attribute) -> bool:
        return bool(self.attributes & attribute)

    @property
    def words(self) -> list[Text]:
        """All values, in the order of their keys."""
        return [self.elements[key] for key in sorted(self.elements)] + list(self.tail)

    @property
    def first_key(self) -> Key:
        """The key of the element that the variable's name stands for without a subscript."""
        return "0" if self.kind == "associative" else 0

    @property
    def next_index(self) -> int:
        """The index after the highest in `elements`, at which the tail begins."""
        indices = [key for key in self.elements if isinstance(key, int)]
        return max(indices, default=-1) + 1

    def all_elements(self) -> dict[Key, Text]:
        """Return the elements and the tail by key. Raises Unknown if the tail's length is unknown."""
        elements = dict(self.elements)
        elements.update(enumerate(require_known_count(self.tail), start=self.next_index))
        return elements

    def element(self, key: Key) -> Text | None:
        """Return an element, or None if it is not set. Raises Unknown if even that is unknown."""
        if key in self.elements:
            return self.elements[key]
        if not self.tail:
            return None
        placed: dict[Key, Text] = dict(enumerate(words_at_known_positions(self.tail), self.next_index))
        if key in placed:
            return placed[key]
        return self.all_elements().get(key)

    def with_element(self, key: Key, value: Text) -> "Variable":
        """Return the variable with one element assigned. A scalar becomes an array for any key but 0."""
        if self.kind == "scalar" and key == 0:
            return replace(self, elements={0: value}, tail=())
        array = replace(self, kind="indexed") if self.kind == "scalar" else self
        if key in self.elements or not self.tail or self.kind == "associative":
            return replace(array, elements={**self.elements, key: value})

        try:
            return replace(array, elements={**self.all_elements(), key: value}, tail=())
        except Unknown as unknown:
            # The key may be that of any word in the tail, or of none.
            assert unknown.fragment
            forgotten = array.forgotten(unknown.fragment.derived())
            return replace(forgotten, elements={0: value}) if key == 0 else forgotten

    def extended(self, words: Iterable[Text]) -> "Variable":
        """Return an array with `words` appended. From the first of uncertain count on, they go to the tail."""
        elements = dict(self.elements)
        tail = list(self.tail)
        index = self.next_index
        for word in words:
            if tail or word.expands_to_nothing or word.has_unknown_count:
                tail.append(word)
            else:
                elements[index] = word
                index += 1
        return replace(self, elements=elements, tail=tuple(tail), kind="indexed")

    def forgotten(self, cause: Fragment) -> "Variable":
        """Return the variable with its attributes and nothing known of its value, not even whether it is set."""
        return replace(self, elements={}, tail=(unknown_words(cause),))
