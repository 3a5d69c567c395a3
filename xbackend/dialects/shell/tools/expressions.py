"""Parses the arithmetic of `bc` and `awk` with Python's own parser. The tree is only inspected, and never compiled."""

import ast
import re
import warnings

from xbackend.dialects.shell.values import CannotEvaluate

#: The operator of bc and awk for each of Python's operator nodes.
OPERATOR_SYMBOLS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Mod: "%", ast.Pow: "^"}
#: Matches `++`, `--`, `**` and `#`, to which bc and awk do not reliably give Python's meaning.
_INCOMPATIBLE_SYNTAX = re.compile(r"\+\+|--|\*\*|#")
_MAX_EXPRESSION_LENGTH = 300


def parse_expression(source: str) -> ast.expr:
    """Parse `source`, in which `^` is the power operator.

    Raises CannotEvaluate if Python cannot parse it the same way.
    """
    if len(source) > _MAX_EXPRESSION_LENGTH or _INCOMPATIBLE_SYNTAX.search(source):
        raise CannotEvaluate
    try:
        with warnings.catch_warnings():
            # A warning, such as one about an invalid escape, becomes a SyntaxError instead of being printed.
            warnings.simplefilter("error")
            return ast.parse(source.strip().replace("^", "**"), mode="eval").body
    except (SyntaxError, ValueError, MemoryError):
        raise CannotEvaluate from None
