"""`Parser`, which turns bash source into the tree of `syntax`. This top layer parses lists and compound commands.

A line that cannot be parsed becomes an `Unparsed` node and a warning in `findings`, and parsing continues after it.

The base classes parse words, simple commands and `[[`, and provide the cursor, `position`. `take(regex)` consumes a
match or returns None, `is_next(regex)` only looks ahead, and `expect(text)` raises Unparsable if the text is missing.
`_take_keyword` and `_expect_keyword` do the same for whole words, and `_skip_lines` skips blanks and newlines.
"""

import re

from xbackend.dialects.shell import syntax
from xbackend.dialects.shell.condition_parser import ConditionParser
from xbackend.dialects.shell.limits import MAX_UNPARSED_LINES, Budget, make_limit_error
from xbackend.dialects.shell.scanner import Unparsable
from xbackend.dialects.shell.simple_parser import KEYWORD_END
from xbackend.dialects.shell.syntax import (
    Arithmetic,
    Literal,
    Node,
    Parameter,
    Redirection,
    Word,
    get_unquoted_text,
)
from xbackend.job.findings import Finding, SourceLocation

#: Matches a token that ends a list of commands, such as `fi`, `done` or `)`.
_CLOSERS = re.compile(rf"(?:then|else|elif|fi|do|done|esac|\}}){KEYWORD_END}|\)|;;|;&")
#: Matches in a line that seems to open a block or a here-document.
_OPENS_BLOCK = re.compile(
    r"(?:^|[;&|])\s*(?:if|for|while|until|case|select|coproc|function)\s"  # A keyword that starts a command.
    r"|[{(]\s*\{|\{\s*$"  # An opening brace, after another bracket or at the end of the line.
    r"|<<"
)
#: Matches `function name` or `name()`. The name is the first group or the second.
_FUNCTION = re.compile(r"function[ \t]+([\w:./+-]+)(?:[ \t]*\([ \t]*\))?|([\w:./+-]+)[ \t]*\([ \t]*\)")


