"""`Scanner`, the lowest layer of the bash parser: it reads words, with their quotes and `$` expansions.

A `Word` is a list of parts. For example, `a"$B"$(c)` is a `Literal`, a quoted `Parameter` and a `Substitution`.
Subclasses add commands, and the scanner calls back into them for the code inside `$(...)` and backquotes.
"""

import abc
import bisect
import contextlib
import re
from collections.abc import Iterator

from xbackend.dialects.shell import escapes
from xbackend.dialects.shell.limits import MAX_NESTING, Budget, make_limit_error
from xbackend.dialects.shell.syntax import Arithmetic, Literal, Node, Opaque, Parameter, Part, Substitution, Word
from xbackend.dialects.shell.values import CannotEvaluate
from xbackend.job.findings import Finding, SourceLocation

#: The characters that end an unquoted word.
METACHARACTERS = " \t\n;&|()<>"
#: Matches a blank for the user to fill in, such as `<your path>`, but not the redirections `<in >out` or `<in 2>log`.
PLACEHOLDER = re.compile(
    r"<[^\W\d]"  # It starts with a letter or an underscore.
    r"(?:[^<>\n|&;$]{0,200}[^\s<>|&;$\d]"  # It ends with neither a space nor a digit, as in `<your path>`,
    r"|[^<>\n|&;$]{0,200}[^\W\d]\d+)?>"  # or with digits directly after a letter, as in `<node1>`.
)
#: Matches spaces, tabs and line continuations, and then an optional comment.
_BLANKS = re.compile(r"(?:[ \t]|\\\n|\\\Z)*(?:#[^\n]*)?")
#: Matches the name after a `$` without braces.
_NAME = re.compile(r"[A-Za-z_]\w*|[0-9@*#?$!-]", re.ASCII)
#: Matches the start of the inside of `${...}`. The groups are the prefix `#` or `!`, and the name.
_BRACED = re.compile(r"([#!](?=[\w@*#]))?([A-Za-z_]\w*|\d+|[@*#?$!-])", re.ASCII)
#: Matches an operator in `${...}`, such as `:-` or `##`.
_OPERATOR = re.compile(r":?[-=+?]|##?|%%?|/[/#%]?|\^\^?|,,?|~~?|:|@|\*")
#: These two match the rest of `$'...'` and of a backquoted command, with the content as their group.
_ANSI_STRING = re.compile(r"((?:[^'\\]|\\.)*)'", re.S)
_BACKQUOTED = re.compile(r"((?:[^`\\]|\\.)*)`", re.S)
#: The most characters of code that a message quotes.
_MAX_SHOWN_LENGTH = 60


class Unparsable(Exception):
    """Raised for a syntax error. The message says what was expected."""


