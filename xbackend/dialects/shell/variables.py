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
    NONE = 0
    EXPORTED = enum.auto()
    READONLY = enum.auto()
    INTEGER = enum.auto()
    LOWER_CASE = enum.auto()
    UPPER_CASE = enum.auto()
    NAMEREF = enum.auto()
    #: It is set for one command, as in `NAME=value command`.
    TEMPORARY = enum.auto()
    #: Its attributes are unknown, and so is whatever is assigned to it.
    UNKNOWN = enum.auto()


@dataclass(frozen=True)
class Variable:
    """Without elements or a tail, it is declared but not set."""

    elements: Mapping[Key, Text] = field(default_factory=dict)
    #: Words that follow the elements, where one of them may stand for no word or for several.
    tail: tuple[Text, ...] = ()
    kind: Literal["scalar", "indexed", "associative"] = "scalar"
    attributes: Attribute = Attribute.NONE

    @classmethod
    def array(cls, words: Iterable[Text]) -> "Variable":
        return cls(kind="indexed").extended(words)

    def has(self, attribute: Attribute) -> bool:
        return bool(self.attributes & attribute)

    @property
    def words(self) -> list[Text]:
        return [self.elements[key] for key in sorted(self.elements)] + list(self.tail)

    @property
    def first_key(self) -> Key:
        """The element that its name alone stands for."""
        return "0" if self.kind == "associative" else 0

    @property
    def next_index(self) -> int:
        return max((key for key in self.elements if isinstance(key, int)), default=-1) + 1

    def all_elements(self) -> dict[Key, Text]:
        """Raises Unknown unless it is known which elements there are."""
        return {**self.elements, **dict(enumerate(require_known_count(self.tail), self.next_index))}

    def element(self, key: Key) -> Text | None:
        """None if it is not set. Raises Unknown if that is unknown."""
        if key in self.elements:
            return self.elements[key]
        if not self.tail:
            return None
        placed: dict[Key, Text] = dict(enumerate(words_at_known_positions(self.tail), self.next_index))
        if key in placed:
            return placed[key]
        return self.all_elements().get(key)

    def with_element(self, key: Key, value: Text) -> "Variable":
        if self.kind == "scalar" and key == 0:
            return replace(self, elements={0: value}, tail=())
        array = replace(self, kind="indexed") if self.kind == "scalar" else self
        if key in self.elements or not self.tail or self.kind == "associative":
            return replace(array, elements={**self.elements, key: value})
        try:
            return replace(array, elements={**self.all_elements(), key: value}, tail=())
        except Unknown as unknown:
            assert unknown.fragment
            forgotten = array.forgotten(unknown.fragment.derived())
            return replace(forgotten, elements={0: value}) if key == 0 else forgotten

    def extended(self, words: Iterable[Text]) -> "Variable":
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
        """With the same attributes, and nothing known of its value, not even whether it is set."""
        return replace(self, elements={}, tail=(unknown_words(cause),))
