"""The layer of the bash parser that reads the condition between `[[` and `]]`.

For example, `-f a && $B == c` becomes `Logic` nodes over two `Comparison`s. The base classes provide the cursor:
`take(regex)` consumes a match or returns None, `expect(text)` raises Unparsable if the text is missing, and
`read_word()` reads one word as a list of parts.
"""

import re

from xbackend.dialects.shell import syntax
from xbackend.dialects.shell.scanner import Unparsable
from xbackend.dialects.shell.simple_parser import SimpleCommandParser
from xbackend.dialects.shell.syntax import (
    Literal,
    Word,
    get_unquoted_text,
)

#: Matches an operator that takes two operands.
_BINARY_TEST = re.compile(r"(?:==?|!=|=~|-(?:eq|ne|lt|le|gt|ge|nt|ot|ef))(?=\s)|[<>]")


class ConditionParser(SimpleCommandParser):
    """The part of the parser that reads the inside of `[[`, which has a grammar of its own."""

    def _parse_logic(self, operator: str) -> syntax.Comparison | syntax.Logic:
        """Parse tests in `[[` that are joined by `operator`. `&&` binds more tightly than `||`."""
        operands = []
        while True:
            operands.append(self._parse_logic("&&") if operator == "||" else self._parse_comparison())
            self._skip_lines()
            if not self.take(re.escape(operator)):
                return syntax.Logic(operator, operands)

    def _parse_comparison(self) -> syntax.Comparison | syntax.Logic:
        """Parse a negation, a condition in parentheses, or one test with its operands."""
        self._skip_lines()
        with self.nested():
            if self._take_keyword("!"):
                return syntax.Logic("!", [self._parse_comparison()])
            if self.take(r"\("):
                inner = self._parse_logic("||")
                self.expect(")")
                return inner

        unary = self.take(r"-[a-zA-Z](?=[ \t])")
        if unary:
            return syntax.Comparison(unary[0], [self._parse_test_operand()])
        left = self._parse_test_operand()
        self.skip_blanks()
        binary = self.take(_BINARY_TEST)
        if not binary:
            return syntax.Comparison("-n", [left])
        right = self._parse_regular_expression() if binary[0] == "=~" else self._parse_test_operand()
        return syntax.Comparison(binary[0], [left, right])

    def _parse_test_operand(self) -> Word:
        self.skip_blanks()
        word = self.read_word()
        if not word or get_unquoted_text(word) == "]]":
            raise Unparsable("an operand is missing in `[[`")
        return word

    def _parse_regular_expression(self) -> Word:
        """Parse the right side of `=~`, which may contain `|`, and anything between parentheses."""
        self.skip_blanks()
        parts = self.read_word(" \t\n()&;")
        while self.take(r"\("):
            location = self.location
            inside = self.read_enclosed("(", ")", quoted=False)
            parts += [Literal("(", location, quoted=False), *inside, Literal(")", location, quoted=False)]
            parts += self.read_word(" \t\n()&;")
        return parts
