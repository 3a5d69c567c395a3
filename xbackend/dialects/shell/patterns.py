"""Matches bash's glob patterns against strings, for `case`, `[[ a == b ]]` and `${name#pattern}`.

The syntax is `*`, `?`, sets such as `[a-z]`, backslash escapes, and with `extglob` lists such as `@(a|b)`.
"""

import re
import string
from collections.abc import Callable
from dataclasses import dataclass

from xbackend.dialects.shell.limits import MAX_NESTING, MAX_PATTERN_LENGTH
from xbackend.dialects.shell.shell import Shell
from xbackend.dialects.shell.splitting import Chunk, Quoting
from xbackend.dialects.shell.values import CannotEvaluate, SymbolicText, require_ascii
from xbackend.job.findings import SourceLocation

#: The ASCII members of each POSIX character class, such as `[:digit:]`.
POSIX_CLASSES = {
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
#: Matches a set such as `[!a-z]`. The groups are the negation sign and the members.
_BRACKET = re.compile(r"\[([!^]?+)(\]?+(?:\[:\w+:\]|\\.|[^\]\\])*+)\]", re.S)
#: Matches one member of a set. The groups are a class's name, or a character and the optional end of its range.
_MEMBER = re.compile(r"\[:(\w+):\]|\\?(.)(?:-\\?(.))?", re.S)


@dataclass(frozen=True)
class _CharacterSet:
    """Matches one character that is among `members`, or if `is_negated`, one that is not."""

    members: frozenset[str]
    is_negated: bool = False

    def accepts(self, character: str) -> bool:
        return (character in self.members) != self.is_negated


@dataclass(frozen=True)
class _Alternation:
    """Matches alternatives, as in `@(a|b)`. `kind` is the character before the parenthesis."""

    kind: str
    alternatives: "list[list[_Item]]"


class _Star:
    """Matches any string, as `*` does."""


#: One element of a parsed pattern.
_Item = _CharacterSet | _Alternation | _Star


def escape(text: str) -> str:
    """Return a pattern that matches only `text` itself."""
    return re.sub(r"([^\w\s/])", r"\\\1", text)


def build_pattern(chunks: list[Chunk], escape: Callable[[str], str]) -> str:
    """Join chunks into a pattern, with `escape` applied to the quoted ones. Raises CannotEvaluate if any is unknown."""
    source = ""
    for chunk in chunks:
        text = SymbolicText((chunk.fragment,)).require_known()
        source += escape(text) if chunk.quoting is Quoting.QUOTED else text
    return source


def compile_pattern(
    shell: Shell, source: str, location: SourceLocation, *, may_ignore_case: bool, extended: bool = False
) -> "Pattern":
    """Compile a pattern under the shell's options. Raises CannotEvaluate if a relevant option's value is unknown.

    `may_ignore_case` says whether `nocasematch` applies here. `extended` allows lists even without `extglob`.
    """
    is_extended = extended or shell.state.is_option_on("extglob")
    ignores_case = may_ignore_case and shell.state.is_option_on("nocasematch")
    if is_extended is None or ignores_case is None:
        raise CannotEvaluate
    return Pattern(
        source, lambda steps: shell.charge_budget(steps, location), extended=is_extended, ignores_case=ignores_case
    )


class Pattern:
    """A parsed pattern. Matching tracks the set of reachable positions, so it never backtracks exponentially."""

    def __init__(self, source: str, spend: Callable[[float], None], *, extended: bool, ignores_case: bool) -> None:
        """Parse `source`. `spend` is called with the cost of parsing and matching, for the reader's work limit."""
        self._source = source
        self._spend = spend
        self._extended = extended
        self._ignores_case = ignores_case
        self._position = 0
        #: True if matching non-ASCII text would depend on the locale, as it does for `?`, sets and ignoring case.
        self._depends_on_locale = ignores_case
        if len(source) > MAX_PATTERN_LENGTH:
            raise CannotEvaluate
        spend(len(source) / 20 + source.count("[") ** 2 / 1000)
        self._items = self._parse_sequence(depth=0)

    def find_match_ends(self, text: str, start: int) -> set[int]:
        """Return the end index of every match that begins at `start`. For `a*` in `abc` from 0, that is {1, 2, 3}."""
        if self._depends_on_locale:
            require_ascii(text)
        return self._advance(self._items, text, {start})

    def matches(self, text: str) -> bool:
        return len(text) in self.find_match_ends(text, 0)

    def _parse_sequence(self, depth: int) -> list[_Item]:
        """Parse items up to the pattern's end or, inside a list, up to the next `|` or `)`."""
        if depth > MAX_NESTING:
            raise CannotEvaluate
        source = self._source
        items: list[_Item] = []
        while self._position < len(source) and not (depth and source[self._position] in "|)"):
            character = source[self._position]
            bracket = _BRACKET.match(source, self._position)
            self._position += 1
            if self._extended and character in "?*+@!" and source.startswith("(", self._position):
                items.append(self._parse_list(character, depth))
            elif character == "*":
                items.append(_Star())
            elif character == "?":
                self._depends_on_locale = True
                items.append(_CharacterSet(frozenset(), is_negated=True))
            elif bracket:
                self._position = bracket.end()
                items.append(self._parse_bracket(bracket))
            elif character == "\\":
                if self._position == len(source):
                    raise CannotEvaluate
                items.append(self._make_character_set(source[self._position]))
                self._position += 1
            elif depth and character == "(":
                raise CannotEvaluate
            else:
                items.append(self._make_character_set(character))
        return items

    def _parse_list(self, kind: str, depth: int) -> _Alternation:
        """Parse the alternatives of a list, from its opening parenthesis."""
        alternatives = []
        while not self._source.startswith(")", self._position):
            if self._position == len(self._source):
                raise CannotEvaluate
            self._position += 1
            alternatives.append(self._parse_sequence(depth + 1))
        self._position += 1
        return _Alternation(kind, alternatives)

    def _make_character_set(self, members: str, *, is_negated: bool = False) -> _CharacterSet:
        if self._ignores_case:
            members += members.swapcase()
        return _CharacterSet(frozenset(members), is_negated)

    def _parse_bracket(self, bracket: re.Match[str]) -> _CharacterSet:
        """Parse a set such as `[a-z_]`. Raises CannotEvaluate for the forms that depend on the locale."""
        self._depends_on_locale = True
        if re.search(r"\[[.=]", require_ascii(bracket[2])):
            raise CannotEvaluate
        members = ""
        for name, first, last in _MEMBER.findall(bracket[2]):
            if name and (name not in POSIX_CLASSES or self._ignores_case):
                raise CannotEvaluate
            if name:
                members += POSIX_CLASSES[name]
            else:
                members += "".join(map(chr, range(ord(first), ord(last or first) + 1)))
        return self._make_character_set(members, is_negated=bool(bracket[1]))

    def _advance(self, items: list[_Item], text: str, positions: set[int]) -> set[int]:
        """Return the positions in `text` that matching `items` leads to from any of `positions`."""
        for item in items:
            if not positions:
                break
            self._spend((3 + len(positions)) / 100)
            if isinstance(item, _Star):
                positions = set(range(min(positions), len(text) + 1))
                self._spend(len(positions) / 300)
            elif isinstance(item, _CharacterSet):
                positions = {
                    position + 1 for position in positions if position < len(text) and item.accepts(text[position])
                }
            else:
                positions = self._advance_list(item, text, positions)
        return positions

    def _advance_list(self, item: _Alternation, text: str, positions: set[int]) -> set[int]:
        """Advance over a list: `@` matches once, `?` at most once, `+` and `*` repeatedly, and `!` anything else."""

        def advance_once(starts: set[int]) -> set[int]:
            match_ends: set[int] = set()
            for alternative in item.alternatives:
                match_ends |= self._advance(alternative, text, starts)
            return match_ends

        reached: set[int] = set()
        if item.kind == "!":
            self._spend(len(positions) * len(text) / 100)
            for start in positions:
                reached |= set(range(start, len(text) + 1)) - advance_once({start})
            return reached

        reached = advance_once(positions)
        newest = reached
        while newest and item.kind in "*+":
            newest = advance_once(newest) - reached
            reached |= newest
        if item.kind in "?*":
            reached |= positions
        return reached