class Parser(ConditionParser):
    """Parses a script into its syntax tree, by recursive descent."""

    def __init__(self, text: str, start: SourceLocation, budget: Budget, depth: int = 0) -> None:
        super().__init__(text, start, budget, depth)
        self._unparsed_lines = 0

    def parse_lines(self) -> list[list[Node]]:
        """Return the script's commands by line, since after some errors bash drops the rest of a line."""
        lines = []
        while self.position < len(self.text):
            self._skip_lines(";")
            if self.is_next(_CLOSERS):
                lines.append([self._skip_unparsable_line(self.position, "it closes a block that was never opened")])
            else:
                lines.append(self._parse_list(one_line=True))
        return lines

    def parse_parenthesized_commands(self) -> list[Node]:
        """Parse the inside of `$(...)`. Here-documents that were opened outside it stay pending until it ends."""
        outer_documents = self._documents
        self._documents = []
        self._open_substitutions += 1
        try:
            body = self._parse_list()
            self.expect(")")
        finally:
            self._open_substitutions -= 1
            self._documents = outer_documents + self._documents
        return body

    def parse_backquoted_commands(self, code: str, location: SourceLocation) -> list[Node]:
        """Parse the code of a backquoted command, as if it were the inside of `$(...)`."""
        inner = Parser(code + "\n)", location, self.budget, self.depth)
        return inner.parse_parenthesized_commands()

    def _skip_unparsable_line(self, start: int, cause: str) -> Node:
        """Report the line that begins at `start` as unparsable, and move past it."""
        self.position = start
        location = self.location
        self._unparsed_lines += 1
        if self._unparsed_lines > MAX_UNPARSED_LINES:
            raise make_limit_error(location, f"more than {MAX_UNPARSED_LINES} lines are not bash")
        self.findings.append(Finding("warning", f"this line cannot be parsed, and is left out: {cause}", location))
        self.take("[^\n]*\n?")
        line = self.text[start : self.position]
        return syntax.Unparsed(line, location, opens_block=bool(_OPENS_BLOCK.search(line[:1000])))

    def _parse_list(self, *, one_line: bool = False) -> list[Node]:
        """Parse commands up to a word that closes a block, or with `one_line` up to the line's end."""
        nodes: list[Node] = []
        with self.nested():
            while True:
                self.skip_blanks()
                if one_line and self.is_next("\n"):
                    return nodes
                self._skip_lines(";")
                start = self.position
                if start == len(self.text) or self.is_next(_CLOSERS):
                    return nodes
                try:
                    nodes.append(self._parse_chain())
                except Unparsable as error:
                    if self._open_substitutions:
                        raise
                    nodes.append(self._skip_unparsable_line(start, str(error)))
                self.take(";(?![;&])")

    def _parse_chain(self) -> Node:
        """Parse pipelines between `&&` and `||`, and a final `&`."""
        chain = syntax.Chain([], self.location)
        operator = ""
        while True:
            chain.pipelines.append(self._parse_pipeline(operator))
            found = self.take(r"&&|\|\|")
            if not found:
                chain.in_background = bool(self.take("&"))
                return chain
            operator = found[0]
            self._skip_lines()

    def _parse_pipeline(self, operator: str) -> syntax.Pipeline:
        """Parse commands between `|`, after any `!` or `time`. `operator` is the operator before them."""
        pipeline = syntax.Pipeline([], is_negated=False, operator=operator, location=self.location)
        self.budget.spend(1, pipeline.location)
        while True:
            if self._take_keyword("!"):
                pipeline.is_negated = not pipeline.is_negated
            elif self._take_keyword("time"):
                pipeline.is_timed = True
                self._take_keyword("-p")
            else:
                break

        while True:
            command = self._parse_command()
            pipe = self.take(r"\|(?!\|)&?")
            if pipe and pipe[0] == "|&":
                stderr_to_stdout = Redirection("2", ">&", [Literal("1", self.location, quoted=False)], self.location)
                command = syntax.Redirected(command, [stderr_to_stdout], self.location)
            pipeline.commands.append(command)
            if not pipe:
                return pipeline
            self._skip_lines()

    def _parse_command(self) -> Node:
        """Parse a function's definition, a compound command with its redirections, or a simple command."""
        self.skip_blanks()
        location = self.location
        with self.nested():
            named = self.take(_FUNCTION)
            if named:
                self._skip_lines()
                return syntax.Function(named[1] or named[2], self._parse_command(), location)
            node = self._parse_compound(location)

        if node is None:
            return self._parse_simple()
        redirections = self._parse_redirections()
        return syntax.Redirected(node, redirections, location) if redirections else node

    def _parse_compound(self, location: SourceLocation) -> Node | None:
        """Parse a compound command, or return None if none begins here."""
        expression = self.read_arithmetic()
        if expression is not None:
            return Arithmetic(expression, location, quoted=True)
        if self.take(r"\("):
            subshell = syntax.Group(self._parse_list(), location, is_subshell=True)
            self.expect(")")
            return subshell

        keyword = self._take_keyword("if", "case", "for", "while", "until", "{", "[[", "select", "coproc")
        match keyword:
            case "{":
                group = syntax.Group(self._parse_list(), location)
                self._expect_keyword("}")
                return group
            case "[[":
                test = syntax.Test(self._parse_logic("||"), location)
                self._expect_keyword("]]")
                return test
            case "if":
                return self._parse_if()
            case "case":
                return self._parse_case()
            case "for":
                return self._parse_for()
            case "while" | "until":
                return syntax.While(self._parse_list(), self._parse_loop_body(), location, until=keyword == "until")
            case "select":
                return self._parse_select()
            case "coproc":
                raise Unparsable("coproc is not supported")
        return None

    def _parse_if(self) -> Node:
        """Parse what follows `if`. Each `elif` becomes an `If` in the `otherwise` of the one before."""
        first = syntax.If(condition=[], body=[], otherwise=[], location=self.location)
        arm = first
        while True:
            arm.condition = self._parse_list()
            self._expect_keyword("then")
            arm.body = self._parse_list()
            if not self._take_keyword("elif"):
                break
            following = syntax.If(condition=[], body=[], otherwise=[], location=self.location)
            arm.otherwise = [following]
            arm = following

        if self._take_keyword("else"):
            arm.otherwise = self._parse_list()
        self._expect_keyword("fi")
        return first

    def _parse_loop_body(self) -> list[Node]:
        """Parse `do ... done`, or the braces that bash also allows."""
        self._skip_lines(";")
        closing = "}"
        if not self._take_keyword("{"):
            self._expect_keyword("do")
            closing = "done"
        body = self._parse_list()
        self._expect_keyword(closing)
        return body

    def _parse_words(self) -> list[Word]:
        """Parse words up to the next operator or newline."""
        words: list[Word] = []
        while True:
            self.skip_blanks()
            word = self.read_word()
            if not word:
                return words
            words.append(word)

    def _parse_for(self) -> Node:
        """Parse what follows `for`. The form in the style of C becomes a `While`."""
        self.skip_blanks()
        location = self.location
        header = self.read_arithmetic()
        if header is None:
            return self._parse_for_each()

        clauses = _split_at_semicolons(header, location)
        if len(clauses) != 3:
            raise Unparsable("the loop must have three clauses")
        start, condition, step = (Arithmetic(clause, location, quoted=True) for clause in clauses)
        is_endless = all(isinstance(part, Literal) and not part.text.strip() for part in condition.expression)
        body = self._parse_loop_body()
        return syntax.While([] if is_endless else [condition], body, location, start=start, step=step)

    def _parse_for_each(self) -> syntax.For:
        """Parse `name in words` and the body. Without `in`, the words are the positional parameters."""
        self.skip_blanks()
        location = self.location
        name = get_unquoted_text(self.read_word()) or ""
        if not name.isidentifier():
            raise Unparsable("the loop's variable has no name")
        self._skip_lines()
        items: list[Word] = [[Parameter("@", location, quoted=True)]]
        if self._take_keyword("in"):
            items = self._parse_words()
        return syntax.For(name, items, self._parse_loop_body(), location)

    def _parse_select(self) -> Node:
        """Parse `select` as a loop over the user's answers, which are unknown."""
        loop = self._parse_for_each()
        answers: Word = [syntax.Opaque("select", loop.location, quoted=False)]
        loop.items = [answers]
        return syntax.Group([syntax.For("REPLY", [answers], [loop], loop.location)], loop.location)

    def _parse_case(self) -> Node:
        """Parse what follows `case`, up to `esac`."""
        self.skip_blanks()
        case = syntax.Case(self.read_word(), [], self.location)
        self._expect_keyword("in")
        while True:
            self._skip_lines()
            if self._take_keyword("esac"):
                return case
            self.take(r"\(")
            patterns = self._parse_words()
            while self.take(r"\|"):
                patterns += self._parse_words()
            self.expect(")")
            body = self._parse_list()
            terminator = self.take(";;&?|;&")
            case.arms.append(syntax.CaseArm(patterns, body, terminator[0] if terminator else ";;"))


def _split_at_semicolons(header: Word, location: SourceLocation) -> list[Word]:
    """Split the header of a C-style `for`, such as `i=0; i<$N; i++`, into its clauses."""
    clauses: list[Word] = [[]]
    for part in header:
        if not isinstance(part, Literal):
            clauses[-1].append(part)
            continue
        for index, text in enumerate(part.text.split(";")):
            if index:
                clauses.append([])
            clauses[-1].append(Literal(text, location, quoted=True))
    return clauses
