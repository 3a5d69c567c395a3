"""From words to commands. A line that cannot be parsed is reported, and the rest is still read."""

import re
from dataclasses import dataclass

from xbackend.dialects.shell import syntax
from xbackend.dialects.shell.limits import MAX_UNPARSED_LINES, Budget, limit_error
from xbackend.dialects.shell.scanner import PLACEHOLDER, Scanner, Unparsable
from xbackend.dialects.shell.syntax import (
    Arithmetic,
    Assignment,
    Literal,
    Node,
    Parameter,
    Redirection,
    Word,
    unquoted_text,
)
from xbackend.job.findings import Finding, Place

DECLARATIONS = ("export", "local", "declare", "typeset", "readonly")
_END = r"(?=[\s;&|()<>]|\Z)"
_CLOSERS = re.compile(rf"(?:then|else|elif|fi|do|done|esac|\}}){_END}|\)|;;|;&")
_OPENS_BLOCK = re.compile(r"(?:^|[;&|])\s*(?:if|for|while|until|case|select|coproc|function)\s|[{(]\s*\{|\{\s*$|<<")
_SUBSCRIPT = r"\[(?:[^\[\]\n]|\[[^\[\]\n]*\])*\]"
_ASSIGNMENT = re.compile(rf"([A-Za-z_]\w*)(?=(?:{_SUBSCRIPT})?\+?=)", re.ASCII)
_REDIRECTION = re.compile(r"(\d{1,4}(?!&)|\{[A-Za-z_]\w*\}|)(<<<|<<-?|&>>?|>>|>&|<&|>\||<>|[<>](?!\())")
_FUNCTION = re.compile(r"function[ \t]+([\w:./+-]+)(?:[ \t]*\([ \t]*\))?|([\w:./+-]+)[ \t]*\([ \t]*\)")
_BINARY_TEST = re.compile(r"(?:==?|!=|=~|-(?:eq|ne|lt|le|gt|ge|nt|ot|ef))(?=\s)|[<>]")


@dataclass
class _Document:
    """A here-document whose body begins after the current line."""

    body: Word
    delimiter: str
    expands: bool
    strips_tabs: bool


