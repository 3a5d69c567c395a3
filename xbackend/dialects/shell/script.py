"""The result of reading a script: the programs that it would run, and its variables."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from xbackend.dialects.shell.values import Text
from xbackend.job.findings import Finding, Place


@dataclass(frozen=True)
class Command:
    """A program that the script would run, with its expanded words and its environment."""

    words: Sequence[Text]
    place: Place
    exported: Mapping[str, Text]
    #: The folder that `cd` has led to, from the working folder of `xb`.
    folder: str
    #: The program that this one is piped into, where the pipe hides its exit status.
    hidden_by: str | None
    #: The text of the files that the script has written by then, by each name that the command may give them.
    written: Mapping[str, Text] = field(default_factory=dict)


@dataclass
class Script:
    """The text of a script, and what reading it has found."""

    text: str
    commands: list[Command] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    #: The global variables at the script's end.
    variables: dict[str, Text] = field(default_factory=dict)
    #: The variables that are neither expanded nor exported.
    never_used: list[str] = field(default_factory=list)
    #: Whether a file that the script sources is missing.
    has_missing_source: bool = False
