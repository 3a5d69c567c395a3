"""POSIX regular expressions for `=~`, grep, sed and expr, translated to the syntax of the `regex` library.

That library has POSIX's leftmost-longest matching. Any syntax whose meaning could differ raises CannotEvaluate.
"""

import math
import re
import time
from collections.abc import Callable
from dataclasses import dataclass

from xbackend.dialects.shell.limits import MAX_PATTERN_LENGTH
from xbackend.dialects.shell.patterns import POSIX_CLASSES
from xbackend.dialects.shell.values import CannotEvaluate, require_ascii

#: Matches one token: a bracket expression, an escaped character, or a single character.
_TOKEN = re.compile(r"\[\^?+\]?+(?:\[:\w+:\]|[^\]])*+\]|\\.|.", re.S)
_OPERATORS_IF_EXTENDED = "(){}|+?"
#: Matches syntax that POSIX and the library read differently.
_AMBIGUOUS_SYNTAX = re.compile(
    r"[*+?}][*+?{]"  # A lazy or stacked repeat, such as `a*?`.
    r"|(?:^|[(|^])[*+?{]"  # A repeat of nothing, such as `*a` or `(?`.
    r"|\{(?!\d{1,3}(?:,\d{0,3})?\})"  # A brace that starts none of `{n}`, `{n,}` and `{n,m}`.
)
#: Back-references, word boundaries and other escapes of a letter, except the classes that both sides have.
_UNMODELLED_ESCAPE = re.compile(r"\\(?![wWsS])[a-zA-Z0-9<>`']")
#: The largest product of the `{n,m}` counts in one expression.
_MAX_REPEATS = 10_000
#: The time limit for one search.
_MAX_SECONDS = 1
#: Converts search time to the steps in which the reader's work limit is counted.
_STEPS_PER_SECOND = 50_000


@dataclass(frozen=True)
class Match:
    """Where a regular expression matched, and the text of its groups."""

    start: int
    end: int
    #: The whole match, then each group.
    groups: list[str]


def escape(text: str) -> str:
    """Return an extended regular expression that matches only `text` itself."""
    return re.sub(r"([\\.\[\](){}*+?|^$])", r"\\\1", text)


class Regex:
    """A compiled basic or extended POSIX expression. Raises CannotEvaluate for the forms that are not modelled."""

    def __init__(self, source: str, spend: Callable[[float], None], *, extended: bool, ignores_case: bool) -> None:
        """Compile `source`. `spend` is called with the cost of compiling and searching, in the reader's steps."""
        import regex  # type: ignore[import-untyped]

        if len(source) > MAX_PATTERN_LENGTH:
            raise CannotEvaluate
        spend(5 + len(source))
        self._spend = spend
        flags = regex.POSIX | regex.DOTALL | regex.ASCII
        if ignores_case:
            flags |= regex.IGNORECASE
        try:
            self._compiled = regex.compile(_translate(require_ascii(source), extended=extended), flags)
        except regex.error:
            raise CannotEvaluate from None

    def search(self, text: str, start: int = 0) -> Match | None:
        """Return the leftmost longest match from `start` on. Raises CannotEvaluate if finding it takes too long."""
        started = time.process_time()
        try:
            found = self._compiled.search(require_ascii(text), start, timeout=_MAX_SECONDS)
        except TimeoutError:
            raise CannotEvaluate from None
        finally:
            # Only an expression that backtracks takes a time worth counting.
            self._spend(0.2 + (time.process_time() - started) * _STEPS_PER_SECOND)
        if found is None:
            return None
        return Match(found.start(), found.end(), [found[0], *found.groups("")])


def _translate(source: str, *, extended: bool) -> str:
    """Rewrite a POSIX expression for the `regex` library. Raises CannotEvaluate where the two may differ."""
    tokens = _TOKEN.findall(source)
    translated = ""
    # The expression with each bracket and escape replaced by `x`, so that its operators can be checked.
    outline = ""
    for index, token in enumerate(tokens):
        if not extended and token[-1] in _OPERATORS_IF_EXTENDED and len(token) <= 2:
            # In a basic expression these are operators only after a backslash, so the backslash is toggled.
            token = token[1:] if len(token) == 2 else f"\\{token}"
        is_inner_anchor = (token == "^" and index > 0) or (token == "$" and index < len(tokens) - 1)
        if token in ("[", "\\") or (is_inner_anchor and not extended):
            raise CannotEvaluate
        outline += token if len(token) == 1 else "x"
        if token.startswith("["):
            translated += _translate_bracket(token)
        elif _UNMODELLED_ESCAPE.fullmatch(token):
            raise CannotEvaluate
        else:
            translated += r"\Z" if token == "$" else token

    counts = [max(int(count), 1) for count in re.findall(r"[{,](\d{1,3})(?=[,}])", outline)]
    if _AMBIGUOUS_SYNTAX.search(outline) or math.prod(counts) > _MAX_REPEATS:
        raise CannotEvaluate
    return translated


def _translate_bracket(token: str) -> str:
    """Rewrite a set such as `[[:digit:]a-f]`, with its classes spelt out."""
    negation = "^" if token.startswith("[^") else ""
    body = token[1 + len(negation) : -1]
    if "\\" in body or re.search(r"\[[.=]|^:.*:$", body):
        raise CannotEvaluate

    members = ""
    for name, first, last in re.findall(r"\[:(\w+):\]|(.)(?:-(.))?", body, re.S):
        if name and name not in POSIX_CLASSES:
            raise CannotEvaluate
        if name:
            members += re.escape(POSIX_CLASSES[name])
        elif last:
            members += f"{re.escape(first)}-{re.escape(last)}"
        else:
            members += re.escape(first)
    return f"[{negation}{members}]"
