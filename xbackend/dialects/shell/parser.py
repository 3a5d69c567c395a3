"""From words to commands. A line that cannot be parsed is reported and left out, and the rest is still read."""

import re

from xbackend.dialects.shell import syntax
from xbackend.dialects.shell.scanner import PLACEHOLDER, Scanner, Unparsable
from xbackend.dialects.shell.syntax import Arithmetic, Assignment, Literal, Node, Parameter, Simple, Word, bare
from xbackend.dialects.shell.values import beyond
from xbackend.findings import Finding

_END = r"(?=[\s;&|()<>]|\Z)"
_CLOSERS = re.compile(rf"(?:then|else|elif|fi|do|done|esac|\}}){_END}|\)|;;|;&")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(?=(?:\[[^\]\n]*\])?\+?=)", re.ASCII)
_REDIRECTION = re.compile(r"\d*(<<<|<<-?|&>>?|>>|>&|<&|>\||<>|[<>])(?!\()")
_FUNCTION = re.compile(r"function[ \t]+([\w:.-]+)(?:[ \t]*\([ \t]*\))?|([\w:.-]+)[ \t]*\([ \t]*\)")
DECLARATIONS = ("export", "local", "declare", "typeset", "readonly")
_MOST_ERRORS = 50


class Parser(Scanner):
    def parse(self) -> list[Node]:
        #: Each here-document that begins after this line: its word, its delimiter and whether it is expanded.
        self._documents: list[tuple[Word, str, bool]] = []
        self._errors = 0
        nodes = self._list()
        while self.at < len(self.text):
            self._give_up(self.at, "this closes nothing")
            nodes += self._list()
        return nodes

    def _give_up(self, start: int, cause: str) -> None:
        self.at, self._errors = start, self._errors + 1
        if self._errors > _MOST_ERRORS:
            raise beyond(self.place, f"more than {_MOST_ERRORS} lines are not bash")
        self.findings.append(Finding("warning", f"this line cannot be parsed, and is left out: {cause}", self.place))
        self.match("[^\n]*\n?")

    def _keyword(self, *words: str) -> str | None:
        self.skip_blanks()
        found = self.match(f"({'|'.join(map(re.escape, words))}){_END}")
        return found[0] if found else None

    def _require(self, word: str) -> None:
        self._skip_lines(";")
        if not self._keyword(word):
            raise Unparsable(f"`{word}` is missing")

    def _skip_lines(self, separators: str = "") -> None:
        while True:
            self.skip_blanks()
            if self.match("\n"):
                self._read_documents()
            elif not separators or self.sees(";[;&]") or not self.match(f"[{separators}]"):
                return

    def _read_documents(self) -> None:
        for word, delimiter, expands in self._documents:
            place = self.place
            end = re.compile(rf"^\t*{re.escape(delimiter)}$\n?|\Z", re.M).search(self.text, self.at)
            assert end
            body, self.at = self.text[self.at : end.start()], end.end()
            try:
                inner = Scanner(body, place.file, place.line or 1, self._depth)
                word += inner.word("", quoted=True) if expands else [Literal(body, place, True)]
            except Unparsable:
                word.append(syntax.Opaque("a here-document", place, True))
        self._documents = []

    def _list(self) -> list[Node]:
        nodes: list[Node] = []
        with self.nested():
            while True:
                self._skip_lines(";&")
                if (start := self.at) == len(self.text) or self.sees(_CLOSERS):
                    return nodes
                try:
                    nodes.append(self._chain())
                except Unparsable as error:
                    self._give_up(start, str(error))

    def _chain(self) -> Node:
        links, joint = [], ""
        while True:
            is_negated, pipeline = bool(self._keyword("!")), [self._command()]
            while self.match(r"\|(?!\|)&?"):
                self._skip_lines()
                pipeline.append(self._command())
            links.append((joint, is_negated, pipeline))
            if not (found := self.match(r"&&|\|\|")):
                return syntax.Chain(links)
            joint = found[0]
            self._skip_lines()

    def _command(self) -> Node:
        self._keyword("time")
        self.skip_blanks()
        place, node = self.place, None
        with self.nested():
            if named := self.match(_FUNCTION):
                self._skip_lines()
                return syntax.Function(named[1] or named[2], self._command())
            if self.match(r"\(\("):
                node = self._arithmetic()
            elif self.match(r"\("):
                node = syntax.Group(self._list(), place, is_subshell=True)
                self.expect(")")
            elif keyword := self._keyword("if", "case", "for", "while", "until", "{", "[["):
                node = self._compound(keyword)
        if node is None:
            return self._simple()
        while self._redirection(Simple(place)):
            pass
        return node

    def _arithmetic(self) -> Node:
        return Arithmetic(self.enclosed("(", "))"), self.place, True)

    def _compound(self, keyword: str) -> Node:
        place = self.place
        if keyword == "{":
            group = syntax.Group(self._list(), place)
            self._require("}")
            return group
        if keyword == "[[":
            return syntax.Test(self._test_words(), place)
        if keyword == "case":
            return self._case()
        if keyword == "for":
            return self._for()
        if keyword != "if":
            return syntax.While(self._list(), self._body(), place, until=keyword == "until")
        arms, following = [], "elif"
        while following in ("elif", "else"):
            condition = self._list() if following == "elif" else []
            if following == "elif":
                self._require("then")
            arms.append((condition, self._list()))
            following = self._keyword("elif", "else") or ""
        self._require("fi")
        return syntax.Branches(arms, place)

    def _body(self) -> list[Node]:
        self._require("do")
        body = self._list()
        self._require("done")
        return body

    def _words(self, across_lines: bool = False) -> list[Word]:
        words: list[Word] = []
        while True:
            self._skip_lines() if across_lines else self.skip_blanks()
            if not (word := self.word()):
                return words
            words.append(word)

    def _for(self) -> Node:
        self.skip_blanks()
        place = self.place
        if self.match(r"\(\("):
            clauses: list[Word] = [[]]
            for part in self.enclosed("(", "))"):
                first, *others = part.text.split(";") if isinstance(part, Literal) else [""]
                clauses[-1].append(Literal(first, place, True) if others else part)
                clauses += [[Literal(text, place, True)] for text in others]
            if len(clauses) != 3:
                raise Unparsable("the loop must have three clauses")
            start, condition, step = (Arithmetic(clause, place, True) for clause in clauses)
            return syntax.Group([start, syntax.While([condition], self._body(), place, step=[step])], place)
        name = bare(self.word()) or ""
        self._skip_lines()
        items: list[Word] = self._words() if self._keyword("in") else [[Parameter("@", place, True)]]
        return syntax.For(name, items, self._body(), place)

    def _case(self) -> Node:
        self.skip_blanks()
        case = syntax.Case(self.word(), [], self.place)
        self._require("in")
        while True:
            self._skip_lines()
            if self._keyword("esac"):
                return case
            self.match(r"\(")
            patterns = self._words()
            while self.match(r"\|"):
                patterns += self._words()
            self.expect(")")
            case.arms.append((patterns, self._list()))
            self.match(";;&?|;&")

    def _test_words(self) -> list[Word]:
        words: list[Word] = []
        while True:
            self._skip_lines()
            if self._keyword("]]"):
                return words
            if words and bare(words[-1]) == "=~":
                words.append(self.word(" \t\n"))
            elif operator := self.match(r"&&|\|\||[()<>]"):
                words.append([Literal(operator[0], self.place, False)])
            else:
                words.append(self.word())
            if not words[-1]:
                raise Unparsable("`]]` is missing")

    def _redirection(self, command: Simple) -> bool:
        self.skip_blanks()
        if self.sees(PLACEHOLDER) or not (found := self.match(_REDIRECTION)):
            return False
        self.skip_blanks()
        target = [] if self.match(r"[<>](?=\()") and self.skip_parentheses() else self.word()
        if found[1] == "<<<":
            command.given = [*target, Literal("\n", self.place, True)]
        elif found[1].startswith("<<"):
            command.given, delimiter = [], "".join(part.text for part in target if isinstance(part, Literal))
            self._documents.append((command.given, delimiter, bare(target) is not None))
        elif found[0] in (">", "1>"):
            command.output = target
        return True

    def _assignment(self) -> Assignment | None:
        place = self.place
        if not (name := self.match(_ASSIGNMENT)):
            return None
        index = self.enclosed("[", "]") if self.match(r"\[") else None
        appends = bool(self.match(r"\+"))
        self.expect("=")
        if not self.match(r"\("):
            return Assignment(name[1], index, appends, self.word(), None, place)
        elements = self._words(across_lines=True)
        self.expect(")")
        return Assignment(name[1], index, appends, [], elements, place)

    def _simple(self) -> Simple:
        command, start = Simple(self.place), self.at
        while True:
            if self._redirection(command):
                continue
            first = command.words[0] if command.words else None
            takes_assignments = first is None or (isinstance(first, list) and bare(first) in DECLARATIONS)
            if takes_assignments and (assignment := self._assignment()):
                (command.words if command.words else command.assignments).append(assignment)
            elif self.match(r"[<>](?=\()"):
                command.words.append([syntax.Opaque(self.skip_parentheses(), self.place, True)])
            elif word := self.word():
                command.words.append(word)
            elif self.at == start or self.sees(r"\("):
                raise Unparsable(f"`{self.text[self.at : self.at + 1]}` is unexpected")
            else:
                return command