class Scanner(abc.ABC):
    """A position in a script's text, and the methods that read one word from there. A subclass reads commands."""

    def __init__(self, text: str, start: SourceLocation, budget: Budget, depth: int = 0) -> None:
        """Prepare to read `text`, whose first line is at `start` in its file.

        `budget` counts the work against the reader's limit. `depth` is the nesting level of the code that contains
        `text`.
        """
        self.text = text
        self.position = 0
        self.findings: list[Finding] = []
        self.budget = budget
        self.depth = depth
        self._start = start
        self._lines = text.split("\n")
        self._line_ends = [match.start() for match in re.finditer("\n", text)]

    @abc.abstractmethod
    def parse_parenthesized_commands(self) -> list[Node]:
        """Parse commands from after an opening parenthesis, up to and past the closing one."""

    @abc.abstractmethod
    def parse_backquoted_commands(self, code: str, location: SourceLocation) -> list[Node]:
        """Parse code that was written between backquotes."""

    @property
    def location(self) -> SourceLocation:
        """The file and line of the current position."""
        return self._find_location(self.position)

    def _find_location(self, position: int) -> SourceLocation:
        index = bisect.bisect_left(self._line_ends, position)
        return SourceLocation(self._start.file, (self._start.line or 1) + index, self._lines[index][:200])

    @contextlib.contextmanager
    def nested(self) -> Iterator[None]:
        """Count one level of nesting inside the block. Raises InputError if there are too many."""
        self.depth += 1
        try:
            if self.depth > MAX_NESTING:
                raise make_limit_error(self.location, f"more than {MAX_NESTING} levels of nesting")
            yield
        finally:
            self.depth -= 1

    def take(self, pattern: re.Pattern[str] | str) -> re.Match[str] | None:
        """Move past a match of the regular expression `pattern` and return it, or return None if there is none."""
        found = re.compile(pattern).match(self.text, self.position)
        if found:
            self.position = found.end()
        return found

    def is_next(self, pattern: re.Pattern[str] | str) -> bool:
        """Whether the regular expression `pattern` matches at the current position, which does not move."""
        return bool(re.compile(pattern).match(self.text, self.position))

    def expect(self, text: str) -> None:
        """Move past `text`. Raises Unparsable if it does not come next."""
        if not self.take(re.escape(text)):
            raise Unparsable(f"`{text}` is missing")

    def skip_blanks(self) -> None:
        """Move past spaces, line continuations and a comment."""
        self.take(_BLANKS)

    def read_word(self, stops: str = METACHARACTERS, *, quoted: bool = False, is_operand: bool = False) -> Word:
        """Read a word up to the first unescaped character in `stops`. Return an empty list if no word starts here.

        `quoted` means that the text is inside double quotes or a here-document. `is_operand` means that it is inside
        `${...}` or brackets, where a double quote opens a nested string even if `quoted` is set.
        """
        # A run of ordinary characters ends with its line, so that each part has one location.
        ordinary = rf"[^{re.escape(stops)}\\$`'\"<\n]+"
        if quoted:
            ordinary += r"\n?"

        parts: Word = []
        while self.position < len(self.text):
            character = self.text[self.position]
            location = self.location
            self.budget.spend(0.5, location)
            placeholder = self.take(PLACEHOLDER) if character == "<" else None
            if placeholder:
                parts.append(Opaque(placeholder[0], location, quoted=True, is_placeholder=True))
            elif stops == METACHARACTERS and self.is_next(r"[<>]\("):
                self.position += 2
                parts.append(self._read_substitution(character, location, quoted=True))
            elif stops == METACHARACTERS and character == "(" and _opens_pattern_list(parts):
                self.position += 1
                inside = self.read_enclosed("(", ")", quoted=False)
                parts += [Literal("(", location, quoted=False), *inside, Literal(")", location, quoted=False)]
            elif character in stops:
                break
            else:
                run = self.take(ordinary)
                if run:
                    parts.append(Literal(run[0], location, quoted))
                else:
                    parts += self._read_special(stops, quoted=quoted, is_operand=is_operand)
        return parts

    def _read_special(self, stops: str, *, quoted: bool, is_operand: bool) -> Word:
        """Read what begins with a quote, a backslash or a dollar sign."""
        character = self.text[self.position]
        location = self.location
        self.position += 1
        if character == "\\":
            escapable = stops
            if is_operand:
                escapable += '"'
            return self._read_escape(location, escapable, quoted=quoted)

        if character == "$":
            return self._read_dollar(location, quoted=quoted)
        if character == "`":
            return [self._read_backquoted(location, quoted=quoted)]
        if character == "'" and not quoted:
            return self._read_single_quoted(location)
        if character == '"' and (is_operand or not quoted):
            with self.nested():
                inside = self.read_word('"', quoted=True)
            self.expect('"')
            return inside or [Literal("", location, quoted=True)]
        return [Literal(character, location, quoted)]

    def _take_up_to(self, pattern: re.Pattern[str] | str, end: str) -> str:
        """Move past the rest of a quotation, which `pattern` matches with its `end`, and return its text."""
        found = self.take(pattern)
        if not found:
            raise Unparsable(f"the closing {end} is missing")
        return found[1]

    def _read_single_quoted(self, location: SourceLocation) -> Word:
        """Read the rest of `'...'`, with a part for each line."""
        position = self.position
        parts: Word = []
        for line in self._take_up_to("([^']*)'", "'").splitlines(keepends=True):
            self.budget.spend(0.5, location)
            parts.append(Literal(line, self._find_location(position), quoted=True))
            position += len(line)
        return parts or [Literal("", location, quoted=True)]

    def _read_backquoted(self, location: SourceLocation, *, quoted: bool) -> Substitution:
        """Read the rest of a command in backquotes, and parse it after removing one level of backslashes."""
        written = self._take_up_to(_BACKQUOTED, "`")
        escaped = r'\\([$`\\"])' if quoted else r"\\([$`\\])"
        body = self.parse_backquoted_commands(re.sub(escaped, r"\1", written), location)
        return Substitution(body, _abbreviate(f"`{written}`"), location, quoted)

    def _read_substitution(self, kind: str, location: SourceLocation, *, quoted: bool) -> Substitution:
        """Read the rest of `$(...)`, `<(...)` or `>(...)`, whose first character is `kind`."""
        start = self.position - 2
        body = self.parse_parenthesized_commands()
        return Substitution(body, _abbreviate(self.text[start : self.position]), location, quoted, kind)

    def _read_escape(self, location: SourceLocation, escapable: str, *, quoted: bool) -> Word:
        """Read what follows a backslash. Between double quotes, only `escapable` and a few others are escaped."""
        if self.is_next(r"[ \t]+\n"):
            cause = "a space follows the backslash, so it does not continue the line"
            self.findings.append(Finding("warning" if quoted else "error", cause, location, "remove the space"))
        following = self.text[self.position : self.position + 1]
        if quoted and following not in f"$`\\\n{escapable}":
            return [Literal("\\", location, quoted=True)]
        self.position += len(following)
        if following in ("", "\n"):
            return []
        return [Literal(following, location, quoted=True)]

    def _read_dollar(self, location: SourceLocation, *, quoted: bool) -> Word:
        """Read what follows a dollar sign."""
        with self.nested():
            expression = self.read_arithmetic()
            if expression is not None:
                return [Arithmetic(expression, location, quoted)]
            if self.take(r"\["):
                return [Arithmetic(self.read_enclosed("[", "]", quoted=True), location, quoted)]
            if self.take(r"\("):
                return [self._read_substitution("$", location, quoted=quoted)]
            if self.take("{"):
                return [self._read_braced_parameter(location, quoted=quoted)]

        if not quoted and self.take("'"):
            return [self._read_ansi_string(location)]
        if not quoted and self.is_next('"'):
            return []  # `$"..."` asks for a translation, and is read as a plain `"..."`.

        name = self.take(_NAME)
        if name:
            return [Parameter(name[0], location, quoted)]
        return [Literal("$", location, quoted)]

    def _read_ansi_string(self, location: SourceLocation) -> Part:
        """Read the rest of `$'...'`."""
        written = self._take_up_to(_ANSI_STRING, "'")
        try:
            text = escapes.unescape(written, escapes.IN_FORMAT)
        except CannotEvaluate:
            return Opaque(_abbreviate(f"$'{written}'"), location, quoted=True)
        return Literal(text.partition("\0")[0], location, quoted=True)

    def read_arithmetic(self) -> Word | None:
        """Read `((...))` and return its inside. Return None without moving for anything else, such as `((a); b)`."""
        start = self.position
        if not self.take(r"\(\("):
            return None
        expression = self.read_enclosed("(", ")", quoted=True)
        if self.take(r"\)"):
            return expression
        self.position = start
        return None

    def read_enclosed(self, opening: str, closing: str, *, quoted: bool) -> Word:
        """Read from after an opening bracket, up to and past the one that closes it."""
        parts: Word = []
        depth = 0
        while True:
            parts += self.read_word(opening + closing, quoted=quoted, is_operand=True)
            if self.position == len(self.text) or (depth == 0 and self.text[self.position] == closing):
                self.expect(closing)
                return parts
            depth += 1 if self.text[self.position] == opening else -1
            parts.append(Literal(self.text[self.position], self.location, quoted))
            self.position += 1

    def _read_braced_parameter(self, location: SourceLocation, *, quoted: bool) -> Parameter:
        """Read the rest of `${...}`."""
        head = self.take(_BRACED)
        if not head:
            raise Unparsable("a variable's name is missing after ${")
        parameter = Parameter(head[2], location, quoted, prefix=head[1] or "", is_braced=True)
        if self.take(r"\["):
            parameter.index = self.read_enclosed("[", "]", quoted=False)

        operator = self.take(_OPERATOR)
        if operator:
            parameter.operator = operator[0]
            parameter.operands = self._read_operands(operator[0], quoted=quoted)
        self.expect("}")
        return parameter

    def _read_operands(self, operator: str, *, quoted: bool) -> list[Word]:
        """Read what follows an operator in `${...}`. A replacement and a slice may have two operands."""
        if operator[-1] in "-=+?":
            return [self.read_word("}", quoted=quoted, is_operand=True)]
        if operator[0] not in "/:":
            return [self.read_word("}", is_operand=True)]

        separator = operator[0]
        first: Word = []
        if operator == "//" and self.take("/"):  # As in ${path////_}, whose pattern is a slash.
            first.append(Literal("/", self.location, quoted=True))

        first += self.read_word("}" + separator, is_operand=True)
        if self.take(separator):
            return [first, self.read_word("}", is_operand=True)]
        return [first]


def _opens_pattern_list(parts: Word) -> bool:
    """Whether a parenthesis after these parts belongs to a pattern such as `@(a|b)`."""
    last = parts[-1] if parts else None
    return isinstance(last, Literal) and not last.quoted and last.text.endswith(tuple("?*+@!"))


def _abbreviate(code: str) -> str:
    """Return code on one short line, for messages."""
    return " ".join(code[:1000].split())[:_MAX_SHOWN_LENGTH]
