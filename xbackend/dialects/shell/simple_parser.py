"""The layer of the bash parser that reads simple commands: words, assignments, redirections and here-documents.

The base class `Scanner` provides the cursor, `position`. `take(regex)` consumes a match or returns None,
`is_next(regex)` only looks ahead, and `expect(text)` raises Unparsable if the text is missing. `read_word()` reads one
word as a list of parts, and `read_enclosed()` reads up to a matching bracket.
"""

import re
from dataclasses import dataclass

from xbackend.dialects.shell import syntax
from xbackend.dialects.shell.limits import Budget
from xbackend.dialects.shell.scanner import PLACEHOLDER, Scanner, Unparsable
from xbackend.dialects.shell.syntax import (
    Assignment,
    Literal,
    Redirection,
    Word,
    get_unquoted_text,
)
from xbackend.job.findings import Finding, SourceLocation

#: The builtins whose arguments are parsed as assignments.
DECLARATIONS = ("export", "local", "declare", "typeset", "readonly")
#: Matches a subscript with at most one nested pair of brackets, such as `[B[i] + 1]`.
_SUBSCRIPT = r"\[(?:[^\[\]\n]|\[[^\[\]\n]*\])*\]"
#: Matches the name in `name=`, `name+=` or `name[subscript]=`.
_ASSIGNMENT = re.compile(rf"([A-Za-z_]\w*)(?=(?:{_SUBSCRIPT})?\+?=)", re.ASCII)
#: Matches the start of a redirection. The groups are the descriptor and the operator.
_REDIRECTION = re.compile(
    r"(\d{1,4}(?!&)|\{[A-Za-z_]\w*\}|)"  # A number, `{name}`, or nothing.
    r"(<<<|<<-?|&>>?|>>|>&|<&|>\||<>|[<>](?!\())"  # `<(` and `>(` are process substitutions instead.
)
#: Matches, without consuming it, a character that ends a keyword, or the end of the text.
KEYWORD_END = r"(?=[\s;&|()<>]|\Z)"


@dataclass
class _Document:
    """A here-document whose body begins after the current line."""

    #: The redirection's target. It is empty until `_read_documents` fills it in place.
    body: Word
    delimiter: str
    #: False if the delimiter is quoted, as in `<<'END'`, which turns off `$` expansions.
    expands: bool
    #: True for `<<-`, which removes the leading tabs of each line.
    strips_tabs: bool


