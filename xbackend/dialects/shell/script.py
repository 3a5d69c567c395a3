"""The result of `read_script`: the programs that a script would run, its final variables, and any warnings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from xbackend.dialects.shell.values import SymbolicText
from xbackend.job.findings import Finding, SourceLocation


@dataclass(frozen=True)
class Command:
    """A program that the script would run, with its expanded words and its environment."""

    words: Sequence[SymbolicText]
    location: SourceLocation
    #: The environment variables that the program would get from the script.
    exported: Mapping[str, SymbolicText]
    #: The program's working folder, as an absolute path or relative to the working folder of `xb`.
    folder: str
    #: The program at the end of the pipeline, such as `tee`, if the pipe hides this program's exit status.
    status_hidden_by: str | None
    #: The contents of the files that the script has written so far. Each file appears under its absolute path, its path
    #: from `folder` and its path from `~`.
    written_files: Mapping[str, SymbolicText] = field(default_factory=dict)


@dataclass
class Script:
    """The text of a script, and what reading it has found."""

    text: str
    commands: list[Command] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    #: The global variables at the script's end.
    variables: dict[str, SymbolicText] = field(default_factory=dict)
    #: The variables that are neither expanded nor exported.
    unused_variables: list[str] = field(default_factory=list)
    #: Whether a file that the script sources is missing.
    has_missing_source: bool = False
