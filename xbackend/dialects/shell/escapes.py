"""Decodes backslash escapes such as `\\n`. `$'...'`, `printf` and `echo -e` each accept a slightly different set."""

import re

from xbackend.dialects.shell.values import CannotEvaluate

_LETTERS = {"a": "\a", "b": "\b", "e": "\x1b", "E": "\x1b", "f": "\f", "n": "\n", "r": "\r", "t": "\t", "v": "\v"}
#: The escapes that all three sets share. The sets differ in how octal numbers and quotes are written.
_COMMON_ESCAPES = r"x[0-9a-fA-F]{1,2}|[abeEfnrtv\\cuU]"
#: Matches an escape in `$'...'` or in the format of `printf`.
IN_FORMAT = re.compile(rf"\\([0-7]{{1,3}}|['\"?]|{_COMMON_ESCAPES})")
#: Matches an escape for `echo -e`, where an octal number must start with 0.
IN_ECHO = re.compile(rf"\\(0[0-7]{{0,3}}|{_COMMON_ESCAPES})")
#: Matches an escape in an argument for the `%b` conversion of `printf`.
IN_ARGUMENT = re.compile(rf"\\(0[0-7]{{0,3}}|[0-7]{{1,3}}|{_COMMON_ESCAPES})")


def unescape(text: str, escapes: re.Pattern[str]) -> str:
    """Replace the `escapes` in a text.

    Raises CannotEvaluate for `\\c`, and for any whose result depends on the locale.
    """
    return escapes.sub(_decode_escape, text)


def _decode_escape(escape: re.Match[str]) -> str:
    """Return the character that one escape stands for."""
    body = escape[1]
    if body in "cuU":
        raise CannotEvaluate
    if body[0] == "x":
        code = int(body[1:], 16)
    elif body.isdigit():
        code = int(body, 8)
    else:
        return _LETTERS.get(body, body)

    if code > 127:
        raise CannotEvaluate
    return chr(code)
