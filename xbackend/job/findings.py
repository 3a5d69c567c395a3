"""The errors, warnings and notes that `xb check` and `xb import` report, and their compiler-style formatting."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from xbackend.messages import without_secrets

Severity = Literal["error", "warning", "note"]
#: The order in which findings are listed. The worst come first.
_LISTING_ORDER = ("error", "warning", "note")
#: A finding's message and fix are each truncated to this many characters.
_MAX_TEXT_LENGTH = 2000
#: The quoted source line is truncated to this many characters.
_MAX_QUOTED_LINE_LENGTH = 110


@dataclass(frozen=True)
class SourceLocation:
    """A file, or a line in it."""

    file: str
    line: int | None = None
    #: The text of the line.
    source: str = field(default="", compare=False)

    def __str__(self) -> str:
        if self.line:
            return f"{self.file}:{self.line}"
        return self.file


@dataclass(frozen=True)
class Finding:
    """One error, warning or note. The constructor masks any secrets in `message` and `fix`, and truncates them."""

    severity: Severity
    message: str
    location: SourceLocation | None = None
    #: What the user can do about it, if the message does not say.
    fix: str = ""

    def __post_init__(self) -> None:
        object.__setattr__(self, "message", _mask_and_truncate(self.message))
        object.__setattr__(self, "fix", _mask_and_truncate(self.fix))

    def as_json(self) -> dict[str, object]:
        return {
            "severity": self.severity,
            "file": self.location.file if self.location else None,
            "line": self.location.line if self.location else None,
            "message": self.message,
            "fix": self.fix,
        }

    def lines(self) -> Iterator[str]:
        """Yield the finding as a compiler would print it: the message, its location, the quoted line and the fix."""
        yield f"{self.severity}: {self.message}"

        margin = ""
        if self.location:
            line_number = str(self.location.line or "")
            margin = " " * len(line_number)
            yield f"{margin}--> {self.location}"
            if self.location.source and self.severity != "note":
                quoted = replace_control_characters(_mask_and_truncate(self.location.source.strip()))
                yield f"{self.location.line} | {quoted[:_MAX_QUOTED_LINE_LENGTH]}"
        if self.fix:
            yield f"{margin} = fix: {self.fix}"


def _mask_and_truncate(text: str) -> str:
    """Mask the secrets in `text`, and truncate it to `_MAX_TEXT_LENGTH` characters."""
    # Truncate only after masking, because a secret that is cut in half might not be recognized.
    masked = without_secrets(text[: 2 * _MAX_TEXT_LENGTH])
    return masked[:_MAX_TEXT_LENGTH]


def replace_control_characters(text: str) -> str:
    """Replace control characters by spaces, so that the text cannot contain line breaks or terminal escape codes."""
    return "".join(character if character.isprintable() else " " for character in text)


def sort_findings(findings: Iterable[Finding]) -> list[Finding]:
    """Return each finding once, sorted by severity and then by line."""
    distinct = dict.fromkeys(findings)
    return sorted(distinct, key=_sort_key)


def _sort_key(finding: Finding) -> tuple[int, int]:
    line = finding.location.line if finding.location else None
    return _LISTING_ORDER.index(finding.severity), line or 0
