"""What reading a script finds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from xbackend.dialects.shell.values import Text
from xbackend.job.findings import Finding, Place


@dataclass(frozen=True)
class Command:
    words: Sequence[Text]
    place: Place
    exported: Mapping[str, Text]
    #: Where `cd` has led, from the working folder.
    folder: str
    #: The command that it is piped into, where that hides its status.
    hidden_by: str | None
    #: The text of the files that the script has written by then, by each name that the command may give them.
    written: Mapping[str, Text] = field(default_factory=dict)


@dataclass
class Script:
    text: str
    commands: list[Command] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    #: At its end.
    variables: dict[str, Text] = field(default_factory=dict)
    never_used: list[str] = field(default_factory=list)
    #: Whether a file that it sources is missing.
    has_missing_source: bool = False
