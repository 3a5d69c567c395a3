"""All that a shell knows at one point on one path through a script."""

import enum
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from xbackend.dialects.shell.syntax import Node
from xbackend.dialects.shell.values import Text
from xbackend.dialects.shell.variables import Variable
from xbackend.job.findings import Place

#: A command's exit status. None is unknown.
Status = int | None
#: What a descriptor leads to, when it is not one of `State.files`.
OUTSIDE = "<outside>"
ANYWHERE = "<anywhere>"
DEFAULT_OPTIONS: dict[str, bool | None] = {"braceexpand": True}


@dataclass(frozen=True)
class File:
    """A file that the script wrote, or a pipe."""

    text: Text
    #: A program has run since, which may have changed it without naming it.
    is_stale: bool = False


@dataclass(frozen=True)
class Folder:
    """A working folder of the script."""

    #: The path starts at the working folder of `xb`.
    path: str = os.curdir
    #: A `presumed` folder is not on this machine, so `cd` may have failed. An `unknown` one has the last known path.
    certainty: Literal["certain", "presumed", "unknown"] = "certain"


class DiskChanges(enum.IntEnum):
    """What programs may have done to files, beyond what `State.files` records. Each level includes the lower ones."""

    NONE = 0
    NEW_FILES = 1
    #: Two names may lead to one file, so a write to either changes both.
    NEW_LINKS = 2


@dataclass
class State:
    """The variables, options, functions and files on one path through a script."""

    #: The global variables, then those of each running function or command.
    scopes: list[dict[str, Variable]]
    #: The positional parameters, from `$1`.
    arguments: tuple[Text, ...]
    status: Status = 0
    #: The options of `set` and `shopt`. An absent option is off, and None is unknown.
    options: dict[str, bool | None] = field(default_factory=DEFAULT_OPTIONS.copy)
    #: The bodies that each function may have, on the paths that led here. None stands for a path without it.
    functions: dict[str, tuple[Node | None, ...]] = field(default_factory=dict)
    #: The code that each signal may run.
    traps: dict[str, tuple[Text, ...]] = field(default_factory=dict)
    folder: Folder = field(default_factory=Folder)
    #: What `pushd` has left behind. None is unknown.
    folder_stack: tuple[Folder, ...] | None = ()
    #: The files that the script has written, by absolute path, and the pipes, by `/dev/fd/N`.
    files: dict[str, File] = field(default_factory=dict)
    made_folders: frozenset[str] = frozenset()
    disk_changes: DiskChanges = DiskChanges.NONE
    #: The value of `BASH_SOURCE` in each file, by `Place.file`, where the two may differ.
    source_names: Mapping[str, Text] = field(default_factory=dict)
    descriptors: dict[int, str] = field(default_factory=lambda: dict.fromkeys((0, 1, 2), OUTSIDE))
    #: How far `getopts` is into a word such as `-abc`.
    option_offset: int = 0
    #: Where code ran that could not be read. It may have set any variable, and defined functions.
    unreadable_code_at: Place | None = None
    #: Where bash began to follow rules that are not modelled. No expansion is known after that.
    unmodelled_at: Place | None = None

    def copy(self) -> "State":
        """Return a state that can be changed without changing this one."""
        return replace(
            self,
            scopes=[dict(scope) for scope in self.scopes],
            options=dict(self.options),
            functions=dict(self.functions),
            traps=dict(self.traps),
            files=dict(self.files),
            descriptors=dict(self.descriptors),
        )

    @property
    def size(self) -> int:
        """The number of entries, by which the cost of copying or merging the state is counted."""
        return sum(map(len, self.scopes)) + len(self.functions) + len(self.files)

    def option(self, name: str) -> bool | None:
        """Return whether an option of `set` or `shopt` is on, or None if that is unknown."""
        return self.options.get(name, False)

    def visible_variables(self) -> dict[str, Variable]:
        """Return the innermost variable of each name."""
        visible: dict[str, Variable] = {}
        for scope in self.scopes:
            visible.update(scope)
        return visible

    def absolute(self, path: str) -> str:
        """Return the absolute path of a name in the script's working folder."""
        return os.path.abspath(os.path.join(self.folder.path, path))


def exit_status(holds: bool | None) -> Status:
    """Return the status of a test that holds, fails or is undecided."""
    if holds is None:
        return None
    return 0 if holds else 1
