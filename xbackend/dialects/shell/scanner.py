"""From a script's characters to words."""

import bisect
import codecs
import contextlib
import re
from collections.abc import Iterator

from xbackend.dialects.shell.syntax import Arithmetic, Literal, Opaque, Parameter, Word
from xbackend.dialects.shell.values import MOST_NESTING, beyond
from xbackend.findings import Finding, Place

METACHARACTERS = " \t\n;&|()<>"
#: No space before its end, which tells it from `<in >out`.
PLACEHOLDER = re.compile(r"<[^\W\d](?:[^<>\n|&;$]{0,200}[^\s<>|&;$\d]|[^<>\n|&;$]{0,200}[^\W\d]\d+)?>")
_BLANKS = re.compile(r"(?:[ \t]|\\\n|\\\Z)*")
_NAME = re.compile(r"[A-Za-z_]\w*|[0-9@*#?$!-]", re.ASCII)
_BRACED = re.compile(r"([#!](?![}:]))?([A-Za-z_]\w*|\d+|[@*#?$!-])", re.ASCII)
_OPERATOR = re.compile(r":?[-=+?]|##?|%%?|/[/#%]?|\^\^?|,,?|:|@")
_ORDINARY = re.compile(r"[\w.=+-]+")
_ANSI = re.compile(r"((?:[^'\\]|\\.)*)'", re.S)


class Unparsable(Exception):
    """The message says what was expected."""