class SimpleCommandParser(Scanner):
    """The part of the parser that reads simple commands, and moves from line to line."""

    def __init__(self, text: str, start: SourceLocation, budget: Budget, depth: int = 0) -> None:
        super().__init__(text, start, budget, depth)
        budget.spend(len(text) / 50, start)
        self._documents: list[_Document] = []
        self._open_substitutions = 0

    def _take_keyword(self, *words: str) -> str | None:
        """Move past one of `words` if it comes next as a whole word, and return it."""
        self.skip_blanks()
        found = self.take(f"({'|'.join(map(re.escape, words))}){KEYWORD_END}")
        return found[0] if found else None

    def _expect_keyword(self, word: str) -> None:
        self._skip_lines(";")
        if not self._take_keyword(word):
            raise Unparsable(f"`{word}` is missing")

    def _skip_lines(self, separator: str = "") -> None:
        """Move past blanks, line ends and any `separator`, and read the here-documents that begin there."""
        while True:
            self.skip_blanks()
            if self.take("\n+" if not self._documents else "\n"):
                self._read_documents()
            elif not separator or self.is_next(";[;&]") or not self.take(separator):
                return

    def _read_documents(self) -> None:
        """Read the bodies of the here-documents that the last line has opened."""
        documents = self._documents
        self._documents = []
        for document in documents:
            location = self.location
            body = self._take_document_text(document)
            if not document.expands:
                document.body.append(Literal(body, location, quoted=True))
                continue

            body_parser = type(self)(body, location, self.budget, self.depth)
            try:
                document.body += body_parser.read_word("", quoted=True)
            except Unparsable:
                document.body.append(syntax.Opaque("a here-document", location, quoted=True))

    def _take_document_text(self, document: _Document) -> str:
        """Move past a here-document and its delimiter, and return the text before that."""
        indent = r"\t*" if document.strips_tabs else ""
        # Inside `$(...)`, the closing parenthesis may follow the delimiter on its line.
        line_end = r"(?:$\n?|(?=\)))" if self._open_substitutions else r"$\n?"
        delimiter_line = re.compile(rf"^{indent}{re.escape(document.delimiter)}{line_end}|\Z", re.MULTILINE)
        end = delimiter_line.search(self.text, self.position)
        assert end

        if not end[0] and self.position < len(self.text):
            message = f"no line is exactly `{document.delimiter}`, so this here-document takes the rest of the file"
            self.findings.append(Finding("warning", message, self.location, "remove the spaces around that word"))

        body = self.text[self.position : end.start()]
        self.position = end.end()
        if document.strips_tabs:
            return re.sub(r"(?m)^\t+", "", body)
        return body

    def _parse_redirections(self) -> list[Redirection]:
        """Parse the redirections that come next, if there are any."""
        redirections: list[Redirection] = []
        while True:
            redirection = self._parse_redirection()
            if redirection is None:
                return redirections
            redirections.append(redirection)

    def _parse_redirection(self) -> Redirection | None:
        """Parse one redirection, or return None if none begins here. A here-document's body is read later."""
        self.skip_blanks()
        location = self.location
        found = None if self.is_next(PLACEHOLDER) else self.take(_REDIRECTION)
        if not found:
            return None

        self.skip_blanks()
        target = self.read_word()
        descriptor, operator = found.groups()
        if operator in ("<<", "<<-"):
            delimiter = "".join(part.text for part in target if isinstance(part, Literal))
            is_unquoted = get_unquoted_text(target) is not None
            document = _Document([], delimiter, expands=is_unquoted, strips_tabs=operator == "<<-")
            self._documents.append(document)
            target = document.body
        return Redirection(descriptor, operator, target, location)

    def _parse_assignment(self) -> Assignment | None:
        """Parse an assignment, or return None if none begins here."""
        location = self.location
        name = self.take(_ASSIGNMENT)
        if not name:
            return None
        index = self.read_enclosed("[", "]", quoted=False) if self.take(r"\[") else None
        appends = bool(self.take(r"\+"))
        self.expect("=")
        if self.take(r"\("):
            return Assignment(name[1], index, appends, value=[], elements=self._parse_elements(), location=location)
        return Assignment(name[1], index, appends, value=self.read_word(), elements=None, location=location)

    def _parse_elements(self) -> list[syntax.Element]:
        """Parse an array's list, from after its opening parenthesis."""
        elements = []
        while True:
            self._skip_lines()
            if self.is_next(rf"{_SUBSCRIPT}\+?="):
                self.expect("[")
                key = self.read_enclosed("[", "]", quoted=False)
                appends = bool(self.take(r"\+"))
                self.expect("=")
                elements.append(syntax.Element(self.read_word(), key, appends))
                continue
            word = self.read_word()
            if not word:
                self.expect(")")
                return elements
            elements.append(syntax.Element(word))

    def _parse_simple(self) -> syntax.Simple:
        """Parse a simple command. After one of the DECLARATIONS, the arguments may be assignments too."""
        command = syntax.Simple(self.location)
        start = self.position
        is_declaration = False
        while True:
            command.redirections += self._parse_redirections()
            assignment = self._parse_assignment() if is_declaration or not command.words else None
            if assignment and is_declaration:
                command.words.append(assignment)
                continue
            if assignment:
                command.assignments.append(assignment)
                continue
            word = self.read_word()
            if word:
                if not command.words:
                    is_declaration = get_unquoted_text(word) in DECLARATIONS
                command.words.append(word)
            elif self.position == start or self.is_next(r"\("):
                raise Unparsable(f"`{self.text[self.position : self.position + 1]}` is unexpected")
            else:
                return command
