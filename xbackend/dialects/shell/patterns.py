"""bash's patterns, as in `case` and `${name#pattern}`. A backslash makes the next character match only itself."""

import re
import string
from collections.abc import Callable
from dataclasses import dataclass

from xbackend.dialects.shell.limits import MAX_NESTING, MAX_PATTERN_LENGTH
from xbackend.dialects.shell.shell import Shell
from xbackend.dialects.shell.splitting import Chunk, Quoting
from xbackend.dialects.shell.values import Text, Unknown, require_ascii
from xbackend.job.findings import Place

CLASSES = {
    "alnum": string.ascii_letters + string.digits,
    "alpha": string.ascii_letters,
    "blank": " \t",
    "digit": string.digits,
    "lower": string.ascii_lowercase,
    "punct": string.punctuation,
    "space": string.whitespace,
    "upper": string.ascii_uppercase,
    "xdigit": string.hexdigits,
}
_BRACKET = re.compile(r"\[([!^]?+)(\]?+(?:\[:\w+:\]|\\.|[^\]\\])*+)\]", re.S)
_MEMBER = re.compile(r"\[:(\w+):\]|\\?(.)(?:-\\?(.))?", re.S)


@dataclass(frozen=True)
class _Characters:
    members: frozenset[str]
    is_negated: bool = False


@dataclass(frozen=True)
class _List:
    """`@(a|b)` and its kin."""

    kind: str
    alternatives: "list[list[_Item]]"


#: None is `*`.
_Item = _Characters | _List | None


def escape(text: str) -> str:
    return re.sub(r"([^\w\s/])", r"\\\1", text)


def pattern_source(chunks: list[Chunk], escape: Callable[[str], str]) -> str:
    """An expanded word as a pattern, with `escape` applied to what is quoted. Raises Unknown if a part is unknown."""
    source = ""
    for chunk in chunks:
        text = Text((chunk.fragment,)).require_exact()
        source += escape(text) if chunk.quoting is Quoting.QUOTED else text
    return source


def compile_pattern(
    shell: Shell, source: str, place: Place, *, may_ignore_case: bool, extended: bool = False
) -> "Pattern":
    """Under the shell's options. Raises Unknown if those are unknown."""
    is_extended = extended or shell.state.option("extglob")
    ignores_case = may_ignore_case and shell.state.option("nocasematch")
    if is_extended is None or ignores_case is None:
        raise Unknown
    return Pattern(source, lambda steps: shell.spend(steps, place), extended=is_extended, ignores_case=ignores_case)


class Pattern:
    """Matches by sets of positions, not by backtracking, so that no pattern takes exponential time."""

    def __init__(self, source: str, spend: Callable[[float], None], *, extended: bool, ignores_case: bool) -> None:
        self._source = source
        self._spend = spend
        self._extended = extended
        self._ignores_case = ignores_case
        self._at = 0
        self._counts_characters = ignores_case
        if len(source) > MAX_PATTERN_LENGTH:
            raise Unknown
        spend(len(source) / 20 + source.count("[") ** 2 / 1000)
        self._items = self._sequence(depth=0)

    def ends(self, text: str, start: int) -> set[int]:
        """Of the matches that begin at `start`."""
        if self._counts_characters:
            require_ascii(text)
        return self._advance(self._items, text, {start})

    def matches(self, text: str) -> bool:
        return len(text) in self.ends(text, 0)

    def _sequence(self, depth: int) -> list[_Item]:
        if depth > MAX_NESTING:
            raise Unknown
        source = self._source
        items: list[_Item] = []
        while self._at < len(source) and not (depth and source[self._at] in "|)"):
            character = source[self._at]
            bracket = _BRACKET.match(source, self._at)
            self._at += 1
            if self._extended and character in "?*+@!" and source.startswith("(", self._at):
                items.append(self._list(character, depth))
            elif character == "*":
                items.append(None)
            elif character == "?":
                self._counts_characters = True
                items.append(_Characters(frozenset(), is_negated=True))
            elif bracket:
                self._at = bracket.end()
                items.append(self._bracket(bracket))
            elif character == "\\":
                if self._at == len(source):
                    raise Unknown
                items.append(self._characters(source[self._at]))
                self._at += 1
            elif depth and character == "(":
                raise Unknown
            else:
                items.append(self._characters(character))
        return items

    def _list(self, kind: str, depth: int) -> _List:
        alternatives = []
        while not self._source.startswith(")", self._at):
            if self._at == len(self._source):
                raise Unknown
            self._at += 1
            alternatives.append(self._sequence(depth + 1))
        self._at += 1
        return _List(kind, alternatives)

    def _characters(self, members: str, is_negated: bool = False) -> _Characters:
        if self._ignores_case:
            members += members.swapcase()
        return _Characters(frozenset(members), is_negated)

    def _bracket(self, bracket: re.Match[str]) -> _Characters:
        self._counts_characters = True
        if re.search(r"\[[.=]", require_ascii(bracket[2])):
            raise Unknown
        members = ""
        for name, first, last in _MEMBER.findall(bracket[2]):
            if name and (name not in CLASSES or self._ignores_case):
                raise Unknown
            if name:
                members += CLASSES[name]
            else:
                members += "".join(map(chr, range(ord(first), ord(last or first) + 1)))
        return self._characters(members, is_negated=bool(bracket[1]))

    def _advance(self, items: list[_Item], text: str, positions: set[int]) -> set[int]:
        for item in items:
            if not positions:
                break
            self._spend((3 + len(positions)) / 100)
            if item is None:
                positions = set(range(min(positions), len(text) + 1))
                self._spend(len(positions) / 300)
            elif isinstance(item, _Characters):
                inside = (at for at in positions if at < len(text))
                positions = {at + 1 for at in inside if (text[at] in item.members) != item.is_negated}
            else:
                positions = self._advance_list(item, text, positions)
        return positions

    def _advance_list(self, item: _List, text: str, positions: set[int]) -> set[int]:
        def once(starts: set[int]) -> set[int]:
            return {end for items in item.alternatives for end in self._advance(items, text, starts)}

        if item.kind == "!":
            self._spend(len(positions) * len(text) / 100)
            return {end for start in positions for end in set(range(start, len(text) + 1)) - once({start})}
        reached = once(positions)
        newest = reached
        while newest and item.kind in "*+":
            newest = once(newest) - reached
            reached |= newest
        return reached | positions if item.kind in "?*" else reached