class Scanner:
    def __init__(self, text: str, file: str, first_line: int = 1, depth: int = 0) -> None:
        self.text, self.at, self.findings = text, 0, list[Finding]()
        self._file, self._first_line, self._depth, self._lines = file, first_line, depth, text.split("\n")
        self._ends = [match.start() for match in re.finditer("\n", text)]

    @property
    def place(self) -> Place:
        index = bisect.bisect_left(self._ends, self.at)
        return Place(self._file, self._first_line + index, self._lines[index][:200])

    @contextlib.contextmanager
    def nested(self) -> Iterator[None]:
        self._depth += 1
        try:
            if self._depth > MOST_NESTING:
                raise beyond(self.place, f"more than {MOST_NESTING} levels of nesting")
            yield
        finally:
            self._depth -= 1

    def match(self, pattern: re.Pattern[str] | str) -> re.Match[str] | None:
        """Moves past it, if it comes next."""
        if found := re.compile(pattern).match(self.text, self.at):
            self.at = found.end()
        return found

    def sees(self, pattern: re.Pattern[str] | str) -> bool:
        return bool(re.compile(pattern).match(self.text, self.at))

    def expect(self, text: str) -> None:
        if not self.match(re.escape(text)):
            raise Unparsable(f"`{text}` is missing")

    def skip_blanks(self) -> None:
        """And a comment."""
        self.match(_BLANKS)
        self.match("#[^\n]*")

    def word(self, stops: str = METACHARACTERS, quoted: bool = False, is_operand: bool = False) -> Word:
        """Up to one of `stops`. `quoted` is inside double quotes, where an operand may have quotes of its own."""
        parts: Word = []
        while self.at < len(self.text):
            character, place = self.text[self.at], self.place
            if character == "<" and (placeholder := self.match(PLACEHOLDER)):
                parts.append(Opaque(placeholder[0], place, True, is_placeholder=True))
                continue
            if character in stops:
                break
            self.at += 1
            if character == "\\":
                parts += self._escape(place, quoted, stops)
            elif character == "$":
                parts.append(self._dollar(place, quoted))
            elif character == "`":
                parts.append(Opaque("`" + self._until(r"((?:[^`\\]|\\[\s\S])*)`", "`") + "`", place, quoted))
            elif character == "'" and not quoted:
                lines = self._until("([^']*)'", "'").splitlines(keepends=True) or [""]
                parts += [Literal(text, self._below(place, count), True) for count, text in enumerate(lines)]
            elif character == '"' and (not quoted or is_operand):
                with self.nested():
                    parts += self.word('"', quoted=True) or [Literal("", place, True)]
                self.expect('"')
            else:
                rest = self.match(_ORDINARY) if character != "\n" else None
                parts.append(Literal(character + (rest[0] if rest else ""), place, quoted))
        return parts

    def _below(self, place: Place, count: int) -> Place:
        index = min((place.line or 0) - self._first_line + count, len(self._lines) - 1)
        return Place(self._file, self._first_line + index, self._lines[index][:200])

    def _until(self, pattern: re.Pattern[str] | str, end: str) -> str:
        if not (found := self.match(pattern)):
            raise Unparsable(f"the closing {end} is missing")
        return found[1]

    def _escape(self, place: Place, quoted: bool, stops: str) -> Word:
        if self.sees(r"[ \t]+\n"):
            cause = "a space follows the backslash, so it does not continue the line"
            self.findings.append(Finding("warning" if quoted else "error", cause, place, "remove the space"))
        following = self.text[self.at : self.at + 1]
        if quoted and following not in f"$`\\\n{stops}":
            return [Literal("\\", place, True)]
        self.at += len(following)
        return [] if following in ("", "\n") else [Literal(following, place, True)]

    def _dollar(self, place: Place, quoted: bool) -> Literal | Opaque | Arithmetic | Parameter:
        with self.nested():
            if self.match(r"\(\("):
                return Arithmetic(self.enclosed("(", "))"), place, quoted)
            if self.match(r"\["):
                return Arithmetic(self.enclosed("[", "]"), place, quoted)
            if self.sees(r"\("):
                return Opaque(f"${self.skip_parentheses()}", place, quoted)
            if self.match("{"):
                return self._braced(place, quoted)
        if not quoted and self.match("'"):
            return Literal(_unescaped(self._until(_ANSI, "'")), place, True)
        name = self.match(_NAME)
        return (
            Parameter(name[0], place, quoted) if name else Literal("$" * (quoted or not self.sees('"')), place, quoted)
        )

    def enclosed(self, opening: str, end: str) -> Word:
        """An arithmetic expression, up to and past its end."""
        parts: Word = []
        depth = 0
        while True:
            parts += self.word(opening + end[0], quoted=True, is_operand=True)
            if self.at == len(self.text) or (not depth and self.text[self.at] == end[0]):
                self.expect(end)
                return parts
            depth += 1 if self.text[self.at] == opening else -1
            parts.append(Literal(self.text[self.at], self.place, True))
            self.at += 1

    def skip_parentheses(self) -> str:
        """A command whose output is unknown anyway."""
        start, depth = self.at, 0
        while self.at < len(self.text):
            self.word("()")
            depth += 1 if self.sees(r"\(") else -1
            self.at = min(self.at + 1, len(self.text))
            if depth == 0 and self.text[self.at - 1] == ")":
                return " ".join(self.text[start : self.at].split())[:60]
        raise Unparsable("the closing ) is missing")

    def _braced(self, place: Place, quoted: bool) -> Parameter:
        if not (head := self.match(_BRACED)):
            raise Unparsable("a variable's name is missing after ${")
        parameter = Parameter(head[2], place, quoted, head[1] or "")
        if self.match(r"\["):
            parameter.index = self.enclosed("[", "]")
        if operator := self.match(_OPERATOR):
            parameter.operator, is_default = operator[0], operator[0][-1] in "-=+?"
            separator = operator[0][0] if operator[0][0] in "/:" and not is_default else ""
            parameter.operands.append(self.word("}" + separator, quoted and is_default, is_operand=True))
            if separator and self.match(separator):
                parameter.operands.append(self.word("}", is_operand=True))
        self.expect("}")
        return parameter


def _unescaped(text: str) -> str:
    """The inside of `$'...'`."""

    def byte(escape: re.Match[bytes]) -> bytes:
        return codecs.decode(escape[0], "unicode_escape").encode("latin-1", "replace")

    return re.sub(rb"\\(x[0-9a-fA-F]{2}|[0-3]?[0-7]{1,2}|[abfnrtv\\'\"])", byte, text.encode()).decode(errors="replace")