class Parser(Scanner):
    def __init__(self, text: str, start: Place, budget: Budget, depth: int = 0) -> None:
        super().__init__(text, start, budget, depth)
        budget.spend(len(text) / 50, start)
        self._documents: list[_Document] = []
        self._unparsed_lines = 0
        self._open_substitutions = 0

    def lines(self) -> list[list[Node]]:
        """The script's commands by line. After some errors, bash drops the rest of a line."""
        lines = []
        while self.at < len(self.text):
            self._skip_lines(";")
            if self.sees(_CLOSERS):
                lines.append([self._give_up(self.at, "this closes nothing")])
            else:
                lines.append(self._list(one_line=True))
        return lines

    def commands_in_parentheses(self) -> list[Node]:
        outer_documents = self._documents
        self._documents = []
        self._open_substitutions += 1
        try:
            body = self._list()
            self.expect(")")
        finally:
            self._open_substitutions -= 1
            self._documents = outer_documents + self._documents
        return body

    def commands_in(self, code: str, place: Place) -> list[Node]:
        inner = Parser(code + "\n)", place, self.budget, self.depth)
        return inner.commands_in_parentheses()

    def _give_up(self, start: int, cause: str) -> Node:
        self.at = start
        place = self.place
        self._unparsed_lines += 1
        if self._unparsed_lines > MAX_UNPARSED_LINES:
            raise limit_error(place, f"more than {MAX_UNPARSED_LINES} lines are not bash")
        self.findings.append(Finding("warning", f"this line cannot be parsed, and is left out: {cause}", place))
        self.take("[^\n]*\n?")
        line = self.text[start : self.at]
        return syntax.Unparsed(line, place, opens_block=bool(_OPENS_BLOCK.search(line[:1000])))

    def _keyword(self, *words: str) -> str | None:
        self.skip_blanks()
        found = self.take(f"({'|'.join(map(re.escape, words))}){_END}")
        return found[0] if found else None

    def _require(self, word: str) -> None:
        self._skip_lines(";")
        if not self._keyword(word):
            raise Unparsable(f"`{word}` is missing")

    def _skip_lines(self, separator: str = "") -> None:
        while True:
            self.skip_blanks()
            if self.take("\n+" if not self._documents else "\n"):
                self._read_documents()
            elif not separator or self.sees(";[;&]") or not self.take(separator):
                return

    def _read_documents(self) -> None:
        documents = self._documents
        self._documents = []
        for document in documents:
            place = self.place
            indent = r"\t*" if document.strips_tabs else ""
            closing = r"(?:$\n?|(?=\)))" if self._open_substitutions else r"$\n?"
            end = re.compile(rf"^{indent}{re.escape(document.delimiter)}{closing}|\Z", re.M).search(self.text, self.at)
            assert end
            if not end[0] and self.at < len(self.text):
                message = f"no line is exactly `{document.delimiter}`, so this here-document takes the rest of the file"
                self.findings.append(Finding("warning", message, place, "remove the spaces around that word"))
            body = self.text[self.at : end.start()]
            self.at = end.end()
            if document.strips_tabs:
                body = re.sub(r"(?m)^\t+", "", body)
            if not document.expands:
                document.body.append(Literal(body, place, quoted=True))
                continue
            try:
                document.body += Parser(body, place, self.budget, self.depth).word("", quoted=True)
            except Unparsable:
                document.body.append(syntax.Opaque("a here-document", place, quoted=True))

    def _list(self, *, one_line: bool = False) -> list[Node]:
        nodes: list[Node] = []
        with self.nested():
            while True:
                self.skip_blanks()
                if one_line and self.sees("\n"):
                    return nodes
                self._skip_lines(";")
                start = self.at
                if start == len(self.text) or self.sees(_CLOSERS):
                    return nodes
                try:
                    nodes.append(self._chain())
                except Unparsable as error:
                    if self._open_substitutions:
                        raise
                    nodes.append(self._give_up(start, str(error)))
                self.take(";(?![;&])")

    def _chain(self) -> Node:
        chain = syntax.Chain([], self.place)
        joint = ""
        while True:
            chain.pipelines.append(self._pipeline(joint))
            found = self.take(r"&&|\|\|")
            if not found:
                chain.in_background = bool(self.take("&"))
                return chain
            joint = found[0]
            self._skip_lines()

    def _pipeline(self, joint: str) -> syntax.Pipeline:
        pipeline = syntax.Pipeline([], is_negated=False, joint=joint, place=self.place)
        self.budget.spend(1, pipeline.place)
        while True:
            if self._keyword("!"):
                pipeline.is_negated = not pipeline.is_negated
            elif self._keyword("time"):
                pipeline.is_timed = True
                self._keyword("-p")
            else:
                break
        while True:
            command = self._command()
            pipe = self.take(r"\|(?!\|)&?")
            if pipe and pipe[0] == "|&":
                both = Redirection("2", ">&", [Literal("1", self.place, quoted=False)], self.place)
                command = syntax.Redirected(command, [both], self.place)
            pipeline.commands.append(command)
            if not pipe:
                return pipeline
            self._skip_lines()

    def _command(self) -> Node:
        self.skip_blanks()
        place = self.place
        with self.nested():
            named = self.take(_FUNCTION)
            if named:
                self._skip_lines()
                return syntax.Function(named[1] or named[2], self._command(), place)
            node = self._compound(place)
        if node is None:
            return self._simple()
        redirections: list[Redirection] = []
        while self._redirection(redirections):
            pass
        return syntax.Redirected(node, redirections, place) if redirections else node

    def _compound(self, place: Place) -> Node | None:
        expression = self.arithmetic()
        if expression is not None:
            return Arithmetic(expression, place, quoted=True)
        if self.take(r"\("):
            subshell = syntax.Group(self._list(), place, is_subshell=True)
            self.expect(")")
            return subshell
        keyword = self._keyword("if", "case", "for", "while", "until", "{", "[[", "select", "coproc")
        match keyword:
            case "{":
                group = syntax.Group(self._list(), place)
                self._require("}")
                return group
            case "[[":
                test = syntax.Test(self._logic("||"), place)
                self._require("]]")
                return test
            case "if":
                return self._if()
            case "case":
                return self._case()
            case "for":
                return self._for()
            case "while" | "until":
                return syntax.While(self._list(), self._body(), place, until=keyword == "until")
            case "select":
                return self._select()
            case "coproc":
                raise Unparsable("coproc is not understood")
        return None

    def _if(self) -> Node:
        first = syntax.If([], [], [], self.place)
        arm = first
        while True:
            arm.condition = self._list()
            self._require("then")
            arm.body = self._list()
            if not self._keyword("elif"):
                break
            following = syntax.If([], [], [], self.place)
            arm.otherwise = [following]
            arm = following
        if self._keyword("else"):
            arm.otherwise = self._list()
        self._require("fi")
        return first

    def _body(self) -> list[Node]:
        self._skip_lines(";")
        closing = "}"
        if not self._keyword("{"):
            self._require("do")
            closing = "done"
        body = self._list()
        self._require(closing)
        return body

    def _words(self) -> list[Word]:
        words: list[Word] = []
        while True:
            self.skip_blanks()
            word = self.word()
            if not word:
                return words
            words.append(word)

    def _for(self) -> Node:
        self.skip_blanks()
        place = self.place
        header = self.arithmetic()
        if header is None:
            return self._for_each()
        clauses: list[Word] = [[]]
        for part in header:
            if not isinstance(part, Literal):
                clauses[-1].append(part)
                continue
            for index, text in enumerate(part.text.split(";")):
                if index:
                    clauses.append([])
                clauses[-1].append(Literal(text, place, quoted=True))
        if len(clauses) != 3:
            raise Unparsable("the loop must have three clauses")
        start, condition, step = (Arithmetic(clause, place, quoted=True) for clause in clauses)
        is_endless = all(isinstance(part, Literal) and not part.text.strip() for part in condition.expression)
        return syntax.While([] if is_endless else [condition], self._body(), place, start=start, step=step)

    def _for_each(self) -> syntax.For:
        self.skip_blanks()
        place = self.place
        name = unquoted_text(self.word()) or ""
        if not name.isidentifier():
            raise Unparsable("the loop's variable has no name")
        self._skip_lines()
        items: list[Word] = [[Parameter("@", place, quoted=True)]]
        if self._keyword("in"):
            items = self._words()
        return syntax.For(name, items, self._body(), place)

    def _select(self) -> Node:
        """As a loop over the user's answers, which are unknown."""
        loop = self._for_each()
        answers: Word = [syntax.Opaque("select", loop.place, quoted=False)]
        loop.items = [answers]
        return syntax.Group([syntax.For("REPLY", [answers], [loop], loop.place)], loop.place)

    def _case(self) -> Node:
        self.skip_blanks()
        case = syntax.Case(self.word(), [], self.place)
        self._require("in")
        while True:
            self._skip_lines()
            if self._keyword("esac"):
                return case
            self.take(r"\(")
            patterns = self._words()
            while self.take(r"\|"):
                patterns += self._words()
            self.expect(")")
            body = self._list()
            ending = self.take(";;&?|;&")
            case.arms.append(syntax.CaseArm(patterns, body, ending[0] if ending else ";;"))

    def _logic(self, operator: str) -> syntax.Comparison | syntax.Logic:
        """Tests in `[[` that are joined by `operator`. `&&` binds more tightly than `||`."""
        operands = []
        while True:
            operands.append(self._logic("&&") if operator == "||" else self._comparison())
            self._skip_lines()
            if not self.take(re.escape(operator)):
                return syntax.Logic(operator, operands)

    def _comparison(self) -> syntax.Comparison | syntax.Logic:
        self._skip_lines()
        with self.nested():
            if self._keyword("!"):
                return syntax.Logic("!", [self._comparison()])
            if self.take(r"\("):
                inner = self._logic("||")
                self.expect(")")
                return inner
        unary = self.take(r"-[a-zA-Z](?=[ \t])")
        if unary:
            return syntax.Comparison(unary[0], [self._test_operand()])
        left = self._test_operand()
        self.skip_blanks()
        binary = self.take(_BINARY_TEST)
        if not binary:
            return syntax.Comparison("-n", [left])
        right = self._regular_expression() if binary[0] == "=~" else self._test_operand()
        return syntax.Comparison(binary[0], [left, right])

    def _test_operand(self) -> Word:
        self.skip_blanks()
        word = self.word()
        if not word or unquoted_text(word) == "]]":
            raise Unparsable("a test lacks its operand")
        return word

    def _regular_expression(self) -> Word:
        """It may hold `|`, and anything between parentheses."""
        self.skip_blanks()
        parts = self.word(" \t\n()&;")
        while self.take(r"\("):
            place = self.place
            inside = self.enclosed("(", ")", quoted=False)
            parts += [Literal("(", place, quoted=False), *inside, Literal(")", place, quoted=False)]
            parts += self.word(" \t\n()&;")
        return parts

    def _redirection(self, redirections: list[Redirection]) -> bool:
        self.skip_blanks()
        place = self.place
        found = None if self.sees(PLACEHOLDER) else self.take(_REDIRECTION)
        if not found:
            return False
        self.skip_blanks()
        target = self.word()
        if found[2] in ("<<", "<<-"):
            delimiter = "".join(part.text for part in target if isinstance(part, Literal))
            document = _Document(
                [], delimiter, expands=unquoted_text(target) is not None, strips_tabs=found[2] == "<<-"
            )
            self._documents.append(document)
            target = document.body
        redirections.append(Redirection(found[1], found[2], target, place))
        return True

    def _assignment(self) -> Assignment | None:
        place = self.place
        name = self.take(_ASSIGNMENT)
        if not name:
            return None
        index = self.enclosed("[", "]", quoted=False) if self.take(r"\[") else None
        appends = bool(self.take(r"\+"))
        self.expect("=")
        if self.take(r"\("):
            return Assignment(name[1], index, appends, [], self._elements(), place)
        return Assignment(name[1], index, appends, self.word(), None, place)

    def _elements(self) -> list[syntax.Element]:
        elements = []
        while True:
            self._skip_lines()
            if self.sees(rf"{_SUBSCRIPT}\+?="):
                self.expect("[")
                key = self.enclosed("[", "]", quoted=False)
                appends = bool(self.take(r"\+"))
                self.expect("=")
                elements.append(syntax.Element(self.word(), key, appends))
                continue
            word = self.word()
            if not word:
                self.expect(")")
                return elements
            elements.append(syntax.Element(word))

    def _simple(self) -> syntax.Simple:
        command = syntax.Simple(self.place)
        start = self.at
        is_declaration = False
        while True:
            if self._redirection(command.redirections):
                continue
            assignment = self._assignment() if is_declaration or not command.words else None
            if assignment and is_declaration:
                command.words.append(assignment)
                continue
            if assignment:
                command.assignments.append(assignment)
                continue
            word = self.word()
            if word:
                if not command.words:
                    is_declaration = unquoted_text(word) in DECLARATIONS
                command.words.append(word)
            elif self.at == start or self.sees(r"\("):
                raise Unparsable(f"`{self.text[self.at : self.at + 1]}` is unexpected")
            else:
                return command
