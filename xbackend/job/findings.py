"""What `xb check` and `xb import` find, and how it is shown."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from xbackend.messages import without_secrets

Severity = Literal["error", "warning", "note"]
_LONGEST_TEXT = 2000


@dataclass(frozen=True)
class Place:
    file: str
    line: int | None = None
    #: The line itself.
    source: str = field(default="", compare=False)

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file


@dataclass(frozen=True)
class Finding:
    severity: Severity
    message: str
    place: Place | None = None
    fix: str = ""

    def __post_init__(self) -> None:
        object.__setattr__(self, "message", _shown(self.message))
        object.__setattr__(self, "fix", _shown(self.fix))

    def as_json(self) -> dict[str, object]:
        file, line = (self.place.file, self.place.line) if self.place else (None, None)
        return {"severity": self.severity, "file": file, "line": line, "message": self.message, "fix": self.fix}

    def lines(self) -> Iterator[str]:
        yield f"{self.severity}: {self.message}"
        margin = " " * len(str(self.place.line or "")) if self.place else ""
        if self.place:
            yield f"{margin}--> {self.place}"
            if self.place.source and self.severity != "note":
                yield f"{self.place.line} | {printable(_shown(self.place.source.strip()))[:110]}"
        if self.fix:
            yield f"{margin} = fix: {self.fix}"


def _shown(text: str) -> str:
    """The text is cut after it is masked, since half a secret might not be known as one."""
    return without_secrets(text[: 2 * _LONGEST_TEXT])[:_LONGEST_TEXT]


def printable(text: str) -> str:
    """Text that can neither leave its line nor command a terminal."""
    return "".join(character if character.isprintable() else " " for character in text)


def in_order(findings: Iterable[Finding]) -> list[Finding]:
    """Each once, with the worst last, where a terminal shows it."""
    order = ["note", "warning", "error"]
    return sorted(dict.fromkeys(findings), key=lambda f: (order.index(f.severity), (f.place and f.place.line) or 0))
