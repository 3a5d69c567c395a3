"""The operators of `${...}` that edit a string: `#` and `%` remove, `/` replaces, and `^`, `,` and `~` change case."""

import re
import string

from xbackend.dialects.shell import patterns
from xbackend.dialects.shell.limits import check_length
from xbackend.dialects.shell.shell import Shell
from xbackend.dialects.shell.values import CannotEvaluate, SymbolicText, make_home_path, require_ascii
from xbackend.job.findings import SourceLocation

_CASES = {"^": str.upper, ",": str.lower, "~": str.swapcase}
#: `${name@U}` is `${name^^}`, and so on.
_TRANSFORMATIONS = {"U": "^^", "u": "^", "L": ",,"}


class Edit:
    """One operator with its pattern, which can be applied to each element of an array."""

    def __init__(self, shell: Shell, operator: str, source: str, replacement: str, location: SourceLocation) -> None:
        """Compile the glob pattern `source`. For `${name//a*/b}`, the arguments are `//`, `a*` and `b`.

        Raises CannotEvaluate for an operator that is not modelled.
        """
        if operator == "@" and source in _TRANSFORMATIONS:
            operator = _TRANSFORMATIONS[source]
            source = ""
        if operator[0] not in "#%/^,~":
            raise CannotEvaluate
        self._shell = shell
        self._operator = operator
        self._source = source
        self._replacement = replacement
        self._location = location
        self._pattern = patterns.compile_pattern(shell, source, location, may_ignore_case=operator.startswith("/"))

    def apply(self, word: SymbolicText) -> SymbolicText:
        """Return the edited word. Raises CannotEvaluate if the word is unknown.

        The home folder's path is unknown, but `##*/`, `%/` and `%/*` do not depend on it, so they also work on `~/a/b`.
        """
        if word.unknown_part and word.known_value == "" and not self._replacement:
            return word  # The variable is still one that is not set.
        path = word.path_below_home
        if path and self._operator + self._source == "##*/":
            return SymbolicText.known(self._edit_start(path), self._location)
        if path and self._operator + self._source in ("%/", "%/*"):
            return make_home_path(self._edit_end(path), self._location)

        text = word.require_known()
        self._shell.charge_budget(len(text) / 50, self._location)
        if self._operator[0] in _CASES:
            text = self._change_case(require_ascii(text))
        elif self._operator in ("#", "##", "/#"):
            text = self._edit_start(text)
        elif self._operator in ("%", "%%", "/%"):
            text = self._edit_end(text)
        else:
            text = self._replace_matches(text)
        return SymbolicText.known(text, self._location)

    def _change_case(self, text: str) -> str:
        """Change the case of the first letter, or for a doubled operator of all, where they match the pattern."""
        change = _CASES[self._operator[0]]
        translation = {}
        for letter in string.ascii_letters:
            if not self._source or self._pattern.matches(letter):
                translation[ord(letter)] = change(letter)

        count = len(text) if len(self._operator) == 2 else 1
        return text[:count].translate(translation) + text[count:]

    def _edit_start(self, text: str) -> str:
        """Remove or replace a match at the start: the shortest for `#`, and otherwise the longest."""
        match_ends = self._pattern.find_match_ends(text, 0)
        if not match_ends:
            return text
        end = min(match_ends) if self._operator == "#" else max(match_ends)
        return self._replacement + text[end:]

    def _edit_end(self, text: str) -> str:
        """Remove or replace a match at the end: the shortest for `%`, and otherwise the longest."""
        starts = range(len(text) + 1)
        for start in reversed(starts) if self._operator == "%" else starts:
            if len(text) in self._pattern.find_match_ends(text, start):
                return text[:start] + self._replacement
        return text

    def _replace_matches(self, text: str) -> str:
        """Replace the first match for `/`, or every match for `//`."""
        if not self._source:
            return text
        # bash treats an empty match, and a `#` or `%` that an expansion puts first, in ways of its own.
        is_anchored = self._operator == "/" and self._source[0] in "#%"
        takes_whole_text = text and re.fullmatch(r"\*+", self._source)
        if is_anchored or (self._pattern.matches("") and not takes_whole_text):
            raise CannotEvaluate

        parts = []
        size = 0
        start = 0
        while start < len(text):
            match_ends = self._pattern.find_match_ends(text, start)
            parts.append(self._replacement if match_ends else text[start])
            size += len(parts[-1])
            check_length(size, self._location)
            start = max(match_ends, default=start + 1)
            if match_ends and self._operator == "/":
                break
        return "".join(parts) + text[start:]
